"""The tool that composes a circuit from other circuits and from states."""

import math
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from ketlab import validation
from ketlab.circuit.analysis import CircuitAnalysis, analyze_circuit
from ketlab.circuit.composition import CircuitComposer, Part, slice_circuit
from ketlab.circuit.model import Circuit
from ketlab.compiler.physical_reads import require_full_state
from ketlab.compiler.provenance import get_original_source
from ketlab.errors import InvalidInputError, LimitExceededError, error_context, format_value
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.framework.argument_models import ArgumentModel
from ketlab.tools.framework.argument_types import Integer, RequiredJsonObjects
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_types import CircuitIdResponse, store_circuit_or_raise
from ketlab.tools.framework.tool import define_local_tool

_MAX_STATE_WIRES = 12
_MAX_IN_PROCESS_STATE_WIRES = 6
_NORM_TOLERANCE = 1e-3  # accepts amplitudes that were rounded to three decimals
_SLICE_DESCRIPTION = "slice its instructions, as in Python."


class PartArgument(ArgumentModel):
    """One entry of `parts`."""

    circuit: Any = Field(None, description="a circuit_id or any circuit.")
    state: Any = Field(
        None,
        description="in place of circuit, 2^n amplitudes (numbers or [re, im]) to prepare from "
        "|0…0⟩, wire 0 most significant.",
    )
    wires: Any = Field(None, description="wires[k] receives its wire k; k by default.")
    controls: Any = Field(None, description="wires that must all be 1.")
    inverse: bool = Field(False, description="true inverts it.")
    repeat: int = Field(1, ge=1, description="a count.")
    start: int | None = Field(None, description=_SLICE_DESCRIPTION)
    stop: int | None = Field(None, description=_SLICE_DESCRIPTION)
    values: dict[str, float] | None = Field(None, description="radians for some of its symbols.")
    global_phase: float | None = Field(
        None, description="radians, in place of a phase that a tool recorded or dropped."
    )


class ComposeResponse(CircuitIdResponse):
    """The response of compose_circuit_tool."""

    parameter_names: list[str]
    analysis: CircuitAnalysis


def _read_amplitude(value: object, label: str) -> complex:
    if isinstance(value, dict) and value.keys() == {"$complex"}:
        value = value["$complex"]
    components = value if isinstance(value, list) and len(value) == 2 else [value, 0]
    real, imaginary = (validation.require_number(number, label) for number in components)
    return complex(real, imaginary)


def _prepare_state(raw_state: object, context: ExecutionContext) -> Circuit:
    from ketlab.circuit.synthesis import synthesize_state

    entries = validation.require_list(raw_state, "state")
    n_wires = len(entries).bit_length() - 1
    if n_wires < 1 or len(entries) != 1 << n_wires:
        raise InvalidInputError(
            f"state has {len(entries)} amplitudes. Give 2, 4, 8 or another power of 2."
        )
    if n_wires > _MAX_STATE_WIRES:
        raise LimitExceededError(
            f"state is on {n_wires} wires; the limit is {_MAX_STATE_WIRES}. Use a circuit instead."
        )
    amplitudes = [_read_amplitude(entry, f"state[{index}]") for index, entry in enumerate(entries)]
    norm = math.hypot(*(number for entry in amplitudes for number in (entry.real, entry.imag)))
    if abs(norm - 1) > _NORM_TOLERANCE:
        raise InvalidInputError(f"state has the norm {norm:.12g}. Scale it to the norm 1.")
    amplitudes = [amplitude / norm for amplitude in amplitudes]
    if n_wires > _MAX_IN_PROCESS_STATE_WIRES:
        return Circuit(n_wires, tuple(context.run_in_worker_process(synthesize_state, amplitudes)))
    return Circuit(n_wires, tuple(synthesize_state(amplitudes)))


def _load_part_circuit(call: ToolCall, argument: PartArgument) -> Circuit:
    if (argument.circuit is None) == (argument.state is None):
        raise InvalidInputError("A part requires exactly one of circuit and state.")
    if argument.state is not None:
        if unused := sorted(argument.model_fields_set & {"start", "stop", "values"}):
            raise InvalidInputError(f"A state does not use {', '.join(unused)}. Omit them.")
        return _prepare_state(argument.state, call.context)
    if not isinstance(argument.circuit, str | list | dict):
        raise InvalidInputError(
            f"circuit must be text, a list or an object, but got {format_value(argument.circuit)}."
        )
    circuit = call.load_circuit(argument.circuit, "auto").circuit
    if source := get_original_source(circuit):
        raise InvalidInputError(
            "The circuit is compiled or routed, so its wires are physical qubits, and composing it "
            "would discard its layouts and expose its dropped global phase. Compose its source, "
            f"{format_value(source.circuit_id)}, then compile or route the result."
        )
    require_full_state(circuit, "composition")
    if circuit.observables or circuit.measurements:
        raise InvalidInputError(
            f"The ir's {'observables' if circuit.observables else 'measurements'} would be "
            "ignored. Remove them, and pass `outputs` when simulating the result."
        )
    if "routing" in (circuit.metadata or {}):  # identifies routed ir after a restart too
        circuit = circuit.with_unknown_phase()
    circuit = circuit.bind_symbols(argument.values or {}, partial=True)
    if argument.start is not None or argument.stop is not None:
        circuit = slice_circuit(circuit, argument.start, argument.stop)
    return circuit


def _read_part(call: ToolCall, argument: PartArgument, n_qubits: int | None) -> Part:
    circuit = _load_part_circuit(call, argument)
    if argument.global_phase is not None:
        circuit = replace(circuit, omitted_phase=argument.global_phase)
    raw_wires = list(range(circuit.n_wires)) if argument.wires is None else argument.wires
    wires = validation.require_wire_list(raw_wires, "wires", n_qubits)
    if len(wires) != circuit.n_wires:
        raise InvalidInputError(
            f"wires has the length {len(wires)}, but the part's wire count is {circuit.n_wires}. "
            "Give one entry for each wire, idle ones included."
        )
    controls: tuple[int, ...] = ()
    if argument.controls not in (None, []):
        controls = validation.require_wire_list(argument.controls, "controls", n_qubits)
    if shared_wires := sorted(set(wires) & set(controls)):
        raise InvalidInputError(
            f"controls and wires both contain {format_value(shared_wires)}. Set wires to "
            f"{circuit.n_wires} wires that are not controls."
        )
    call.context.check_limit("max_qubits", 1 + max(wires + controls), "Wires in the result")
    return Part(circuit, wires, controls, argument.inverse, argument.repeat)


@define_local_tool("Compose circuits")
def compose_circuit_tool(
    call: ToolCall,
    parts: Annotated[
        RequiredJsonObjects,
        Field(description=f"In the order in which they act. {PartArgument.describe_fields()}"),
    ],
    n_qubits: Annotated[
        Integer | None, Field(description="Width; by default the highest wire plus 1.")
    ] = None,
) -> ComposeResponse:
    """Append, place, invert, control, repeat and slice circuits, or prepare a state, with exact
    phases. Parts share the symbols and classical registers of the same name."""
    context = call.context
    if not parts:
        raise InvalidInputError('parts is empty. Give at least one, such as {"circuit": "H Q0"}.')
    context.check_limit("max_gates", len(parts), "Entries in parts")
    if n_qubits is not None:
        validation.require_integer(n_qubits, "n_qubits", 1)
        context.check_limit("max_qubits", n_qubits, "n_qubits")
    composer = CircuitComposer(context)
    n_wires = n_qubits or 1
    for index, raw_part in enumerate(parts):
        context.throttle_and_check()
        label = f"parts[{index}]"
        argument = PartArgument.parse_argument(raw_part, label)
        with error_context(label):
            part = _read_part(call, argument, n_qubits)
            is_preparation = argument.state is not None and not part.inverse
            if is_preparation and composer.active_wires.intersection(part.wires):
                context.add_warning(
                    f"{label} prepares its state only from |0…0⟩, but earlier parts act on its "
                    "wires."
                )
            composer.append_part(part)
        n_wires = max(n_wires, 1 + max(part.wires + part.controls))
    circuit = composer.build_circuit(n_wires)
    return {
        "circuit_id": store_circuit_or_raise(call, circuit),
        "parameter_names": circuit.symbols,
        "analysis": analyze_circuit(circuit),
    }
