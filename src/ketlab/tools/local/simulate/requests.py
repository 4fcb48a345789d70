"""Resolve a simulation's parsed arguments against its circuit, into the engine's requests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ketlab import validation
from ketlab.circuit.model import BARRIER, Circuit, MeasurementRequest, Observable
from ketlab.circuit.pauli import Term, get_pauli_wires
from ketlab.compiler.physical_reads import explain_logical_observable, warn_default_wire_order
from ketlab.engine.noise.models import NO_READOUT_ERROR, NoiseModel, UniformNoise
from ketlab.engine.options import DEFAULT_SHOTS, SimulationOptions
from ketlab.engine.output_kinds import OutputRequest, Readout
from ketlab.errors import (
    InvalidInputError,
    LimitExceededError,
    UnsupportedError,
    error_context,
    format_value,
)
from ketlab.formats.export import get_measured_wires, has_measure_ops
from ketlab.formats.hamiltonian.reader import read_hamiltonian, read_ir_observables, read_pauli
from ketlab.formats.measurement_requests import PAULI_KINDS, read_basis, reject_postselection
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.local.simulate.arguments import Options, OutputEntry
from ketlab.tools.local.simulate.physical_outputs import build_fidelity_output, validate_output

_MAX_DEFAULT_OUTPUT_WIRES = 24  # above this width, the default output omits idle wires
_TOTAL_TERMS_FACTOR = 20  # one call's outputs may total this multiple of `max_terms`
_SUPPORTED_IR_KINDS = ("counts", "sample", "probabilities", "expectation_z", *PAULI_KINDS)


def resolve_options(
    options: Options, noise: NoiseModel | None, circuit: Circuit, call: ToolCall
) -> SimulationOptions:
    """Return the engine's options. The seed defaults to the first in the ir's measurements."""
    option_values = options.model_dump(exclude_unset=True)
    for request in circuit.measurements:
        if "seed" not in option_values and (seed := request.metadata.get("seed")) is not None:
            option_values["seed"] = validation.require_integer(seed, "options.seed")
    call.context.check_limit("max_shots", options.shots or 0, "Shots")
    return SimulationOptions(**option_values, noise=noise)


def _build_expectation_output(
    kind: str, terms: Sequence[Term], name: str | None, n_wires: int
) -> OutputRequest:
    wires: set[int] = set()
    for term in terms:
        wires.update(get_pauli_wires(term.pauli))
        if len(wires) == n_wires:
            break
    return OutputRequest(kind, tuple(sorted(wires)), name, terms=tuple(terms))


def _read_terms(entry: OutputEntry, n_wires: int, call: ToolCall) -> list[Term]:
    if entry.terms is None:
        return [Term(read_pauli(entry.pauli, n_wires))]
    return read_hamiltonian(entry.terms, "terms", n_wires, call.context)


def _require_bitstrings(bitstrings: Sequence[str], n_wires: int) -> tuple[str, ...] | None:
    for bitstring in bitstrings:
        if len(bitstring) != n_wires or bitstring.strip("01"):
            raise InvalidInputError(
                f"Each bitstring must be a string of 0 and 1 of length {n_wires}, wire 0 first, "
                f"got {format_value(bitstring)}."
            )
    return tuple(bitstrings) or None


def _load_reference_circuit(source: object, call: ToolCall) -> Circuit:
    with error_context("circuit"):
        reference = call.load_circuit(source, "auto").circuit
        if reference.symbols:
            raise InvalidInputError(
                f"The reference has the unbound symbols {format_value(reference.symbols)}. "
                "Bind them first."
            )
    return reference


def _resolve_entry(
    entry: OutputEntry, circuit: Circuit, shots: int, call: ToolCall
) -> OutputRequest:
    kind = entry.definition
    n_wires = circuit.n_wires
    if entry.pauli is not None or entry.terms is not None:
        read_terms = partial(_read_terms, entry, call=call)
        with explain_logical_observable(circuit, read_terms, "The observable"):
            return _build_expectation_output(kind.name, read_terms(n_wires), entry.name, n_wires)
    if entry.circuit is not None:
        reference = _load_reference_circuit(entry.circuit, call)
        return build_fidelity_output(
            kind.name, circuit, reference, entry.numbering, entry.name, call.context
        )
    if entry.wires:
        wires = validation.require_wire_list(entry.wires, "wires", n_wires)
    else:
        wires = tuple(range(n_wires))
    bitstrings = _require_bitstrings(entry.bitstrings, n_wires)
    output_shots = shots if kind.is_sampled else None
    return OutputRequest(kind.name, wires, entry.name, output_shots, bitstrings=bitstrings)


def _resolve_entries(
    entries: Sequence[OutputEntry], circuit: Circuit, shots: int, call: ToolCall
) -> Iterator[OutputRequest]:
    """Resolve `entries`, limiting total terms and gates: a short text can expand to many."""
    max_term_count = _TOTAL_TERMS_FACTOR * call.settings.max_terms
    term_count = 0
    gate_count = 0
    for index, entry in enumerate(call.context.iterate_with_checks(entries)):
        with error_context(f"outputs[{index}]"):
            output = _resolve_entry(entry, circuit, shots, call)
            validate_output(circuit, output, call.context)
        if output.reference_circuit:
            gate_count += len(output.reference_circuit.ops)
        call.context.check_limit("max_gates", gate_count, "Gates in the circuits to compare with")
        term_count += len(output.terms)
        if term_count > max_term_count:
            raise LimitExceededError(
                f"outputs has more than {max_term_count:,} terms in total. Split the outputs "
                "between calls."
            )
        yield output


def _read_ir_measurement(
    request: MeasurementRequest, default_shots: int, call: ToolCall
) -> OutputRequest:
    """Convert a measurement request in the circuit's ir to an output."""
    kind, wires, request_shots, metadata = request
    validation.require_choice(kind, "To be simulated, kind", _SUPPORTED_IR_KINDS)
    if (key_format := metadata.get("format", "bin")) != "bin":
        raise UnsupportedError(
            f"metadata.format={format_value(key_format)} is not supported. Remove it."
        )
    pauli = read_basis(request)
    if (sampled_kind := kind.removesuffix("_ps")) in ("counts", "sample"):
        call.context.check_limit("max_shots", request_shots or 0, "Shots")
        basis = pauli if kind in PAULI_KINDS else ()
        return OutputRequest(sampled_kind, wires, shots=request_shots or default_shots, basis=basis)
    if kind != "expectation_ps":
        return OutputRequest(kind, wires, shots=request_shots)
    coefficient = validation.require_number(metadata.get("fq_coefficient", 1.0), "fq_coefficient")
    return OutputRequest(kind, wires, shots=request_shots, terms=(Term(pauli, float(coefficient)),))


def replace_unsupported_requests(circuit: Circuit) -> Circuit:
    """Replace the ir results that only FlagQuantum supports with placeholders on the same wires.

    Planning needs only their wires.
    """
    measurements = tuple(
        request if request.kind in _SUPPORTED_IR_KINDS else request._replace(kind="probabilities")
        for request in circuit.measurements
    )
    try:
        read_ir_observables(circuit)
    except InvalidInputError:
        placeholders = tuple(
            Observable("Z" * len(observable.wires), observable.wires, 1.0, {})
            for observable in circuit.observables
        )
        circuit = replace(circuit, observables=placeholders)
    return replace(circuit, measurements=measurements) if measurements else circuit


def _build_default_output(circuit: Circuit, options: SimulationOptions) -> OutputRequest:
    if has_measure_ops(circuit):
        wire_by_bit = get_measured_wires(circuit)
        wires = tuple(wire for wire in wire_by_bit if wire is not None)
        bits = tuple(zip(circuit.bit_labels, wire_by_bit, strict=True))
        return OutputRequest("counts", wires, shots=options.shots or DEFAULT_SHOTS, bits=bits)
    used_wires = sorted({wire for op in circuit.ops if op.name != BARRIER for wire in op.wires})
    if used_wires and circuit.n_wires > _MAX_DEFAULT_OUTPUT_WIRES:
        wires = tuple(used_wires)
    else:
        wires = tuple(range(circuit.n_wires))
    kind = "counts" if options.shots else "probabilities"
    return OutputRequest(kind, wires, shots=options.shots)


def _can_require_sampling(circuit: Circuit, options: SimulationOptions) -> bool:
    """Return True if a simulator might need shots for outputs that are usually exact."""
    is_mixed = (
        options.noise
        or circuit.first_dynamic_index is not None
        or any(op.kraus for op in circuit.ops)
    )
    return bool(is_mixed) or options.mode in ("trajectories", "mps")


def _reject_unused_readout_noise(
    circuit: Circuit, options: SimulationOptions, outputs: Sequence[OutputRequest]
) -> None:
    """Reject a noise model that has only readout error, if no output depends on a readout."""
    noise = options.noise
    has_probabilities = any(output.readout is Readout.PROBABILITIES for output in outputs)
    has_readout = circuit.first_dynamic_index is not None or has_probabilities
    readout_error = noise.get_readout_error(0) if noise else NO_READOUT_ERROR
    if any(readout_error) and noise == UniformNoise(readout=readout_error) and not has_readout:
        raise InvalidInputError(
            "noise.readout would be ignored: it affects counts, samples and probabilities, and "
            "these outputs depend only on the state. Remove it, or request counts."
        )


def resolve_outputs(
    entries: Sequence[OutputEntry],
    circuit: Circuit,
    options: SimulationOptions,
    call: ToolCall,
) -> list[OutputRequest]:
    """Return the outputs to compute.

    They come from `entries`, the ir's measurement requests or the default, in that order of
    precedence. The ir's observables add a final expectation.
    """
    if entries and circuit.measurements:
        raise InvalidInputError(
            "The circuit's IR declares its own measurements. Omit `outputs`, or remove those."
        )
    reject_postselection(circuit)
    shots = options.shots or DEFAULT_SHOTS
    outputs = list(_resolve_entries(entries, circuit, shots, call))
    if entries and not any(output.is_sampled for output in outputs):
        if options.shots and not _can_require_sampling(circuit, options):
            raise InvalidInputError(
                "These outputs are exact, so options.shots would be ignored. Remove it, or request "
                "counts."
            )
        _reject_unused_readout_noise(circuit, options, outputs)
    for index, request in enumerate(circuit.measurements):
        with error_context(f"measurements[{index}]"):
            outputs.append(_read_ir_measurement(request, shots, call))
            validate_output(circuit, outputs[-1], call.context)
    if not outputs and (options.shots or has_measure_ops(circuit) or not circuit.observables):
        outputs.append(_build_default_output(circuit, options))
        if outputs[-1].bits is None:
            warn_default_wire_order(circuit, call.context)
    if circuit.observables:
        terms = read_ir_observables(circuit)
        outputs.append(
            _build_expectation_output("expectation", terms, "observables", circuit.n_wires)
        )
        validate_output(circuit, outputs[-1], call.context)
    names = [output.name for output in outputs if output.name]
    if len(set(names)) < len(names):
        raise InvalidInputError(f"Output names must be unique, got {format_value(names)}.")
    return outputs
