"""Column assignment and instruction labels, common to text and graphical circuit diagrams."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ketlab.circuit.angles import format_infix
from ketlab.circuit.conditions import ALWAYS, Clause
from ketlab.circuit.delays import get_duration
from ketlab.circuit.gates import BASE_GATE_NAMES
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op
from ketlab.runtime.context import ExecutionContext
from ketlab.visualization.labels import escape_unprintable

_GATE_SYMBOLS = {
    "phase": "P",
    "sdg": "S†",
    "tdg": "T†",
    "sxdg": "SX†",
    "swap": "×",
    MEASURE: "M",
    RESET: "|0⟩",
    BARRIER: "░",
}


@dataclass(frozen=True)
class DiagramStyle:
    """The caller's diagram options. `line_width` is in characters."""

    decimals: int
    line_width: int
    show_all_wires: bool
    show_initial_state: bool

    def select_wires(self, circuit: Circuit) -> Sequence[int]:
        """Return the wires to draw: the used ones, or all if none is used or `show_all_wires`."""
        used_wires = circuit.active_wires
        if self.show_all_wires or not used_wires:
            return range(circuit.n_wires)
        return sorted(used_wires)


class OpLabel(NamedTuple):
    """The text of one instruction. Fields that do not apply are empty."""

    base_gate: str  # the gate's name without its controls
    control_count: int
    symbol: str
    arguments: list[str]
    bit: str
    condition: str
    has_numbered_wires: bool  # for a matrix or a channel, whose wire order is otherwise invisible


class OpLabeler:
    """Builds the labels of a circuit's instructions. `escape` is applied to the caller's names."""

    def __init__(
        self, circuit: Circuit, decimals: int, escape: Callable[[str], str] = escape_unprintable
    ) -> None:
        self._decimals = decimals
        self._escape = escape
        self._bit_labels = circuit.bit_labels
        self._register_by_bits: dict[tuple[int, ...], str] = {}
        first_bit = 0
        for name, declared_size in circuit.registers:
            bit_count = declared_size or 1
            self._register_by_bits[tuple(range(first_bit, first_bit + bit_count))] = name
            first_bit += bit_count

    def _format_number(self, value: float) -> str:
        notation = "f" if abs(value) < 1e9 else "e"
        return f"{value:.{self._decimals}{notation}}"

    def _format_clause(self, clause: Clause) -> str:
        if register := self._register_by_bits.get(tuple(bit for bit, _ in clause)):
            value = sum(state << index for index, (_, state) in enumerate(clause))
            return f"{self._escape(register)}={value if len(clause) <= 64 else hex(value)}"
        return "&".join(f"{self._escape(self._bit_labels[bit])}={state}" for bit, state in clause)

    def _format_condition(self, op: Op) -> str:
        if op.condition == ALWAYS:
            return ""
        return f"if {'|'.join(map(self._format_clause, op.condition)) or 'never'}"

    def build_label(self, op: Op) -> OpLabel:
        """Return the label of `op`."""
        base_gate = op.name
        control_count = 0
        while base_gate in BASE_GATE_NAMES:
            base_gate = BASE_GATE_NAMES[base_gate]
            control_count += 1
        angles = [format_infix(angle, self._format_number, self._escape) for angle in op.params]
        duration = get_duration(op)
        return OpLabel(
            base_gate,
            control_count,
            _GATE_SYMBOLS.get(base_gate) or self._escape(base_gate.upper()),
            [duration] if duration else angles,
            "" if op.bit is None else self._escape(self._bit_labels[op.bit]),
            self._format_condition(op),
            len(op.wires) > 1 and (op.matrix is not None or bool(op.kraus)),
        )


def assign_columns(
    circuit: Circuit, row_by_wire: Mapping[int, int], context: ExecutionContext
) -> Iterator[tuple[int, Op]]:
    """Yield (column, op). An op occupies every row between its wires, so that none overlap."""
    next_column_by_row = [0] * (max(row_by_wire.values(), default=0) + 1)
    next_column_by_bit = [0] * len(circuit.bit_labels)
    for op in context.iterate_with_checks(circuit.ops):
        rows = [row_by_wire[wire] for wire in op.wires if wire in row_by_wire]
        if not rows:
            continue
        top, bottom = min(rows), max(rows)
        bits = op.bits if next_column_by_bit else ()
        column = max(
            [*next_column_by_row[top : bottom + 1], *(next_column_by_bit[bit] for bit in bits)]
        )
        next_column_by_row[top : bottom + 1] = [column + 1] * (bottom + 1 - top)
        for bit in bits:
            next_column_by_bit[bit] = column + 1
        yield column, op
