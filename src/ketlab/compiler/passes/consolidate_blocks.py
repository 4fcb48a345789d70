"""Consolidate a circuit into two-qubit interactions, with all single-qubit gates moved to the end.

A block is rxx(x) · ryy(y) · rzz(z), conjugated by a local basis on each wire. Since no gates lie
between blocks, two that share an axis on a wire commute on it, and two on the same wires merge if
they can be made adjacent. All identities hold up to a global phase.
"""

import cmath
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ketlab.circuit.angles import Angle, Symbolic, require_numeric
from ketlab.circuit.delays import get_duration
from ketlab.circuit.gates import GATES, PI, Matrix2x2, get_gate_matrix, multiply_2x2
from ketlab.circuit.matrices import Matrix, to_array_2x2
from ketlab.circuit.model import BARRIER, Op
from ketlab.circuit.rewrite import decompose_once, decompose_until
from ketlab.compiler.routing.dependencies import Axis, are_parallel
from ketlab.runtime.context import ExecutionContext

InteractionAngles: TypeAlias = tuple[Angle, Angle, Angle]  # of rxx, ryy and rzz

IDENTITY = get_gate_matrix("i")
# Multiplying both bases by this matrix permutes the angles (x, y, z) to (y, z, x).
AXIS_CYCLE = multiply_2x2(get_gate_matrix("h"), get_gate_matrix("sdg"))
_BASIS_BY_AXIS = {  # each maps Z to the axis
    "x": get_gate_matrix("h"),
    "y": multiply_2x2(get_gate_matrix("s"), get_gate_matrix("h")),
    "z": IDENTITY,
}
_PAULIS = [get_gate_matrix(letter) for letter in "xyz"]
_PAULI_PAIRS = [np.kron(to_array_2x2(pauli), to_array_2x2(pauli)) for pauli in _PAULIS]

# Input files round π to eight digits, which would cost extra CZ gates. Such angles are snapped to
# a multiple of π/2 until the changes sum to the budget; after that, only floating-point error is.
_SNAP_TOLERANCE_RADIANS = 2e-7
_SNAP_BUDGET_RADIANS = 4e-6
_FLOAT_TOLERANCE_RADIANS = 1e-12
_MAX_LOOKBACK_BLOCKS = 32  # on each qubit
_MAX_MERGE_ROUNDS = 8


def compute_adjoint(matrix: Matrix2x2) -> Matrix2x2:
    """Return the conjugate transpose of `matrix`."""
    a, b, c, d = matrix
    return a.conjugate(), c.conjugate(), b.conjugate(), d.conjugate()


def _project_to_su2(matrix: Matrix2x2) -> Matrix2x2:
    """Remove the global phase, and the rounding error that a long product accumulates."""
    a, b, c, d = matrix
    normalization = cmath.rect(1 / math.hypot(abs(a), abs(c)), -cmath.phase(a * d - b * c) / 2)
    a *= normalization
    c *= normalization
    return a, -c.conjugate(), c, a.conjugate()


def compute_bloch_axis(basis: Matrix2x2) -> Axis:
    """Return the Bloch vector to which `basis` maps the Z axis."""
    alpha = basis[0]  # basis |0⟩ = α|0⟩ + β|1⟩
    beta = basis[2]
    transverse = 2 * alpha.conjugate() * beta
    return transverse.real, transverse.imag, abs(alpha) ** 2 - abs(beta) ** 2


def reduce_modulo_pi(angle: Angle) -> tuple[Angle, int]:
    """Return (r, k mod 2), where `angle` = r + kπ and |r| ≤ π/2. A symbolic angle has k = 0."""
    if isinstance(angle, Symbolic):
        return angle, 0
    remainder = math.remainder(angle, PI)
    parity = round((angle - remainder) / PI) % 2
    if abs(remainder) < _FLOAT_TOLERANCE_RADIANS:
        return 0.0, parity
    return remainder, parity


def count_interaction_cz_gates(angles: Iterable[Angle]) -> int:
    """Return the number of CZ gates, from 0 to 3, that an interaction with `angles` requires."""
    remainders = [remainder for remainder, _ in map(reduce_modulo_pi, angles) if remainder != 0]
    if len(remainders) != 1:
        return len(remainders)
    (remainder,) = remainders
    is_cz = isinstance(remainder, float) and PI / 2 - abs(remainder) < _FLOAT_TOLERANCE_RADIANS
    return 1 if is_cz else 2


def compute_mirror_angles(angles: InteractionAngles) -> InteractionAngles:
    """Return the angles of the same interaction followed by a swap."""
    x, y, z = angles
    return x + PI / 2, y + PI / 2, z + PI / 2


class InteractionBlock(NamedTuple):
    """An interaction in local bases. On a single wire it is rz(z), with z symbolic.

    A block with a `directive` (a barrier or delay) instead applies its bases as gates, followed by
    the directive.
    """

    wires: tuple[int, ...]
    bases: tuple[Matrix2x2, ...]
    angles: InteractionAngles = (0.0, 0.0, 0.0)
    directive: Op | None = None

    @property
    def is_two_qubit(self) -> bool:
        """Whether the block is a two-qubit interaction."""
        return len(self.wires) == 2 and self.directive is None

    @property
    def axes(self) -> list[Axis | None]:
        """For each wire, the Bloch axis that the block commutes with, if there is one."""
        if self.directive or self.angles[:2] != (0, 0):
            return [None] * len(self.wires)
        return [compute_bloch_axis(basis) for basis in self.bases]

    def commutes_on_wire(self, wire: int, other: "InteractionBlock") -> bool:
        """Return True if this block and `other` have parallel axes on `wire`."""
        axis = self.axes[self.wires.index(wire)]
        other_axis = other.axes[other.wires.index(wire)]
        # A small angle determines its axis imprecisely, but scales down the commutator equally.
        angle_product = self.angles[2] * other.angles[2]
        tolerance = 0.0
        if isinstance(angle_product, float) and angle_product:
            tolerance = _FLOAT_TOLERANCE_RADIANS / abs(angle_product)
        return are_parallel(axis, other_axis, tolerance)

    def to_matrix(self, wire_order: tuple[int, ...]) -> Matrix:
        """Return the 4x4 unitary, with `wire_order[0]` as the most significant bit."""
        first, second = (
            to_array_2x2(_project_to_su2(self.bases[self.wires.index(wire)])) for wire in wire_order
        )
        basis = (first[:, None, :, None] * second[None, :, None, :]).reshape(4, 4)  # Kronecker
        product = basis
        for angle, pauli_pair in zip(map(require_numeric, self.angles), _PAULI_PAIRS, strict=True):
            if angle:
                cosine = math.cos(angle / 2)
                sine = math.sin(angle / 2)
                product = cosine * product - 1j * sine * (product @ pauli_pair)
        return np.asarray(product @ basis.conj().T)


class BlockConsolidator:
    """Takes gates in order, and represents them as blocks followed by one frame on each qubit.

    Blocks act on virtual qubits, and a frame is the product of a qubit's deferred single-qubit
    gates. Wire w ends on `qubit_by_wire[w]`. With `elide_swaps`, a block whose mirror needs fewer
    CZ gates is replaced by it, and its two wires exchange qubits.
    """

    def __init__(self, n_wires: int, lookback: int, *, elide_swaps: bool) -> None:
        """A new block can merge with one of the last `lookback` blocks on its qubits."""
        self._lookback = lookback
        self._elide_swaps = elide_swaps
        self.qubit_by_wire = list(range(n_wires))
        self._wire_by_qubit = list(range(n_wires))
        self.frames = [IDENTITY] * n_wires  # by qubit
        self._blocks: dict[int, InteractionBlock] = {}  # by position
        self._positions_by_qubit: list[list[int]] = [[] for _ in range(n_wires)]
        self._next_position = 0
        self._snapped_radians = 0.0

    @property
    def blocks(self) -> list[InteractionBlock]:
        """The blocks, in circuit order."""
        return list(self._blocks.values())

    def apply_matrix(self, wire: int, matrix: Matrix2x2) -> None:
        """Append a single-qubit gate, by multiplying it into the frame of `wire`."""
        qubit = self.qubit_by_wire[wire]
        self.frames[qubit] = multiply_2x2(matrix, self.frames[qubit])

    def add_op(self, op: Op) -> None:
        """Append a gate of the gate table, a barrier or a delay."""
        name, wires, params = op[:3]
        gate = GATES.get(name)
        if name == BARRIER or (op.extras and get_duration(op)):
            self.add_block(InteractionBlock(wires, (IDENTITY,) * len(wires), directive=op))
        elif gate and gate.build_matrix and not op.is_symbolic:
            self.apply_matrix(wires[0], get_gate_matrix(name, *map(require_numeric, params)))
        elif gate and (gate.period or name in ("cx", "cy", "cz")):
            self._add_rotation(name, wires, params[0] if params else PI)
        else:
            for decomposed_op in decompose_once(op) or ():
                self.add_op(decomposed_op)

    def _add_rotation(self, name: str, wires: tuple[int, ...], angle: Angle) -> None:
        """Append a rotation. A controlled one is local rotations and a two-qubit rotation."""
        if not isinstance(angle, Symbolic):
            angle = 2 * math.atan2(math.sin(angle / 2), math.cos(angle / 2))
        bases = tuple(_BASIS_BY_AXIS[letter] for letter in GATES[name].axes)
        if name.startswith("c"):
            rotated_operands = (1,) if name.startswith("cr") else (0, 1)
            for k in rotated_operands:
                self.add_block(InteractionBlock((wires[k],), (bases[k],), (0.0, 0.0, angle * 0.5)))
            angle = angle * -0.5
        self.add_block(InteractionBlock(wires, bases, (0.0, 0.0, angle)))

    def add_block(self, block: InteractionBlock) -> None:
        """Append `block`, whose `wires` are circuit wires and not virtual qubits."""
        qubits = tuple(self.qubit_by_wire[wire] for wire in block.wires)
        z = block.angles[2]
        if block.directive:
            bases = tuple(
                multiply_2x2(basis, self.frames[qubit])
                for qubit, basis in zip(qubits, block.bases, strict=True)
            )
            self._append_block(InteractionBlock(qubits, bases, block.angles, block.directive))
            for qubit in qubits:
                self.frames[qubit] = IDENTITY
        elif len(qubits) == 1 and not isinstance(z, Symbolic):
            (basis,) = block.bases
            rotation = multiply_2x2(get_gate_matrix("rz", z), compute_adjoint(basis))
            self.apply_matrix(block.wires[0], multiply_2x2(basis, rotation))
        else:
            bases = tuple(
                _project_to_su2(multiply_2x2(compute_adjoint(self.frames[qubit]), basis))
                for qubit, basis in zip(qubits, block.bases, strict=True)
            )
            self._merge_or_append(InteractionBlock(qubits, bases, block.angles))

    def _append_block(self, block: InteractionBlock) -> int:
        """Store `block` unchanged, and return its position."""
        position = self._next_position
        self._blocks[position] = block
        for qubit in block.wires:
            self._positions_by_qubit[qubit].append(position)
        self._next_position += 1
        return position

    def _find_merge_target(self, block: InteractionBlock) -> int | None:
        """Return the position of a numeric block on the same qubits that `block` commutes to."""
        targets = set()
        for qubit in block.wires:
            for position in self._positions_by_qubit[qubit][: -self._lookback - 1 : -1]:
                earlier = self._blocks[position]
                if earlier.is_two_qubit and sorted(earlier.wires) == sorted(block.wires):
                    targets.add(None if isinstance(earlier.angles[2], Symbolic) else position)
                    break
                if not block.commutes_on_wire(qubit, earlier):
                    return None
            else:
                return None
        return targets.pop()

    def _merge_or_append(self, block: InteractionBlock) -> None:
        if isinstance(block.angles[2], Symbolic):
            self._append_block(block)
            return
        position = self._find_merge_target(block)
        if position is None:
            position = self._append_block(block)
            self._canonicalize_block(position, block.angles, block.bases, block.bases)
            return
        from qiskit.synthesis import TwoQubitWeylDecomposition

        earlier = self._blocks[position]
        product = block.to_matrix(earlier.wires) @ earlier.to_matrix(earlier.wires)
        weyl = TwoQubitWeylDecomposition(product, fidelity=None)
        bases = [compute_adjoint(tuple(gate.ravel().tolist())) for gate in (weyl.K2l, weyl.K2r)]
        output_gates = [tuple(gate.ravel().tolist()) for gate in (weyl.K1l, weyl.K1r)]
        angles = (-2 * weyl.a, -2 * weyl.b, -2 * weyl.c)
        self._canonicalize_block(position, angles, bases, output_gates)

    def _round_angle(self, angle: Angle) -> float:
        """Snap `angle` to the nearest multiple of π/2, if the tolerance and budget allow it."""
        radians = require_numeric(angle)
        nearest_multiple = round(radians / (PI / 2)) * (PI / 2)
        error = abs(radians - nearest_multiple)
        is_within_budget = self._snapped_radians + error < _SNAP_BUDGET_RADIANS
        tolerance = _SNAP_TOLERANCE_RADIANS if is_within_budget else _FLOAT_TOLERANCE_RADIANS
        if error > tolerance:
            return radians
        self._snapped_radians += error
        return nearest_multiple

    def _canonicalize_block(
        self,
        position: int,
        angles: InteractionAngles,
        bases: Sequence[Matrix2x2],
        output_gates: Sequence[Matrix2x2],
    ) -> None:
        """Store output_gates · interaction · bases† at `position`, deferring its local part."""
        qubits = self._blocks[position].wires
        x, y, z = map(self._round_angle, angles)
        angles = (x, y, z)
        if self._elide_swaps:
            mirrored_angles = compute_mirror_angles(angles)
            if count_interaction_cz_gates(mirrored_angles) < count_interaction_cz_gates(angles):
                angles = mirrored_angles
                output_gates = output_gates[::-1]
                self._defer_swap(position, *qubits)
        remainders = []
        for angle, pauli in zip(angles, _PAULIS, strict=True):
            remainder, parity = reduce_modulo_pi(angle)
            remainders.append(remainder)
            if parity:
                output_gates = [multiply_2x2(gate, pauli) for gate in output_gates]
        for qubit, basis, gate in zip(qubits, bases, output_gates, strict=True):
            if gate is not basis:
                self._defer_gate(position, qubit, multiply_2x2(gate, compute_adjoint(basis)))
        if not any(remainders):
            del self._blocks[position]
            for qubit in qubits:
                del self._positions_by_qubit[qubit][self._find_successor_index(position, qubit) - 1]
            return
        while remainders.count(0) == 2 and not remainders[2]:  # a single nonzero term becomes rzz
            remainders = [*remainders[1:], remainders[0]]
            bases = [multiply_2x2(basis, AXIS_CYCLE) for basis in bases]
        angles = (remainders[0], remainders[1], remainders[2])
        self._blocks[position] = InteractionBlock(qubits, tuple(bases), angles)

    def _find_successor_index(self, position: int, qubit: int) -> int:
        """Return the index after `position` in the position list of `qubit`."""
        return self._positions_by_qubit[qubit].index(position, -_MAX_LOOKBACK_BLOCKS - 1) + 1

    def _defer_gate(self, position: int, qubit: int, gate: Matrix2x2) -> None:
        """Move `gate` from directly after the block at `position` into the frame of `qubit`."""
        start = self._find_successor_index(position, qubit)
        for later_position in self._positions_by_qubit[qubit][start:]:
            block = self._blocks[later_position]
            bases = (
                multiply_2x2(compute_adjoint(gate), basis) if block_qubit == qubit else basis
                for block_qubit, basis in zip(block.wires, block.bases, strict=True)
            )
            self._blocks[later_position] = block._replace(bases=tuple(bases))
        self.frames[qubit] = multiply_2x2(self.frames[qubit], gate)

    def _defer_swap(self, position: int, a: int, b: int) -> None:
        """Move a swap of qubits `a` and `b` from directly after `position` into `qubit_by_wire`."""
        positions_a = self._positions_by_qubit[a]
        positions_b = self._positions_by_qubit[b]
        start_a = self._find_successor_index(position, a)
        start_b = self._find_successor_index(position, b)
        positions_a[start_a:], positions_b[start_b:] = positions_b[start_b:], positions_a[start_a:]
        transposition = {a: b, b: a}
        for later_position in {*positions_a[start_a:], *positions_b[start_b:]}:
            block = self._blocks[later_position]
            qubits = tuple(transposition.get(qubit, qubit) for qubit in block.wires)
            self._blocks[later_position] = block._replace(wires=qubits)
        self.frames[a], self.frames[b] = self.frames[b], self.frames[a]
        wire_by_qubit = self._wire_by_qubit
        wire_by_qubit[a], wire_by_qubit[b] = wire_by_qubit[b], wire_by_qubit[a]
        self.qubit_by_wire[wire_by_qubit[a]] = a
        self.qubit_by_wire[wire_by_qubit[b]] = b

    def merge_commuting_blocks(self, context: ExecutionContext) -> "BlockConsolidator":
        """Return an equivalent consolidator, with blocks merged across those they commute with."""
        merged = BlockConsolidator(
            len(self.frames), _MAX_LOOKBACK_BLOCKS, elide_swaps=self._elide_swaps
        )
        merged._snapped_radians = self._snapped_radians
        for block in context.iterate_with_checks(self.blocks):
            merged.add_block(block)
        for qubit, frame in enumerate(self.frames):
            merged.apply_matrix(qubit, frame)
        merged.qubit_by_wire = [merged.qubit_by_wire[qubit] for qubit in self.qubit_by_wire]
        merged._wire_by_qubit = np.argsort(merged.qubit_by_wire).tolist()
        return merged


def consolidate_blocks(
    ops: Iterable[Op], n_wires: int, context: ExecutionContext, *, elide_swaps: bool = True
) -> BlockConsolidator:
    """Return `ops` as interaction blocks, merged until their count stops decreasing."""
    # The first round merges only adjacent gates, so that the CZ gates of a swap stay together.
    consolidated = BlockConsolidator(n_wires, lookback=1, elide_swaps=elide_swaps)
    decomposed_ops = decompose_until(ops, lambda op: op.matrix is None, context, minimize_cx=True)
    for op in context.iterate_with_checks(decomposed_ops):
        consolidated.add_op(op)
    for _ in range(_MAX_MERGE_ROUNDS):
        block_count = len(consolidated.blocks)
        consolidated = consolidated.merge_commuting_blocks(context)
        if len(consolidated.blocks) == block_count:
            break
    return consolidated
