"""Rasterize a scene as a PNG."""

from matplotlib.collections import PathCollection
from matplotlib.patches import BoxStyle
from matplotlib.path import Path

from ketlab.visualization.canvas import DPI, draw_texts, encode_png, open_figure
from ketlab.visualization.circuit.scene import (
    CORNER_RADIUS_PIXELS,
    BoxShape,
    CircleShape,
    LineShape,
    Scene,
    TextShape,
)

_MAX_SIDE_PIXELS = 1600
_MAX_SCALE = 2


def _build_path(shape: BoxShape | CircleShape | LineShape) -> Path:
    match shape:
        case BoxShape(x, y, width, height):
            box_style = BoxStyle.Round(0, CORNER_RADIUS_PIXELS)
            return box_style(x - width / 2, y - height / 2, width, height, 1)
        case CircleShape(x, y, radius):
            return Path.circle((x, y), radius)
        case LineShape(x, y, dx, dy):
            return Path([(x, y), (x + dx, y + dy)])


def render_png(scene: Scene) -> bytes:
    """Return `scene` as a PNG, scaled so that no side exceeds _MAX_SIDE_PIXELS."""
    scale = min(_MAX_SCALE, _MAX_SIDE_PIXELS / max(scene.width, scene.height))
    with open_figure(scene.width * scale, scene.height * scale, auto_layout=False) as figure:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, scene.width), ylim=(scene.height, 0))
        axes.set_axis_off()
        for style, shapes in scene.iterate_layers():
            texts = (shape for shape in shapes if isinstance(shape, TextShape))
            draw_texts(axes, texts, style.size_pixels * scale, style.fill)
            paths = PathCollection(
                [_build_path(shape) for shape in shapes if not isinstance(shape, TextShape)],
                facecolors=style.fill,
                edgecolors=style.stroke,
                linewidths=style.size_pixels * scale * 72 / DPI,
                linestyles="--" if style.is_dashed else "-",
            )
            axes.add_collection(paths, autolim=False)
        return encode_png(figure)
