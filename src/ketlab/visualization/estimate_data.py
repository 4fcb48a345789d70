"""The input types of `plot_expectations`, which can be imported without matplotlib."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class ValueWithError(NamedTuple):
    """An expectation value and its uncertainty."""

    value: float
    error: float | None = None  # one standard error; None if the value is exact


class TermValue(NamedTuple):
    """One term of an observable. `expectation` excludes the coefficient."""

    pauli: str
    coefficient: float
    expectation: ValueWithError


class EstimatePlotData(NamedTuple):
    """The estimate of one observable on one circuit."""

    name: str
    total: ValueWithError | None
    terms: Sequence[TermValue] = ()
    raw_total: ValueWithError | None = None  # before mitigation
    # The (noise scale, total) points from which `total` is extrapolated.
    noise_scaling: Sequence[tuple[float, ValueWithError]] = ()

    @property
    def expectations(self) -> list[ValueWithError]:
        """The expectation of each term, followed by the total if there is one."""
        return [term.expectation for term in self.terms] + ([self.total] if self.total else [])


def _read_value(record: Mapping[str, Any], prefix: str = "") -> ValueWithError:
    return ValueWithError(record[f"{prefix}value"], record[f"{prefix}standard_error"])


def build_estimate_plot_data(result: Mapping[str, Any]) -> EstimatePlotData:
    """Convert one entry of the `results` of an estimate on Tianyan."""
    name = f"Circuit {result['circuit_index']}"
    if result["value"] is None:
        return EstimatePlotData(name, None)
    has_raw_total = result["mitigation"] and result["raw_value"] is not None
    return EstimatePlotData(
        name,
        _read_value(result),
        [
            TermValue(term["pauli"], term["coefficient"], _read_value(term))
            for term in result["terms"]
        ],
        _read_value(result, "raw_") if has_raw_total else None,
        [(point["fold"], _read_value(point)) for point in result.get("noise_scaling", ())],
    )
