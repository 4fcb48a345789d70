"""Noise models: the channels that follow each gate as written, and each wire's readout error."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from ketlab.circuit.angles import require_numeric
from ketlab.circuit.conditions import ALWAYS, Condition
from ketlab.circuit.device import Device, fill_missing_errors
from ketlab.circuit.gates import count_pulses, create_op, get_gate_matrix
from ketlab.circuit.model import MEASURE, RESET, Op
from ketlab.circuit.rewrite import decompose_until
from ketlab.errors import InvalidInputError, format_value
from ketlab.runtime.context import ExecutionContext

ReadoutError: TypeAlias = tuple[float, float]
"""(p01, p10): the probabilities of reading 0 as 1, P(1|0), and of reading 1 as 0, P(0|1)."""

DEPOLARIZING = "depolarizing"
AMPLITUDE_DAMPING = "amplitude_damping"
NO_READOUT_ERROR: ReadoutError = (0.0, 0.0)
_COMPILE_HINT = "Wire k runs on qubit Qk; compile_for_device_tool maps a circuit to the device."


def create_channel(
    name: str, wires: tuple[int, ...], strength: float, condition: Condition = ALWAYS
) -> Op:
    """Return one of the four standard channels, the only ones that the simulators run.

    `depolarizing` may act on several wires; `strength` is the probability of any Pauli but I.
    """
    return Op(name, wires, (float(strength),), condition=condition, kraus=())


def _is_gate(op: Op) -> bool:
    return op.kraus is None and op.name not in (MEASURE, RESET)


class NoiseModel(ABC):
    """Gate noise and readout error to add to a circuit."""

    @abstractmethod
    def attach_channels(self, ops: Sequence[Op], context: ExecutionContext) -> Iterator[Op]:
        """Yield `ops`, with each gate followed by its standard channels."""

    @abstractmethod
    def get_readout_error(self, wire: int) -> ReadoutError:
        """Return the readout error of `wire`."""

    def check_wires(self, wires: Sequence[int]) -> None:  # noqa: B027
        """Raise InvalidInputError if the model does not cover one of `wires`."""


@dataclass(frozen=True)
class UniformNoise(NoiseModel):
    """Error rates that are the same for every gate and wire."""

    depolarizing_1q: float = 0.0
    depolarizing_2q: float = 0.0
    amplitude_damping: float = 0.0
    phase_damping: float = 0.0
    readout: ReadoutError = NO_READOUT_ERROR

    def attach_channels(self, ops: Sequence[Op], context: ExecutionContext) -> Iterator[Op]:
        """Yield `ops`, with depolarizing and then per-wire damping after each gate."""
        # Phase damping is the same channel as a Z error with this probability.
        phase_flip = (1 - math.sqrt(1 - self.phase_damping)) / 2
        wire_channels = ((AMPLITUDE_DAMPING, self.amplitude_damping), ("phase_flip", phase_flip))
        for op in context.iterate_with_checks(ops):
            yield op
            if not _is_gate(op):
                continue
            probability = self.depolarizing_1q if len(op.wires) == 1 else self.depolarizing_2q
            if probability:
                yield create_channel(DEPOLARIZING, op.wires, probability, op.condition)
            for wire in op.wires:
                for name, strength in wire_channels:
                    if strength:
                        yield create_channel(name, (wire,), strength, op.condition)

    def get_readout_error(self, wire: int) -> ReadoutError:
        """Return `readout`, for any wire."""
        return self.readout


@dataclass(frozen=True)
class DeviceNoise(NoiseModel):
    """A device's calibration. Each benchmarked error is used as a Pauli error probability."""

    device: Device
    has_gate_noise: bool = True
    has_readout_noise: bool = True

    @cached_property
    def _pulse_errors(self) -> dict[int, float]:
        return fill_missing_errors(self.device.gate_errors)

    @cached_property
    def _cz_errors(self) -> dict[tuple[int, int], float]:
        return fill_missing_errors(self.device.cz_errors)

    @cached_property
    def _readout_errors(self) -> dict[int, ReadoutError]:
        p01 = self._compute_flip_probabilities(0)
        p10 = self._compute_flip_probabilities(1)
        return {qubit: (p01[qubit], p10[qubit]) for qubit in p01}

    def _compute_flip_probabilities(self, prepared_value: int) -> dict[int, float]:
        fidelities = self.device.readout_fidelities
        return fill_missing_errors(
            {
                qubit: 1 - fidelities[qubit][prepared_value] if qubit in fidelities else None
                for qubit in self.device.gate_errors
            }
        )

    def check_wires(self, wires: Sequence[int]) -> None:
        """Raise InvalidInputError if a wire's qubit is disabled or absent."""
        for wire in wires:
            if wire not in self.device.gate_errors:
                status = "is disabled" if wire in self.device.disabled_qubits else "is not"
                raise InvalidInputError(f"Q{wire} {status} on this device. {_COMPILE_HINT}")

    def _decompose_to_native(self, op: Op, context: ExecutionContext) -> Iterator[Op]:
        def is_native(gate: Op) -> bool:
            return gate.matrix is None and (len(gate.wires) == 1 or gate.name == "cz")

        # A matrix gate gets the gates that its QCIS export has, since each one adds noise.
        unconditional_op = op._replace(condition=ALWAYS)
        for gate in decompose_until([unconditional_op], is_native, context, minimize_cx=True):
            if gate.name == "cx":
                hadamard = create_op("h", gate.wires[1])
                yield from (hadamard, create_op("cz", *gate.wires), hadamard)
            else:
                yield gate

    def _get_gate_errors(self, source_op: Op, native_op: Op) -> list[float]:
        """Return the error probability of each pulse, or of the CZ, in `native_op`."""
        if native_op.name != "cz":
            matrix = get_gate_matrix(native_op.name, *map(require_numeric, native_op.params))
            return [self._pulse_errors[native_op.wires[0]]] * count_pulses(matrix)
        low, high = sorted(native_op.wires)
        if (low, high) not in self._cz_errors:
            raise InvalidInputError(
                f"{format_value(source_op.name)} requires a working coupler between Q{low} and "
                f"Q{high}, and this device has none. {_COMPILE_HINT}"
            )
        return [self._cz_errors[low, high]]

    def attach_channels(self, ops: Sequence[Op], context: ExecutionContext) -> Iterator[Op]:
        """Yield `ops` as native gates, with a depolarizing channel for each pulse and CZ."""
        for op in context.iterate_with_checks(ops):
            self.check_wires(op.wires)
            if not _is_gate(op):
                yield op
                continue
            for native_op in self._decompose_to_native(op, context):
                yield native_op._replace(condition=op.condition)
                for probability in self._get_gate_errors(op, native_op):
                    if probability and self.has_gate_noise:
                        yield create_channel(
                            DEPOLARIZING, native_op.wires, probability, op.condition
                        )

    def get_readout_error(self, wire: int) -> ReadoutError:
        """Return the calibrated readout error of qubit Q`wire`."""
        if not self.has_readout_noise:
            return NO_READOUT_ERROR
        return self._readout_errors.get(wire, NO_READOUT_ERROR)
