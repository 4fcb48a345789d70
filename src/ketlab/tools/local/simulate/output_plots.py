"""Plot the outputs of a simulation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from ketlab import visualization
from ketlab.circuit.pauli import format_pauli
from ketlab.engine.output_kinds import Figure, OutputRequest, ValueFormat
from ketlab.engine.results import Distribution, OutputValue, SampledEstimate
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_limit import LazyValue
from ketlab.tools.framework.responses import attach_image
from ketlab.tools.local.simulate.output_rows import ExpectationTotal, OutputRow
from ketlab.visualization.estimate_data import EstimatePlotData, TermValue, ValueWithError
from ketlab.visualization.labels import truncate_label

_MAX_IMAGES = 6
_MAX_BARS = 32
_MAX_COUNTS_JSON_BYTES = 1 << 22  # a larger counts table is plotted from its summary


class _OutputPlotData(NamedTuple):
    """One output, with its computed value and its part of the response."""

    output: OutputRequest
    value: OutputValue
    rows: Sequence[OutputRow]
    total: ExpectationTotal | None

    @property
    def title(self) -> str | None:
        """The title of a plot without error bars. For a sampled mean it has the standard error."""
        if not isinstance(self.value, SampledEstimate):
            return self.output.name
        name = self.output.name or self.output.kind.capitalize()
        max_error = max(self.value.standard_errors)
        return f"{truncate_label(name, 16)} (standard error ≤ {max_error:.2g})"

    @property
    def bit_labels(self) -> list[str]:
        """The classical bit names if there are any, or else one label for each wire."""
        basis_by_wire = dict(self.output.basis)
        wire_labels = [f"{basis_by_wire.get(wire, 'w')}{wire}" for wire in self.output.wires]
        return self.rows[0].get("bits") or wire_labels

    @property
    def terms(self) -> list[TermValue]:
        """The expectation value of each term."""
        return [
            TermValue(
                row["pauli"],
                row["coefficient"],
                ValueWithError(row["value"][0], row.get("standard_error")),
            )
            for row in self.rows
        ]


def _plot_counts(plot_data: _OutputPlotData) -> bytes:
    output = plot_data.output
    lazy_value: LazyValue = plot_data.rows[0]["value"]
    summary = lazy_value.summarize()
    counts = summary["top"]
    is_small = lazy_value.min_json_bytes < _MAX_COUNTS_JSON_BYTES
    if output.definition.value_format is ValueFormat.COUNTS and lazy_value.render and is_small:
        counts = lazy_value.render()[0]  # the summary lists very few outcomes if they are wide
    return visualization.plot_histogram(
        counts, output.shots, summary["distinct"], plot_data.bit_labels, output.name
    )


def _plot_observable(plot_data: _OutputPlotData) -> bytes:
    assert plot_data.total is not None
    total = ValueWithError(plot_data.total["value"], plot_data.total.get("standard_error"))
    return visualization.plot_expectations(
        [EstimatePlotData(plot_data.output.name or "Total", total, plot_data.terms)]
    )


def _plot_single_terms(single_term_outputs: Sequence[_OutputPlotData]) -> bytes:
    terms = []
    for plot_data in single_term_outputs:
        (term,) = plot_data.terms
        if name := plot_data.output.name:
            term = term._replace(pauli=f"{name}: {term.pauli}")
        terms.append(term)
    return visualization.plot_expectations([EstimatePlotData("", None, terms)])


def _plot_wire_expectations(plot_data: _OutputPlotData, expectations: Sequence[float]) -> bytes:
    wires = plot_data.output.wires
    letter = plot_data.output.definition.pauli_letters
    if len(wires) > _MAX_BARS:
        return visualization.plot_wire_values(
            wires, {f"⟨{letter}⟩": expectations}, plot_data.title or "Expectation values"
        )
    standard_errors: Sequence[float | None] = [None] * len(wires)
    if isinstance(plot_data.value, SampledEstimate):
        standard_errors = plot_data.value.standard_errors
    terms = [
        TermValue(format_pauli(((wire, letter),)), 1, ValueWithError(expectation, error))
        for wire, expectation, error in zip(wires, expectations, standard_errors, strict=True)
    ]
    return visualization.plot_expectations([EstimatePlotData("", None, terms)])


def _build_gauge(plot_data: _OutputPlotData) -> tuple[str, float, float]:
    """Return (label, value, maximum). The maximum defaults to the wire count."""
    output = plot_data.output
    kind = output.definition
    row = plot_data.rows[0]
    label = output.name or kind.name.capitalize()
    if not output.name and output.reference_circuit is None:
        label += f" of {' '.join(plot_data.bit_labels)}"
    if kind.unit:
        label += f" ({kind.unit})"
    if standard_error := row.get("standard_error"):
        label += f" (±{standard_error:g})"
    return label, float(np.ravel(row["value"])[0]), kind.max_value or len(output.wires)


def _plot_gauges(scalar_outputs: Sequence[_OutputPlotData]) -> bytes:
    kinds = sorted({plot_data.output.kind for plot_data in scalar_outputs})
    gauges = [_build_gauge(plot_data) for plot_data in scalar_outputs]
    return visualization.plot_gauges(gauges, " and ".join(kinds).capitalize())


def _plot_output(plot_data: _OutputPlotData) -> bytes:
    """Plot an output that has an image to itself."""
    output = plot_data.output
    value = plot_data.value
    if isinstance(value, SampledEstimate):
        value = value.value
    match output.definition.figure:
        case Figure.HISTOGRAM if isinstance(value, Distribution):
            return visualization.plot_histogram(
                value.top_outcomes,
                None,
                value.distinct_count,
                plot_data.bit_labels,
                plot_data.title,
            )
        case Figure.HISTOGRAM:
            return _plot_counts(plot_data)
        case Figure.TERM_BARS:
            return _plot_observable(plot_data)
        case Figure.WIRE_BARS:
            return _plot_wire_expectations(plot_data, np.asarray(value).tolist())
        case Figure.AMPLITUDES:
            return visualization.plot_amplitudes(
                np.asarray(value), output.bitstrings, plot_data.bit_labels, output.name
            )
        case Figure.MATRIX:
            return visualization.plot_unitary(np.asarray(value), output.name)
        case Figure.BLOCH_SPHERES:
            return visualization.plot_bloch_spheres(
                output.wires, np.asarray(value).reshape(-1, 3), plot_data.title
            )
        case Figure.GAUGE:
            return _plot_gauges([plot_data])


def _iterate_plot_functions(outputs: Sequence[_OutputPlotData]) -> Iterator[Callable[[], bytes]]:
    """Yield one function for each image. Single-number outputs are grouped and come last."""
    single_term_outputs = []
    scalar_outputs = []
    for plot_data in outputs:
        if plot_data.output.definition.figure is Figure.GAUGE:
            scalar_outputs.append(plot_data)
        elif len(plot_data.output.terms) == 1:
            single_term_outputs.append(plot_data)
        else:
            yield partial(_plot_output, plot_data)
    if single_term_outputs:
        yield partial(_plot_single_terms, single_term_outputs)
    if scalar_outputs:
        yield partial(_plot_gauges, scalar_outputs)


def attach_output_plots(
    call: ToolCall,
    output_values: Sequence[tuple[OutputRequest, OutputValue]],
    rows: Sequence[OutputRow],
    totals: Sequence[ExpectationTotal],
) -> None:
    """Attach plots of the outputs to the response.

    `rows` and `totals` are in output order. An output with terms has one row for each term and one
    total; any other output has one row.
    """
    remaining_rows = iter(rows)
    remaining_totals = iter(totals)
    outputs = []
    for output, value in output_values:
        output_rows = list(islice(remaining_rows, len(output.terms) or 1))
        total = next(remaining_totals) if output.terms else None
        outputs.append(_OutputPlotData(output, value, output_rows, total))
    plot_functions = list(_iterate_plot_functions(outputs))
    if len(plot_functions) > _MAX_IMAGES:
        call.context.add_warning(
            f"Only the first {_MAX_IMAGES} of {len(plot_functions)} images are drawn."
        )
    for plot_function in plot_functions[:_MAX_IMAGES]:
        attach_image(call, True, plot_function)
