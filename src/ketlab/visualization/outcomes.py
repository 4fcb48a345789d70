"""Bar charts over bitstrings: counts, probabilities and amplitudes."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ketlab.visualization.canvas import (
    BLUE,
    DARK_GRAY,
    ERROR_BAR_STYLE,
    GRAY,
    LIGHT_BLUE,
    add_title,
    apply_axes_style,
    draw_texts,
    encode_png,
    open_figure,
)
from ketlab.visualization.labels import format_label, format_quantity
from ketlab.visualization.states import add_phase_colorbar, compute_phase_colors

_MAX_BARS = 32
_MAX_VERTICAL_CHART_BITS = 4
_MAX_PRINTED_BITS = 48  # wider bitstrings are drawn as shaded cells without digits
_MAX_BIT_LABEL_LENGTH = 12
_ROW_PIXELS = 30
_CELL_PIXELS = 22
# The cell colors for 0 and for 1.
_PRINTED_BIT_COLORS = ("#ffffff", "#cfe0f5")
_SHADED_BIT_COLORS = ("#eef2f7", DARK_GRAY)


class _BitstringBarChart:
    """Vertical bars above short bitstrings, or horizontal bars beside a table of long ones."""

    def __init__(self, bitstrings: Sequence[str], bit_labels: Sequence[str]) -> None:
        self._bitstrings = bitstrings
        self._bit_labels = bit_labels
        self._is_vertical = len(bit_labels) <= _MAX_VERTICAL_CHART_BITS
        self._table_pixels = _CELL_PIXELS * min(len(bit_labels), _MAX_PRINTED_BITS)
        if self._is_vertical:
            self.width = max(1000, 200 + 75 * len(bitstrings))
            self.height = 680
        else:
            label_pixels = 10 * min(max(map(len, bit_labels)), _MAX_BIT_LABEL_LENGTH)
            self.width = min(self._table_pixels + 1000, 1600)
            self.height = 230 + label_pixels + _ROW_PIXELS * len(bitstrings)

    def _create_vertical_axes(self, figure: Figure, value_label: str) -> Axes:
        axes = figure.subplots()
        axes.set_xticks(range(len(self._bitstrings)), self._bitstrings, family="DejaVu Sans Mono")
        bit_order = "  ".join(
            format_label(label, _MAX_BIT_LABEL_LENGTH) for label in self._bit_labels
        )
        axes.set(xlabel=f"Outcome, left to right:  {bit_order}", ylabel=value_label)
        margin = max(4 - len(self._bitstrings), 0) / 2 + 0.6
        axes.set_xlim(-margin, len(self._bitstrings) - 1 + margin)
        apply_axes_style(axes, "y")
        return axes

    def _draw_bit_table(self, axes: Axes) -> None:
        bit_count = len(self._bit_labels)
        has_digits = bit_count <= _MAX_PRINTED_BITS
        bits = np.array([np.frombuffer(text.encode(), np.uint8) & 1 for text in self._bitstrings])
        # Bits that share a pixel are averaged, so that none is hidden.
        bits_per_pixel = math.ceil(bit_count / self._table_pixels)
        starts = range(0, bit_count, bits_per_pixel)
        shades = np.array(
            [bits[:, start : start + bits_per_pixel].mean(axis=1) for start in starts]
        ).T
        colors = _PRINTED_BIT_COLORS if has_digits else _SHADED_BIT_COLORS
        colormap = LinearSegmentedColormap.from_list("bits", colors)
        extent = (-0.5, bit_count - 0.5, len(bits) - 0.5, -0.5)
        axes.imshow(
            shades, colormap, aspect="auto", vmin=0, vmax=1, interpolation="nearest", extent=extent
        )
        axes.hlines(np.arange(len(bits) + 1) - 0.5, -0.5, bit_count - 0.5, "white", linewidth=2)
        if has_digits:
            ticks = list(range(bit_count))
            digits = (
                (column, row, digit)
                for row, bitstring in enumerate(self._bitstrings)
                for column, digit in enumerate(bitstring)
            )
            draw_texts(axes, digits, 20)
        else:
            candidates = MaxNLocator(12, integer=True).tick_values(0, bit_count - 1)
            ticks = [int(tick) for tick in candidates if tick < 0.97 * bit_count - 1]
            ticks.append(bit_count - 1)
        tick_labels = [
            format_label(self._bit_labels[tick], _MAX_BIT_LABEL_LENGTH) for tick in ticks
        ]
        axes.set_xticks(ticks, tick_labels, rotation=90, size=7.5)
        axes.set_xlabel("Outcome" if has_digits else "Outcome (dark is 1)")
        axes.tick_params(length=0 if has_digits else 3, left=False, labelleft=False)
        axes.spines[:].set_visible(False)

    def _create_horizontal_axes(self, figure: Figure, value_label: str) -> Axes:
        width_ratios = (self._table_pixels, self.width - self._table_pixels - 260)
        table_axes, bar_axes = figure.subplots(1, 2, sharey=True, width_ratios=width_ratios)
        self._draw_bit_table(table_axes)
        bar_axes.set(xlabel=value_label, ylim=(len(self._bitstrings) - 0.5, -0.5), yticks=[])
        apply_axes_style(bar_axes, "x")
        return bar_axes  # type: ignore[no-any-return]

    def draw_bars(
        self,
        figure: Figure,
        value_label: str,
        values: NDArray[Any],
        bar_labels: Sequence[str],
        color: Any,
        errors: NDArray[np.float64] | None = None,
    ) -> Axes:
        """Draw a bar for each bitstring. `errors` has a row of lower and a row of upper errors."""
        positions = range(len(self._bitstrings))
        style: dict[str, Any] = {"color": color, "error_kw": ERROR_BAR_STYLE}
        max_value = float(np.max(values if errors is None else values + errors[1])) or 1
        if self._is_vertical:
            axes = self._create_vertical_axes(figure, value_label)
            bars = axes.bar(positions, values, 0.72, yerr=errors, **style)
            axes.set_ylim(0, 1.1 * max_value)
        else:
            axes = self._create_horizontal_axes(figure, value_label)
            bars = axes.barh(positions, values, 0.72, xerr=errors, **style)
            axes.set_xlim(0, 1.2 * max_value)
            axes.locator_params(axis="x", nbins=3 if self._table_pixels > 800 else 6)
        axes.bar_label(bars, bar_labels, padding=3, size=7.5, color=GRAY)
        return axes


def _select_bitstrings(values: Mapping[str, float], is_complete: bool) -> list[str]:
    """Return all bitstrings in binary order if they fit, and otherwise the largest by value."""
    if is_complete and len(values) <= _MAX_BARS:
        bit_count = len(next(iter(values)))
        if bit_count > _MAX_VERTICAL_CHART_BITS:
            return sorted(values)
        return [f"{index:0{bit_count}b}" for index in range(1 << bit_count)]
    return heapq.nsmallest(_MAX_BARS, values, key=lambda bitstring: (-values[bitstring], bitstring))


def _compute_wilson_errors(frequencies: NDArray[np.float64], shots: int) -> NDArray[np.float64]:
    """Return the lower and upper errors of the 68% Wilson score interval.

    Unlike √(p(1-p)/n), it is valid at frequencies 0 and 1.
    """
    center = (frequencies + 0.5 / shots) / (1 + 1 / shots)
    radius = np.sqrt(frequencies * (1 - frequencies) / shots + 0.25 / shots**2) / (1 + 1 / shots)
    return np.array([frequencies - center + radius, center + radius - frequencies]).clip(0)


def plot_histogram(
    top_outcomes: Mapping[str, float],
    shots: int | None,
    distinct_count: int,
    bit_labels: Sequence[str],
    title: str | None = None,
) -> bytes:
    """Plot `top_outcomes`, which holds counts or, if `shots` is None, probabilities.

    `distinct_count` is the number of outcomes in the whole distribution. `bit_labels` names each
    character of a bitstring.
    """
    bitstrings = _select_bitstrings(top_outcomes, len(top_outcomes) >= distinct_count)
    values = np.array([top_outcomes.get(bitstring, 0) for bitstring in bitstrings], float)
    probabilities = values / (shots or 1)
    chart = _BitstringBarChart(bitstrings, bit_labels)
    coverage = format_quantity(distinct_count, "outcome")
    if len(bitstrings) < distinct_count:
        percentage = 100 * probabilities.sum()
        coverage = f"the likeliest {len(bitstrings)} of {coverage}, with {percentage:.3g}% in all"
    with open_figure(chart.width, chart.height) as figure:
        if shots:
            details = (format_quantity(shots, "shot"), coverage, "68% intervals")
            add_title(figure, format_label(title or "Counts", 50), *details)
            bar_labels = [f"{count:,.0f}" for count in values]
            errors = _compute_wilson_errors(probabilities, shots)
            chart.draw_bars(
                figure, "Fraction of shots", probabilities, bar_labels, LIGHT_BLUE, errors
            )
        else:
            add_title(figure, format_label(title or "Probabilities", 50), coverage)
            bar_labels = [f"{probability:.3g}" for probability in probabilities]
            chart.draw_bars(figure, "Probability", probabilities, bar_labels, BLUE)
        return encode_png(figure)


def plot_amplitudes(
    values: NDArray[Any],
    bitstrings: Sequence[str] | None,
    bit_labels: Sequence[str],
    title: str | None = None,
) -> bytes:
    """Plot the amplitudes of `bitstrings`. If that is None, `values` is the whole statevector."""
    if bitstrings is None:
        magnitudes = np.abs(values)
        nonzero_indices = np.flatnonzero(magnitudes > 1e-6 * magnitudes.max())
        order = np.argsort(-magnitudes[nonzero_indices], kind="stable")
        largest_indices = nonzero_indices[order[:_MAX_BARS]]
        amplitudes = {f"{index:0{len(bit_labels)}b}": values[index] for index in largest_indices}
        amplitude_count = len(nonzero_indices)
        is_complete = amplitude_count == len(amplitudes)
        coverage = format_quantity(amplitude_count, "nonzero amplitude")
    else:
        amplitudes = dict(zip(bitstrings, values, strict=True))
        amplitude_count = len(amplitudes)
        is_complete = False
        coverage = format_quantity(amplitude_count, "amplitude")
    selected_bitstrings = _select_bitstrings(
        {bitstring: abs(amplitude) for bitstring, amplitude in amplitudes.items()}, is_complete
    )
    if len(selected_bitstrings) < amplitude_count:
        coverage = f"the largest {len(selected_bitstrings)} of {coverage}"
    selected_values = np.array([amplitudes.get(bitstring, 0) for bitstring in selected_bitstrings])
    chart = _BitstringBarChart(selected_bitstrings, bit_labels)
    with open_figure(chart.width, chart.height) as figure:
        add_title(figure, format_label(title or "Amplitudes", 50), coverage)
        bar_labels = [f"{magnitude:.3g}" for magnitude in abs(selected_values)]
        colors = compute_phase_colors(selected_values)
        axes = chart.draw_bars(figure, "Magnitude", abs(selected_values), bar_labels, colors)
        add_phase_colorbar(figure, axes)
        return encode_png(figure)
