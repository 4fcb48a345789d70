"""Escape, truncate and format names and numbers for display."""

import math
from functools import cache

# Metrics of the monospaced font, as fractions of the font size.
GLYPH_WIDTH_EM = 0.602
GLYPH_CENTER_EM = 0.365  # from the baseline to the center of a capital letter


def escape_unprintable(name: str) -> str:
    """Escape the unprintable characters of `name`, so that it occupies one line."""
    if name.isprintable():
        return name
    return "".join(char if char.isprintable() else _escape_character(char) for char in name)


def _escape_character(character: str) -> str:
    return character.encode("unicode_escape").decode()


def truncate_label(text: str, max_length: int) -> str:
    """Elide the middle of `text`. Related names differ in their suffix: theta[10], theta[11]."""
    if len(text) <= max_length:
        return text
    suffix_length = max_length // 3
    return f"{text[: max_length - suffix_length - 1]}…{text[-suffix_length:]}"


@cache
def _load_font_code_points() -> frozenset[int]:
    """Return the code points that both plot fonts have glyphs for."""
    from matplotlib.font_manager import findfont, get_font

    proportional = get_font(findfont("DejaVu Sans")).get_charmap()
    monospaced = get_font(findfont("DejaVu Sans Mono")).get_charmap()
    return frozenset(proportional.keys() & monospaced.keys())


def escape_missing_glyphs(name: str) -> str:
    """Escape unprintable characters, and those that the fonts would render as an empty box."""
    return "".join(
        char if ord(char) in _load_font_code_points() else _escape_character(char)
        for char in escape_unprintable(name)
    )


def format_label(name: str, max_length: int = 28) -> str:
    """Escape and truncate `name` for matplotlib, which parses text between `$` as a formula."""
    escaped = escape_missing_glyphs(truncate_label(name, max_length))
    return truncate_label(escaped, max_length).replace("$", r"\$")


def format_quantity(count: int, noun: str) -> str:
    """Return `count` and the pluralized `noun`. From 10^12, write the count as a power of two."""
    number = f"{count:,}" if count < 10**12 else f"2^{math.log2(count):.4g}"
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"


def format_with_error(value: float, error: float | None = None) -> str:
    """Return "value ± error", rounded to the second significant digit of `error`."""
    if not error or not 1e-9 < error < 1e6 or abs(value) > 1e9:
        text = f"{value + 0.0:.6g}"
        if error is not None:
            text += f" ± {error:.2g}"
    else:
        decimals = max(1 - math.floor(math.log10(error)), 0)
        text = f"{value:.{decimals}f} ± {error:.{decimals}f}"
    return text.replace("-", "−")
