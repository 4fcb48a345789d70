"""Lay out a circuit as a scene, folded into several lines if it exceeds the page width."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

from ketlab.circuit.gates import GATES
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op
from ketlab.runtime.context import ExecutionContext
from ketlab.visualization.circuit.columns import DiagramStyle, OpLabel, OpLabeler, assign_columns
from ketlab.visualization.circuit.scene import (
    BoxShape,
    CircleShape,
    LineShape,
    Scene,
    SceneLayer,
    TextShape,
)
from ketlab.visualization.labels import (
    escape_missing_glyphs,
    escape_unprintable,
    format_quantity,
    truncate_label,
)

_ROW_PIXELS = 50
_BOX_PIXELS = 32
_GAP_PIXELS = 10
_MARGIN_PIXELS = 16
_UNBOXED_GATE_PIXELS = 22
_PIXELS_PER_CHARACTER = 14  # so that a line_width folds images and text at about the same gate
_MAX_NAME_LENGTH = 20
_MAX_DETAIL_LENGTH = 44
# The arc of the measurement symbol, as offsets from the center of its box.
_METER_ARC = [
    (round(-10 * math.cos(k * math.pi / 6)), round(6 - 10 * math.sin(k * math.pi / 6)))
    for k in range(7)
]


class PageFormat(NamedTuple):
    """The maximum width and height of a diagram, and the function that escapes its names."""

    max_side_pixels: int
    escape: Callable[[str], str]


PNG_PAGE = PageFormat(1900, escape_missing_glyphs)
SVG_PAGE = PageFormat(20_000, escape_unprintable)


@dataclass(frozen=True)
class _LabeledOp:
    """An instruction with its label, and the dimensions that follow from it."""

    op: Op
    label: OpLabel

    @property
    def is_unboxed(self) -> bool:
        """Whether the targets are drawn as a conventional symbol instead of a box."""
        gate = self.label.base_gate
        return gate in ("swap", BARRIER) or (self.label.control_count > 0 and gate in ("x", "z"))

    @property
    def argument_text(self) -> str:
        return truncate_label(", ".join(self.label.arguments), _MAX_DETAIL_LENGTH)

    @property
    def caption(self) -> str:
        destination = f"→{self.label.bit}" if self.label.bit else ""
        text = " ".join(filter(None, (destination, self.label.condition)))
        return truncate_label(text, _MAX_DETAIL_LENGTH)

    def format_name(self, operand_index: int) -> str:
        name = truncate_label(self.label.symbol, _MAX_NAME_LENGTH)
        return f"{name}:{operand_index}" if self.label.has_numbered_wires else name

    @property
    def box_width(self) -> int:
        if self.is_unboxed:
            return _UNBOXED_GATE_PIXELS
        name_width = SceneLayer.NAME.measure_text(self.format_name(len(self.op.wires) - 1))
        argument_width = SceneLayer.ARGUMENTS.measure_text(self.argument_text)
        return 2 * math.ceil(max(_BOX_PIXELS, name_width + 10, argument_width + 10) / 2)

    @property
    def width(self) -> int:
        return max(self.box_width, math.ceil(SceneLayer.CAPTION.measure_text(self.caption)))

    @property
    def box_layer(self) -> SceneLayer:
        gate = GATES.get(self.op.name)
        if self.op.name in (MEASURE, RESET):
            return SceneLayer.CLASSICAL
        if self.op.kraus or (gate and gate.kraus):
            return SceneLayer.CHANNEL
        if gate is None:
            return SceneLayer.CUSTOM
        return SceneLayer.ROTATION if self.op.params else SceneLayer.GATE


def _draw_operand(scene: Scene, labeled_op: _LabeledOp, operand_index: int, x: int, y: int) -> None:
    gate = labeled_op.label.base_gate
    if operand_index < labeled_op.label.control_count or (labeled_op.is_unboxed and gate == "z"):
        scene.add_shapes(SceneLayer.CONTROL, CircleShape(x, y, 5))
    elif gate == BARRIER:
        scene.add_shapes(SceneLayer.BARRIER, LineShape(x, y - _ROW_PIXELS // 2, 0, _ROW_PIXELS))
    elif gate == "swap":
        cross = (LineShape(x - 7, y - 7, 14, 14), LineShape(x - 7, y + 7, 14, -14))
        scene.add_shapes(SceneLayer.CONNECTOR, *cross)
    elif labeled_op.is_unboxed:
        scene.add_shapes(SceneLayer.CONTROL, CircleShape(x, y, 11))
        scene.add_shapes(SceneLayer.PLUS, LineShape(x - 7, y, 14, 0), LineShape(x, y - 7, 0, 14))
    else:
        scene.add_shapes(labeled_op.box_layer, BoxShape(x, y, labeled_op.box_width, _BOX_PIXELS))
        name = labeled_op.format_name(operand_index)
        if gate == MEASURE:
            arc = (
                LineShape(x + x0, y + y0, x1 - x0, y1 - y0)
                for (x0, y0), (x1, y1) in pairwise(_METER_ARC)
            )
            scene.add_shapes(SceneLayer.METER, *arc, LineShape(x, y + 6, 8, -14))
        elif labeled_op.argument_text:
            scene.add_shapes(SceneLayer.NAME, TextShape(x, y - 7, name))
            scene.add_shapes(SceneLayer.ARGUMENTS, TextShape(x, y + 8, labeled_op.argument_text))
        else:
            scene.add_shapes(SceneLayer.NAME, TextShape(x, y, name))


class _SceneBuilder:
    """Appends folds to a scene. Wires that do not fit share one last row, where connectors end."""

    def __init__(self, wires: Sequence[int], style: DiagramStyle, page: PageFormat) -> None:
        self.visible_row_count = min(len(wires), page.max_side_pixels // _ROW_PIXELS - 3)
        self.row_by_wire = {
            wire: min(row, self.visible_row_count) for row, wire in enumerate(wires)
        }
        suffix = " |0⟩" if style.show_initial_state else ""
        self._row_labels = [f"{wire}{suffix}" for wire in wires[: self.visible_row_count]]
        if len(wires) > self.visible_row_count:
            self._row_labels.append("…")
        label_width = math.ceil(max(map(SceneLayer.NAME.measure_text, self._row_labels)))
        self.wire_start_x = _MARGIN_PIXELS + label_width + _GAP_PIXELS
        self.fold_height = _ROW_PIXELS * len(self._row_labels) + _ROW_PIXELS // 2
        self.scene = Scene(height=_MARGIN_PIXELS // 2)

    def _get_row_y(self, row: int) -> int:
        return self.scene.height + _ROW_PIXELS * row + _ROW_PIXELS // 2

    def _draw_op(self, labeled_op: _LabeledOp, x: int) -> None:
        row_by_operand = {
            operand_index: self.row_by_wire[wire]
            for operand_index, wire in enumerate(labeled_op.op.wires)
            if wire in self.row_by_wire
        }
        top, bottom = min(row_by_operand.values()), max(row_by_operand.values())
        if bottom > top and labeled_op.op.name != BARRIER:
            connector = LineShape(x, self._get_row_y(top), 0, _ROW_PIXELS * (bottom - top))
            self.scene.add_shapes(SceneLayer.CONNECTOR, connector)
        for operand_index, row in row_by_operand.items():
            if row < self.visible_row_count:
                _draw_operand(self.scene, labeled_op, operand_index, x, self._get_row_y(row))
        if labeled_op.caption:
            caption_y = self._get_row_y(bottom) + _ROW_PIXELS // 2 - 1
            self.scene.add_shapes(SceneLayer.CAPTION, TextShape(x, caption_y, labeled_op.caption))

    def add_fold(self, columns: Sequence[list[_LabeledOp]], *, is_continued: bool) -> None:
        """Draw one line of columns. With `is_continued`, its wires end in arrowheads."""
        scene = self.scene
        x = self.wire_start_x + _GAP_PIXELS
        for column in columns:
            width = _measure_column(column)
            for labeled_op in column:
                self._draw_op(labeled_op, x + width // 2)
            x += width
        x += _GAP_PIXELS
        for row, label in enumerate(self._row_labels):
            y = self._get_row_y(row)
            label_x = (
                self.wire_start_x - _GAP_PIXELS - round(SceneLayer.NAME.measure_text(label) / 2)
            )
            scene.add_shapes(SceneLayer.NAME, TextShape(label_x, y, label))
            layer = SceneLayer.WIRE if row < self.visible_row_count else SceneLayer.BARRIER
            scene.add_shapes(layer, LineShape(self.wire_start_x, y, x - self.wire_start_x, 0))
            if is_continued:
                scene.add_shapes(SceneLayer.WIRE, LineShape(x, y, -5, -4), LineShape(x, y, -5, 4))
        scene.width = max(scene.width, x + _MARGIN_PIXELS)
        scene.height += self.fold_height

    def add_truncation_note(self, note: str) -> None:
        """Add a footnote. `note` counts the instructions and wires that are drawn."""
        scene = self.scene
        text = f"Only {note} are drawn."
        width = math.ceil(SceneLayer.NAME.measure_text(text))
        scene.add_shapes(
            SceneLayer.NAME, TextShape(_MARGIN_PIXELS + width // 2, scene.height, text)
        )
        scene.width = max(scene.width, width + 2 * _MARGIN_PIXELS)
        scene.height += _ROW_PIXELS // 2
        scene.truncation_note = note


def _measure_column(column: Sequence[_LabeledOp]) -> int:
    return max((labeled_op.width for labeled_op in column), default=0) + _GAP_PIXELS


def _split_into_folds(
    columns: Iterator[list[_LabeledOp]], max_width: int
) -> Iterator[list[list[_LabeledOp]]]:
    fold: list[list[_LabeledOp]] = []
    fold_width = 0
    for column in columns:
        column_width = _measure_column(column)
        if fold and fold_width + column_width > max_width:
            yield fold
            fold = []
            fold_width = 0
        fold.append(column)
        fold_width += column_width
    yield fold


def build_circuit_scene(
    circuit: Circuit, style: DiagramStyle, page: PageFormat, context: ExecutionContext
) -> Scene:
    """Return the scene of the longest prefix of `circuit` that fits `page`."""
    wires = style.select_wires(circuit)
    builder = _SceneBuilder(wires, style, page)
    labeler = OpLabeler(circuit, style.decimals, page.escape)
    columns: list[list[Op]] = []
    for column_index, op in assign_columns(circuit, builder.row_by_wire, context):
        if column_index == len(columns):
            columns.append([])
        columns[column_index].append(op)
    overflow_row = builder.visible_row_count

    def is_visible(op: Op) -> bool:
        return any(builder.row_by_wire.get(wire, overflow_row) < overflow_row for wire in op.wires)

    def label_column(ops: list[Op]) -> list[_LabeledOp]:
        context.throttle_and_check()
        return [_LabeledOp(op, labeler.build_label(op)) for op in ops if is_visible(op)]

    page_width = min(_PIXELS_PER_CHARACTER * style.line_width, page.max_side_pixels)
    max_fold_width = page_width - builder.wire_start_x - 2 * _GAP_PIXELS - _MARGIN_PIXELS
    max_fold_count = (page.max_side_pixels - _ROW_PIXELS) // builder.fold_height
    folds = _split_into_folds(filter(None, map(label_column, columns)), max_fold_width)
    op_count = sum(map(len, columns))
    visible_count = sum(
        is_visible(op) for ops in context.iterate_with_checks(columns) for op in ops
    )
    drawn_count = 0
    for fold in islice(folds, max_fold_count):
        drawn_count += sum(map(len, fold))
        builder.add_fold(fold, is_continued=drawn_count < visible_count)
    if drawn_count < op_count or builder.visible_row_count < len(wires):
        builder.add_truncation_note(
            f"{drawn_count:,} of {format_quantity(op_count, 'instruction')}, "
            f"on {builder.visible_row_count:,} of {format_quantity(len(wires), 'wire')}"
        )
    return builder.scene
