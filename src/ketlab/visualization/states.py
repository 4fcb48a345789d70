"""Plots of a simulated state or operator: Bloch vectors, unitaries and bounded scalars."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from ketlab.visualization.canvas import (
    BLUE,
    DARK_GRAY,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    RED,
    add_title,
    apply_axes_style,
    draw_texts,
    encode_png,
    open_figure,
)
from ketlab.visualization.labels import format_label, format_quantity

# Cyclic: phase 0 is blue, and phase ±π is red.
_PHASE_COLORMAP = LinearSegmentedColormap.from_list(
    "phase", [RED, "#8e44ad", BLUE, "#3fa34d", RED], 257
)
_PHASE_NORM = Normalize(-math.pi, math.pi)
_MAX_SPHERES = 15
_MAX_CELLS_PER_SIDE = 256
_MAX_GAUGES = 32
_AZIMUTH_RADIANS = math.radians(25)
_ELEVATION_RADIANS = math.radians(18)
# Projects (x, y, z) onto the horizontal and vertical axes of the image.
_PROJECTION = np.array(
    [
        [-math.sin(_AZIMUTH_RADIANS), math.cos(_AZIMUTH_RADIANS), 0],
        [
            -math.cos(_AZIMUTH_RADIANS) * math.sin(_ELEVATION_RADIANS),
            -math.sin(_AZIMUTH_RADIANS) * math.sin(_ELEVATION_RADIANS),
            math.cos(_ELEVATION_RADIANS),
        ],
    ]
)


def compute_phase_colors(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return an RGBA color for the complex phase of each value."""
    return np.asarray(_PHASE_COLORMAP(_PHASE_NORM(np.angle(values.astype(complex)))))


def add_phase_colorbar(figure: Figure, axes: Axes) -> None:
    """Add the colorbar for `compute_phase_colors` beside `axes`."""
    mappable = ScalarMappable(_PHASE_NORM, _PHASE_COLORMAP)
    colorbar = figure.colorbar(mappable, ax=axes, label="Phase", aspect=25)
    ticks = np.linspace(-math.pi, math.pi, 5).tolist()
    colorbar.set_ticks(ticks, labels=["−π", "−π/2", "0", "π/2", "π"])


def _reduce_blocks(matrix: NDArray[Any], block_size: int) -> NDArray[Any]:
    """Return the entry of largest magnitude in each `block_size` by `block_size` block."""
    cell_count = len(matrix) // block_size
    blocks = matrix.reshape(cell_count, block_size, cell_count, block_size).swapaxes(1, 2)
    entries = blocks.reshape(cell_count, cell_count, -1)
    return np.take_along_axis(entries, abs(entries).argmax(axis=2)[..., None], 2)[..., 0]


def plot_unitary(matrix: NDArray[Any], title: str | None = None) -> bytes:
    """Plot `matrix` with hue for phase and saturation for magnitude."""
    dimension = len(matrix)
    n_wires = dimension.bit_length() - 1
    block_size = max(dimension // _MAX_CELLS_PER_SIDE, 1)
    cells = _reduce_blocks(matrix, block_size)
    magnitudes = abs(cells)
    saturations = magnitudes / magnitudes.max()
    colors = 1 - (1 - compute_phase_colors(cells)[..., :3]) * saturations[..., None]
    ticks = range(0, dimension, max(dimension // 16, 1))
    tick_labels = [f"{index:0{n_wires}b}" for index in ticks]
    details = [
        format_quantity(n_wires, "wire"),
        f"full colour is magnitude {magnitudes.max():.3g}, white is 0",
    ]
    if block_size > 1:
        details.append(f"each cell is the largest of {block_size} × {block_size}")
    with open_figure(1150, 1050) as figure:
        add_title(figure, format_label(title or "Unitary", 50), *details)
        axes = figure.subplots()
        extent = (-0.5, dimension - 0.5, dimension - 0.5, -0.5)
        axes.imshow(colors.clip(0, 1), interpolation="nearest", extent=extent)
        rotation = 90 if n_wires > 3 else 0
        axes.set_xticks(ticks, tick_labels, rotation=rotation, family="DejaVu Sans Mono")
        axes.set_yticks(ticks, tick_labels, family="DejaVu Sans Mono")
        axes.set(xlabel="Input, wire 0 leftmost", ylabel="Output")
        if dimension <= 16:
            dark_mask = magnitudes > 0.6 * magnitudes.max()
            light_mask = ~dark_mask & (magnitudes >= 0.005)
            for mask, text_color in ((dark_mask, "white"), (light_mask, DARK_GRAY)):
                texts = ((x, y, f"{magnitudes[y, x]:.2f}") for y, x in np.argwhere(mask))
                draw_texts(axes, texts, min(260 / dimension, 28), text_color)
        add_phase_colorbar(figure, axes)
        return encode_png(figure)


def _draw_sphere(axes: Axes, center: NDArray[Any], wire: int, vector: NDArray[Any]) -> None:
    def project_points(points: ArrayLike) -> NDArray[np.float64]:
        return np.asarray((np.asarray(points) @ _PROJECTION.T + center).T)

    angles = np.linspace(0, 2 * math.pi, 73)
    equator = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)], axis=1)
    axes.fill(*(equator[:, :2] + center).T, facecolor="#f3f7fc", edgecolor=GRAY, linewidth=0.8)
    axes.plot(*project_points(equator), color="#b6bec9", linewidth=0.7)
    for pole in np.eye(3):
        axes.plot(*project_points([-pole, pole]), color="#b6bec9", linewidth=0.7)
    origin = np.zeros(3)
    xy_projection = vector * (1, 1, 0)
    axes.plot(*project_points([vector, xy_projection, origin]), ":", color=ORANGE, linewidth=1)
    axes.plot(*project_points([origin, vector]), "-o", color=ORANGE, linewidth=2.2, markevery=[1])
    label_positions = project_points([(1.4, 0, 0), (0, 1.25, 0), (0, 0, 1.22), (0, 0, -1.22)])
    draw_texts(axes, zip(*label_positions, ("x", "y", "|0⟩", "|1⟩"), strict=True), 17, GRAY)
    components = ", ".join(f"{round(component, 2) + 0.0:.2f}" for component in vector)
    draw_texts(axes, [(center[0], center[1] + 1.48, f"wire {wire}")], 21)
    draw_texts(axes, [(center[0], center[1] - 1.45, f"({components})")], 17)


def plot_wire_values(
    wires: Sequence[int], quantities: Mapping[str, ArrayLike], title: str
) -> bytes:
    """Plot a panel for each of `quantities`, which has a value from -1 to 1 for each wire."""
    with open_figure(1500, 300 + 200 * len(quantities)) as figure:
        add_title(figure, format_label(title, 50), format_quantity(len(wires), "wire"))
        panels = figure.subplots(len(quantities), sharex=True, squeeze=False)[:, 0]
        for axes, (name, values) in zip(panels, quantities.items(), strict=True):
            axes.stairs(values, np.arange(len(wires) + 1) - 0.5, fill=True, color=BLUE)
            axes.axhline(0, color=DARK_GRAY, linewidth=0.8)
            axes.set(ylabel=name, ylim=(-1.08, 1.08), xlim=(-0.5, len(wires) - 0.5))
            apply_axes_style(axes, "y")
        ticks = range(0, len(wires), math.ceil(len(wires) / 16))
        panels[-1].set_xticks(ticks, [str(wires[index]) for index in ticks])
        panels[-1].set_xlabel("Wire")
        return encode_png(figure)


def plot_bloch_spheres(wires: Sequence[int], vectors: ArrayLike, title: str | None = None) -> bytes:
    """Plot a sphere for each wire or, above _MAX_SPHERES wires, a panel for each component."""
    vectors = np.reshape(vectors, (-1, 3))
    title = title or "Bloch vectors"
    if len(wires) > _MAX_SPHERES:
        quantities = dict(zip(("⟨X⟩", "⟨Y⟩", "⟨Z⟩"), vectors.T, strict=True))
        quantities["Length"] = np.linalg.norm(vectors, axis=1)
        return plot_wire_values(wires, quantities, title)
    row_count = math.ceil(len(wires) / 5)
    column_count = math.ceil(len(wires) / row_count)
    with open_figure(max(310 * column_count, 760), 110 + 365 * row_count) as figure:
        subtitle = "a vector shorter than 1 means a mixed or entangled wire"
        add_title(figure, format_label(title, 36), subtitle)
        axes = figure.add_subplot(
            aspect="equal",
            xlim=(-1.45, 2.9 * column_count - 1.45),
            ylim=(1.75 - 3.5 * row_count, 1.75),
        )
        axes.set_axis_off()
        for index, (wire, vector) in enumerate(zip(wires, vectors, strict=True)):
            row, column = divmod(index, column_count)
            _draw_sphere(axes, np.array([2.9 * column, -3.5 * row]), wire, vector)
        return encode_png(figure)


def plot_gauges(gauges: Sequence[tuple[str, float, float]], title: str) -> bytes:
    """Plot a bar for each (name, value, upper bound) in `gauges`."""
    names, values, upper_bounds = zip(*gauges[:_MAX_GAUGES], strict=True)
    details = ["grey is the upper bound"]
    if len(names) < len(gauges):
        details.append(f"the first {len(names)} of {len(gauges):,}")
    with open_figure(1200, 220 + 42 * len(names)) as figure:
        add_title(figure, title, *details)
        axes = figure.subplots()
        positions = range(len(names))
        bound_bars = axes.barh(positions, upper_bounds, 0.6, color=LIGHT_GRAY)
        tick_labels = [format_label(name, 36) for name in names]
        axes.barh(positions, values, 0.6, color=BLUE, tick_label=tick_labels)
        axes.bar_label(bound_bars, [f"{round(value, 7) + 0.0:.5g}" for value in values], padding=5)
        axes.set(xlim=(0, 1.16 * max(upper_bounds)), ylim=(len(names) - 0.4, -0.6), xlabel="Value")
        apply_axes_style(axes, "x")
        return encode_png(figure)
