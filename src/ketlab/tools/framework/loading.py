"""Load the Hamiltonian and device arguments that several tools accept."""

from functools import partial
from typing import Annotated, Any, TypedDict

from pydantic import Field, WithJsonSchema

from ketlab.circuit.device import Device
from ketlab.circuit.model import Circuit
from ketlab.compiler.physical_reads import explain_logical_observable, validate_observable
from ketlab.errors import InvalidInputError, error_context
from ketlab.formats.device.config import load_device_config
from ketlab.formats.hamiltonian.reader import ParsedOperator, read_hamiltonian, read_operator
from ketlab.formats.measurement_requests import reject_postselection
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.object_store import DEVICE_PREFIX


class OperatorDescription(TypedDict, total=False):
    """Response fields that show how a Hamiltonian was parsed."""

    terms: str
    label_order: str


def describe_operator(operator: ParsedOperator) -> OperatorDescription:
    """Return the terms in sparse form if the input had dense labels, whose order is ambiguous."""
    if operator.label_order is None:
        return {}
    return {"terms": operator.preview, "label_order": operator.label_order}


def load_energy_problem(
    call: ToolCall, circuit: object, circuit_format: str, hamiltonian: object
) -> tuple[Circuit, ParsedOperator]:
    """Load a parameterized circuit and the Hamiltonian to evaluate on its state."""
    source = call.load_circuit(circuit, circuit_format).circuit
    if source.observables:
        raise InvalidInputError(
            "The IR's observables would be ignored. Move them into `hamiltonian`."
        )
    reject_postselection(source)
    if not source.symbols:
        raise InvalidInputError(
            'The circuit has no symbols to vary. Write an angle as {"$parameter": "a"}, or in '
            "OpenQASM 3 declare: input float a;"
        )
    read_terms = partial(read_hamiltonian, hamiltonian, "hamiltonian", context=call.context)
    with explain_logical_observable(source, read_terms, "hamiltonian"):
        operator = read_operator(hamiltonian, "hamiltonian", source.n_wires, call.context)
    validate_observable(source, operator.terms, "hamiltonian", call.context)
    return source, operator


DeviceSource = Annotated[
    Any,
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}]}),
    Field(
        description="A device_id from get_quantum_backend, a Tianyan chip configuration (or "
        'its "file:<path>"), or {"edges": [[0, 1], ...]}.'
    ),
]


def load_device(call: ToolCall, source: object) -> Device:
    """Load a `DeviceSource` argument: a stored device id or a device configuration."""
    with error_context("device"):
        if isinstance(source, str) and source.strip().startswith(DEVICE_PREFIX):
            return call.services.store.get_device(call.owner, source.strip())
        return load_device_config(source, call.resolver.allowed_directories, call.context)
