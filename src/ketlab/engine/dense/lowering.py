"""Lower gates to the operations that the kernels apply: real rotations and phases.

X, CX and SWAP only relabel basis states, so they are never run. They update a frame that records
which parity of the stored index each wire holds. Every other gate becomes items exp(-iθP/2) for
Paulis P(x, z) on the stored index, where

    (P ψ)[i] = (-i)^parity(x & z) · (-1)^parity(i & z) · ψ[i ^ x].

With x = 0 the item is a phase. Otherwise parity(x & z) = 1 and it is a real rotation. The stored
index gains a bit only when a rotation leaves the subspace reached so far.

Noise requires one more kind of item, a scaling. It multiplies by its weight where parity(i & z) is
odd. If the weight's sign bit is set, it multiplies by |weight| where the parity is even instead.
"""

import cmath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ketlab.circuit.angles import Angle, Symbolic
from ketlab.circuit.gates import PI, Matrix2x2, compute_euler_angles, get_gate_matrix, multiply_2x2
from ketlab.circuit.model import Op
from ketlab.circuit.pauli import Pauli
from ketlab.circuit.rewrite import decompose_once, decompose_until
from ketlab.engine.cost_model import AMPLITUDE_UPDATES_PER_SECOND
from ketlab.engine.options import AMPLITUDE_BYTES
from ketlab.errors import LimitExceededError
from ketlab.runtime.context import ExecutionContext

MAX_BITS = 60
# Set in a wire's z mask if the wire holds the complement of its parity.
FLIPPED_BIT = 1 << 62
# In a wire's x mask, the bits from this position up are directions that have no stored bit yet.
_UNALLOCATED_SHIFT = 64
_ZERO_TOLERANCE = 4e-15
_S_MATRIX = get_gate_matrix("s")
_SDG_MATRIX = get_gate_matrix("sdg")


@dataclass
class ParityFrame:
    """Maps stored indices to wires: wire w holds parity(index & z[w]), and x[w] flips only w."""

    x: list[int]
    z: list[int]

    @classmethod
    def create_zero_state(cls, n_wires: int) -> "ParityFrame":
        """Return the frame of |0…0⟩, which requires no stored bit."""
        return cls([1 << (_UNALLOCATED_SHIFT + wire) for wire in range(n_wires)], [0] * n_wires)

    def map_pauli(self, pauli: Pauli, n_bits: int) -> tuple[int, int, int]:
        """Return (x, z, sign) on the stored index for a Pauli on wires.

        The result is (0, 0, 0) if the Pauli maps the state outside its `n_bits` stored bits.
        """
        x = z = y_count = 0
        x_masks = self.x
        z_masks = self.z
        for wire, letter in pauli:
            if letter == "Z":
                z ^= z_masks[wire]
            else:
                x ^= x_masks[wire]
                if letter == "Y":
                    z ^= z_masks[wire]
                    y_count += 1
        if x >> n_bits:
            return 0, 0, 0
        # Each pair of Y factors contributes (-i)² = -1.
        is_negative = bool(z & FLIPPED_BIT) ^ ((y_count >> 1) & 1)
        return x, z & ((1 << n_bits) - 1), -1 if is_negative else 1


class StateTooLargeError(LimitExceededError):
    """The state exceeds the size that any machine's memory could hold."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        """Keep `reason` apart, for a caller that has a better remedy."""
        super().__init__(f"{reason} {remedy}" if remedy else reason)
        self.reason = reason


class RotationProgram:
    """A circuit lowered to items P(x_masks[k], z_masks[k]), and the frame of its final state.

    The angle of item k is `weights[k]`, multiplied by `symbolic_angles[k]` if that exists.
    """

    def __init__(self, n_wires: int) -> None:
        self.frame = ParityFrame.create_zero_state(n_wires)
        self.n_bits = 0
        self.x_masks: list[int] = []
        self.z_masks: list[int] = []
        self.weights: list[float] = []
        self.symbolic_angles: dict[int, Symbolic] = {}
        self.scaling_indices: set[int] = set()
        self.global_phase: complex = 1
        self._pending_gates: dict[int, Matrix2x2] = {}
        self._last_ising_wires: tuple[int, ...] = ()

    def append_op(self, op: Op) -> None:
        """Lower a named gate. Call `flush_pending_gates` after the last one."""
        name, wires, params = op[:3]
        if name == "cx":
            self._apply_cx(*wires)
        elif len(wires) == 1 and not (params and op.is_symbolic):
            self._merge_pending_gate(wires[0], get_gate_matrix(name, *params))  # type: ignore[arg-type]
        elif name == "ry":
            self._flush_pending_gate(wires[0])
            self._emit_rotation(wires[0], params[0])
        elif name in ("rz", "rzz"):
            self._emit_phase(self._get_parity_mask(wires), params[0])
        elif name in ("phase", "cphase", "cz"):
            self._emit_controlled_phase(wires, params[0] if params else PI)
        elif name == "ccx":
            self._apply_ccx(*wires)
        elif name in ("rxx", "ryy"):
            self._apply_ising_gate(name, wires[0], wires[1], params[0])
        elif name == "swap":
            self._apply_swap(*wires)
        else:
            for sub_op in decompose_once(op) or ():
                self.append_op(sub_op)

    def rotate_conditionally(self, control: int, value: int, target: int, angle: float) -> None:
        """Apply ry(`angle`) to `target` where the wire `control` equals `value`, 0 or 1."""
        self._flush_pending_gate(target)
        projector = [(0, 0.5), (self._get_parity_mask((control,)), 0.5 - value)]
        self._emit_rotation(target, angle, projector)

    def scale_odd_parity(self, wires: Iterable[int], factor: float, phase: float = 0.0) -> None:
        """Multiply by factor · exp(i · phase) where an odd number of `wires` are 1."""
        z = self._get_parity_mask(wires)
        self._emit_scaling(z, factor)
        self._emit_phase(z, phase)

    def scale_all(self, factor: float) -> None:
        """Multiply every amplitude by `factor`."""
        self._emit_scaling(FLIPPED_BIT, factor)

    def get_flip_mask(self, wire: int) -> int:
        """Return the stored bits that flip `wire`, allocating a new bit if necessary."""
        if self.frame.x[wire] >> _UNALLOCATED_SHIFT:
            self._allocate_bit(wire)
        return self.frame.x[wire]

    def count_active_bits(self) -> int:
        """Return the number of bits that rotations use. `get_flip_mask` may have allocated more."""
        return max(self.x_masks, default=0).bit_length()

    def get_state_bytes(self, precision: str, n_bits: int | None = None) -> int:
        """Return the size of a state of `n_bits` stored bits, by default this program's."""
        return AMPLITUDE_BYTES[precision] << (self.n_bits if n_bits is None else n_bits)

    def estimate_seconds(self, extra_sweep_count: int) -> float:
        """Return the rough duration of the items plus `extra_sweep_count` sweeps of the state."""
        sweep_count = len(self.x_masks) + extra_sweep_count
        return (sweep_count << self.n_bits) / AMPLITUDE_UPDATES_PER_SECOND

    def flush_pending_gates(self) -> None:
        """Emit the items of all pending one-wire gates."""
        for wire in sorted(self._pending_gates):
            self._flush_pending_gate(wire)

    def _merge_pending_gate(self, wire: int, matrix: Matrix2x2) -> None:
        """Multiply `matrix` into the gate that is deferred until another gate uses `wire`."""
        pending = self._pending_gates.get(wire)
        self._pending_gates[wire] = matrix if pending is None else multiply_2x2(matrix, pending)

    def _flush_pending_gate(self, wire: int, *, for_control: bool = False) -> None:
        """Emit the pending gate of `wire` as a phase, a rotation and a phase.

        With `for_control` the last phase stays pending, because it commutes with a control.
        """
        if (matrix := self._pending_gates.pop(wire, None)) is None:
            return
        # Each branch leaves the diagonal gate diag(m00, m11) to be applied.
        m00, m01, m10, m11 = matrix
        if abs(m00) < _ZERO_TOLERANCE:  # X, then a diagonal gate
            self.frame.z[wire] ^= FLIPPED_BIT
            m00 = m01
            m11 = m10
        elif abs(m01) >= _ZERO_TOLERANCE:
            global_angle, last_angle, theta, first_angle = compute_euler_angles(matrix)
            # Move multiples of π to the last phase. Each one negates the rotation's angle.
            pi_multiple = round(first_angle / PI)
            self._emit_phase(self.frame.z[wire], first_angle - pi_multiple * PI)
            self._emit_rotation(wire, -theta if pi_multiple % 2 else theta)
            last_angle += pi_multiple * PI
            m00 = cmath.rect(1, global_angle - last_angle / 2)
            m11 = cmath.rect(1, global_angle + last_angle / 2)
        if for_control:
            self._pending_gates[wire] = (m00, 0, 0, m11)
        else:
            relative_phase = cmath.phase(m11 / m00)
            self.global_phase *= cmath.rect(1, cmath.phase(m00) + relative_phase / 2)
            self._emit_phase(self.frame.z[wire], relative_phase)

    def _get_parity_mask(self, wires: Iterable[int]) -> int:
        """Return the z mask of the parity of `wires`, after flushing their non-diagonal gates."""
        mask = 0
        for wire in wires:
            self._flush_pending_gate(wire, for_control=True)
            mask ^= self.frame.z[wire]
        return mask

    def _emit_item(self, x: int, z: int, angle: Angle, weight: float) -> None:
        """Append exp(-i · weight · angle · P(x, z) / 2), unless it is only a global phase."""
        if z & FLIPPED_BIT:
            z ^= FLIPPED_BIT
            weight = -weight
        if isinstance(angle, Symbolic):
            if not z:
                return
            self.symbolic_angles[len(self.x_masks)] = angle
        else:
            weight *= angle
            if not z:
                self.global_phase *= cmath.rect(1, -weight / 2)
            if not z or abs(weight) < _ZERO_TOLERANCE:
                return
        self.x_masks.append(x)
        self.z_masks.append(z)
        self.weights.append(weight)

    def _emit_phase(self, z: int, angle: Angle) -> None:
        self._emit_item(0, z, angle, 1.0)

    def _emit_scaling(self, z: int, factor: float) -> None:
        self.scaling_indices.add(len(self.x_masks))
        self.x_masks.append(0)
        self.z_masks.append(z & ~FLIPPED_BIT)
        self.weights.append(-factor if z & FLIPPED_BIT else factor)

    def _expand_projector(self, wires: Iterable[int]) -> list[tuple[int, float]]:
        """Return Π (1 - Z_w) / 2, the projector on all `wires` being 1, as (z mask, weight)."""
        terms = [(0, 1.0)]
        for wire in wires:
            wire_mask = self._get_parity_mask((wire,))
            terms = [
                (z ^ mask, weight * factor)
                for mask, factor in ((0, 0.5), (wire_mask, -0.5))
                for z, weight in terms
            ]
        return terms

    def _emit_controlled_phase(self, wires: Sequence[int], angle: Angle) -> None:
        """Multiply by exp(i · angle) where all `wires` are 1."""
        if len(wires) != 2 or isinstance(angle, Symbolic):
            for z, weight in self._expand_projector(wires):
                self._emit_item(0, z, angle, -2 * weight)
            return
        # ab = (a + b - (a XOR b)) / 2. The two one-wire phases merge into the pending gates.
        self._emit_item(0, self._get_parity_mask(wires), angle, -0.5)
        self.global_phase *= cmath.rect(1, -angle / 4)
        half_phase_gate = (1, 0, 0, cmath.rect(1, angle / 2))
        for wire in wires:
            self._merge_pending_gate(wire, half_phase_gate)

    def _emit_rotation(
        self, wire: int, angle: Angle, parities: Iterable[tuple[int, float]] = ((0, 1.0),)
    ) -> None:
        """Apply ry to `wire`, by `angle` times the sum of `parities` of other wires.

        A parity is (z mask, weight). `wire` must have no pending gate.
        """
        x = self.get_flip_mask(wire)
        for z, weight in parities:
            self._emit_item(x, self.frame.z[wire] ^ z, angle, weight)

    def _allocate_bit(self, wire: int) -> None:
        """Add a bit to the stored index for the direction that flips `wire`."""
        if self.n_bits == MAX_BITS:
            raise StateTooLargeError(
                f"The circuit's state has more than 2^{MAX_BITS} amplitudes, which exceeds the "
                "statevector limit.",
                remedy="Use fewer wires.",
            )
        new_bit = 1 << self.n_bits
        direction = self.frame.x[wire]
        # Change the basis: `new_bit` replaces `direction`, whose top bit leaves every x mask.
        pivot_bit = 1 << (direction.bit_length() - 1)
        self.frame.x[:] = [x ^ direction ^ new_bit if x & pivot_bit else x for x in self.frame.x]
        self.frame.z[wire] |= new_bit
        self.n_bits += 1

    def _apply_cx(self, control: int, target: int) -> None:
        control_mask = self._get_parity_mask((control,))
        pending = self._pending_gates.get(target)
        # A gate that commutes with X can stay pending on the target.
        if pending and (pending[0] != pending[3] or pending[1] != pending[2]):
            self._flush_pending_gate(target)
        self.frame.z[target] ^= control_mask
        self.frame.x[control] ^= self.frame.x[target]

    def _apply_swap(self, wire_a: int, wire_b: int) -> None:
        for masks in (self.frame.x, self.frame.z):
            masks[wire_a], masks[wire_b] = masks[wire_b], masks[wire_a]
        pending_a = self._pending_gates.pop(wire_a, None)
        pending_b = self._pending_gates.pop(wire_b, None)
        if pending_a:
            self._pending_gates[wire_b] = pending_a
        if pending_b:
            self._pending_gates[wire_a] = pending_b

    def _apply_ccx(self, control_a: int, control_b: int, target: int) -> None:
        for control, other_control in ((control_a, control_b), (control_b, control_a)):
            z = self._get_parity_mask((control,))
            if z in (0, FLIPPED_BIT):  # the control is constant 0, or constant 1
                if z:
                    self._apply_cx(other_control, target)
                return
        self._flush_pending_gate(target)
        self._emit_controlled_phase((control_a, control_b, target), PI)  # X = ry(π) · Z
        self._emit_rotation(target, PI, self._expand_projector((control_a, control_b)))

    def _apply_ising_gate(self, name: str, control: int, target: int, angle: Angle) -> None:
        """Lower rxx or ryy, which are symmetric in their wires, to one rotation between two CX.

        Conjugated by CX, which only updates the frame, X⊗X is X⊗I and Y⊗Y is -X⊗Z. An S on the
        control then maps that X to Y. The control is the wire where S cancels a pending S†, or
        else a wire outside the previous gate, so that no phase prevents the rotations along a
        chain from sharing a row.
        """
        # An rx commutes with XX, but if left pending it would separate the XX from a later YY.
        for wire in (control, target):
            self._flush_pending_gate(wire, for_control=True)
        if self._pending_gates.get(control) != _SDG_MATRIX:
            cancels_on_target = self._pending_gates.get(target) == _SDG_MATRIX
            if (target if cancels_on_target else control) in self._last_ising_wires:
                control, target = target, control
        self._last_ising_wires = (control, target)
        self._apply_cx(control, target)
        if name == "ryy":
            self._flush_pending_gate(target, for_control=True)
        self._merge_pending_gate(control, _S_MATRIX)
        self._flush_pending_gate(control)
        parity = (self.frame.z[target], -1.0) if name == "ryy" else (0, 1.0)
        self._emit_rotation(control, angle, [parity])
        self._merge_pending_gate(control, _SDG_MATRIX)
        self._apply_cx(control, target)


def lower_to_rotations(
    ops: Sequence[Op], n_wires: int, context: ExecutionContext, stop_at_bit_count: int | None = None
) -> RotationProgram:
    """Lower `ops`, starting from |0…0⟩. Stop early once the state has `stop_at_bit_count` bits."""
    program = RotationProgram(n_wires)
    named_ops = decompose_until(ops, lambda op: op.matrix is None, context)
    for op in context.iterate_with_checks(named_ops):
        program.append_op(op)
        if program.n_bits == stop_at_bit_count:
            break
    program.flush_pending_gates()
    return program
