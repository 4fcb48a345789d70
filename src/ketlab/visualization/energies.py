"""Plots of the energy over training steps, and over a parameter grid."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

from ketlab.visualization.canvas import (
    BLUE,
    ORANGE,
    add_title,
    apply_axes_style,
    encode_png,
    open_figure,
)
from ketlab.visualization.labels import format_label, format_quantity, format_with_error

_MAX_SLICES = 9
_MAX_MARKERS = 60
_MAX_LISTED_PARAMETERS = 3
_BEST_POINT_STYLE: dict[str, Any] = {
    "marker": "*",
    "markersize": 17,
    "linestyle": "",
    "clip_on": False,
    "zorder": 5,
    "markerfacecolor": ORANGE,
    "markeredgecolor": "white",
    "markeredgewidth": 0.8,
}


def _draw_curve(axes: Axes, x_values: ArrayLike, energies: ArrayLike) -> None:
    marker = "o" if np.size(x_values) <= _MAX_MARKERS else ""
    axes.plot(x_values, energies, color=BLUE, marker=marker, markersize=3.5)
    axes.ticklabel_format(axis="y", useOffset=False)
    apply_axes_style(axes, "both")


def plot_loss_curve(
    losses: Sequence[float], best_loss: float | None = None, *, maximize: bool = False
) -> bytes:
    """Plot `losses`, where `losses[k]` is the loss before step k + 1, and mark the best.

    A `best_loss` that is better than all of `losses` is plotted after the last.
    """
    sign = -1 if maximize else 1
    curve = list(losses)
    if best_loss is not None and all(sign * best_loss < sign * loss for loss in curve):
        curve.append(best_loss)
    best_step = int(np.argmin(sign * np.array(curve)))
    with open_figure(1200, 720) as figure:
        direction = "maximizing" if maximize else "minimizing"
        add_title(figure, "Training", direction, f"from {format_with_error(curve[0])}")
        axes = figure.subplots()
        _draw_curve(axes, range(len(curve)), curve)
        best_label = f"Best: {format_with_error(curve[best_step])} at step {best_step:,}"
        axes.plot(best_step, curve[best_step], label=best_label, **_BEST_POINT_STYLE)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.set(xlabel="Step", ylabel="Loss ⟨H⟩")
        axes.legend(loc="lower right" if maximize else "upper right")
        return encode_png(figure)


class _ParameterAxis(NamedTuple):
    """One dimension of the grid, with its distinct values in ascending order."""

    name: str
    values: NDArray[np.float64]
    best_index: int

    @property
    def label(self) -> str:
        """The name without a unit, since a symbol may be a time or a factor as well as an angle."""
        return format_label(self.name)

    @property
    def best_value(self) -> float:
        return float(self.values[self.best_index])

    @property
    def cell_edges(self) -> NDArray[np.float64]:
        """The boundaries of the cells around `values`, which need not be evenly spaced."""
        before_first = 2 * self.values[0] - self.values[1]
        after_last = 2 * self.values[-1] - self.values[-2]
        padded = np.concatenate(([before_first], self.values, [after_last]))
        return np.asarray((padded[:-1] + padded[1:]) / 2)


def _draw_heatmap(
    figure: Figure, x_axis: _ParameterAxis, y_axis: _ParameterAxis, energies: NDArray[Any]
) -> None:
    axes = figure.subplots()
    image = axes.pcolorfast(x_axis.cell_edges, y_axis.cell_edges, energies.T, cmap="viridis")
    colorbar = figure.colorbar(image, label="Energy ⟨H⟩")
    colorbar.formatter.set_useOffset(False)  # type: ignore[attr-defined]
    axes.plot(x_axis.best_value, y_axis.best_value, **_BEST_POINT_STYLE)
    axes.set(xlabel=x_axis.label, ylabel=y_axis.label)


def _draw_slices(
    figure: Figure, parameters: Sequence[_ParameterAxis], energies: NDArray[Any]
) -> None:
    """Draw the energy along each parameter, with the others at their best values."""
    best_indices = tuple(parameter.best_index for parameter in parameters)
    row_count, column_count = _compute_panel_shape(len(parameters))
    first_axes = None
    for index, parameter in enumerate(parameters[:_MAX_SLICES]):
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=first_axes)
        first_axes = first_axes or axes
        other_indices = (*best_indices[:index], *best_indices[index + 1 :])
        _draw_curve(axes, parameter.values, np.moveaxis(energies, index, -1)[other_indices])
        axes.plot(parameter.best_value, energies[best_indices], **_BEST_POINT_STYLE)
        is_first_column = index % column_count == 0
        axes.set(xlabel=parameter.label, ylabel="Energy ⟨H⟩" if is_first_column else "")
        axes.tick_params(labelleft=is_first_column)


def _compute_panel_shape(parameter_count: int) -> tuple[int, int]:
    """Return the numbers of rows and columns of slice panels."""
    panel_count = min(parameter_count, _MAX_SLICES)
    row_count = math.ceil(panel_count / 3)
    return row_count, math.ceil(panel_count / row_count)


def _format_best_values(parameters: Sequence[_ParameterAxis]) -> str:
    assignments = [
        f"{format_label(parameter.name, 14)} = {parameter.best_value:.4g}"
        for parameter in parameters[:_MAX_LISTED_PARAMETERS]
    ]
    if len(parameters) > _MAX_LISTED_PARAMETERS:
        assignments.append("…")
    return ", ".join(assignments)


def _sort_grid(
    axes: Mapping[str, ArrayLike], energies: ArrayLike, maximize: bool
) -> tuple[list[_ParameterAxis], NDArray[Any]]:
    """Sort and deduplicate each axis, and return the axes with the reordered energies."""
    raw_axes = {name: np.asarray(values, float) for name, values in axes.items()}
    grid = np.reshape(energies, [len(values) for values in raw_axes.values()])
    flat_index = np.nanargmax(grid) if maximize else np.nanargmin(grid)  # NaN is unfinished
    raw_best_indices = np.unravel_index(flat_index, grid.shape)
    parameters = []
    for dimension, (name, raw_values) in enumerate(raw_axes.items()):
        values, order = np.unique(raw_values, return_index=True)
        best_index = int(np.searchsorted(values, raw_values[raw_best_indices[dimension]]))
        parameters.append(_ParameterAxis(name, values, best_index))
        grid = grid.take(order, dimension)
    return parameters, grid


def plot_energy_landscape(
    axes: Mapping[str, ArrayLike], energies: ArrayLike, *, maximize: bool = False
) -> bytes:
    """Plot a heatmap if two parameters vary, and otherwise slices through the best point.

    `energies` is nested in the order of `axes`, whose values need not be sorted.
    """
    parameters, grid = _sort_grid(axes, energies, maximize)
    varied = [parameter for parameter in parameters if len(parameter.values) > 1] or parameters[:1]
    varied_names = {parameter.name for parameter in varied}
    fixed = [parameter for parameter in parameters if parameter.name not in varied_names]
    grid = grid.reshape([len(parameter.values) for parameter in varied])

    best_energy = format_with_error(grid[tuple(parameter.best_index for parameter in varied)])
    extremum = "highest" if maximize else "lowest"
    title = "Energy landscape"
    if len(varied) > 2:
        title += ": slices through the best point"
    row_count, _ = _compute_panel_shape(len(varied))
    figure_size = {1: (1200, 720), 2: (1150, 950)}.get(len(varied), (1500, 200 + 380 * row_count))
    details = [f"★ {extremum} {best_energy} at {_format_best_values(varied)}"]
    with open_figure(*figure_size) as figure:
        if fixed:
            details.append(f"with {_format_best_values(fixed)}")
        if len(varied) > _MAX_SLICES:
            details.append(
                f"the first {_MAX_SLICES} of {format_quantity(len(varied), 'parameter')}"
            )
        add_title(figure, title, *details)
        if len(varied) == 2:
            _draw_heatmap(figure, varied[0], varied[1], grid)
        else:
            _draw_slices(figure, varied, grid)
        return encode_png(figure)
