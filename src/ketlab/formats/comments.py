"""Reject OpenQASM and QCIS text in which a comment would hide statements.

A false newline is an escape such as backslash-n, or a Unicode line separator. Neither ends a
comment, so the text after one is accepted only if it is LaTeX or cannot be part of a statement.
"""

import re
from collections.abc import Iterator

from ketlab.errors import InvalidInputError, format_value
from ketlab.runtime.context import ExecutionContext

# Editors display these as line breaks, but neither language ends a comment at one.
_UNICODE_SEPARATORS = "\v\f\x85\u2028\u2029"
_ESCAPED_NEWLINE = r"\\(?:n|x0[aAdD]|u000[aAdD]|r(?![a-z]))"
_FALSE_NEWLINE = re.compile(rf"({_ESCAPED_NEWLINE}|[{_UNICODE_SEPARATORS}])")
_TOKEN = re.compile(
    rf"""/\*.*?\*/ | (?P<unclosed>/\*) | include\s*+["'][^"'\n]*+
    | (?P<comment>(?://|\#|\bpragma\b)[^\n]*+) | (?P<escape>{_ESCAPED_NEWLINE})""",
    re.DOTALL | re.VERBOSE,
)
_GAP = re.compile(r"(?:\s++|(?://|#)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_NESTED_COMMENT = re.compile(r"/\*.*?\*/|(?P<unclosed>/\*).*|(?://|#(?!pragma)).*")

_LATEX_COMMAND = re.compile(
    r"""\\n(?:u|e|eq|eg|i|abla|atural|orm|o(?:t|tin|tag|number|indent|limits|rmalsize)
    |ew(?:line|page|command)|(?:e|w)arrow|[lg]eq(?:slant)?|less|gtr|mid|sim|cong|parallel|exists
    |su[bp]seteq|(?i:left|right|leftright)arrow|icefrac|um)(?![A-Za-z0-9])""",
    re.VERBOSE,
)
_QCIS_OR_PRAGMA = re.compile(r"#?pragma\s|\w++\s++[QqGg]\d++(?![\w\[])")
_OPERAND = r"(?!\d)[\w$]++\s*+(?:\[[^\[\]]*+\]\s*+)?"
# `u` and `i` are gates too, and any name can be a bit.
_CALL_OR_MEASUREMENT = re.compile(
    rf"{_OPERAND}(?:=\s*+measure\b|(?:\([^;]*\)\s*+)?{_OPERAND}(?:,\s*+{_OPERAND})*+;)"
)
# These govern the statement on the next line, which is also valid without them.
_STATEMENT_PREFIX = re.compile(r"(?:if|while)\s*+(?:\(|$)|for\s.*\bin\b|(?:else|box)\b")
_STATEMENT_PUNCTUATION = re.compile(r"[;{}@]|(?:[-+*/%^&|<>=~,(\[]|(?<!\w)!)$")
_CONTINUATION_CHARACTERS = frozenset(";{[()],=@+-*/%^&|<>")
_REMEDY = "Replace each one with a newline character (U+000A)."


def _is_code(separator: str, segment: str, next_character: str, *, is_single_line: bool) -> bool:
    """Return True if `segment`, the comment text after `separator`, may be part of a statement.

    `next_character` is the first character of code after the comment.
    """
    code = _NESTED_COMMENT.sub(r" \g<unclosed>", segment.replace("\\t", " ")).strip().strip("\\")
    if not code:
        return False
    if is_single_line or _QCIS_OR_PRAGMA.match(code):
        return True
    if _LATEX_COMMAND.match(separator + segment):
        return bool(_CALL_OR_MEASUREMENT.match(code + next_character))
    return (
        next_character in _CONTINUATION_CHARACTERS
        or bool(_STATEMENT_PREFIX.match(code))
        or bool(_STATEMENT_PUNCTUATION.search(code))
    )


def _describe_hidden_code(separator: str, segment: str) -> str:
    if separator.startswith("\\"):
        cause = f"The escaped newline {separator}"
    else:
        cause = f"The separator U+{ord(separator):04X}"
    return (
        f"{cause} does not end a comment or pragma, so {format_value(segment.strip())} would be "
        f"ignored. {_REMEDY}"
    )


def _iterate_errors(text: str, context: ExecutionContext) -> Iterator[tuple[int, str]]:
    """Yield the offset and the message of each error in `text`."""
    is_single_line = "\n" not in text.strip()
    code_offset = 0  # consecutive comments share it, which keeps the scan linear
    for token in context.iterate_with_checks(_TOKEN.finditer(text)):
        if token["unclosed"]:
            yield token.start(), "A comment opens with /* and never closes. End it with */"
        elif token["escape"]:
            message = f"The text has the escaped newline {token[0]} instead of a line break."
            yield token.start(), f"{message} {_REMEDY}"
        elif token["comment"] and _FALSE_NEWLINE.search(token[0]):
            if code_offset < token.end():
                gap = _GAP.match(text, token.end())
                assert gap is not None
                code_offset = gap.end()
            next_character = text[code_offset : code_offset + 1]
            parts = _FALSE_NEWLINE.split(token[0])
            pairs = zip(parts[1::2], parts[2::2], strict=True)
            for separator, segment in context.iterate_with_checks(pairs):
                if _is_code(separator, segment, next_character, is_single_line=is_single_line):
                    yield token.start(), _describe_hidden_code(separator, segment)


def check_comments(text: str, context: ExecutionContext) -> None:
    """Raise InvalidInputError for a false newline before code, or an unclosed block comment."""
    last_opening = text.rfind("/*") if "*" in text else -1  # one character is the faster search
    may_be_unclosed = last_opening >= 0 and text.find("*/", last_opening + 2) < 0
    if not (may_be_unclosed or any(character in text for character in f"\\{_UNICODE_SEPARATORS}")):
        return
    for offset, message in _iterate_errors(text, context):
        line_number = text.count("\n", 0, offset) + 1
        raise InvalidInputError(f"Line {line_number}: {message}")
