"""Utilities common to all plots: figures, colors, fast text rendering and PNG encoding."""

import io
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.textpath import TextPath
from matplotlib.transforms import IdentityTransform
from numpy.typing import NDArray
from PIL import Image

from ketlab.visualization.labels import GLYPH_CENTER_EM, GLYPH_WIDTH_EM

DPI = 150
BLUE = "#2b6cb0"
LIGHT_BLUE = "#7fb0e0"
ORANGE = "#e08214"
RED = "#d7191c"
LIGHT_GRAY = "#e5e7eb"
GRAY = "#5b6470"
DARK_GRAY = "#1f2937"
ERROR_BAR_STYLE = {"ecolor": DARK_GRAY, "elinewidth": 1, "capsize": 2.5}

_TARGET_PNG_BYTES = 100_000  # a larger image is encoded again with a smaller palette
_MATPLOTLIB_LOCK = threading.Lock()  # matplotlib's fonts and caches are not thread-safe


@contextmanager
def open_figure(width: float, height: float, *, auto_layout: bool = True) -> Iterator[Figure]:
    """Yield a figure of `width` by `height` pixels. Use matplotlib only inside this block."""
    with _MATPLOTLIB_LOCK:
        figure = Figure((width / DPI, height / DPI), DPI, facecolor="white")
        figure.set_layout_engine(
            ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08) if auto_layout else "none"
        )
        yield figure


def _encode_image(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return buffer.getvalue()


def _reduce_colors(pixels: NDArray[np.uint8], palette_size: int) -> Image.Image:
    """Quantize RGBA `pixels`, repeatedly adding the color with the largest total squared error.

    Pillow's quantizers would alter the colors that encode data.
    """
    packed_pixels = pixels.view("<u4")[..., 0] & 0xFFFFFF
    packed_colors, pixel_counts = np.unique(packed_pixels, return_counts=True)
    colors = packed_colors.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].astype(np.int32)
    palette = []
    palette_indices = np.zeros(len(packed_colors), np.uint8)
    squared_errors = np.full(len(packed_colors), 1 << 20)
    for index in range(palette_size):
        palette.append(colors[np.argmax(squared_errors * pixel_counts)])
        squared_distances = np.square(colors - palette[-1]).sum(axis=1)
        palette_indices[squared_distances < squared_errors] = index
        squared_errors = np.minimum(squared_errors, squared_distances)
    image = Image.fromarray(palette_indices[np.searchsorted(packed_colors, packed_pixels)])
    image.putpalette(np.ravel(palette).tolist())
    return image


def encode_png(figure: Figure) -> bytes:
    """Render `figure` as a palette PNG."""
    for text in figure.findobj(Text):  # a matplotlibrc could otherwise send callers' names to TeX
        text.set_usetex(False)
    canvas: Any = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())
    png = _encode_image(_reduce_colors(pixels, 200))
    return png if len(png) <= _TARGET_PNG_BYTES else _encode_image(_reduce_colors(pixels, 64))


def add_title(figure: Figure, title: str, *details: str) -> None:
    """Add `title`, and a subtitle that joins the non-empty `details`."""
    subtitle = " · ".join(filter(None, details))
    width, height = figure.get_size_inches() * DPI
    figure.text(
        24 / width, 1 - 20 / height, title, size=12, weight="bold", color=DARK_GRAY, va="top"
    )
    font_size = min(9, 0.82 * width / max(len(subtitle), 1))
    figure.text(24 / width, 1 - 56 / height, subtitle, size=font_size, color=GRAY, va="top")
    layout_engine = figure.get_layout_engine()
    if isinstance(layout_engine, ConstrainedLayoutEngine):
        layout_engine.set(rect=(0, 0, 1, 1 - 84 / height))


def apply_axes_style(axes: Axes, grid_axis: Literal["x", "y", "both"]) -> None:
    """Hide the top and right spines, and draw grid lines for `grid_axis` behind the data."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid_axis, color=LIGHT_GRAY)
    axes.set_axisbelow(True)


@cache
def _build_glyph_path(character: str) -> Path:
    """Return the outline of `character` at font size 1, centered on the origin."""
    if character.isspace():
        return Path(np.empty((0, 2)))
    outline = TextPath((0, 0), character, 100, FontProperties(family="DejaVu Sans Mono"))
    center = (GLYPH_WIDTH_EM / 2, GLYPH_CENTER_EM)
    return Path(np.asarray(outline.vertices) / 100 - center, outline.codes)


def draw_texts(
    axes: Axes,
    texts: Iterable[tuple[float, float, str]],
    font_pixels: float,
    color: str = DARK_GRAY,
) -> None:
    """Draw each (x, y, text) in a monospaced font, centered on its data coordinates.

    One collection of glyph outlines renders about 100 times as fast as Text artists.
    """
    paths = []
    anchors = []
    for x, y, text in texts:
        offsets = (np.arange(len(text)) - (len(text) - 1) / 2) * GLYPH_WIDTH_EM
        for character, offset in zip(text, offsets, strict=True):
            glyph = _build_glyph_path(character)
            paths.append(Path(np.add(glyph.vertices, (offset, 0)), glyph.codes))
            anchors.append((x, y))
    if paths:
        glyphs = PathCollection(
            paths, [(font_pixels * 72 / DPI) ** 2], offsets=anchors, offset_transform=axes.transData
        )
        glyphs.set(transform=IdentityTransform(), facecolor=color, linewidth=0, snap=False)
        glyphs.set(zorder=9, in_layout=False, clip_on=False)
        axes.add_collection(glyphs, autolim=False)
