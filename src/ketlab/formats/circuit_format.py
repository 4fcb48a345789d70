"""What a circuit format declares, so that the loader can detect, read and write it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ketlab.circuit.model import Circuit
from ketlab.runtime.context import ExecutionContext

# A regular expression for the whitespace and comments before a program's first token.
LEADING_TRIVIA = r"(?:\s++|(?://|\#)[^\n]*+|/\*.*?\*/)*+"


@dataclass(frozen=True)
class FormatDefinition:
    """One circuit format. `detect` and `read` take text, or the decoded value if `is_json`."""

    name: str  # the value of the `circuit_format` argument
    suffixes: tuple[str, ...]  # of the files that `file:` may read
    description: str  # completes "Send ..." in the error for unrecognized input
    detect: Callable[[Any], bool]
    read: Callable[[Any, ExecutionContext], Circuit]
    # True if a file's text is certainly in this format. Errors quote only such files, because any
    # other may hold a secret.
    is_certain: Callable[[str], bool]
    write: Callable[[Circuit, ExecutionContext], str] | None = None
    is_json: bool = False
    # A weaker test of text, used only if no format detects it.
    is_plausible: Callable[[str], bool] | None = None
