"""Tokenize OpenQASM lazily."""

import re

from ketlab.circuit.conditions import StepCharger
from ketlab.errors import InvalidInputError, LimitExceededError, format_value

_NUMBER_PATTERN = r"(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
NUMBER_LITERAL = re.compile(rf"[-+]?{_NUMBER_PATTERN}")
TRIVIA_PATTERN = r"(?:\s++|//[^\n]*+|/\*(?s:.*?)\*/)*+"  # whitespace and comments
_TOKEN_PATTERN = rf"""{TRIVIA_PATTERN}(
    [(),;\[\]] | PRAGMA\b[^\n]*+ | 0[bBxXoO][0-9a-fA-F_]++ | {_NUMBER_PATTERN} | \$[0-9]++
    | [^\W\d]\w*+ | "[^"\n]*+" | '[^'\n]*+' | -> | \*\* | [=!<>+-]= | && | \|\| | /\* | \S | \Z
)"""
# In version 2, `pragma` without `#` is an ordinary identifier.
_TOKEN_MATCHER_BY_VERSION = {
    version: re.compile(_TOKEN_PATTERN.replace("PRAGMA", pragma_pattern), re.VERBOSE).match
    for version, pragma_pattern in ((2, r"\#pragma"), (3, r"\#?pragma"))
}
_MAX_NESTING_DEPTH = 64


class TokenStream:
    """A cursor over tokens. `current` is the next token, at `offset`, and is empty at the end.

    As a context manager, the stream counts one level of nesting.
    """

    def __init__(self, text: str, version: int, charge_steps: StepCharger) -> None:
        self.text = text
        self.version = version
        self.charge_steps = charge_steps
        self.current = ""
        # Gates that a version 2 program defines. Version 3 may reserve their names.
        self.defined_gate_names: set[str] = set()
        self.offset = 0
        self.evaluation_steps = 0  # the cost of evaluating the expressions parsed so far
        self._previous_end_offset = 0
        self._end_offset = 0
        self._depth = 0
        self._match_token = _TOKEN_MATCHER_BY_VERSION[version]
        self.pop_token()

    def pop_token(self) -> str:
        """Return the current token, and advance to the next."""
        self.charge_steps(2)
        token = self.current
        match = self._match_token(self.text, self._end_offset)
        assert match is not None
        self._previous_end_offset = self._end_offset
        self.current = match[1]
        self.offset, self._end_offset = match.span(1)
        if self.current == "/*":
            raise InvalidInputError("A comment opens with /* and never closes. End it with */")
        if self.current == "^" and self.version == 2:
            self.current = "**"
        return token

    def move_to_offset(self, offset: int) -> None:
        """Make the first token at or after `offset` current."""
        self._end_offset = offset
        self.pop_token()

    def accept_token(self, token: str) -> bool:
        """Advance and return True if the current token is `token`."""
        return self.current == token and bool(self.pop_token())

    def expect_token(self, token: str) -> None:
        """Advance past `token`, or raise InvalidInputError if another token is current."""
        if not self.accept_token(token):
            error = self.create_syntax_error(repr(token))
            if token == ";":  # report the line where the statement ended, not the next line
                self.offset = self._previous_end_offset
            raise error

    def is_at_identifier(self) -> bool:
        """Return True if the current token is an identifier."""
        return self.current[:1].isalpha() or self.current[:1] == "_"

    def expect_identifier(self, description: str = "a name") -> str:
        """Consume and return an identifier. An error message calls it `description`."""
        if not self.is_at_identifier():
            raise self.create_syntax_error(description)
        return self.pop_token()

    def create_syntax_error(self, expected: str) -> InvalidInputError:
        """Return the error for finding the current token instead of `expected`."""
        actual = format_value(self.current) if self.current else "the end of the text"
        return InvalidInputError(f"Expected {expected} but found {actual}.")

    def get_line_number(self, offset: int) -> int:
        """Return the 1-based number of the line that contains `offset`."""
        return self.text.count("\n", 0, offset) + 1

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > _MAX_NESTING_DEPTH:
            raise LimitExceededError(
                f"Brackets and blocks nest over {_MAX_NESTING_DEPTH} deep. Flatten them."
            )

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
