"""Parse the `noise` argument, and describe the resulting noise model in the response."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from ketlab.engine.noise.models import (
    NO_READOUT_ERROR,
    DeviceNoise,
    NoiseModel,
    UniformNoise,
)
from ketlab.errors import InvalidInputError, error_context
from ketlab.tools.framework.argument_models import ArgumentModel
from ketlab.tools.framework.argument_types import JsonObject
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import load_device


def _check_probability(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError("Input should be a probability from 0 to 1")
    return value


_Probability = Annotated[float, AfterValidator(_check_probability)]
_GateErrorRate = Annotated[_Probability, Field(description="probability after each gate.")]


class Noise(ArgumentModel):
    """The `noise` argument: uniform error rates, or a device's calibration."""

    depolarizing_1q: _GateErrorRate = 0.0
    depolarizing_2q: _GateErrorRate = 0.0
    amplitude_damping: _GateErrorRate = 0.0
    phase_damping: _GateErrorRate = 0.0
    readout: tuple[_Probability, _Probability] = Field(
        NO_READOUT_ERROR, description="p, or [P(1|0), P(0|1)]."
    )
    device: Any = Field(
        None,
        description="a device_id, in place of those, to predict a chip's result for a compiled "
        "circuit.",
    )

    @field_validator("readout", mode="before")
    @classmethod
    def _convert_to_pair(cls, value: object) -> object:
        pair = tuple(value) if isinstance(value, list) else (value, value)
        if len(pair) != 2:
            raise ValueError("Input should be a number or [P(1|0), P(0|1)]")
        return pair

    @model_validator(mode="after")
    def _reject_rates_with_device(self) -> Self:
        if self.device is not None and len(self.model_fields_set) > 1:
            raise InvalidInputError(
                "noise.device defines all error rates. Pass it alone, or omit it."
            )
        return self


NoiseArgument = Annotated[JsonObject, Field(description=Noise.describe_fields())]


def _read_device_noise(source: object, call: ToolCall) -> DeviceNoise:
    with error_context("noise"):
        device = load_device(call, source)
    error_rates = [*device.gate_errors.values(), *device.cz_errors.values()]
    if not device.readout_fidelities and all(rate is None for rate in error_rates):
        raise InvalidInputError(
            "noise.device has no calibration. Use a device_id from get_quantum_backend with "
            "include_calibration, or set depolarizing_1q, depolarizing_2q and readout."
        )
    if None in error_rates or len(device.readout_fidelities) < len(device.gate_errors):
        call.context.add_warning(
            "The calibration is incomplete. An uncalibrated gate or readout gets the worst error "
            "rate of its kind, or no error if none of that kind is calibrated."
        )
    return DeviceNoise(device)


def read_noise(raw_noise: Mapping[str, Any] | None, call: ToolCall) -> NoiseModel | None:
    """Return the noise model that `raw_noise` specifies, or None if it sets no value."""
    if not raw_noise:
        return None
    noise = Noise.parse_argument(raw_noise, "noise")
    if noise.device is not None:
        return _read_device_noise(noise.device, call)
    error_rates = noise.model_dump(exclude_unset=True)
    return UniformNoise(**error_rates) if error_rates else None


def describe_noise(noise: NoiseModel) -> str:
    """Return the conventions of `noise`, for the response's `execution.noise` field."""
    if isinstance(noise, DeviceNoise):
        gate_noise = (
            "Each π/2 pulse and CZ is followed by a Pauli error with its calibrated probability; "
            "RZ is noiseless."
        )
    else:
        gate_noise = (
            "Depolarizing p is the probability of a non-identity Pauli after each gate as written."
        )
    return (
        f"{gate_noise} Readout error affects counts, samples and probabilities, not expectations."
    )
