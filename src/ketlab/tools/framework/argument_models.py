"""The base of the pydantic models of nested arguments, such as `options` and `noise`.

A tool parses these in its worker thread, after it checks their size, and not in its signature:
signatures are validated on the event loop. The schema lists their keys in its description only,
since typed properties would make a validating host reject null for an omitted key.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from ketlab import validation
from ketlab.errors import InvalidInputError, KetlabError, format_value

T = TypeVar("T")
STRICT_CONFIG = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


def format_value_error(path: str, details: Mapping[str, Any]) -> str:
    """Return the message for one entry of `ValidationError.errors()`, about the value at `path`."""
    if details["type"] == "missing":
        return f"{path} is required."
    requirement = details["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{path}: {requirement}, but got {format_value(details['input'])}."


def run_validator(validator: Callable[[Any], T], value: object, label: str = "") -> T:
    """Return `validator(value)`, or raise its first error, with a path that starts at `label`."""
    try:
        return validator(value)
    except ValidationError as error:
        details = error.errors(include_url=False)[0]
    path = label + "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"]
    )
    raise InvalidInputError(format_value_error(path.removeprefix("."), details))


def build_choice_validator(choices: Sequence[str]) -> BeforeValidator:
    """Return a validator that accepts only `choices`. Unlike a Literal's, they may be computed."""

    def validate_choice(value: object) -> object:
        if value not in choices:
            raise ValueError(f"Input should be one of {', '.join(choices)}")
        return value

    return BeforeValidator(validate_choice)


def remove_null_values(raw_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `raw_fields` without its null values, which hosts send for omitted keys."""
    return {key: value for key, value in raw_fields.items() if value is not None}


class ArgumentModel(BaseModel):
    """A JSON object inside a tool's arguments. No value is coerced, and no key is ignored."""

    model_config = STRICT_CONFIG | ConfigDict(extra="forbid", frozen=True)
    unknown_key_error: ClassVar[type[KetlabError]] = InvalidInputError

    @classmethod
    def parse_argument(cls, raw_fields: Mapping[str, Any] | None, label: str) -> Self:
        """Validate `raw_fields`, which `label` names in error messages. None sets no field."""
        raw_fields = raw_fields or {}
        validation.reject_unknown_keys(raw_fields, label, cls.model_fields, cls.unknown_key_error)
        return run_validator(cls.model_validate, remove_null_values(raw_fields), label)

    @classmethod
    def describe_fields(cls) -> str:
        """Return the field descriptions for a tool's schema, grouping identical ones."""
        names_by_description: dict[str | None, list[str]] = {}
        for name, field in cls.model_fields.items():
            names_by_description.setdefault(field.description, []).append(name)
        return " ".join(
            f"{', '.join(names)}: {description}"
            for description, names in names_by_description.items()
        )
