"""The tool that builds a circuit from a template."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, cast

from pydantic import Field, WithJsonSchema

from ketlab import validation
from ketlab.circuit.analysis import CircuitAnalysis, analyze_circuit
from ketlab.circuit.angles import Angle, Symbol, iterate_symbols, require_valid_angle
from ketlab.circuit.library import templates
from ketlab.circuit.library.templates import LazyCircuit
from ketlab.circuit.library.uccsd import Orbitals, generate_uccsd
from ketlab.circuit.pauli import Term, format_pauli, format_pauli_sum, is_diagonal
from ketlab.errors import InvalidInputError, error_context, format_value
from ketlab.formats.hamiltonian.reader import MAX_COEFFICIENT, ParsedOperator, read_operator
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.framework.argument_types import Edges, Integer, OptionalHamiltonianArgument
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.loading import OperatorDescription, describe_operator
from ketlab.tools.framework.response_types import CircuitIdResponse, store_circuit_or_raise
from ketlab.tools.framework.tool import define_local_tool

_SYMBOL_NAME_PATTERN = re.compile(
    r"(?!(?:pi|tau|nan|inf|infinity)$)[a-z_]\w{0,39}", re.I | re.ASCII
)


class BuildResponse(CircuitIdResponse, OperatorDescription):
    """The response of build_circuit_tool."""

    parameter_names: list[str]
    analysis: CircuitAnalysis
    hamiltonian: NotRequired[str]
    note: NotRequired[str]


class _TemplateResult(NamedTuple):
    lazy_circuit: LazyCircuit
    response_fields: Mapping[str, Any] = {}
    omitted_phase: Angle | None = 0.0


def _read_edge(raw_edge: list[Any], n_wires: int | None) -> tuple[int, int, float]:
    """Return (wire, wire, weight). The default weight is 1."""
    if len(raw_edge) not in (2, 3):
        raise InvalidInputError(
            f"An edge must be [a, b] or [a, b, weight], got {format_value(raw_edge)}."
        )
    # An array of weighted edges often stores its wire indices as floats.
    endpoints = [
        int(wire) if type(wire) is float and wire.is_integer() else wire for wire in raw_edge[:2]
    ]
    first_wire, second_wire = validation.require_wire_list(endpoints, "the edge", n_wires)
    weight = 1.0
    if len(raw_edge) == 3:
        weight = float(validation.require_number(raw_edge[2], "The weight"))
    if abs(weight) > MAX_COEFFICIENT:
        raise InvalidInputError(
            f"The weight must be within ±{MAX_COEFFICIENT:g}, got {weight:g}. Rescale the weights."
        )
    return first_wire, second_wire, weight


def _read_edges(
    raw_edges: list[list[Any]], n_wires: int | None, context: ExecutionContext
) -> list[tuple[int, int, float]]:
    if not raw_edges:
        raise InvalidInputError("edges is empty. Provide at least one edge, such as [0, 1].")
    context.check_limit("max_gates", len(raw_edges), "Entries in edges")
    edges: dict[frozenset[int], tuple[int, int, float]] = {}
    for index, raw_edge in enumerate(context.iterate_with_checks(raw_edges)):
        with error_context(f"edges[{index}]"):
            edge = _read_edge(raw_edge, n_wires)
            endpoints = frozenset(edge[:2])
            if endpoints in edges:
                raise InvalidInputError(
                    f"Duplicate edge between wires {edge[0]} and {edge[1]}. List each pair once."
                )
            edges[endpoints] = edge
    return list(edges.values())


def _get_non_identity_terms(operator: ParsedOperator, context: ExecutionContext) -> list[Term]:
    context.check_limit("max_qubits", operator.n_wires, "Wires in the circuit")
    if not (terms := templates.merge_non_identity_terms(operator.terms)):
        raise InvalidInputError(
            "The Hamiltonian is a constant. Provide a term or edge with a nonzero weight."
        )
    return terms


def _sum_constant_terms(operator: ParsedOperator) -> float:
    return math.fsum(term.coefficient for term in operator.terms if not term.pauli)


def _build_ghz(context: ExecutionContext, n_qubits: int) -> _TemplateResult:
    return _TemplateResult(LazyCircuit(n_qubits, n_qubits, templates.generate_ghz(n_qubits)))


def _build_w_state(context: ExecutionContext, n_qubits: int) -> _TemplateResult:
    gate_count = 4 * n_qubits - 5
    return _TemplateResult(LazyCircuit(n_qubits, gate_count, templates.generate_w_state(n_qubits)))


def _build_qft(context: ExecutionContext, n_qubits: int) -> _TemplateResult:
    gate_count = n_qubits * (n_qubits + 1) // 2 + n_qubits // 2
    return _TemplateResult(LazyCircuit(n_qubits, gate_count, templates.generate_qft(n_qubits)))


def _build_hardware_efficient(
    context: ExecutionContext, n_qubits: int, layers: int = 3, edges: list[list[Any]] | None = None
) -> _TemplateResult:
    if any(len(edge) > 2 for edge in edges or ()):
        raise InvalidInputError(
            "The hardware_efficient template does not use weights. Write edges as [a, b]."
        )
    wire_pairs = list(pairwise(range(n_qubits)))
    if edges is not None:
        wire_pairs = [edge[:2] for edge in _read_edges(edges, n_qubits, context)]
    gate_count = 2 * n_qubits * (layers + 1) + len(wire_pairs) * layers
    ops = templates.generate_hardware_efficient(n_qubits, layers, wire_pairs)
    return _TemplateResult(
        LazyCircuit(n_qubits, gate_count, ops),
        {"note": "Train it with optimizer lbfgs and restarts 4."},
    )


def _build_qaoa(
    context: ExecutionContext,
    n_qubits: int | None = None,
    layers: int = 1,
    edges: list[list[Any]] | None = None,
    hamiltonian: object = None,
) -> _TemplateResult:
    if (edges is None) == (hamiltonian is None):
        raise InvalidInputError(
            "The qaoa template requires either edges or a diagonal hamiltonian."
        )
    if edges is None:
        cost = read_operator(hamiltonian, "hamiltonian", n_qubits, context)
    else:
        context.check_limit("max_terms", len(edges) + 1, "Terms in the cost of these edges")
        weighted_edges = _read_edges(edges, n_qubits, context)
        n_wires = n_qubits or 1 + max(max(edge[:2]) for edge in weighted_edges)
        cost = ParsedOperator(templates.build_maxcut_terms(weighted_edges), n_wires, None)
    for term in cost.terms:
        if not is_diagonal([term]):
            raise InvalidInputError(
                "The qaoa hamiltonian must contain only Z and I, got the term "
                f"{format_value(format_pauli(term.pauli))}."
            )
    terms = _get_non_identity_terms(cost, context)
    response_fields = {"hamiltonian": format_pauli_sum(cost.terms)}
    if (cost_scale := templates.get_cost_scale(terms)) != 1:
        response_fields["note"] = f"Each gamma multiplies the cost divided by {cost_scale:.12g}."
    gate_count = cost.n_wires + layers * (len(terms) + cost.n_wires)
    ops = templates.generate_qaoa(cost.n_wires, layers, terms)
    phase = None if _sum_constant_terms(cost) else 0.0
    return _TemplateResult(LazyCircuit(cost.n_wires, gate_count, ops), response_fields, phase)


def _build_trotter(
    context: ExecutionContext,
    hamiltonian: object,
    time: object,
    n_qubits: int | None = None,
    layers: int = 1,
    order: int = 1,
) -> _TemplateResult:
    if order not in (1, 2):
        raise InvalidInputError(f"order must be 1 or 2, got {format_value(order)}.")
    evolution_time: Angle
    if isinstance(time, str) and _SYMBOL_NAME_PATTERN.fullmatch(time):
        evolution_time = Symbol(time)
    else:
        numeric_time = validation.parse_numeric_string(time)
        evolution_time = float(
            validation.require_number(numeric_time, "time, unless it is a symbol's name,")
        )
    operator = read_operator(hamiltonian, "hamiltonian", n_qubits, context)
    terms = _get_non_identity_terms(operator, context)
    min_gate_count = layers * order * (len(terms) - 1)
    ops = templates.generate_trotter(terms, evolution_time, layers, order)
    constant = _sum_constant_terms(operator)
    phase = require_valid_angle(evolution_time * -constant) if constant else 0.0
    return _TemplateResult(
        LazyCircuit(operator.n_wires, min_gate_count, ops), describe_operator(operator), phase
    )


def _build_uccsd(
    context: ExecutionContext, n_qubits: int, n_electrons: int, spin_order: str = "interleaved"
) -> _TemplateResult:
    orbitals = Orbitals.from_electron_count(n_qubits, n_electrons, spin_order)
    return _TemplateResult(LazyCircuit(n_qubits, orbitals.min_gate_count, generate_uccsd(orbitals)))


# A template's parameters are the tool arguments that it accepts; those without a default are
# required.
_TEMPLATES: dict[str, Callable[..., _TemplateResult]] = {
    "ghz": _build_ghz,
    "w": _build_w_state,
    "qft": _build_qft,
    "hardware_efficient": _build_hardware_efficient,
    "qaoa": _build_qaoa,
    "trotter": _build_trotter,
    "uccsd": _build_uccsd,
}


def _check_arguments(
    template: str, arguments: Mapping[str, object], context: ExecutionContext
) -> None:
    """Check `arguments` against the signature of the template's function."""
    _, *parameters = inspect.signature(_TEMPLATES[template]).parameters.values()
    valid_names = [parameter.name for parameter in parameters]
    if unused_names := [name for name in arguments if name not in valid_names]:
        raise InvalidInputError(
            f"The {template} template does not use {', '.join(unused_names)}. Valid arguments: "
            f"{', '.join(valid_names)}."
        )
    missing_names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.name not in arguments
    ]
    if missing_names:
        raise InvalidInputError(f"The {template} template requires {' and '.join(missing_names)}.")
    validation.require_integer(arguments.get("layers", 1), "layers", 1)
    n_qubits = validation.require_integer(arguments.get("n_qubits", 1), "n_qubits", 1)
    context.check_limit("max_qubits", n_qubits, "n_qubits")


@define_local_tool("Build a circuit from a template")
def build_circuit_tool(
    call: ToolCall,
    template: Annotated[
        Literal["ghz", "w", "qft", "hardware_efficient", "qaoa", "trotter", "uccsd"],
        Field(
            description="ghz, w and qft take only n_qubits. trotter is exp(-iHt). uccsd includes "
            "Hartree-Fock."
        ),
    ],
    n_qubits: Annotated[
        Integer | None, Field(description="Width; qaoa and trotter infer it.")
    ] = None,
    layers: Annotated[
        Integer | None,
        Field(
            description="Layers of hardware_efficient (default 3) or qaoa (1), or trotter steps "
            "(1)."
        ),
    ] = None,
    edges: Annotated[
        Edges,
        Field(
            description="qaoa's MaxCut graph, each [a, b] or [a, b, weight]; or "
            "hardware_efficient's pairs (default: a chain)."
        ),
    ] = None,
    hamiltonian: Annotated[
        OptionalHamiltonianArgument,
        Field(
            description='Such as "0.5 Z0 Z1 + X0". For trotter; or, with only Z, for qaoa in '
            "place of edges."
        ),
    ] = None,
    time: Annotated[
        Any,
        WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string"}]}),
        Field(description="trotter's t: a number, or a symbol's name."),
    ] = None,
    order: Annotated[
        Integer | None, Field(description="trotter's order: 1 (default) or 2.")
    ] = None,
    n_electrons: Annotated[
        Integer | None, Field(description="Electron count; uccsd requires it.")
    ] = None,
    spin_order: Annotated[
        Literal["interleaved", "blocked"] | None,
        Field(
            description="uccsd's orbital order: interleaved by default, blocked for Qiskit Nature."
        ),
    ] = None,
) -> BuildResponse:
    """Build a standard circuit and return its circuit_id. qaoa also returns the `hamiltonian` to
    train on, whose energy is minus the cut."""
    all_arguments = {
        "n_qubits": n_qubits,
        "layers": layers,
        "edges": edges,
        "hamiltonian": hamiltonian,
        "time": time,
        "order": order,
        "n_electrons": n_electrons,
        "spin_order": spin_order,
    }
    arguments = {name: value for name, value in all_arguments.items() if value is not None}
    _check_arguments(template, arguments, call.context)
    lazy_circuit, response_fields, phase = _TEMPLATES[template](call.context, **arguments)
    circuit = templates.build_within_limits(lazy_circuit, template, call.context)
    circuit = replace(circuit, omitted_phase=phase)
    symbol_names = (
        name for op in circuit.ops for angle in op.params for name in iterate_symbols(angle)
    )
    response: BuildResponse = {
        "circuit_id": store_circuit_or_raise(call, circuit),
        "parameter_names": list(dict.fromkeys(symbol_names)),
        "analysis": analyze_circuit(circuit),
    }
    return cast(BuildResponse, {**response, **response_fields})
