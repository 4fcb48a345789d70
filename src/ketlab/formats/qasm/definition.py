"""The registry entry of OpenQASM 2 and 3."""

import re

from ketlab.circuit.model import Circuit
from ketlab.formats.circuit_format import LEADING_TRIVIA, FormatDefinition
from ketlab.formats.qasm.reader import read_qasm
from ketlab.formats.qasm.writer import write_qasm
from ketlab.runtime.context import ExecutionContext

_PROGRAM_START = re.compile(
    LEADING_TRIVIA
    + r"(?:(?i:openqasm)\b|(?:include|qreg|creg|qubit|bit|gate|opaque|input|const)\b)",
    re.DOTALL,
)


def _has_program_start(text: str) -> bool:
    return _PROGRAM_START.match(text) is not None


def _write_version_3(circuit: Circuit, context: ExecutionContext) -> str:
    text, _ = write_qasm(circuit, 3, context, whole_register=False)
    return text


QASM_FORMAT = FormatDefinition(
    name="qasm",
    suffixes=(".qasm", ".qasm3"),
    description='OpenQASM starting with "OPENQASM 2.0;" or "OPENQASM 3.0;"',
    detect=_has_program_start,
    read=read_qasm,
    is_certain=_has_program_start,
    write=_write_version_3,
    is_plausible=lambda text: ";" in text or "$" in text,
)
