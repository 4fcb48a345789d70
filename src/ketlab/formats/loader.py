"""Load a circuit from any format that a caller can send."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from ketlab.circuit.model import Circuit
from ketlab.errors import InvalidInputError, KetlabError, error_context, format_value
from ketlab.formats.circuit_format import LEADING_TRIVIA, FormatDefinition
from ketlab.formats.comments import check_comments
from ketlab.formats.files import AllowedDirectories, parse_file_reference
from ketlab.formats.qcis.definition import QCIS_FORMAT
from ketlab.formats.registry import FORMATS
from ketlab.runtime.context import ExecutionContext
from ketlab.validation import decode_json

ID_PREFIX = "circuit:"
FILE_PREFIX = "file:"

_OPENING_FENCE = re.compile(r"\s*+(```+|~~~+)[\w+-]*+[^\S\n]*+(?=\n)")
_JSON_START = re.compile(LEADING_TRIVIA + r"[\[{]", re.DOTALL)


class LoadedCircuit(NamedTuple):
    """A circuit, and whether the caller sent it in a JSON format."""

    circuit: Circuit
    is_json: bool


@dataclass(frozen=True)
class CircuitResolver:
    """Resolves circuit ids and `file:` references."""

    get_circuit_by_id: Callable[[str], Circuit]
    allowed_directories: AllowedDirectories
    # True if a parsed circuit, or its text, equals an earlier output that lacks its global phase.
    is_phase_omitted: Callable[[Circuit, str | None], bool] = lambda circuit, text: False


def normalize_text(text: str) -> str:
    """Strip a byte-order mark and a Markdown fence, and use LF. Line numbers are preserved."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if fence := _OPENING_FENCE.match(text):
        blank_lines = "\n" * fence[0].count("\n")
        return blank_lines + text[fence.end() :].rstrip().removesuffix(fence[1])
    return text


def _list_formats(*, is_json: bool) -> list[FormatDefinition]:
    return [definition for definition in FORMATS if definition.is_json == is_json]


def _detect_text_format(text: str) -> FormatDefinition | None:
    definitions = _list_formats(is_json=False)
    return next((definition for definition in definitions if definition.detect(text)), None)


def _load_json_value(document: Any, format_name: str, context: ExecutionContext) -> LoadedCircuit:
    for definition in _list_formats(is_json=True):
        if format_name == definition.name or (
            format_name == "auto" and definition.detect(document)
        ):
            return LoadedCircuit(definition.read(document, context), is_json=True)
    raise InvalidInputError(f"The circuit is JSON, not {format_name}. Omit circuit_format.")


def _select_text_format(text: str, format_name: str) -> FormatDefinition:
    if detected := _detect_text_format(text):
        if format_name not in ("auto", detected.name):
            raise InvalidInputError(
                f"The circuit looks like {detected.name}, not {format_name}. Omit circuit_format."
            )
        return detected
    for definition in _list_formats(is_json=False):
        is_plausible = definition.is_plausible is not None and definition.is_plausible(text)
        if format_name == definition.name or (format_name == "auto" and is_plausible):
            return definition
    descriptions = ", ".join(definition.description for definition in FORMATS)
    raise InvalidInputError(
        f"{format_value(text.strip())} is not a circuit. Send {descriptions}, a circuit_id, or "
        '"file:<path>".'
    )


def _load_text(text: str, format_name: str, context: ExecutionContext) -> LoadedCircuit:
    if _JSON_START.match(text):
        return _load_json_value(decode_json(text, "The circuit"), format_name, context)
    check_comments(text, context)
    return LoadedCircuit(_select_text_format(text, format_name).read(text, context), is_json=False)


def _is_circuit_text(text: str) -> bool:
    """Return True if a file's `text` is certainly a circuit, so that an error may quote it."""
    definitions = _list_formats(is_json=_JSON_START.match(text) is not None)
    return any(definition.is_certain(text) for definition in definitions)


def resolve_source_text(
    source: str, label: str, directories: AllowedDirectories, context: ExecutionContext
) -> tuple[str, str | None]:
    """Return the normalized text of `source` or of the file that it names, and the file's name."""
    byte_count = len(source.encode(errors="replace"))
    context.check_limit("max_text_bytes", byte_count, f"Bytes in the {label}")
    text = normalize_text(source)
    if not text.lstrip().startswith(FILE_PREFIX):
        return text, None
    file_name = parse_file_reference(text.strip().removeprefix(FILE_PREFIX))
    return normalize_text(directories.read_file(file_name, context)), file_name


def _load_file_text(
    text: str, file_name: str, format_name: str, context: ExecutionContext
) -> LoadedCircuit:
    if not text.strip():
        raise InvalidInputError(f"{format_value(file_name)} is empty.")
    if _is_circuit_text(text):
        with error_context(format_value(file_name)):
            return _load_text(text, format_name, context)
    try:
        return _load_text(text, format_name, context)
    except KetlabError:
        raise InvalidInputError(
            f"{format_value(file_name)} does not contain a circuit. Expected OpenQASM, QCIS, a "
            "gate list or ir."
        ) from None


def _mark_omitted_phase(
    loaded: LoadedCircuit, text: str | None, resolver: CircuitResolver
) -> LoadedCircuit:
    if resolver.is_phase_omitted(loaded.circuit, text):
        return loaded._replace(circuit=loaded.circuit.with_unknown_phase())
    return loaded


def load_circuit(
    source: object, format_name: str, resolver: CircuitResolver, context: ExecutionContext
) -> LoadedCircuit:
    """Load `source`: text, a JSON value, a circuit id or a `file:` reference.

    `format_name` is "auto", or the name of the format that `source` must have.
    """
    if not isinstance(source, str):
        try:
            context.check_limit("max_text_bytes", len(to_json(source)), "Bytes in the circuit")
        except PydanticSerializationError:
            raise InvalidInputError("The circuit is nested too deeply, or is not JSON.") from None
        return _mark_omitted_phase(_load_json_value(source, format_name, context), None, resolver)
    text, file_name = resolve_source_text(source, "circuit", resolver.allowed_directories, context)
    if file_name is not None:
        loaded = _load_file_text(text, file_name, format_name, context)
    elif text.lstrip().startswith(ID_PREFIX):
        return LoadedCircuit(resolver.get_circuit_by_id(text.strip()), is_json=False)
    else:
        loaded = _load_text(text, format_name, context)
    return _mark_omitted_phase(loaded, text, resolver)


def load_cloud_source(
    source: object, resolver: CircuitResolver, context: ExecutionContext
) -> str | Circuit:
    """Load `source`, but return QCIS as text: it may use instructions that only Tianyan defines."""
    if isinstance(source, str):
        directories = resolver.allowed_directories
        text, file_name = resolve_source_text(source, "circuit", directories, context)
        if _detect_text_format(text) is QCIS_FORMAT and (
            file_name is None or QCIS_FORMAT.is_certain(text)
        ):
            check_comments(text, context)
            return text
    return load_circuit(source, "auto", resolver, context).circuit
