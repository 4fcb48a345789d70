"""The models of a simulation's `options` and `outputs`: every check that needs no circuit."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ketlab import validation
from ketlab.engine.options import DEFAULT_SHOTS, PRECISIONS
from ketlab.engine.output_kinds import OutputKind, describe_requestable_kinds, get_requestable_kinds
from ketlab.engine.registry import BACKEND_DESCRIPTION, BACKENDS, MODE_DESCRIPTION, MODES
from ketlab.errors import (
    InvalidInputError,
    UnsupportedError,
    error_context,
    format_value,
    suggest_names,
)
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.framework.argument_models import (
    ArgumentModel,
    build_choice_validator,
    remove_null_values,
    run_validator,
)
from ketlab.tools.framework.argument_types import JsonDocument, JsonObject, JsonObjects

_PLAN_ONLY = "only recorded in a plan."


class Options(ArgumentModel):
    """The `options` argument. An unset field takes its default from `SimulationOptions`."""

    unknown_key_error = UnsupportedError

    shots: PositiveInt | None = Field(None, description=f"{DEFAULT_SHOTS:,} by default.")
    seed: NonNegativeInt | None = Field(None, description="makes shots repeatable.")
    precision: Annotated[str, build_choice_validator(PRECISIONS)] | None = Field(
        None, description=f"{' or '.join(PRECISIONS)}."
    )
    mode: Annotated[str, build_choice_validator(MODES)] | None = Field(
        None, description=MODE_DESCRIPTION
    )
    allow_approximate: bool | None = Field(None, description="true accepts a truncated mps.")
    memory_limit_bytes: PositiveInt | None = Field(None, description="refuses a larger run.")
    device: Literal["cpu", "cuda", "auto"] | None = Field(
        None, description="cpu (default) or cuda."
    )
    backend: Annotated[str, build_choice_validator(BACKENDS)] | None = Field(
        None, description=f"auto by default. {BACKEND_DESCRIPTION}"
    )
    batch_size: PositiveInt | None = Field(None, description="repeats each value.")
    target: Literal["auto", "state", "samples", "expectation", "amplitudes"] | None = Field(
        None, description=_PLAN_ONLY
    )
    require_gradients: bool | None = Field(None, description=_PLAN_ONLY)
    allow_backend_fallback: bool | None = Field(None, description=_PLAN_ONLY)


class OutputEntry(ArgumentModel):
    """One entry of `outputs`. The kind's `argument_keys` are the further fields that it may set."""

    kind: str = Field(description=f"{describe_requestable_kinds()}.")
    name: str | None = Field(None, min_length=1, description="an optional unique label.")
    wires: list[NonNegativeInt] = Field(
        default_factory=list, fail_fast=True, description="a list, in bit order; all by default."
    )
    pauli: str | None = Field(None, description='may be dense, as "ZZI", wire 0 first.')
    terms: Any = Field(None, description='such as "0.5 Z0 Z1 + X0".')
    bitstrings: list[str] = Field(
        default_factory=list, fail_fast=True, description='such as ["011"]; all by default.'
    )
    circuit: JsonDocument = Field(None, description="prepares the state to compare with.")
    numbering: Literal["logical", "physical"] | None = Field(
        None, description="of a compiled circuit's wires; inferred by default."
    )

    @property
    def definition(self) -> OutputKind:
        """The row of the table of output kinds for `kind`."""
        return get_requestable_kinds()[self.kind]

    @field_validator("wires", "bitstrings", mode="before")
    @classmethod
    def _normalize_list(cls, value: object, info: ValidationInfo) -> object:
        """Decode a list that was passed as JSON text, and wrap a single wire in a list."""
        if isinstance(value, str) and value.lstrip().startswith("["):
            return validation.decode_json(value, str(info.field_name))
        return [value] if info.field_name == "wires" and type(value) is int else value

    @model_validator(mode="before")
    @classmethod
    def _check_kind_and_keys(cls, raw_entry: Mapping[str, Any]) -> dict[str, Any]:
        kind_name = raw_entry.get("kind")
        kind_by_name = get_requestable_kinds()
        if not isinstance(kind_name, str) or kind_name not in kind_by_name:
            suggestion = suggest_names(str(kind_name), kind_by_name)
            raise UnsupportedError(
                f"Unknown output kind {format_value(kind_name)}.{suggestion} Valid kinds: "
                f"{', '.join(kind_by_name)}."
            )
        fields = remove_null_values(raw_entry)
        valid_keys = ("kind", "name", *(kind_by_name[kind_name].argument_keys or ()))
        error_type = UnsupportedError if "terms" in valid_keys else InvalidInputError
        validation.reject_unknown_keys(fields, f"The kind {kind_name!r}", valid_keys, error_type)
        return fields

    @model_validator(mode="after")
    def _check_required_keys(self) -> Self:
        kind = self.definition
        keys = kind.argument_keys or ()
        if "terms" in keys and (self.pauli is None) == (self.terms is None):
            raise InvalidInputError(
                'An expectation requires either "pauli": "Z0 Z1", or "terms": a Hamiltonian; not '
                "both."
            )
        if "circuit" in keys and self.circuit is None:
            raise InvalidInputError(
                'A fidelity requires "circuit": the circuit whose state to compare with.'
            )
        if kind.missing_wires_error and not self.wires:
            raise InvalidInputError(kind.missing_wires_error)
        return self


OptionsArgument = Annotated[JsonObject, Field(description=Options.describe_fields())]
OutputsArgument = Annotated[
    JsonObjects,
    Field(description=f"Objects with these keys (? is optional). {OutputEntry.describe_fields()}"),
]


def parse_outputs(
    raw_outputs: Sequence[Mapping[str, Any]] | None, context: ExecutionContext
) -> list[OutputEntry]:
    """Validate the `outputs` argument, after checking its length."""
    raw_outputs = raw_outputs or ()
    context.check_limit("max_terms", len(raw_outputs), "Entries in outputs")
    entries = []
    for index, raw_entry in enumerate(context.iterate_with_checks(raw_outputs)):
        with error_context(f"outputs[{index}]"):
            entries.append(run_validator(OutputEntry.model_validate, raw_entry))
    return entries
