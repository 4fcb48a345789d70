"""Render a circuit as text, with one row for each wire and time running left to right."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from ketlab.circuit.model import BARRIER, Circuit
from ketlab.runtime.context import ExecutionContext
from ketlab.visualization.circuit.columns import DiagramStyle, OpLabel, OpLabeler, assign_columns

_WIRE_CROSSING = "┼"


def _format_cells(label: OpLabel, wire_count: int) -> list[str]:
    """Return the text of the instruction on each of its wires."""
    text = f"{label.symbol}→{label.bit}" if label.bit else label.symbol
    if label.arguments:
        text += f"({', '.join(label.arguments)})"
    if label.has_numbered_wires:
        cells = [f"{text}:{index}" for index in range(wire_count)]
    else:
        cells = ["●"] * label.control_count + [text] * (wire_count - label.control_count)
    if label.condition:
        cells[-1] += f" {label.condition}"
    return cells


def _build_columns(
    circuit: Circuit, wires: Sequence[int], decimals: int, context: ExecutionContext
) -> list[dict[int, str]]:
    """Return, for each column, the text of its occupied cells by row."""
    row_by_wire = {wire: row for row, wire in enumerate(wires)}
    labeler = OpLabeler(circuit, decimals)
    columns: list[dict[int, str]] = []
    for column_index, op in assign_columns(circuit, row_by_wire, context):
        if column_index == len(columns):
            columns.append({})
            min_character_count = 3 * len(columns) * len(wires)
            context.check_limit(
                "max_export_chars", min_character_count, "Characters of the diagram"
            )
        texts = zip(op.wires, _format_cells(labeler.build_label(op), len(op.wires)), strict=True)
        cells = {row_by_wire[wire]: text for wire, text in texts if wire in row_by_wire}
        top, bottom = min(cells), max(cells)
        if bottom > top and op.name != BARRIER:
            corners = {top: "╭", bottom: "╰"}
            cells = {row: corners.get(row, "├") + text for row, text in cells.items()}
            cells = dict.fromkeys(range(top, bottom), _WIRE_CROSSING) | cells
        columns[column_index] |= cells
    return columns


def render_text_lines(
    circuit: Circuit, style: DiagramStyle, context: ExecutionContext
) -> Iterator[str]:
    """Yield the lines of the diagram, folded at `style.line_width` characters."""
    wires = style.select_wires(circuit)
    digit_count = len(str(wires[-1]))
    row_labels = [f"{wire:>{digit_count}}: " for wire in wires]
    wire_start = "|0⟩ ─" if style.show_initial_state else "─"
    rows = [[label + wire_start] for label in row_labels]
    fold_width = len(rows[0][0])
    has_columns = False
    columns = _build_columns(circuit, wires, style.decimals, context)
    for column in context.iterate_with_checks(columns):
        cell_widths = {
            row: len(cell) if cell.isascii() else cell_len(cell) for row, cell in column.items()
        }
        column_width = max(cell_widths.values()) + 2
        if has_columns and fold_width + column_width + 1 > style.line_width:
            yield from ("".join(row) + "»" for row in rows)
            yield ""
            rows = [[label + "«"] for label in row_labels]
            fold_width = len(rows[0][0])
        empty_cell = "─" * column_width
        for index, row in enumerate(rows):
            if index in column:
                row.append("─" + column[index] + empty_cell[cell_widths[index] + 1 :])
            else:
                row.append(empty_cell)
        fold_width += column_width
        has_columns = True
    yield from ("".join(row) + "┤" for row in rows)
