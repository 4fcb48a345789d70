"""The tool that sweeps the symbols of a circuit over a grid."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
from pydantic import AfterValidator, Field, PositiveInt, TypeAdapter

from ketlab import validation, visualization
from ketlab.circuit.model import Circuit
from ketlab.engine.options import PRECISIONS
from ketlab.errors import InvalidInputError, LimitExceededError, format_value
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers.spectrum import RealVector
from ketlab.tools.framework.argument_models import STRICT_CONFIG, ArgumentModel, run_validator
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    HamiltonianArgument,
    JsonObject,
    MaximizeFlag,
    OptionalSymbolValues,
    PrecisionArgument,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import (
    OperatorDescription,
    describe_operator,
    load_energy_problem,
)
from ketlab.tools.framework.response_limit import LazyValue
from ketlab.tools.framework.response_types import CircuitIdResponse
from ketlab.tools.framework.responses import ImageFlag, attach_image
from ketlab.tools.framework.tool import define_local_tool
from ketlab.variational.spin_order import check_spin_order
from ketlab.variational.sweep import sweep_energies

_MAX_POINTS = 1 << 20
_MAX_AXES = 20
_MAX_ABS_VALUE = 1e300  # so that neither a range nor its plot overflows


class BestGridPoint(TypedDict):
    """The grid point with the lowest energy, or the highest when maximizing."""

    energy: float
    parameters: dict[str, float]


class PartialSweepFields(TypedDict, total=False):
    """Response fields that are present if the deadline interrupted the sweep."""

    partial: bool
    completed_points: int


class SweepResponse(CircuitIdResponse, OperatorDescription, PartialSweepFields):
    """The response of sweep_parameters_tool."""

    source_circuit_id: str | None
    axes: dict[str, list[float]]
    energies: LazyValue
    best: BestGridPoint
    execution: dict[str, str]


def _check_magnitude(value: float) -> float:
    if abs(value) > _MAX_ABS_VALUE:
        raise ValueError(f"Input should be in the range ±{_MAX_ABS_VALUE:g}")
    return value


_AxisValue = Annotated[float, AfterValidator(_check_magnitude)]
_AXIS_VALUES = TypeAdapter[list[float]](
    Annotated[list[_AxisValue], Field(fail_fast=True)], config=STRICT_CONFIG
)


class AxisRange(ArgumentModel):
    """An axis of `grid` with evenly spaced values."""

    start: _AxisValue = Field(description="the first value.")
    stop: _AxisValue = Field(description="the last.")
    points: PositiveInt = Field(description="how many, evenly spaced.")


def _parse_axis(raw_axis: object, label: str) -> AxisRange | list[float]:
    if isinstance(raw_axis, dict):
        return AxisRange.parse_argument(raw_axis, label)
    if not isinstance(raw_axis, list) or not raw_axis:
        raise InvalidInputError(
            f"{label} must be a list of values or {{start, stop, points}}, got "
            f"{format_value(raw_axis)}."
        )
    return run_validator(_AXIS_VALUES.validate_python, raw_axis, label)


def _build_axis_values(axis: AxisRange | list[float]) -> RealVector:
    if isinstance(axis, list):
        return np.array(axis)
    return np.linspace(axis.start, axis.stop, axis.points)


def _read_axes(
    grid: Mapping[str, Any], circuit: Circuit, fixed_values: Mapping[str, float]
) -> dict[str, RealVector]:
    """Return each swept symbol's values. Every symbol must be in `grid` or `fixed_values`."""
    if not 0 < len(grid) <= _MAX_AXES:
        raise InvalidInputError(f"grid must name 1 to {_MAX_AXES} symbols, got {len(grid)}.")
    circuit.check_symbol_names(grid, "grid")
    for name in grid:
        if name in fixed_values:
            raise InvalidInputError(
                f"{format_value(name)} is in both grid and values. Remove it from one."
            )
    circuit.check_symbol_names(fixed_values)
    missing_symbols = [
        name for name in circuit.symbols if name not in grid and name not in fixed_values
    ]
    if missing_symbols:
        raise InvalidInputError(
            f"The symbols {format_value(missing_symbols)} are in neither grid nor values. Add them."
        )
    axes = {
        name: _parse_axis(raw_axis, f"grid[{format_value(name)}]")
        for name, raw_axis in grid.items()
    }
    axis_lengths = [len(axis) if isinstance(axis, list) else axis.points for axis in axes.values()]
    if math.prod(axis_lengths) > _MAX_POINTS:
        raise LimitExceededError(
            f"A grid of {' x '.join(map(format_value, axis_lengths))} points exceeds the limit of "
            f"{_MAX_POINTS:,}. Use fewer points, then sweep again around the best."
        )
    return {name: _build_axis_values(axis) for name, axis in axes.items()}


def _list_energies(energies: RealVector) -> Any:
    """Return `energies` as nested lists, with None for each unfinished (NaN) point."""
    unfinished_mask = np.isnan(energies)
    if unfinished_mask.any():
        return np.ma.masked_array(energies, unfinished_mask).tolist()
    return energies.tolist()


def _describe_partial_sweep(energies: RealVector, context: ExecutionContext) -> PartialSweepFields:
    completed_count = int(np.isfinite(energies).sum())
    if completed_count == energies.size:
        return {}
    context.add_warning(
        f"Partial result: {completed_count:,} of {energies.size:,} points finished by the "
        "deadline. The other energies are null, and `best` covers only the finished points."
    )
    return {"partial": True, "completed_points": completed_count}


@define_local_tool("Sweep a circuit's symbols")
def sweep_parameters_tool(
    call: ToolCall,
    circuit: CircuitSource,
    hamiltonian: HamiltonianArgument,
    grid: Annotated[
        JsonObject,
        Field(
            description='Radians by symbol: [values], or a range such as {"start":0,"stop":3.14,'
            f'"points":51}}. {AxisRange.describe_fields()}'
        ),
    ],
    values: Annotated[
        OptionalSymbolValues, Field(description="Radians by name for the symbols not in grid.")
    ] = None,
    maximize: MaximizeFlag = False,
    precision: PrecisionArgument = None,
    device: Annotated[Literal["cpu", "cuda"], Field(description="cuda runs on a GPU.")] = "cpu",
    image: ImageFlag = False,
    circuit_format: CircuitFormat = "auto",
) -> SweepResponse:
    """Return a Hamiltonian's exact energy at every point of a grid, in one call. `energies` nests
    in the order of `axes`; circuit_id is bound to `best`."""
    source, operator = load_energy_problem(call, circuit, circuit_format, hamiltonian)
    fixed_values = values or {}
    axes = _read_axes(grid or {}, source, fixed_values)
    if precision:
        validation.require_choice(precision, "precision", PRECISIONS)
    check_spin_order(source, operator.terms, call.context, refuse=False)
    energies, precision = sweep_energies(
        source, operator.terms, axes, fixed_values, precision, device, call.context
    )

    best_flat_index = np.nanargmax(energies) if maximize else np.nanargmin(energies)
    best_indices = np.unravel_index(best_flat_index, energies.shape)
    best_parameters = {
        name: float(axes[name][index]) for name, index in zip(axes, best_indices, strict=True)
    }
    best_parameters |= fixed_values
    attach_image(
        call, image, lambda: visualization.plot_energy_landscape(axes, energies, maximize=maximize)
    )
    partial_fields = _describe_partial_sweep(energies, call.context)
    return {
        "axes": {name: axis.tolist() for name, axis in axes.items()},
        "energies": LazyValue(
            min_json_bytes=4 * energies.size,
            held_bytes=energies.nbytes,
            render=partial(_list_energies, energies),
        ),
        "best": {"energy": float(energies[best_indices]), "parameters": best_parameters},
        "circuit_id": call.store_circuit(source.bind_symbols(best_parameters)),
        "source_circuit_id": call.store_circuit(source),
        "execution": {"mode": "statevector", "precision": precision, "exactness": "exact"},
        **describe_operator(operator),
        **partial_fields,
    }
