"""Shared argument types. A list or object argument may also be passed as JSON text."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from ketlab.errors import KetlabError
from ketlab.formats.registry import FORMATS
from ketlab.validation import decode_if_text


def _decode_json_text(value: object) -> object:
    try:
        return decode_if_text(value, "The text")
    except KetlabError as error:
        raise ValueError(str(error)) from None


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _require_text_or_json(value: object) -> object:
    if not isinstance(value, str | list | dict):
        raise ValueError("Input should be text, a list or an object")
    return value


_DECODE_JSON = BeforeValidator(_decode_json_text)
_STRING_SCHEMA = {"type": "string"}
_OBJECT_LIST_SCHEMA = {"type": "array", "items": {"type": "object"}}

Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_boolean)]
_IntegerList = Annotated[list[Integer], Field(fail_fast=True)]

JsonDocument = Annotated[
    Any,
    BeforeValidator(_require_text_or_json),
    WithJsonSchema({"anyOf": [_STRING_SCHEMA, _OBJECT_LIST_SCHEMA, {"type": "object"}]}),
]
CircuitSource = Annotated[
    JsonDocument,
    Field(
        description='OpenQASM, QCIS, a gate list [{"name":"h","index":[0]}], ir JSON, a '
        'circuit_id or "file:<path>".'
    ),
]
CircuitSources = Annotated[
    list[JsonDocument],
    _DECODE_JSON,
    Field(description="Each is OpenQASM, QCIS, a gate list, ir, a circuit_id or a file."),
]
if TYPE_CHECKING:
    _FormatName = str
else:
    _FormatName = Literal[("auto", *(definition.name for definition in FORMATS))]
CircuitFormat = Annotated[_FormatName, Field(description="auto detects it; qir is a gate list.")]
_HAMILTONIAN_SCHEMA = WithJsonSchema({"anyOf": [_STRING_SCHEMA, _OBJECT_LIST_SCHEMA]})
HamiltonianArgument = Annotated[
    Any,
    BeforeValidator(_require_text_or_json),
    _HAMILTONIAN_SCHEMA,
    Field(
        description='"-0.8 + 0.2 Z0 Z1"; text pasted from Qiskit, OpenFermion or PennyLane; or '
        '[{"pauli":"ZZ","coefficient":0.2}] with wire 0 first.'
    ),
]
OptionalHamiltonianArgument = Annotated[Any, _HAMILTONIAN_SCHEMA]
Edges = Annotated[
    Annotated[list[list[Any]], Field(fail_fast=True)] | None,
    _DECODE_JSON,
    WithJsonSchema({"type": "array", "items": {"type": "array", "items": {"type": "number"}}}),
]
SymbolValues = Annotated[
    dict[str, Number], _DECODE_JSON, Field(description="Radians by symbol name.")
]
OptionalSymbolValues = Annotated[
    dict[str, Number] | None, _DECODE_JSON, Field(description="Radians by symbol name.")
]
PrecisionArgument = Annotated[
    str | None, Field(description="complex64 or complex128; automatic by default.")
]
MaximizeFlag = Annotated[bool, Field(description="Seek the highest energy, not the lowest.")]
StringList = Annotated[Annotated[list[str], Field(fail_fast=True)] | None, _DECODE_JSON]
Wires = Annotated[_IntegerList | None, _DECODE_JSON]
LayoutArgument = Annotated[
    Annotated[list[Integer | None], Field(fail_fast=True)] | None, _DECODE_JSON
]
WirePairs = Annotated[Annotated[list[_IntegerList], Field(fail_fast=True)] | None, _DECODE_JSON]
JsonObject = Annotated[dict[str, Any] | None, _DECODE_JSON]
JsonObjects = Annotated[Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None, _DECODE_JSON]
RequiredJsonObjects = Annotated[list[dict[str, Any]], Field(fail_fast=True), _DECODE_JSON]
Indent = Annotated[
    Integer | None, Field(description="Spaces to indent ir_json by; the hash stays.")
]
