"""The registry entry of QCIS."""

import re

from ketlab.formats.circuit_format import LEADING_TRIVIA, FormatDefinition
from ketlab.formats.qcis.reader import MNEMONICS, read_qcis
from ketlab.formats.qcis.writer import write_qcis

_FIRST_INSTRUCTION = re.compile(
    LEADING_TRIVIA + r"(\w++)[ \t\xa0]++[QqGg]\d++(?![\w\[])", re.DOTALL
)


def _has_known_first_mnemonic(text: str) -> bool:
    instruction = _FIRST_INSTRUCTION.match(text)
    return instruction is not None and instruction[1].upper() in MNEMONICS


QCIS_FORMAT = FormatDefinition(
    name="qcis",
    suffixes=(".qcis",),
    description='QCIS such as "H Q0"',
    detect=lambda text: _FIRST_INSTRUCTION.match(text) is not None,
    read=read_qcis,
    is_certain=_has_known_first_mnemonic,
    write=write_qcis,
)
