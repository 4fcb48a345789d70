"""The miter of two circuits: one, then the inverse of the other.

The miter is the identity if and only if the circuits are equivalent.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ketlab.circuit.gates import create_op
from ketlab.circuit.model import Op
from ketlab.circuit.rewrite import invert_ops
from ketlab.compiler.passes.consolidate_blocks import (
    InteractionBlock,
    compute_adjoint,
    consolidate_blocks,
)
from ketlab.compiler.passes.two_qubit_synthesis import create_u3_gate
from ketlab.runtime.context import ExecutionContext

_IDENTITY_TOLERANCE = 1e-7  # a single-qubit gate this close to the identity is omitted


def _generate_restoring_swaps(layout: Mapping[int, int]) -> Iterator[Op]:
    """Yield swaps that move each wire k of `layout` from the qubit layout[k] to the qubit k."""
    qubit_by_wire = dict(layout)
    wire_by_qubit = {qubit: wire for wire, qubit in layout.items()}
    for wire in sorted(qubit_by_wire):
        qubit = qubit_by_wire[wire]
        if qubit == wire:
            continue
        yield create_op("swap", wire, qubit)
        del wire_by_qubit[qubit]
        displaced_wire = wire_by_qubit.pop(wire, None)
        if displaced_wire is not None:
            qubit_by_wire[displaced_wire] = qubit
            wire_by_qubit[qubit] = displaced_wire


def _decompose_block(block: InteractionBlock) -> Iterator[Op]:
    yield from map(create_u3_gate, map(compute_adjoint, block.bases), block.wires)
    for name, angle in zip(("rxx", "ryy", "rzz"), block.angles, strict=True):
        if angle:
            yield create_op(name, *block.wires, angle=angle)
    yield from map(create_u3_gate, block.bases, block.wires)


@dataclass(frozen=True)
class Miter:
    """Two gate lists whose inputs are on the wires below `data_wire_count`.

    The remaining wires are ancillas in |0⟩. `other` moves data wire k to final_layout[k].
    """

    circuit: Sequence[Op]
    other: Sequence[Op]
    final_layout: Mapping[int, int]
    data_wire_count: int
    n_wires: int

    @property
    def other_with_restored_layout(self) -> list[Op]:
        """`other`, followed by swaps that undo its final layout."""
        return [*self.other, *_generate_restoring_swaps(self.final_layout)]

    def build_gates(self) -> list[Op]:
        """Return `other` with its layout restored, followed by the inverse of `circuit`."""
        return self.other_with_restored_layout + invert_ops(self.circuit)

    def build_residual_gates(self, context: ExecutionContext) -> list[Op]:
        """Return the gates of the miter that remain after cancelling from the middle outward."""
        reference = consolidate_blocks(self.circuit, self.n_wires, context)
        residual = consolidate_blocks(self.other, self.n_wires, context)
        # Maps each virtual qubit of `reference` to the output wire of `other` with the same state.
        output_wires = {
            reference.qubit_by_wire[wire]: output_wire
            for wire, output_wire in self.final_layout.items()
        }
        for qubit, wire in output_wires.items():
            residual.apply_matrix(wire, compute_adjoint(reference.frames[qubit]))
        for block in context.iterate_with_checks(reversed(reference.blocks)):
            x, y, z = block.angles
            wires = tuple(output_wires[qubit] for qubit in block.wires)
            residual.add_block(InteractionBlock(wires, block.bases, (-x, -y, -z)))

        gates: list[Op] = []
        for block in context.iterate_with_checks(residual.blocks):
            gates += _decompose_block(block)
        for qubit, frame in enumerate(residual.frames):
            a, b, _, d = frame
            if max(abs(b), abs(a - d)) > _IDENTITY_TOLERANCE:
                gates.append(create_u3_gate(frame, qubit))
        layout = {qubit: residual.qubit_by_wire[wire] for qubit, wire in output_wires.items()}
        return [*gates, *_generate_restoring_swaps(layout)]
