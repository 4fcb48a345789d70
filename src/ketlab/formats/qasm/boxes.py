"""Express the optimization boundaries of a `box` as barriers."""

from collections.abc import Iterable, Iterator, Sequence

from ketlab.circuit.model import BARRIER, Op, collect_wires


def _separate_ops(ops: Sequence[Op]) -> Iterator[Op]:
    """Insert a barrier between every two consecutive ops on a wire."""
    unguarded_wires: set[int] = set()
    for op in ops:
        if op.name == BARRIER:
            unguarded_wires.difference_update(op.wires)
        else:
            if not unguarded_wires.isdisjoint(op.wires):
                yield Op(BARRIER, op.wires)
            unguarded_wires.update(op.wires)
        yield op


def add_box_barriers(
    body: Sequence[Op], extra_wires: Iterable[int], *, is_verbatim: bool
) -> list[Op]:
    """Enclose `body` in barriers on its wires and on `extra_wires`.

    A verbatim box also allows no rewrite inside, so barriers separate its ops.
    """
    wires = collect_wires(body).union(extra_wires)
    if not wires:
        return []
    boundary = Op(BARRIER, tuple(sorted(wires)))
    return [boundary, *(_separate_ops(body) if is_verbatim else body), boundary]
