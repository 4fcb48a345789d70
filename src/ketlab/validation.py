"""Strict validation of JSON values. `label` names the value in the error message."""

import json
import math
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from ketlab.errors import (
    InvalidInputError,
    KetlabError,
    LimitExceededError,
    format_value,
    suggest_names,
)

_SURROGATE = re.compile("[\ud800-\udfff]")  # valid as a JSON escape, but not as UTF-8
_NUMERIC_STRING = re.compile(r" *-?[0-9]{1,30}(\.[0-9]*)?([eE][-+]?[0-9]+)? *")


def _raise_type_error(label: str, expected: str, value: object) -> NoReturn:
    received = (
        json.dumps(value) if value is None or isinstance(value, bool) else format_value(value)
    )
    raise InvalidInputError(f"{label} must be {expected}, but got {received}.")


def require_integer(value: object, label: str, minimum: int = 0) -> int:
    """Return `value` if it is an integer of at least `minimum`. A boolean is not one."""
    if type(value) is not int or value < minimum:
        _raise_type_error(label, f"an integer of at least {minimum}", value)
    return value


def require_number(value: object, label: str) -> float:
    """Return `value` if it is a finite number. An integer stays one, as it hashes differently."""
    if type(value) is float and math.isfinite(value):
        return value
    if type(value) is int and abs(value) <= sys.float_info.max:
        return value
    _raise_type_error(label, "a finite real number", value)


def parse_numeric_string(value: object) -> object:
    """Convert a number that a service wrote as a string. Return any other value unchanged."""
    if isinstance(value, str) and _NUMERIC_STRING.fullmatch(value):
        return int(value) if value.strip(" -").isdigit() else float(value)
    return value


def require_boolean(value: object, label: str) -> bool:
    """Return `value` if it is true or false."""
    if not isinstance(value, bool):
        _raise_type_error(label, "true or false", value)
    return value


def require_string(value: object, label: str) -> str:
    """Return `value` if it is a non-empty string that can be encoded as UTF-8."""
    if not isinstance(value, str) or not value or _SURROGATE.search(value):
        _raise_type_error(label, "a non-empty string without unpaired surrogates", value)
    return value


def require_choice(value: object, label: str, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        _raise_type_error(label, f"one of {', '.join(options)}", value)
    return value


def require_list(value: object, label: str) -> list[Any]:
    """Return `value` if it is a list."""
    if not isinstance(value, list):
        _raise_type_error(label, "a list", value)
    return value


def require_object(value: object, label: str) -> dict[str, Any]:
    """Return `value` if it is a JSON object."""
    if not isinstance(value, dict):
        _raise_type_error(label, "an object", value)
    return value


def require_wire_list(value: object, label: str, width: int | None = None) -> tuple[int, ...]:
    """Return `value` if it is a non-empty list of distinct wires, each below `width` if given."""
    if not isinstance(value, list) or not value:
        _raise_type_error(label, "a non-empty list of wires, such as [0, 1]", value)
    for wire in value:
        if type(wire) is not int or wire < 0:
            _raise_type_error(f"Each wire in {label}", "an integer of at least 0", wire)
        if width is not None and wire >= width:
            raise InvalidInputError(
                f"{label} names wire {format_value(wire)}; the wires are 0 to {width - 1}."
            )
    if len(value) > 1 and len(set(value)) < len(value):
        raise InvalidInputError(
            f"{label} repeats a wire: {format_value(value)}. Name each wire once."
        )
    return tuple(value)


def reject_unknown_keys(
    value: Mapping[str, object],
    label: str,
    allowed: Collection[str],
    error_type: type[KetlabError] = InvalidInputError,
) -> None:
    """Raise `error_type` for a key outside `allowed`, which would otherwise be ignored."""
    for key in value:
        if key not in allowed:
            raise error_type(
                f"{label} has the unknown key {format_value(key)}.{suggest_names(key, allowed)} "
                f"Valid keys: {', '.join(allowed) or 'none'}."
            )


def _build_unique_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    decoded = dict(pairs)
    if len(decoded) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise InvalidInputError(
                    f"An object has the key {format_value(key)} twice. Keep one."
                )
            seen.add(key)
    return decoded


def decode_json(source: str, label: str) -> Any:
    """Decode JSON text, and reject duplicate keys."""
    try:
        return json.loads(source, object_pairs_hook=_build_unique_object)
    except json.JSONDecodeError as error:
        raise InvalidInputError(
            f"{label} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None
    except RecursionError:
        raise LimitExceededError(f"{label} is nested too deeply. Flatten it.") from None
    except ValueError:
        raise InvalidInputError(f"{label} contains an integer with thousands of digits.") from None


def decode_if_text(value: object, label: str) -> object:
    """Decode `value` if it is JSON text, which hosts and Tianyan send in place of a value.

    A blank string becomes None, and any other value is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    return decode_json(value, label) if value.strip() else None
