"""Route a circuit onto a linear chain of sites, as one-site and nearest-neighbor matrices.

The "bond bits" of a gate or a cut are an upper bound on log2 of its Schmidt rank.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ketlab.circuit.gates import create_op
from ketlab.circuit.matrices import Matrix, get_op_matrix
from ketlab.circuit.model import Op, collect_wires
from ketlab.circuit.rewrite import decompose_until
from ketlab.engine.passes.block_fusion import fuse_into_blocks
from ketlab.runtime.context import ExecutionContext

_BitsByPair: TypeAlias = Counter[tuple[int, ...]]

_SWAP = get_op_matrix(create_op("swap", 0, 1))
_MAX_UNREORDERED_BOND_BITS = 4  # the wires keep their order if no cut has more bond bits
_MAX_REORDERED_WIRES = 1024  # in one connected component of the interaction graph


class TooManyStepsError(Exception):
    """The routed circuit exceeds the allowed number of two-site steps."""


def _count_bond_bits(block: Op) -> int:
    """Return log2 of the operator Schmidt rank of a two-wire `block`, rounded up."""
    realigned = get_op_matrix(block).reshape(2, 2, 2, 2).swapaxes(1, 2).reshape(4, 4)
    return (int(np.linalg.matrix_rank(realigned, tol=1e-12)) - 1).bit_length()


def _compute_cut_bits(wire_order: Sequence[int], bits_by_pair: _BitsByPair) -> list[int]:
    """Return the bond bits that cross the cut before each site, and the cut after the last."""
    site_by_wire = {wire: site for site, wire in enumerate(wire_order)}
    differences = np.zeros(len(wire_order) + 1, np.int64)
    for pair, bond_bits in bits_by_pair.items():
        left_site, right_site = sorted(site_by_wire[wire] for wire in pair)
        differences[left_site + 1] += bond_bits
        differences[right_site + 1] -= bond_bits
    return list(np.cumsum(differences).tolist())


def _compute_spectral_order(wires: list[int], bits_by_pair: _BitsByPair) -> list[int]:
    """Sort each connected component by its Fiedler vector, which keeps interacting wires close."""
    import rustworkx

    graph: rustworkx.PyGraph[int, None] = rustworkx.PyGraph()
    node_by_wire = dict(zip(wires, graph.add_nodes_from(wires), strict=True))
    graph.add_edges_from_no_data([(node_by_wire[a], node_by_wire[b]) for a, b in bits_by_pair])
    wire_order = []
    for component in sorted(map(sorted, rustworkx.connected_components(graph))):
        subgraph = graph.subgraph(component)
        component_wires = np.array(subgraph.nodes())
        if 2 < len(component_wires) <= _MAX_REORDERED_WIRES:
            adjacency = rustworkx.graph_adjacency_matrix(subgraph)
            _, eigenvectors = np.linalg.eigh(np.diag(adjacency.sum(axis=0)) - adjacency)
            fiedler_vector = eigenvectors[:, 1]
            component_wires = component_wires[np.argsort(fiedler_vector.round(9), kind="stable")]
        wire_order += component_wires.tolist()
    return wire_order


def _choose_wire_order(wires: list[int], bits_by_pair: _BitsByPair) -> list[int]:
    if max(_compute_cut_bits(wires, bits_by_pair)) <= _MAX_UNREORDERED_BOND_BITS:
        return wires
    candidates = (wires, _compute_spectral_order(wires, bits_by_pair))
    return min(candidates, key=lambda order: sum(_compute_cut_bits(order, bits_by_pair)))


class SiteRouting:
    """A circuit routed onto a chain. A wire that is swapped next to its partner is not moved back.

    Attributes:
        steps: Pairs (site, matrix), acting on that site or on it and the next.
        wires: The wire on each site after the last step.
        step_bond_bits: For each two-site step, the bond bits of its cut afterwards.
        peak_bond_bits: For each cut, its maximum bond bits over all steps.
    """

    def __init__(self, ops: Sequence[Op], max_step_count: int, context: ExecutionContext) -> None:
        narrow_ops = decompose_until(ops, lambda op: len(op.wires) < 3, context)
        blocks = fuse_into_blocks(narrow_ops, 2, context)
        two_wire_blocks = [
            (block, _count_bond_bits(block))
            for block in context.iterate_with_checks(blocks)
            if len(block.wires) == 2
        ]
        bits_by_pair: _BitsByPair = Counter()
        for block, bond_bits in two_wire_blocks:
            bits_by_pair[block.wires] += bond_bits
        active_wires = sorted(collect_wires(ops)) or [0]

        self.wires = _choose_wire_order(active_wires, bits_by_pair)
        self.steps: list[tuple[int, Matrix]] = []
        self.step_bond_bits: list[int] = []
        self.peak_bond_bits = [0] * (len(self.wires) + 1)
        self._site_by_wire = {wire: site for site, wire in enumerate(self.wires)}
        self._cut_bits = [0] * (len(self.wires) + 1)
        # For each wire, the bond bits of the blocks applied so far, by partner wire.
        self._applied_bits: dict[int, Counter[int]] = {wire: Counter() for wire in self.wires}

        degrees = Counter(wire for pair in bits_by_pair for wire in pair)
        for block, bond_bits in context.iterate_with_checks(two_wire_blocks):
            moving_wire = max(block.wires, key=degrees.__getitem__)
            self._route_block(block, bond_bits, moving_wire)
            if len(self.steps) > max_step_count:
                raise TooManyStepsError
        # A one-wire block is the last on its wire, because a two-wire block absorbs earlier ones.
        self.steps += [
            (self._site_by_wire[block.wires[0]], get_op_matrix(block))
            for block in blocks
            if len(block.wires) == 1
        ]

    def _emit_step(self, site: int, matrix: Matrix) -> None:
        cut = site + 1
        bond_bits = min(self._cut_bits[cut], cut, len(self.wires) - cut)
        self.steps.append((site, matrix))
        self.step_bond_bits.append(bond_bits)
        self.peak_bond_bits[cut] = max(self.peak_bond_bits[cut], bond_bits)

    def _swap_with_next(self, site: int) -> None:
        left_wire = self.wires[site + 1]
        right_wire = self.wires[site]
        self.wires[site : site + 2] = left_wire, right_wire
        self._site_by_wire[left_wire] = site
        self._site_by_wire[right_wire] = site + 1
        net_rightward_bits = sum(
            bond_bits if self._site_by_wire[partner] > site else -bond_bits
            for partner, bond_bits in self._applied_bits[left_wire].items()
        )
        self._cut_bits[site + 1] = self._cut_bits[site] + net_rightward_bits
        self._emit_step(site, _SWAP)

    def _route_block(self, block: Op, bond_bits: int, moving_wire: int) -> None:
        low_wire, high_wire = block.wires
        fixed_wire = high_wire if moving_wire == low_wire else low_wire
        fixed_site = self._site_by_wire[fixed_wire]
        moving_site = self._site_by_wire[moving_wire]
        while abs(moving_site - fixed_site) > 1:
            self._swap_with_next(moving_site if moving_site < fixed_site else moving_site - 1)
            moving_site = self._site_by_wire[moving_wire]
        site = min(moving_site, fixed_site)
        self._applied_bits[low_wire][high_wire] += bond_bits
        self._applied_bits[high_wire][low_wire] += bond_bits
        self._cut_bits[site + 1] += bond_bits
        matrix = get_op_matrix(block)
        self._emit_step(site, matrix if self.wires[site] == low_wire else _SWAP @ matrix @ _SWAP)
