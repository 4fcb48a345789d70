"""A diagram as layers of shapes, rendered to SVG here and to PNG in `raster`.

Coordinates are in pixels, and y increases downward.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from html import escape
from typing import NamedTuple

from rich.cells import cell_len

from ketlab.visualization.labels import GLYPH_CENTER_EM, GLYPH_WIDTH_EM

CORNER_RADIUS_PIXELS = 4


class ShapeStyle(NamedTuple):
    """The colors and the line width or font size of a layer's shapes."""

    fill: str = "none"
    stroke: str = "none"
    size_pixels: float = 1.2  # line width or font size
    is_dashed: bool = False


class SceneLayer(Enum):
    """The layers of a scene and their styles, from back to front."""

    WIRE = ShapeStyle(stroke="#6b7280", size_pixels=1)
    BARRIER = ShapeStyle(stroke="#9ca3af", size_pixels=2, is_dashed=True)
    CONNECTOR = ShapeStyle(stroke="#1e4e8c", size_pixels=2)
    GATE = ShapeStyle("#dbeafe", "#1e4e8c")
    ROTATION = ShapeStyle("#fef0d5", "#b45309")
    CUSTOM = ShapeStyle("#ede9fe", "#6d28d9")
    CHANNEL = ShapeStyle("#fee2e2", "#b91c1c", is_dashed=True)
    CLASSICAL = ShapeStyle("#f3f4f6", "#374151")
    CONTROL = ShapeStyle("#1e4e8c")
    PLUS = ShapeStyle(stroke="#ffffff", size_pixels=2)
    METER = ShapeStyle(stroke="#374151")
    NAME = ShapeStyle("#111827", size_pixels=14)
    ARGUMENTS = ShapeStyle("#374151", size_pixels=11)
    CAPTION = ShapeStyle("#9d174d", size_pixels=11)

    def measure_text(self, text: str) -> float:
        """Return the width of `text` in pixels, at this layer's font size."""
        return cell_len(text) * GLYPH_WIDTH_EM * self.value.size_pixels


class BoxShape(NamedTuple):
    """A rounded rectangle centered on (x, y)."""

    x: int
    y: int
    width: int
    height: int


class CircleShape(NamedTuple):
    """A circle centered on (x, y)."""

    x: int
    y: int
    radius: int


class LineShape(NamedTuple):
    """A segment from (x, y) to (x + dx, y + dy)."""

    x: int
    y: int
    dx: int
    dy: int


class TextShape(NamedTuple):
    """Monospaced text centered on (x, y)."""

    x: int
    y: int
    text: str


Shape = BoxShape | CircleShape | LineShape | TextShape


@dataclass
class Scene:
    """The size of a diagram, and its shapes by layer."""

    width: int = 0
    height: int = 0
    truncation_note: str = ""  # how much of the circuit is drawn; empty if all of it is
    shapes: dict[SceneLayer, list[Shape]] = field(default_factory=lambda: defaultdict(list))

    def add_shapes(self, layer: SceneLayer, *shapes: Shape) -> None:
        """Append `shapes` to `layer`."""
        self.shapes[layer] += shapes

    def iterate_layers(self) -> Iterator[tuple[ShapeStyle, list[Shape]]]:
        """Yield the style and the shapes of each non-empty layer, from back to front."""
        return ((layer.value, self.shapes[layer]) for layer in SceneLayer if self.shapes.get(layer))


def _format_svg_element(shape: BoxShape | CircleShape | TextShape, style: ShapeStyle) -> str:
    match shape:
        case BoxShape(x, y, width, height):
            corner = f"x='{x - width // 2}' y='{y - height // 2}'"
            return f"<rect {corner} width='{width}' height='{height}' rx='{CORNER_RADIUS_PIXELS}'/>"
        case CircleShape(x, y, radius):
            return f"<circle cx='{x}' cy='{y}' r='{radius}'/>"
        case TextShape(x, y, text):
            baseline = round(y + GLYPH_CENTER_EM * style.size_pixels)
            return f"<text x='{x}' y='{baseline}'>{escape(text, quote=False)}</text>"


def render_svg_lines(scene: Scene) -> Iterator[str]:
    """Yield the lines of an SVG document. Single quotes need no escaping in a JSON reply."""
    width, height = scene.width, scene.height
    yield (
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' "
        f"viewBox='0 0 {width} {height}' text-anchor='middle' "
        "font-family='DejaVu Sans Mono,Menlo,Consolas,monospace'>"
    )
    yield f"<rect width='{width}' height='{height}' fill='#ffffff'/>"
    for style, shapes in scene.iterate_layers():
        size_attribute = "font-size" if isinstance(shapes[0], TextShape) else "stroke-width"
        dash_attribute = " stroke-dasharray='4 3'" if style.is_dashed else ""
        yield (
            f"<g fill='{style.fill}' stroke='{style.stroke}' "
            f"{size_attribute}='{style.size_pixels}'{dash_attribute}>"
        )
        lines = (shape for shape in shapes if isinstance(shape, LineShape))
        if path_data := "".join(f"M{x} {y}l{dx} {dy}" for x, y, dx, dy in lines):
            yield f"<path d='{path_data}'/>"
        other_shapes = (shape for shape in shapes if not isinstance(shape, LineShape))
        yield "".join(_format_svg_element(shape, style) for shape in other_shapes) + "</g>"
    yield "</svg>"
