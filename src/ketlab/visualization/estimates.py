"""Plots of expectation values: the terms, the total, and the effect of error mitigation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ketlab.visualization.canvas import (
    BLUE,
    DARK_GRAY,
    ERROR_BAR_STYLE,
    GRAY,
    LIGHT_BLUE,
    add_title,
    apply_axes_style,
    encode_png,
    open_figure,
)
from ketlab.visualization.estimate_data import EstimatePlotData, TermValue, ValueWithError
from ketlab.visualization.labels import format_label, format_with_error

_MAX_TERMS = 32
_MAX_ESTIMATES = 32
_MAX_EXTRAPOLATIONS = 8
_TOTAL_STYLE: dict[str, Any] = {"color": BLUE, "fmt": "o", "capsize": 3, "zorder": 3}
_RAW_TOTAL_STYLE: dict[str, Any] = _TOTAL_STYLE | {
    "color": GRAY,
    "markerfacecolor": "white",
    "fmt": "s",
}


def _split_values_and_errors(
    expectations: Sequence[ValueWithError],
) -> tuple[list[float], list[float] | None]:
    """Return the values and their errors. A missing error is NaN; if all are missing, None."""
    values = [value for value, _ in expectations]
    errors = [np.nan if error is None else error for _, error in expectations]
    return values, (None if np.isnan(errors).all() else errors)


def _select_largest_terms(terms: Sequence[TermValue]) -> list[TermValue]:
    """Return the _MAX_TERMS terms with the largest coefficients, in their original order."""
    ranked_indices = sorted(range(len(terms)), key=lambda index: -abs(terms[index].coefficient))
    return [terms[index] for index in sorted(ranked_indices[:_MAX_TERMS])]


def _label_terms(axes: Axes, terms: Sequence[TermValue], *, with_coefficients: bool) -> None:
    tick_labels = []
    for term in terms:
        prefix = f"{term.coefficient:+.3g} × ".replace("-", "−") if with_coefficients else ""
        tick_labels.append(prefix + format_label(term.pauli, 26))
    axes.set_yticks(range(len(terms)), tick_labels, size=8.5)
    axes.set_ylabel("Coefficient × term" if with_coefficients else "Term")


def _draw_term_bars(axes: Axes, terms: Sequence[TermValue]) -> None:
    values, errors = _split_values_and_errors([term.expectation for term in terms])
    positions = range(len(terms))
    axes.barh(positions, values, 0.7, xerr=errors, color=LIGHT_BLUE, error_kw=ERROR_BAR_STYLE)
    x_limit = 1.05 * max(1, *np.abs(axes.dataLim.intervalx))
    axes.locator_params(axis="x", nbins=5, steps=[1, 5, 10])
    axes.axvline(0, color=DARK_GRAY, linewidth=0.8)
    axes.set(xlim=(-x_limit, x_limit), xlabel="Expectation of the term, unweighted")
    margin = 0.6 + max(4 - len(terms), 0) / 2
    axes.set_ylim(len(terms) - 1 + margin, -margin)
    _label_terms(axes, terms, with_coefficients=any(term.coefficient != 1 for term in terms))
    apply_axes_style(axes, "x")
    value_axis = axes.secondary_yaxis("right")
    value_labels = [
        format_with_error(round(term.expectation.value, 4), term.expectation.error)
        for term in terms
    ]
    value_axis.set_yticks(positions, value_labels, size=8, color=GRAY)
    value_axis.tick_params(length=0)
    value_axis.spines[:].set_visible(False)


def _label_estimates(axes: Axes, estimates: Sequence[EstimatePlotData]) -> None:
    names = [format_label(estimate.name, 16) for estimate in estimates]
    rotation = 90 if len(names) * max(map(len, names)) > 28 else 0
    axes.set_xticks(range(len(names)), names, rotation=rotation, size=8.5)
    axes.set_xlim(-0.5, len(names) - 0.5)


def _draw_term_heatmap(
    axes: Axes, terms: Sequence[TermValue], estimates: Sequence[EstimatePlotData]
) -> None:
    columns = [
        {term.pauli: term.expectation.value for term in estimate.terms} for estimate in estimates
    ]
    table = [[column.get(term.pauli, np.nan) for column in columns] for term in terms]
    image = axes.imshow(table, "RdBu", aspect="auto", vmin=-1, vmax=1, interpolation="nearest")
    axes.set_facecolor("#b6bec9")
    axes.figure.colorbar(image, label="Expectation of the term, unweighted", aspect=30)
    _label_terms(axes, terms, with_coefficients=False)
    _label_estimates(axes, estimates)


def _draw_totals(axes: Axes, estimates: Sequence[EstimatePlotData]) -> None:
    totals = {index: estimate.total for index, estimate in enumerate(estimates) if estimate.total}
    raw_totals = {
        index: estimate.raw_total for index, estimate in enumerate(estimates) if estimate.raw_total
    }
    separation = 0.12 if raw_totals else 0.0
    for name, series, offset, style in (
        ("Raw", raw_totals, -separation, _RAW_TOTAL_STYLE),
        ("Mitigated", totals, separation, _TOTAL_STYLE),
    ):
        if series:
            values, errors = _split_values_and_errors(list(series.values()))
            axes.errorbar(np.add(list(series), offset), values, errors, label=name, **style)
    _label_estimates(axes, estimates)
    _configure_total_axes(axes, has_legend=bool(raw_totals))


def _configure_total_axes(axes: Axes, *, has_legend: bool) -> None:
    axes.set_ylabel("Total ⟨H⟩")
    axes.margins(y=0.15)
    axes.ticklabel_format(axis="y", useOffset=False)
    if has_legend:
        axes.legend(fontsize=8.5)
    apply_axes_style(axes, "y")


def _draw_extrapolations(axes: Axes, estimates: Sequence[EstimatePlotData]) -> None:
    """Draw the total against the noise scale. The dotted line is not the fitted model."""
    for index, estimate in enumerate(estimates):
        if not estimate.total:
            continue
        scales = [0, *(scale for scale, _ in estimate.noise_scaling)]
        totals = [estimate.total, *(total for _, total in estimate.noise_scaling)]
        values, errors = _split_values_and_errors(totals)
        name = format_label(estimate.name, 16) if len(estimates) > 1 else "Measured"
        color = f"C{index}" if index else BLUE
        style: dict[str, Any] = _TOTAL_STYLE | {"color": color, "fmt": "o:"}
        axes.errorbar(scales, values, errors, label=name, **style)
        marker_label = None if index else "Extrapolated"
        axes.plot(0, values[0], "*", color=color, markersize=14, label=marker_label)
        raw_total = estimate.raw_total
        if raw_total and len(estimates) == 1:
            axes.errorbar(1, raw_total.value, raw_total.error, label="Raw", **_RAW_TOTAL_STYLE)
    axes.set_xticks([0, *{scale for estimate in estimates for scale, _ in estimate.noise_scaling}])
    axes.set_xlabel("Noise scale")
    axes.margins(x=0.1)
    _configure_total_axes(axes, has_legend=True)


def _collect_non_identity_terms(estimates: Sequence[EstimatePlotData]) -> list[TermValue]:
    """Return a term for each row. One estimate may repeat a Pauli; several share a row for it."""
    terms = [term for estimate in estimates for term in estimate.terms if term.pauli != "I"]
    return terms if len(estimates) == 1 else list({term.pauli: term for term in terms}.values())


def _add_estimate_title(
    figure: Figure, estimates: Sequence[EstimatePlotData], term_count: int, title_suffix: str
) -> None:
    title = "Expectation values"
    details = []
    first = estimates[0]
    if len(estimates) == 1 and first.total:
        title = f"{format_label(first.name, 30)}: ⟨H⟩ = {format_with_error(*first.total)}"
        if first.raw_total:
            details.append(f"raw {format_with_error(*first.raw_total)}")
    if len(estimates) > _MAX_ESTIMATES:
        details.append(f"the first {_MAX_ESTIMATES} of {len(estimates):,}")
    if term_count > _MAX_TERMS:
        details.append(f"the largest {_MAX_TERMS} of {term_count:,} terms")
    if any(error is not None for estimate in estimates for _, error in estimate.expectations):
        details.append("error bars are one standard error")
    add_title(figure, title + title_suffix, *details)


def plot_expectations(estimates: Sequence[EstimatePlotData], title_suffix: str = "") -> bytes:
    """Plot the terms on the left and the totals on the right.

    A single exact total appears only in the title, unless there are no terms to plot.
    """
    plotted = estimates[:_MAX_ESTIMATES]
    all_terms = _collect_non_identity_terms(plotted)
    terms = _select_largest_terms(all_terms)
    totals = [estimate.total for estimate in plotted if estimate.total]
    is_single = len(plotted) == 1
    has_errors = any(total.error is not None for total in totals)
    panels: list[tuple[float, Callable[[Axes], None]]] = []  # relative width, drawing function
    if terms and is_single:
        panels.append((2, lambda axes: _draw_term_bars(axes, terms)))
    elif terms:
        panels.append((2, lambda axes: _draw_term_heatmap(axes, terms, plotted)))
    if len(plotted) <= _MAX_EXTRAPOLATIONS and any(estimate.noise_scaling for estimate in plotted):
        panels.append((1.8, lambda axes: _draw_extrapolations(axes, plotted)))
    elif has_errors or len(totals) > 1 or not terms:
        panels.append((1 if is_single else 1.8, lambda axes: _draw_totals(axes, plotted)))
    width, min_height = (1600, 640) if len(panels) > 1 else (1200, 440)
    with open_figure(width, max(260 + 34 * len(terms), min_height)) as figure:
        _add_estimate_title(figure, estimates, len(all_terms), title_suffix)
        grid = figure.add_gridspec(1, len(panels), width_ratios=[ratio for ratio, _ in panels])
        for index, (_, draw_panel) in enumerate(panels):
            draw_panel(figure.add_subplot(grid[index]))
        return encode_png(figure)
