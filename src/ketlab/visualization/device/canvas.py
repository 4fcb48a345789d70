"""Draw qubits and couplers at their layout positions on a figure."""

import cmath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle

from ketlab.visualization.canvas import DARK_GRAY, DPI, RED, draw_texts
from ketlab.visualization.device.graph_layout import compute_layout, compute_min_distance
from ketlab.visualization.labels import GLYPH_WIDTH_EM

QubitPair = tuple[int, int]

HIGHLIGHT_COLOR = "#ffc933"

_MAX_QUBITS = 1200
_MAX_COUPLERS = 5000
_MAX_SIDE_PIXELS = 1600
_MIN_WIDTH_PIXELS = 1000
_HEADER_PIXELS = 100
_MAX_SPACING_PIXELS = 105
_POINTS_PER_PIXEL = 72 / DPI
# Unit vectors from a qubit to its tag, in order of preference.
_TAG_DIRECTIONS = [cmath.rect(1, cmath.pi * octant / 4) for octant in (2, 1, 3, 6, 7, 5)]


def _select_qubits(qubits: Sequence[int], neighbors: Mapping[int, list[int]]) -> list[int]:
    """Select breadth-first from the first of `qubits`, up to _MAX_QUBITS and _MAX_COUPLERS."""
    selected: set[int] = set()
    coupler_count = 0
    for root in qubits:
        queue = [root]
        for qubit in queue:
            if qubit not in selected:
                coupler_count += sum(neighbor in selected for neighbor in neighbors[qubit])
                if len(selected) == _MAX_QUBITS or coupler_count > _MAX_COUPLERS:
                    return sorted(selected)
                selected.add(qubit)
                queue += neighbors[qubit]
    return sorted(selected)


class DeviceCanvas:
    """The pixel positions of a device's qubits, and methods that draw at them.

    Line widths and diameters are fractions of the distance between the nearest qubits. Qubits
    beyond the size limits have no position, and the drawing methods skip them.
    """

    def __init__(
        self,
        qubits: Sequence[int],
        couplers: Collection[QubitPair],
        footer_pixels: int,
        fixed_positions: Sequence[complex] | None = None,
    ) -> None:
        self._neighbors = defaultdict(list)
        for first, second in couplers:
            self._neighbors[first].append(second)
            self._neighbors[second].append(first)
        if fixed_positions:
            visible_qubits = list(qubits)
            positions = np.array(fixed_positions)
        else:
            visible_qubits = _select_qubits(qubits, self._neighbors)
            index_by_qubit = {qubit: index for index, qubit in enumerate(visible_qubits)}
            edges = [
                (index_by_qubit[first], index_by_qubit[second])
                for first, second in couplers
                if first in index_by_qubit and second in index_by_qubit
            ]
            positions = compute_layout(len(visible_qubits), edges)
        positions = positions / compute_min_distance(positions)
        x_span = np.ptp(positions.real) + 1.6
        y_span = np.ptp(positions.imag) + 1.6
        self._spacing_pixels = min(
            _MAX_SPACING_PIXELS,
            _MAX_SIDE_PIXELS / x_span,
            (_MAX_SIDE_PIXELS - _HEADER_PIXELS - footer_pixels) / y_span,
        )
        self.width = max(self._spacing_pixels * x_span, _MIN_WIDTH_PIXELS)
        self.height = self._spacing_pixels * y_span + _HEADER_PIXELS + footer_pixels
        corner = complex(positions.real.min() - 0.8, positions.imag.min() - 0.8)
        offset = complex((self.width - self._spacing_pixels * x_span) / 2, footer_pixels)
        positions = (positions - corner) * self._spacing_pixels + offset
        self._positions = {
            qubit: (position.real, position.imag)
            for qubit, position in zip(visible_qubits, positions, strict=True)
        }
        self.truncation_note = ""
        if len(visible_qubits) < len(qubits):
            self.truncation_note = f"only {len(visible_qubits):,} qubits are drawn"

    def create_axes(self, figure: Figure) -> None:
        """Add pixel-coordinate axes that cover `figure`. Call this before any drawing method."""
        self._axes = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(0, self.height))
        self._axes.set_axis_off()

    def _filter_couplers(self, couplers: Iterable[QubitPair]) -> list[QubitPair]:
        return [
            (first, second)
            for first, second in couplers
            if first in self._positions and second in self._positions
        ]

    def _filter_qubits(self, qubits: Iterable[int]) -> list[int]:
        return [qubit for qubit in qubits if qubit in self._positions]

    def draw_couplers(
        self, colors: Mapping[QubitPair, Any], line_width: float, **style: Any
    ) -> None:
        """Draw a line for each coupler in `colors`."""
        couplers = self._filter_couplers(colors)
        lines = LineCollection(
            [(self._positions[first], self._positions[second]) for first, second in couplers],
            colors=[colors[coupler] for coupler in couplers],
            linewidths=max(line_width * self._spacing_pixels, 1) * _POINTS_PER_PIXEL,
            zorder=1,
            **style,
        )
        self._axes.add_collection(lines, autolim=False)

    def _draw_markers(self, points: Sequence[Any], diameter: float, **style: Any) -> None:
        if points:
            x, y = np.transpose(points)
            diameter_points = diameter * self._spacing_pixels * _POINTS_PER_PIXEL
            self._axes.scatter(x, y, diameter_points**2, zorder=1, **style)

    def draw_qubits(
        self,
        colors: Mapping[int, Any],
        diameter: float,
        fill_style: Any = "full",
        edge_color: str = "none",
    ) -> None:
        """Draw a circle for each qubit in `colors`. `fill_style` "bottom" draws the lower half."""
        qubits = self._filter_qubits(colors)
        self._draw_markers(
            [self._positions[qubit] for qubit in qubits],
            diameter,
            facecolors=[colors[qubit] for qubit in qubits],
            marker=MarkerStyle("o", fill_style),
            edgecolors=edge_color,
            linewidths=self._spacing_pixels * 0.01,
        )

    def draw_crosses(self, couplers: Iterable[QubitPair]) -> None:
        """Draw a red cross at the midpoint of each coupler."""
        midpoints = [
            np.mean((self._positions[first], self._positions[second]), axis=0)
            for first, second in self._filter_couplers(couplers)
        ]
        line_width = self._spacing_pixels * 0.025
        self._draw_markers(midpoints, 0.18, marker="x", color=RED, linewidths=line_width)

    def draw_qubit_numbers(self, qubits: Iterable[int], color: str = DARK_GRAY) -> None:
        """Draw each qubit's number on it, unless the font would be under 6 pixels."""
        digit_count = len(str(max(self._positions)))
        font_pixels = min(0.28, 0.54 / GLYPH_WIDTH_EM / digit_count) * self._spacing_pixels
        if font_pixels >= 6:
            texts = ((*self._positions[qubit], str(qubit)) for qubit in self._filter_qubits(qubits))
            draw_texts(self._axes, texts, font_pixels, color)

    def _choose_tag_direction(self, qubit: int) -> complex:
        """Return the direction at the largest angle from any coupler. Ties go to the highest."""
        origin = complex(*self._positions[qubit])
        coupler_vectors = [
            complex(*self._positions[neighbor]) - origin
            for neighbor in self._filter_qubits(self._neighbors[qubit])
        ]

        def compute_clearance(direction: complex) -> float:
            angles = (round(abs(cmath.phase(vector / direction)), 1) for vector in coupler_vectors)
            return min(angles, default=0)

        return max(_TAG_DIRECTIONS, key=compute_clearance)

    def draw_tags(self, text_by_qubit: Mapping[int, str]) -> None:
        """Draw each text on a dark background beside its qubit."""
        font_pixels = max(0.2 * self._spacing_pixels, 11)
        distance = 0.32 * self._spacing_pixels + 0.55 * font_pixels
        tags = []
        backgrounds = []
        for qubit in self._filter_qubits(text_by_qubit):
            text = text_by_qubit[qubit]
            center = complex(*self._positions[qubit]) + distance * self._choose_tag_direction(qubit)
            x, y = center.real, center.imag
            half_width = (len(text) - 1) * GLYPH_WIDTH_EM * font_pixels / 2
            tags.append((x, y, text))
            backgrounds.append(((x - half_width, y), (x + half_width, y)))
        line_width = 1.25 * font_pixels * _POINTS_PER_PIXEL
        lines = LineCollection(
            backgrounds, colors=DARK_GRAY, linewidths=line_width, capstyle="round"
        )
        self._axes.add_collection(lines, autolim=False)
        draw_texts(self._axes, tags, font_pixels, HIGHLIGHT_COLOR)
