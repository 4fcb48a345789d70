"""Synthesize routed blocks as CZ and single-qubit gates, minimizing the pulse count of each."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ketlab.circuit.angles import Angle, Symbolic
from ketlab.circuit.gates import (
    PI,
    Matrix2x2,
    convert_to_u3,
    count_pulses,
    create_op,
    get_gate_matrix,
    multiply_2x2,
)
from ketlab.circuit.model import Op
from ketlab.compiler.passes.consolidate_blocks import (
    AXIS_CYCLE,
    IDENTITY,
    BlockConsolidator,
    InteractionAngles,
    InteractionBlock,
    compute_adjoint,
    compute_bloch_axis,
    compute_mirror_angles,
    count_interaction_cz_gates,
    reduce_modulo_pi,
)
from ketlab.compiler.routing.dependencies import PlacedStep, RoutingResult
from ketlab.runtime.context import ExecutionContext

# A numeric single-qubit gate as (matrix, wire), or an Op for a CZ or a symbolic rz.
TemplateGate: TypeAlias = tuple[Matrix2x2, int] | Op
# For each wire of a step, the basis about whose Z axis it next rotates, or None if unknown.
LookaheadBases: TypeAlias = Sequence[Matrix2x2 | None]

_H = get_gate_matrix("h")
_S = get_gate_matrix("s")
_SX = get_gate_matrix("sx")
_CZ = create_op("cz", 0, 1)
_CX_01: list[TemplateGate] = [(_H, 1), _CZ, (_H, 1)]
_CX_10: list[TemplateGate] = [(_H, 0), _CZ, (_H, 0)]
_ANTIDIAGONAL_TOLERANCE = 1e-10
_LOOKAHEAD_WEIGHT = 0.9  # discounts pulses that the synthesis of the next block may avoid


def create_u3_gate(matrix: Matrix2x2, wire: int) -> Op:
    """Return the u3 gate that equals `matrix` up to a global phase."""
    gate, _ = convert_to_u3(matrix, wire)
    return gate


def _count_unavoidable_pulses(matrix: Matrix2x2) -> int:
    """Return a lower bound on the pulses of a single-qubit gate next to a CZ.

    `synthesize_pulses` moves the X of an antidiagonal gate through the CZ, into another gate.
    """
    return 0 if abs(matrix[0]) < _ANTIDIAGONAL_TOLERANCE else count_pulses(matrix)


def _build_rotation(axis: str, wire: int, angle: Angle) -> list[TemplateGate]:
    if not isinstance(angle, Symbolic):
        return [(get_gate_matrix("r" + axis, angle), wire)]
    axis_to_z = {"x": _H, "y": _SX, "z": IDENTITY}[axis]
    return [
        (axis_to_z, wire),
        create_op("rz", wire, angle=angle),
        (compute_adjoint(axis_to_z), wire),
    ]


def _build_template(angles: InteractionAngles) -> list[TemplateGate] | None:
    """Return rxx · ryy · rzz on wires 0 and 1, or None if permuting `angles` saves CZ gates."""
    (x, y, z), parities = zip(*map(reduce_modulo_pi, angles), strict=True)
    paulis = [
        (get_gate_matrix(letter), wire)
        for letter, parity in zip("xyz", parities, strict=True)
        if parity
        for wire in (0, 1)
    ]
    match count_interaction_cz_gates(angles):
        case 0:
            return [*paulis]
        case 1 if z:
            return [*paulis, _CZ, *_build_rotation("z", 0, z), *_build_rotation("z", 1, z)]
        case 2 if not y:
            rotations = _build_rotation("x", 0, x) + _build_rotation("z", 1, z)
            return [*paulis, *_CX_01, *rotations, *_CX_01]
        case 3:  # the circuit of Vatan and Williams
            return [
                *paulis,
                (_S, 1),
                *_CX_10,
                *_build_rotation("z", 0, z + PI / 2),
                *_build_rotation("y", 1, x + PI / 2),
                *_CX_01,
                *_build_rotation("y", 1, -y - PI / 2),
                *_CX_10,
                (compute_adjoint(_S), 0),
            ]
    return None


def _iterate_templates(
    angles: InteractionAngles, bases: Sequence[Matrix2x2]
) -> Iterator[tuple[list[TemplateGate], Sequence[Matrix2x2]]]:
    """Yield (template, bases) for those of the six permutations of `angles` that have a template.

    Multiplying both bases by S permutes the angles (x, y, z) to (y, x, z).
    """
    for basis_change in (AXIS_CYCLE, AXIS_CYCLE, _S, AXIS_CYCLE, AXIS_CYCLE, _S):
        if (template := _build_template(angles)) is not None:
            yield template, bases
        x, y, z = angles
        angles = (y, z, x) if basis_change is AXIS_CYCLE else (y, x, z)
        bases = [multiply_2x2(basis, basis_change) for basis in bases]


def _align_basis(basis: Matrix2x2, pending_gate: Matrix2x2) -> Matrix2x2:
    """Rotate `basis` about its Z axis until its XZ plane contains the qubit's previous axis.

    If the two axes are parallel, align with a coordinate axis, so that Clifford gates stay so.
    """
    for reference in (pending_gate, AXIS_CYCLE, IDENTITY):
        x, y, _ = compute_bloch_axis(multiply_2x2(compute_adjoint(basis), reference))
        if math.hypot(x, y) > 1e-6:
            break
    return multiply_2x2(basis, get_gate_matrix("rz", math.atan2(y, x)))


class _SynthesisCandidate(NamedTuple):
    pulse_cost: float
    gates: list[TemplateGate]
    qubits: Sequence[int]  # for wires 0 and 1 of `gates`
    pending_gates: list[Matrix2x2]


class _BlockSynthesizer:
    """Emits the gates of placed blocks in order.

    Each physical qubit has a pending gate, which maps its state to that of its virtual qubit.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.min_native_gate_count = 0  # the CZ gates and pulses of the two-qubit blocks
        self.pending_gates: dict[int, Matrix2x2] = defaultdict(lambda: IDENTITY)

    def flush_pending_gate(self, qubit: int, following_gate: Matrix2x2) -> None:
        """Emit the pending gate of `qubit`, fused with `following_gate`."""
        matrix = multiply_2x2(following_gate, self.pending_gates.pop(qubit, IDENTITY))
        self.ops.append(create_u3_gate(matrix, qubit))

    def add_block(
        self, block: InteractionBlock | None, step: PlacedStep, lookahead_bases: LookaheadBases
    ) -> None:
        """Emit `block` on the qubits of `step`. None is a standalone swap."""
        qubits = step.qubits
        if block is None:
            bases = tuple(self.pending_gates[qubit] for qubit in qubits)
            self._add_two_qubit_block(InteractionBlock(qubits, bases), step, lookahead_bases)
        elif block.is_two_qubit:
            self._add_two_qubit_block(block, step, lookahead_bases)
        elif block.directive:
            for qubit, gate in zip(qubits, block.bases, strict=True):
                self.flush_pending_gate(qubit, gate)
            self.ops.append(block.directive._replace(wires=qubits))
        else:
            self.flush_pending_gate(qubits[0], compute_adjoint(block.bases[0]))
            self.ops.append(create_op("rz", *qubits, angle=block.angles[2]))
            self.pending_gates[qubits[0]] = block.bases[0]

    def _add_two_qubit_block(
        self, block: InteractionBlock, step: PlacedStep, lookahead_bases: LookaheadBases
    ) -> None:
        bases: Sequence[Matrix2x2] = block.bases
        if block.angles[:2] == (0, 0):
            bases = [
                _align_basis(basis, self.pending_gates[qubit])
                for basis, qubit in zip(bases, step.qubits, strict=True)
            ]
        angles = compute_mirror_angles(block.angles) if step.has_swap else block.angles
        candidates = (
            self._evaluate_template(
                template,
                step.qubits[::direction],
                template_bases[::direction],
                lookahead_bases[::direction],
                step.has_swap,
            )
            for template, template_bases in _iterate_templates(angles, bases)
            for direction in (1, -1)
        )
        _, gates, qubits, pending_gates = min(
            candidates, key=lambda candidate: candidate.pulse_cost
        )
        for gate in gates:
            if isinstance(gate, Op):
                self.ops.append(gate._replace(wires=tuple(qubits[wire] for wire in gate.wires)))
                self.min_native_gate_count += 1
            else:
                matrix, wire = gate
                self.ops.append(create_u3_gate(matrix, qubits[wire]))
                self.min_native_gate_count += _count_unavoidable_pulses(matrix)
        self.pending_gates.update(zip(qubits, pending_gates, strict=True))

    def _evaluate_template(
        self,
        template: Sequence[TemplateGate],
        qubits: Sequence[int],
        bases: Sequence[Matrix2x2],
        lookahead_bases: LookaheadBases,
        has_swap: bool,
    ) -> _SynthesisCandidate:
        """Fuse the single-qubit runs of `template` on `qubits`, and count their pulses."""
        runs = [
            multiply_2x2(compute_adjoint(basis), self.pending_gates[qubit])
            for basis, qubit in zip(bases, qubits, strict=True)
        ]
        gates: list[TemplateGate] = []
        pulse_cost = 0.0
        for gate in template:
            if not isinstance(gate, Op):
                matrix, wire = gate
                runs[wire] = multiply_2x2(matrix, runs[wire])
                continue
            for wire in gate.wires:
                pulse_cost += _count_unavoidable_pulses(runs[wire])
                gates.append((runs[wire], wire))
                runs[wire] = IDENTITY
            gates.append(gate)
        direction = -1 if has_swap else 1
        pending_gates = list(map(multiply_2x2, bases[::direction], runs))
        for pending_gate, basis in zip(pending_gates, lookahead_bases[::direction], strict=True):
            if basis:
                next_run = multiply_2x2(compute_adjoint(basis), pending_gate)
                pulse_cost += _LOOKAHEAD_WEIGHT * _count_unavoidable_pulses(next_run)
        return _SynthesisCandidate(pulse_cost, gates, qubits, pending_gates)


def _get_input_bases(block: InteractionBlock | None) -> LookaheadBases:
    """Return the lookahead bases that `block` presents to the steps before it."""
    if block is None:
        return [None, None]
    if block.directive:
        return [compute_adjoint(gate) for gate in block.bases]
    return block.bases if block.axes[0] else [None, None]


def check_native_gate_count(min_gate_count: int, context: ExecutionContext) -> None:
    """Raise LimitExceededError if a lower bound on the compiled gate count exceeds the limit."""
    context.check_limit("max_gates", min_gate_count, "Minimum gate count of the compiled circuit")


def compute_min_gate_count(cz_counts: Iterable[int]) -> int:
    """Return a lower bound on the native gate count of blocks with these CZ counts.

    Consecutive CZ gates of one block have at least two pulses between them.
    """
    return sum(3 * cz_count - 2 for cz_count in cz_counts if cz_count)


def synthesize_blocks(
    consolidated: BlockConsolidator, routing: RoutingResult, context: ExecutionContext
) -> list[Op]:
    """Return the blocks and frames of `consolidated` as gates on the qubits of `routing`."""
    blocks = consolidated.blocks
    placed_blocks = [
        (None if step.step_index is None else blocks[step.step_index], step)
        for step in routing.placed_steps
    ]
    frames = {
        physical_qubit: consolidated.frames[virtual_qubit]
        for virtual_qubit, physical_qubit in routing.final_layout.items()
    }
    next_basis_by_qubit: dict[int, Matrix2x2 | None] = {
        qubit: compute_adjoint(frame) for qubit, frame in frames.items()
    }
    lookaheads = []
    for block, step in reversed(placed_blocks):
        output_qubits = step.qubits[::-1] if step.has_swap else step.qubits
        lookaheads.append([next_basis_by_qubit.get(qubit) for qubit in output_qubits])
        next_basis_by_qubit.update(zip(step.qubits, _get_input_bases(block), strict=True))
    lookaheads.reverse()

    synthesizer = _BlockSynthesizer()
    for (block, step), lookahead_bases in zip(placed_blocks, lookaheads, strict=True):
        synthesizer.add_block(block, step, lookahead_bases)
        check_native_gate_count(synthesizer.min_native_gate_count, context)
    for qubit in sorted({*frames, *synthesizer.pending_gates}):
        synthesizer.flush_pending_gate(qubit, frames.get(qubit, IDENTITY))
    return synthesizer.ops
