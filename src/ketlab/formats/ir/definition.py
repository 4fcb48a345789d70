"""The registry entries of the two JSON formats."""

import re

from ketlab.formats.circuit_format import LEADING_TRIVIA, FormatDefinition
from ketlab.formats.ir.gate_list import GATE_LIST_EXAMPLE, read_gate_list
from ketlab.formats.ir.reader import read_ir
from ketlab.formats.ir.writer import IR_KIND, write_ir

_LIST_START = re.compile(LEADING_TRIVIA + r"\[", re.DOTALL)


def _is_gate_list_text(text: str) -> bool:
    return _LIST_START.match(text) is not None and '"name"' in text and '"index"' in text


GATE_LIST_FORMAT = FormatDefinition(
    name="qir",
    suffixes=(".json",),
    description=f"a gate list such as {GATE_LIST_EXAMPLE}",
    detect=lambda document: isinstance(document, list),
    read=read_gate_list,
    is_certain=_is_gate_list_text,
    is_json=True,
)
IR_FORMAT = FormatDefinition(
    name="ir",
    suffixes=(".json",),
    description="an ir object",
    detect=lambda document: True,  # the last JSON format: its reader explains any other value
    read=read_ir,
    is_certain=lambda text: f'"{IR_KIND}"' in text,
    write=lambda circuit, context: write_ir(circuit),
    is_json=True,
)
