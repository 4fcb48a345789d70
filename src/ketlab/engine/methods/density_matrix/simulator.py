"""Simulate a density matrix as a state vector with twice the bits, on the same kernels.

The vector holds the coefficients c(x, z) of ρ = Σ c(x, z) · X^x Z^z, so site k has two wires: 2k
for x and 2k + 1 for z. In this basis a Clifford gate is a permutation with phases, a Pauli channel
is a scaling, and a rotation is one real rotation.
"""

import cmath
import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ketlab.circuit.gates import (
    PI,
    Matrix2x2,
    compute_euler_angles,
    create_op,
    get_gate_matrix,
    multiply_2x2,
)
from ketlab.circuit.light_cone import compact_wires
from ketlab.circuit.model import Op
from ketlab.circuit.rewrite import decompose_once, decompose_until
from ketlab.engine.cost_model import count_unscheduled_sweeps
from ketlab.engine.dense.lowering import MAX_BITS, RotationProgram, StateTooLargeError
from ketlab.engine.gpu.capacity import get_max_state_bytes
from ketlab.engine.methods.dense_simulator import DenseSimulator
from ketlab.engine.noise.channels import get_channel_strength
from ketlab.engine.noise.models import AMPLITUDE_DAMPING, DEPOLARIZING
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import Readout
from ketlab.engine.outputs import compute_outputs, estimate_output_bytes
from ketlab.engine.passes.defer_measurements import defer_measurements
from ketlab.engine.passes.to_stim import count_quarter_turns
from ketlab.engine.simulator import (
    SimulatorResult,
    UnsupportedTaskError,
    describe_entropy_risk,
)
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext, format_bytes

_TOLERANCE_RADIANS = 1e-14
_MAX_CHANNEL_WIRES = 5
# A plan over the memory limit is completed, to report its figures, only up to this length.
_MAX_OVER_LIMIT_ROTATIONS = 20_000


class _PauliBasisLowering:
    """Lowers ops on sites to a RotationProgram on their Pauli coefficients.

    One-wire gates and one-wire depolarizing commute, so both stay pending until a site is flushed.
    """

    def __init__(self, site_count: int) -> None:
        self.program = RotationProgram(2 * site_count)
        self._site_count = site_count
        self._pending_gates: dict[int, Matrix2x2] = {}
        self._pending_attenuations: dict[int, float] = {}
        for site in range(site_count):  # |0⟩⟨0| = (I + Z) / 2
            self._emit_gate("h", 2 * site + 1)

    def _emit_gate(self, name: str, *wires: int, angle: float | None = None) -> None:
        self.program.append_op(create_op(name, *wires, angle=angle))

    def append_op(self, op: Op) -> None:
        """Lower a named gate or a standard channel."""
        name, sites = op[:2]
        if op.kraus is not None:
            self._apply_channel(name, sites, get_channel_strength(op))
        elif len(sites) == 1:
            matrix = get_gate_matrix(name, *op.params)  # type: ignore[arg-type]
            pending_gate = self._pending_gates.get(sites[0])
            if pending_gate is not None:
                matrix = multiply_2x2(matrix, pending_gate)
            self._pending_gates[sites[0]] = matrix
        elif name == "cx":
            self._apply_cx(*sites)
        elif name == "cz":
            self._apply_cz(*sites)
        else:
            for gate in decompose_once(op) or ():
                self.append_op(gate)

    def finalize_program(self) -> None:
        """Flush every site, and give every wire the flip mask that the readout requires."""
        for site in range(self._site_count):
            self._flush_site(site)
        self.program.flush_pending_gates()
        for wire in range(2 * self._site_count):
            self.program.get_flip_mask(wire)

    def _apply_cx(self, control: int, target: int) -> None:
        self._flush_site(control, keep_phase=True)
        self._flush_site(target)
        self._emit_gate("cx", 2 * control, 2 * target)
        self._emit_gate("cx", 2 * target + 1, 2 * control + 1)

    def _apply_cz(self, site_a: int, site_b: int) -> None:
        for site in (site_a, site_b):
            self._flush_site(site, keep_phase=True)
        self._emit_gate("cx", 2 * site_a, 2 * site_b + 1)
        self._emit_gate("cx", 2 * site_b, 2 * site_a + 1)
        self._emit_gate("cz", 2 * site_a, 2 * site_b)

    def _flush_site(self, site: int, *, keep_phase: bool = False) -> None:
        """Emit the pending gate and attenuation. `keep_phase` leaves the last rz pending."""
        if (matrix := self._pending_gates.pop(site, None)) is not None:
            _, phi, theta, lam = compute_euler_angles(matrix)
            if theta < _TOLERANCE_RADIANS:
                phi += lam
            else:
                self._apply_rz(site, lam)
                self._apply_ry(site, theta)
            if keep_phase:
                self._pending_gates[site] = get_gate_matrix("rz", phi)
            else:
                self._apply_rz(site, phi)
        if site in self._pending_attenuations:
            self._scale_coefficients((2 * site, 2 * site + 1), self._pending_attenuations.pop(site))

    def _apply_rz(self, site: int, angle: float) -> None:
        x_wire = 2 * site
        z_wire = x_wire + 1
        quarter_turns = count_quarter_turns(angle, _TOLERANCE_RADIANS)
        if quarter_turns is None:
            self._emit_gate("s", z_wire)
            self.program.rotate_conditionally(x_wire, 1, z_wire, -2 * angle)
            self._emit_gate("sdg", z_wire)
        elif quarter_turns:
            self._emit_gate("phase", x_wire, angle=quarter_turns * PI / 2)
            if quarter_turns % 2:
                self._emit_gate("cx", x_wire, z_wire)

    def _apply_ry(self, site: int, angle: float) -> None:
        x_wire = 2 * site
        z_wire = x_wire + 1
        quarter_turns = count_quarter_turns(angle, _TOLERANCE_RADIANS)
        if quarter_turns is None:
            self._emit_gate("cx", x_wire, z_wire)
            self.program.rotate_conditionally(z_wire, 1, x_wire, 2 * angle)
            self._emit_gate("cx", x_wire, z_wire)
            return
        for _ in range(quarter_turns):  # ry(π/2) = H · Z
            self._emit_gate("z", x_wire)
            self._emit_gate("cz", x_wire, z_wire)
            self._emit_gate("swap", x_wire, z_wire)

    def _apply_channel(self, name: str, sites: tuple[int, ...], strength: float) -> None:
        first_site = sites[0]
        if name == DEPOLARIZING:
            factor = 1 - strength / (1 - 0.25 ** len(sites))
            if len(sites) == 1:
                pending_factor = self._pending_attenuations.get(first_site, 1.0)
                self._pending_attenuations[first_site] = pending_factor * factor
            else:
                wires = tuple(2 * site + offset for site in sites for offset in (0, 1))
                self._scale_coefficients(wires, factor)
            return
        x_wire = 2 * first_site
        z_wire = x_wire + 1
        self._flush_site(first_site, keep_phase=name != "bit_flip")
        if name == AMPLITUDE_DAMPING:
            self._apply_damping(x_wire, z_wire, strength)
        else:
            self._scale_coefficients((z_wire if name == "bit_flip" else x_wire,), 1 - 2 * strength)

    def _scale_coefficients(self, wires: tuple[int, ...], factor: float) -> None:
        """Multiply by `factor` the coefficients in which any of `wires` is 1."""
        # For those, exactly half of the subsets of `wires` have odd parity.
        root = complex(factor) ** (0.5 ** (len(wires) - 1))
        for subset_size in range(1, len(wires) + 1):
            for subset in combinations(wires, subset_size):
                self.program.scale_odd_parity(subset, abs(root), cmath.phase(root))

    def _apply_damping(self, x_wire: int, z_wire: int, gamma: float) -> None:
        """Attenuate X and Y, and mix I and Z by an SVD: a scaling between two rotations."""
        left, (gain, _), right = np.linalg.svd(np.array([[1, 0], [gamma, 1 - gamma]]))
        # Both factors are rotations, or both are reflections, which give the same two angles.
        right_angle = -2 * math.atan2(right[0, 1], right[0, 0])
        left_angle = 2 * math.atan2(left[1, 0], left[0, 0])
        self.program.rotate_conditionally(x_wire, 0, z_wire, right_angle)
        for wires in ((z_wire,), (x_wire, z_wire)):
            self.program.scale_odd_parity(wires, math.sqrt(1 - gamma) / gain)
        self.program.scale_all(gain)
        self.program.rotate_conditionally(x_wire, 0, z_wire, left_angle)


class DensityMatrixSimulator(DenseSimulator):
    """Exact simulation of a mixed state on the dense kernels."""

    mode = "density_matrix"
    reason = "the state is mixed, and its density matrix fits in memory"

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        task = defer_measurements(task, context, reset_by_damping=True)
        super().__init__(task, options, context)
        ops, self._site_by_wire = compact_wires(task.ops, context)
        self.description = f"A density matrix on {len(self._site_by_wire)} wires"
        self._program = self._lower_ops(ops, context)
        n_bits = self._program.count_active_bits()
        output_bytes = estimate_output_bytes(task.outputs, n_bits, context.settings)
        for output in task.outputs:
            if not output.paulis:
                site_count = sum(wire in self._site_by_wire for wire in output.wires)
                readout_bits = 2 * site_count if output.readout is Readout.ENTROPY else site_count
                output_bytes += 64 << readout_bits
        self._plan_memory(n_bits, output_bytes, context)
        # The rotations come in pairs, which the kernels apply in one sweep.
        sweep_count = count_unscheduled_sweeps(self._program.x_masks, task.outputs) / 2
        self.predicted_seconds = self._predict_seconds(sweep_count, n_bits, context)

    def _lower_ops(self, ops: Sequence[Op], context: ExecutionContext) -> RotationProgram:
        site_count = len(self._site_by_wire)
        if 2 * site_count > MAX_BITS:
            raise StateTooLargeError(f"{self.description} exceeds any addressable memory.")
        lowering = _PauliBasisLowering(site_count)
        program = lowering.program
        max_state_bytes = get_max_state_bytes(self.options.device, context)
        named_ops = decompose_until(ops, lambda op: op.matrix is None, context)
        for op in context.iterate_with_checks(named_ops):
            if op.kraus is not None and len(op.wires) > _MAX_CHANNEL_WIRES:
                raise UnsupportedTaskError(
                    f"A noise channel may act on at most {_MAX_CHANNEL_WIRES} wires, got "
                    f"{len(op.wires)}."
                )
            lowering.append_op(op)
            state_bytes = program.get_state_bytes(self.precision)
            if len(program.x_masks) > _MAX_OVER_LIMIT_ROTATIONS and state_bytes > max_state_bytes:
                raise StateTooLargeError(
                    f"{self.description} needs at least {format_bytes(state_bytes)}, which "
                    "exceeds the memory limit."
                )
        lowering.finalize_program()
        return program

    def describe_failure_risk(self) -> str | None:
        """Return a warning if an entropy output may be too wide, or None."""
        return describe_entropy_risk(self.task, is_pure=False)

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Evolve the Pauli coefficients, and compute the outputs from them."""
        # Imported here so that numba loads on the first run.
        from ketlab.engine.methods.density_matrix.state import PauliBasisState

        with self._compute_final_state(self._program, None, context) as vector:
            state = PauliBasisState(vector, self._site_by_wire)
            values = compute_outputs(state, self.task.outputs, self.options.seed, context.settings)
            return SimulatorResult(values)
