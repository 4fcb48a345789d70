"""Restrict a circuit to the instructions and wires that affect a result."""

from collections.abc import Collection, Sequence

from ketlab.circuit.conditions import ALWAYS, get_condition_bits
from ketlab.circuit.model import Op, collect_wires
from ketlab.runtime.context import ExecutionContext


def extract_light_cone(ops: Sequence[Op], wires: Collection[int]) -> list[Op]:
    """Return the instructions that can affect `wires`. The entry ~b stands for classical bit b."""
    live_wires = set(wires)
    cone = []
    for op in reversed(ops):
        if not live_wires.isdisjoint(op.wires) or (op.bit is not None and ~op.bit in live_wires):
            live_wires.update(op.wires)
            if op.condition != ALWAYS:
                live_wires.update(~bit for bit in get_condition_bits(op.condition))
            cone.append(op)
    return cone[::-1]


def compact_wires(ops: Sequence[Op], context: ExecutionContext) -> tuple[list[Op], dict[int, int]]:
    """Renumber the used wires from 0 as sites. Return the instructions and each wire's site."""
    wires = sorted(collect_wires(ops)) or [0]
    site_by_wire = {wire: site for site, wire in enumerate(wires)}
    if wires[-1] == len(wires) - 1:
        return list(ops), site_by_wire
    compacted = [
        op._replace(wires=tuple(site_by_wire[wire] for wire in op.wires))
        for op in context.iterate_with_checks(ops)
    ]
    return compacted, site_by_wire
