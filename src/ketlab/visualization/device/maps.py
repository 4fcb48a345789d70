"""Maps of qubits and couplers: a topology, or a device with its error rates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ketlab.circuit.device import Device
from ketlab.circuit.topology import Topology
from ketlab.visualization.canvas import (
    BLUE,
    DARK_GRAY,
    DPI,
    RED,
    add_title,
    encode_png,
    open_figure,
)
from ketlab.visualization.device.canvas import HIGHLIGHT_COLOR, DeviceCanvas
from ketlab.visualization.labels import format_label, format_quantity

_DEFAULT_QUBIT_COLOR = "#dbeafe"
_MISSING_DATA_COLOR = "#9ca3af"
_QUBIT_DIAMETER = 0.64  # relative to the distance between the nearest qubits
# For gate, readout and CZ errors: a colormap, and the range of it on which labels are legible.
_ERROR_COLORMAPS = (("Blues", 0.08, 0.6), ("Greens", 0.08, 0.6), ("Purples", 0.3, 1.0))


def draw_topology_map(topology: Topology) -> bytes:
    """Return a PNG of the qubits and couplers of `topology`."""
    wires = range(topology.n_wires)
    grid_positions = None
    if topology.grid_shape and min(topology.grid_shape) > 1 and max(topology.grid_shape) <= 128:
        column_count = topology.grid_shape[1]
        grid_positions = [complex(wire % column_count, -(wire // column_count)) for wire in wires]
    canvas = DeviceCanvas(wires, topology.edges, 0, grid_positions)
    with open_figure(canvas.width, canvas.height, auto_layout=False) as figure:
        canvas.create_axes(figure)
        add_title(
            figure,
            f"Topology: {topology.kind.replace('_', '-')}",
            format_quantity(topology.n_wires, "qubit"),
            format_quantity(len(topology.edges), "coupler"),
            canvas.truncation_note,
        )
        canvas.draw_couplers(dict.fromkeys(topology.edges, BLUE), 0.04)
        canvas.draw_qubits(
            dict.fromkeys(wires, _DEFAULT_QUBIT_COLOR), _QUBIT_DIAMETER, edge_color=BLUE
        )
        canvas.draw_qubit_numbers(wires)
        return encode_png(figure)


def _add_error_colorbar(
    figure: Figure,
    colorbar_index: int,
    label: str,
    errors: Mapping[Any, float | None],
    default_color: str,
) -> dict[Any, Any]:
    """Add colorbar 0, 1 or 2, and return a color for each key of `errors`. Darker is larger.

    If no error is known, add no colorbar and return `default_color` for each key.
    """
    percentages = {key: 100 * error for key, error in errors.items() if error is not None}
    if not percentages:
        return dict.fromkeys(errors, default_color)
    values = np.array(list(percentages.values()))
    lower_quartile, median, upper_quartile = np.percentile(values, (25, 50, 75))
    # Without clipping, one outlier would leave all other values the same shade.
    outlier_threshold = max(upper_quartile + 3 * (upper_quartile - lower_quartile), 2 * median)
    upper_limit = min(values.max(), outlier_threshold) or values.max()
    limits = (
        (values.min(), upper_limit) if values.min() < upper_limit else (0, 2 * upper_limit or 1)
    )
    colormap_name, lightest, darkest = _ERROR_COLORMAPS[colorbar_index]
    colormap = ListedColormap(colormaps[colormap_name](np.linspace(lightest, darkest, 24)))
    mappable = ScalarMappable(Normalize(*limits), colormap)
    height = figure.get_size_inches()[1] * DPI
    axes = figure.add_axes((0.04 + colorbar_index * 0.32, 92 / height, 0.28, 16 / height))
    extend = "max" if values.max() > upper_limit else "neither"
    figure.colorbar(mappable, axes, orientation="horizontal", extend=extend)
    axes.set_xlabel(f"{label}\nmedian {median:.3g}%, worst {values.max():.3g}%", size=8)
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=4)
    known_colors = dict(zip(percentages, mappable.to_rgba(values), strict=True))
    return dict.fromkeys(errors, _MISSING_DATA_COLOR) | known_colors


def _add_legend(
    figure: Figure,
    device: Device,
    footer_pixels: int,
    *,
    has_highlights: bool,
    has_missing_data: bool,
) -> None:
    handles = []
    if device.disabled_qubits:
        handles.append(
            Line2D([], [], label="Dead qubit", color=RED, marker="o", linestyle="", markersize=9)
        )
    if device.disabled_couplers:
        handles.append(Line2D([], [], label="Dead coupler", color=RED, marker="x", linestyle=":"))
    if has_highlights:
        label = "In use (wire k starts at wk)"
        handles.append(Line2D([], [], label=label, color=HIGHLIGHT_COLOR, linewidth=8))
    if has_missing_data:
        handles.append(Line2D([], [], label="No data", color=_MISSING_DATA_COLOR, linewidth=4))
    if handles:
        anchor = (0.5, (footer_pixels - 22) / (figure.get_size_inches()[1] * DPI))
        figure.legend(
            handles=handles,
            loc="center",
            bbox_to_anchor=anchor,
            ncols=4,
            frameon=False,
            fontsize=8.5,
            columnspacing=1.2,
        )


def _draw_calibration(figure: Figure, canvas: DeviceCanvas, device: Device) -> None:
    gate_colors = _add_error_colorbar(
        figure, 0, "Gate error, % (upper halves)", device.gate_errors, _DEFAULT_QUBIT_COLOR
    )
    readout_colors = _add_error_colorbar(
        figure, 1, "Readout error, % (lower halves)", device.readout_errors, _DEFAULT_QUBIT_COLOR
    )
    coupler_colors = _add_error_colorbar(figure, 2, "CZ error, % (lines)", device.cz_errors, BLUE)
    disabled_couplers = sorted(device.disabled_couplers)
    canvas.draw_couplers(dict.fromkeys(disabled_couplers, RED), 0.035, linestyles=":")
    canvas.draw_crosses(disabled_couplers)
    canvas.draw_couplers(coupler_colors, 0.14)
    canvas.draw_qubits(gate_colors, _QUBIT_DIAMETER)
    canvas.draw_qubits(readout_colors, _QUBIT_DIAMETER, "bottom")
    canvas.draw_qubits(dict.fromkeys(gate_colors, "none"), _QUBIT_DIAMETER, edge_color=DARK_GRAY)
    canvas.draw_qubits(dict.fromkeys(device.disabled_qubits, RED), _QUBIT_DIAMETER)
    canvas.draw_qubit_numbers(gate_colors)
    canvas.draw_qubit_numbers(device.disabled_qubits, "white")


def draw_device_map(
    device: Device,
    layout: Sequence[int | None] = (),
    used_pairs: Iterable[Sequence[int]] = (),
    title_suffix: str = "",
) -> bytes:
    """Return a PNG of `device` with its error rates, highlighting the qubits and couplers in use.

    `layout[k]` is the qubit of wire k. `used_pairs` holds the qubit pairs of two-qubit gates.
    """
    wire_tags = {qubit: f"w{wire}" for wire, qubit in enumerate(layout) if qubit is not None}
    used_couplers = sorted({(min(pair), max(pair)) for pair in used_pairs})
    used_qubits = sorted({*wire_tags, *(qubit for pair in used_couplers for qubit in pair)})
    # The used qubits come first, so that a truncated map includes them.
    qubits = list(
        dict.fromkeys([*used_qubits, *device.gate_errors, *sorted(device.disabled_qubits)])
    )
    couplers = sorted({*device.cz_errors, *device.disabled_couplers})
    error_tables = (
        device.gate_errors.values(),
        device.readout_errors.values(),
        device.cz_errors.values(),
    )
    calibrated_tables = [errors for errors in map(set, error_tables) if errors - {None}]
    footer_pixels = 165 if calibrated_tables else 50
    canvas = DeviceCanvas(qubits, couplers, footer_pixels)
    usage = f": {format_quantity(len(used_qubits), 'qubit')} in use" if used_qubits else ""
    details = [
        f"{len(device.gate_errors):,} of {format_quantity(len(qubits), 'qubit')} and "
        f"{len(device.cz_errors):,} of {format_quantity(len(couplers), 'coupler')} work"
    ]
    if device.calibration_time:
        details.append(f"calibrated {format_label(device.calibration_time)}")
    with open_figure(canvas.width, canvas.height, auto_layout=False) as figure:
        canvas.create_axes(figure)
        title = format_label(device.backend or "Chip") + title_suffix + usage
        add_title(figure, title, *details, canvas.truncation_note)
        canvas.draw_couplers(dict.fromkeys(used_couplers, HIGHLIGHT_COLOR), 0.38)
        canvas.draw_qubits(dict.fromkeys(used_qubits, HIGHLIGHT_COLOR), 0.9)
        _draw_calibration(figure, canvas, device)
        canvas.draw_tags(wire_tags)
        _add_legend(
            figure,
            device,
            footer_pixels,
            has_highlights=bool(used_qubits),
            has_missing_data=any(None in errors for errors in calibrated_tables),
        )
        return encode_png(figure)
