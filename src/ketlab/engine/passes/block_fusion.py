"""Fuse adjacent gates into blocks: unitary matrices on a few wires."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ketlab.circuit.matrices import Matrix, compute_unitary, get_op_matrix
from ketlab.circuit.model import Op
from ketlab.runtime.context import ExecutionContext


class _FusionGroup(NamedTuple):
    wires: set[int]
    ops: list[Op]


@lru_cache(1024)
def _get_cached_matrix(name: str, params: tuple[float, ...], wire_count: int) -> Matrix:
    return get_op_matrix(Op(name, tuple(range(wire_count)), params))


def to_matrix_op(op: Op) -> Op:
    """Return the gate `op` with an explicit matrix."""
    if op.matrix is not None:
        return op
    return Op("any", op.wires, matrix=_get_cached_matrix(op.name, op.params, len(op.wires)))


def _group_ops(ops: Iterable[Op], max_wires: int) -> Iterable[_FusionGroup]:
    """Group greedily. A group is open until a gate that does not fit acts on one of its wires."""
    groups: dict[int, _FusionGroup] = {}  # keyed by the index of the gate that last widened it
    open_key_by_wire: dict[int, int] = {}
    for index, op in enumerate(ops):
        wires = set(op.wires)
        merged_keys = []
        overlapping_keys = {open_key_by_wire[wire] for wire in wires if wire in open_key_by_wire}
        for key in sorted(overlapping_keys, key=lambda key: len(groups[key].wires)):
            if len(wires | groups[key].wires) <= max_wires:
                wires |= groups[key].wires
                merged_keys.append(key)
            else:
                for wire in groups[key].wires:
                    del open_key_by_wire[wire]
        if len(merged_keys) == 1 and groups[merged_keys[0]].wires == wires:
            groups[merged_keys[0]].ops.append(op)
            continue
        earlier_ops = [member for key in merged_keys for member in groups.pop(key).ops]
        groups[index] = _FusionGroup(wires, [*earlier_ops, op])
        open_key_by_wire |= dict.fromkeys(wires, index)
    return groups.values()


def fuse_into_blocks(ops: Iterable[Op], max_wires: int, context: ExecutionContext) -> list[Op]:
    """Return matrix ops on ascending wires. Only a wider gate gives a block over `max_wires`."""
    blocks = []
    for group in _group_ops(context.iterate_with_checks(ops), max_wires):
        context.throttle_and_check()
        wires = tuple(sorted(group.wires))
        matrix_ops = list(map(to_matrix_op, context.iterate_with_checks(group.ops)))
        blocks.append(Op("any", wires, matrix=compute_unitary(matrix_ops, wires)))
    return blocks
