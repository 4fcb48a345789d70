"""Undirected coupling maps."""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ketlab.errors import InvalidInputError, UnsupportedError, format_value, suggest_names

TOPOLOGY_KINDS = ("line", "ring", "grid", "heavy_hex", "custom")


@dataclass(frozen=True)
class Topology:
    """An uncalibrated coupling graph on the wires 0 to n_wires - 1."""

    kind: str
    n_wires: int
    edges: tuple[tuple[int, int], ...]
    grid_shape: tuple[int, int] | None = None
    _bfs_trees: dict[int, dict[int, int]] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def neighbours(self) -> list[list[int]]:
        adjacent: list[list[int]] = [[] for _ in range(self.n_wires)]
        for low, high in self.edges:
            adjacent[low].append(high)
            adjacent[high].append(low)
        return [sorted(wires) for wires in adjacent]

    def _search_breadth_first(
        self, root: int, allowed: Container[int], goal: int = -1
    ) -> dict[int, int]:
        parents = {root: root}
        queue = [root]
        for wire in queue:
            if goal in parents:
                break
            for neighbour in self.neighbours[wire]:
                if neighbour not in parents and neighbour in allowed:
                    parents[neighbour] = wire
                    queue.append(neighbour)
        return parents

    def get_bfs_tree(self, root: int) -> dict[int, int]:
        """Return each reachable wire's parent, in breadth-first order. `root` is its own."""
        if root not in self._bfs_trees:
            if len(self._bfs_trees) * self.n_wires > 1 << 20:
                self._bfs_trees.clear()
            self._bfs_trees[root] = self._search_breadth_first(root, range(self.n_wires))
        return self._bfs_trees[root]

    def find_path(self, start: int, end: int) -> list[int] | None:
        """Return a shortest path, or None. Both directions give the same path, reversed."""
        if end in self.neighbours[start]:
            return [start, end]
        parents = self.get_bfs_tree(min(start, end))
        if max(start, end) not in parents:
            return None
        return _trace_to_root(parents, start) if start > end else _trace_to_root(parents, end)[::-1]

    def find_path_within(self, start: int, end: int, allowed: Container[int]) -> list[int]:
        """Return a shortest path through the `allowed` wires, which must connect the two ends."""
        return _trace_to_root(self._search_breadth_first(end, allowed, start), start)


def _trace_to_root(parents: dict[int, int], wire: int) -> list[int]:
    path = [wire]
    while parents[path[-1]] != path[-1]:
        path.append(parents[path[-1]])
    return path


def find_connected_components(edges: Iterable[Sequence[int]], node_count: int) -> list[list[int]]:
    """Return the sorted nodes of each connected component: largest first, then by lowest node."""
    import rustworkx

    graph: rustworkx.PyGraph[int, None] = rustworkx.PyGraph()
    graph.add_nodes_from(range(node_count))
    graph.add_edges_from_no_data([(a, b) for a, b in edges])
    components = [sorted(nodes) for nodes in rustworkx.connected_components(graph)]
    return sorted(components, key=lambda nodes: (-len(nodes), nodes[0]))


def require_wire_pair(pair: Sequence[int], label: str, n_wires: int) -> tuple[int, int]:
    """Return `pair` if it is two wires below `n_wires`. `label` names it in the error."""
    if len(pair) != 2:
        raise InvalidInputError(
            f"{label} must be a pair of wires, such as [0, 1], but is {format_value(pair)}."
        )
    if not all(0 <= wire < n_wires for wire in pair):
        raise InvalidInputError(
            f"{label} is {format_value(pair)}, but the wires are 0 to {n_wires - 1}."
        )
    return pair[0], pair[1]


def _build_grid(n_wires: int, rows: int | None, cols: int | None) -> Topology:
    if rows is None and cols is None:
        rows = max(k for k in range(1, math.isqrt(n_wires) + 1) if n_wires % k == 0)
        cols = n_wires // rows
    if rows is None or cols is None or rows < 1 or cols < 1 or rows * cols != n_wires:
        raise InvalidInputError(
            f"A grid of {n_wires} wires needs positive rows and cols with that product, or "
            f"neither; got rows={format_value(rows)}, cols={format_value(cols)}."
        )
    edges = []
    for wire in range(n_wires):
        if (wire + 1) % cols:
            edges.append((wire, wire + 1))
        if wire + cols < n_wires:
            edges.append((wire, wire + cols))
    return Topology("grid", n_wires, tuple(edges), (rows, cols))


def _build_heavy_hex(n_wires: int) -> Topology:
    """Tile hexagons with a wire on each corner and side, row by row. The last may be partial."""
    outline = [(x, 0) for x in range(5)] + [(4, 1)] + [(x, 2) for x in range(4, -1, -1)] + [(0, 1)]
    cells_per_row = max(round(math.sqrt(n_wires / 6)), 1)
    wire_by_point: dict[tuple[int, int], int] = {}
    for cell in itertools.count():
        row, column = divmod(cell, cells_per_row)
        ring = [(4 * column + 2 * (row % 2) + x, 2 * row + y) for x, y in outline]
        first = next((k for k, point in enumerate(ring) if point in wire_by_point), 0)
        for point in ring[first:] + ring[:first]:  # from a known point, so that it stays connected
            if len(wire_by_point) < n_wires:
                wire_by_point.setdefault(point, len(wire_by_point))
        if len(wire_by_point) == n_wires:
            break
    edges = (
        (min(wire, other), max(wire, other))
        for (x, y), wire in wire_by_point.items()
        for point in ((x + 1, y), (x, y + 1))
        if (other := wire_by_point.get(point)) is not None
    )
    return Topology("heavy_hex", n_wires, tuple(sorted(edges)))


def _build_custom(n_wires: int, edges: Sequence[Sequence[int]] | None) -> Topology:
    if not edges:
        raise InvalidInputError("A custom topology needs edges, such as [[0, 1], [1, 2]].")
    unique: dict[tuple[int, int], None] = {}
    for index, edge in enumerate(edges):
        a, b = require_wire_pair(edge, f"edges[{index}]", n_wires)
        if a == b:
            raise InvalidInputError(f"edges[{index}] joins wire {a} to itself. Remove it.")
        unique[min(a, b), max(a, b)] = None
    return Topology("custom", n_wires, tuple(unique))


def build_topology(
    kind: str | None,
    n_wires: int,
    rows: int | None = None,
    cols: int | None = None,
    edges: Sequence[Sequence[int]] | None = None,
) -> Topology:
    """Build a topology. `kind` defaults to custom with `edges`, grid with a shape, or line."""
    has_shape = rows is not None or cols is not None
    if kind is None and edges:
        kind = "custom"
    elif kind is None:
        kind = "grid" if has_shape else "line"
    elif kind == "heavy-hex":
        kind = "heavy_hex"
    if kind not in TOPOLOGY_KINDS:
        raise UnsupportedError(
            f"{format_value(kind)} is not a topology.{suggest_names(kind, TOPOLOGY_KINDS)} "
            f"Use {', '.join(TOPOLOGY_KINDS)}."
        )
    if edges and kind != "custom":
        raise InvalidInputError(
            f"A {kind} topology has its own edges. Omit edges, or set topology to 'custom'."
        )
    if has_shape and kind != "grid":
        raise InvalidInputError(f"A {kind} topology has no rows or cols. Omit them, or use 'grid'.")
    if kind == "grid":
        return _build_grid(n_wires, rows, cols)
    if kind == "heavy_hex":
        return _build_heavy_hex(n_wires)
    if kind == "custom":
        return _build_custom(n_wires, edges)
    line = [(wire, wire + 1) for wire in range(n_wires - 1)]
    closing_edges = [(0, n_wires - 1)] if kind == "ring" and n_wires > 2 else []
    return Topology(kind, n_wires, tuple(line + closing_edges))
