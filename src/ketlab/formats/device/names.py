"""Parse the qubit and coupler names of a chip configuration."""

import re

from ketlab import validation
from ketlab.errors import InvalidInputError, format_value

_FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_SEPARATORS = re.compile(r"[\s,;|\N{IDEOGRAPHIC COMMA}]+")
_NUMBERED_NAME = re.compile(r"([QG])0*([0-9]{1,6})")


def to_ascii_width(text: str) -> str:
    """Replace the full-width letters, digits and punctuation of Chinese input methods."""
    return text.translate(_FULL_WIDTH_TO_ASCII)


def normalize_name(name: object, label: str) -> str:
    """Return `name` in upper case, without surrounding whitespace or leading zeros."""
    text = to_ascii_width(validation.require_string(name, f"Each name in {label}")).strip().upper()
    match = _NUMBERED_NAME.fullmatch(text)
    return match[1] + match[2] if match else text


def parse_names(raw_names: object, label: str) -> list[str]:
    """Return the normalized names in a list, its JSON text, or text such as "Q90,Q35"."""
    if isinstance(raw_names, str) and raw_names.lstrip().startswith("["):
        raw_names = validation.decode_json(raw_names, label)
    if raw_names is None:
        return []
    items = raw_names if isinstance(raw_names, list) else [raw_names]
    names = []
    for item in items:
        if not isinstance(item, str):
            raise InvalidInputError(
                f'{label} must contain names such as "Q7" or "G7", got {format_value(item)}.'
            )
        tokens = _SEPARATORS.split(to_ascii_width(item))
        names += [normalize_name(token, label) for token in tokens if token]
    return names


def parse_qubit(name: str, label: str) -> int:
    """Return the number in a normalized qubit name."""
    match = _NUMBERED_NAME.fullmatch(name)
    if not match or match[1] != "Q":
        raise InvalidInputError(
            f'{label} must contain qubit names such as "Q7", got {format_value(name)}.'
        )
    return int(match[2])


def parse_qubits(raw_names: object, label: str) -> set[int]:
    """Return the qubit numbers in `raw_names`, in any form that `parse_names` accepts."""
    return {parse_qubit(name, label) for name in parse_names(raw_names, label)}


def is_numbered_name(name: str, prefix: str) -> bool:
    """Return True if the normalized `name` is `prefix`, "Q" or "G", followed by a number."""
    return name.startswith(prefix) and _NUMBERED_NAME.fullmatch(name) is not None
