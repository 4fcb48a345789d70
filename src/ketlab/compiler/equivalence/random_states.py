"""Compare circuits on random product states.

Two inequivalent circuits agree on such a state with probability 0.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ketlab.circuit.light_cone import extract_light_cone
from ketlab.circuit.model import Circuit, Op, collect_wires
from ketlab.circuit.rewrite import invert_ops
from ketlab.engine.dense.lowering import StateTooLargeError, lower_to_rotations
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.results import Distribution
from ketlab.engine.simulate import simulate_circuit
from ketlab.errors import LimitExceededError
from ketlab.runtime.context import ExecutionContext

# One wrong sign among 2^30 amplitudes exceeds it, and so does an angle error of 0.0001 radians.
PROBABILITY_TOLERANCE = 1e-10
_EXACT_OPTIONS = SimulationOptions(mode="statevector", precision="complex128")
_UPDATES_PER_SECOND = 2e9  # of one amplitude by one rotation, on a slow machine
_LIGHT_CONE_GATES_PER_SECOND = 1e5  # the Python overhead of extracting a light cone
_MAX_MEASURED_WIRE_COUNT = 20


class SimulationBudgetError(Exception):
    """A simulation would exceed the time budget or the memory limit of the check."""


class RandomStateTester:
    """Simulates gates on random product states, for about `budget_seconds` in total.

    Wires from `data_wire_count` up are ancillas, and start in |0⟩.
    """

    def __init__(
        self,
        data_wire_count: int,
        n_wires: int,
        rng: np.random.Generator,
        budget_seconds: float,
        context: ExecutionContext,
    ) -> None:
        self._data_wire_count = data_wire_count
        self._n_wires = n_wires
        self._rng = rng
        self._context = context
        self._remaining_updates = budget_seconds * _UPDATES_PER_SECOND

    def _sample_preparations(self, wires: Collection[int]) -> Iterator[list[Op]]:
        """Yield the gates that prepare each of two random product states on the data `wires`.

        The first is near the equator of the Bloch sphere, so that every bitstring has a significant
        amplitude. The second is uniform on the sphere.
        """
        data_wires = [wire for wire in sorted(wires) if wire < self._data_wire_count]
        for max_abs_z in (0.3, 1.0):
            preparation = []
            for wire in data_wires:
                height, azimuth = self._rng.uniform(-1, 1, 2).tolist()
                theta = round(math.acos(max_abs_z * height), 3)
                phi = round(math.pi * azimuth, 3)
                preparation.append(Op("u3", (wire,), (theta, phi, 0.0)))
            yield preparation

    def _simulate_ops(self, ops: Sequence[Op], output: OutputRequest) -> Any:
        """Return the value of `output`, and deduct the simulation's cost from the budget."""
        try:
            program = lower_to_rotations(ops, self._n_wires, self._context)
            update_count = (len(program.x_masks) + 100) << program.n_bits
            required_bytes = 2 * program.get_state_bytes("complex128")
            self._context.require_memory(required_bytes, "The equivalence check")
        except (StateTooLargeError, LimitExceededError) as error:
            self._context.check_deadline()
            raise SimulationBudgetError from error
        if update_count > self._remaining_updates:
            raise SimulationBudgetError
        self._remaining_updates -= update_count
        circuit = Circuit(self._n_wires, tuple(ops))
        return simulate_circuit(circuit, _EXACT_OPTIONS, [output], self._context).values[0]

    def _find_witness_on_wires(
        self, gates: Sequence[Op], wires: Sequence[int]
    ) -> dict[str, Any] | None:
        output = OutputRequest("expectation_z", tuple(wires))
        for preparation in self._sample_preparations(collect_wires(gates)):
            ops = [*preparation, *gates, *invert_ops(preparation)]
            flip_probabilities = (1 - self._simulate_ops(ops, output)) / 2
            if flip_probabilities.max() > PROBABILITY_TOLERANCE:
                wire = wires[int(flip_probabilities.argmax())]
                return {
                    "start": "; ".join(f"u3{op.params} q[{op.wires[0]}]" for op in preparation),
                    "wire": wire if wire < self._data_wire_count else "an ancilla",
                    "chance": float(f"{flip_probabilities.max():.6g}"),
                }
        return None

    def find_witness(self, gates: Sequence[Op]) -> dict[str, Any] | None:
        """Return a witness that `gates` are not the identity, or None if they are.

        If the whole circuit is too wide, the light cone of each wire is simulated instead. Raises
        SimulationBudgetError if no witness is found and some wire could not be tested.
        """
        wires = sorted(collect_wires(gates))
        try:
            return self._find_witness_on_wires(gates, wires) if wires else None
        except SimulationBudgetError:
            is_complete = True
        overhead_updates = len(gates) * _UPDATES_PER_SECOND / _LIGHT_CONE_GATES_PER_SECOND
        for wire in wires:
            self._remaining_updates -= overhead_updates
            if self._remaining_updates < 0:
                raise SimulationBudgetError
            try:
                light_cone = extract_light_cone(gates, [wire])
                if witness := self._find_witness_on_wires(light_cone, [wire]):
                    return witness
            except SimulationBudgetError:
                is_complete = False
        if not is_complete:
            raise SimulationBudgetError
        return None

    def compare_distributions(
        self, first_ops: Sequence[Op], second_ops: Sequence[Op], wires: Sequence[int]
    ) -> bool | None:
        """Return whether measuring `wires` gives equal distributions, or None if over budget."""
        output = OutputRequest("probabilities", tuple(wires))
        if len(wires) > _MAX_MEASURED_WIRE_COUNT:
            return None
        if (1 << len(wires)) > self._context.settings.max_values:
            return None
        try:
            for preparation in self._sample_preparations(collect_wires([*first_ops, *second_ops])):
                first: Distribution = self._simulate_ops([*preparation, *first_ops], output)
                second: Distribution = self._simulate_ops([*preparation, *second_ops], output)
                magnitude_differences = first.to_dense() ** 0.5 - second.to_dense() ** 0.5
                if (magnitude_differences**2).sum() > PROBABILITY_TOLERANCE:
                    return False
        except SimulationBudgetError:
            return None
        return True
