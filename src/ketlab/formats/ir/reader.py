"""Read ir: FlagQuantum's canonical JSON envelope."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from ketlab import validation
from ketlab.circuit.model import (
    MAX_CLASSICAL_BITS,
    Circuit,
    MeasurementRequest,
    Observable,
    Op,
    Register,
)
from ketlab.errors import InvalidInputError, KetlabError, format_value, prefix_error
from ketlab.formats.ir import tagged_values
from ketlab.formats.ir.instructions import read_condition, read_instruction
from ketlab.formats.ir.writer import IR_KIND, IR_VERSION, REGISTERS_KEY, build_default_registers
from ketlab.formats.parse_budget import StepBudget
from ketlab.runtime.context import ExecutionContext

T = TypeVar("T")

_DOCUMENT_KEYS = (
    "kind", "version", "n_wires", "dtype", "shape",
    "instructions", "observables", "measurements", "metadata",
)  # fmt: skip
# The first key of each tuple holds the entry's name.
_INSTRUCTION_KEYS = ("opcode", "wires", "params", "matrix", "metadata")
_OBSERVABLE_KEYS = ("name", "wires", "coefficient", "metadata")
_MEASUREMENT_KEYS = ("kind", "wires", "shots", "metadata")
_MAX_SHOTS_DIGITS = 19


def _read_optional_object(entry: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {} if entry.get(key) is None else validation.require_object(entry[key], key)


def _read_metadata(entry: Mapping[str, Any]) -> Any:
    return tagged_values.read_metadata(_read_optional_object(entry, "metadata"), "metadata")


def _read_name_and_wires(
    entry: Mapping[str, Any], valid_keys: tuple[str, ...], n_wires: int
) -> tuple[str, tuple[int, ...]]:
    validation.reject_unknown_keys(entry, "The entry", valid_keys)
    name_key = valid_keys[0]
    name = validation.require_string(entry.get(name_key), name_key).strip().lower()
    validation.require_string(name, name_key)  # rejects a name that was only whitespace
    return name, validation.require_wire_list(entry.get("wires"), "wires", n_wires)


def _read_op(budget: StepBudget, entry: Mapping[str, Any], n_wires: int) -> Op:
    name, wires = _read_name_and_wires(entry, _INSTRUCTION_KEYS, n_wires)
    params = _read_optional_object(entry, "params")
    metadata = _read_optional_object(entry, "metadata")
    op = read_instruction(name, wires, params, entry.get("matrix"), metadata, budget.charge_steps)
    return op._replace(condition=read_condition(metadata, budget.charge_steps)) if metadata else op


def _read_observable(entry: Mapping[str, Any], n_wires: int) -> Observable:
    name, wires = _read_name_and_wires(entry, _OBSERVABLE_KEYS, n_wires)
    coefficient = tagged_values.read_coefficient(entry.get("coefficient", 1.0), "coefficient")
    return Observable(name, wires, coefficient, _read_metadata(entry))


def _read_measurement_request(entry: Mapping[str, Any], n_wires: int) -> MeasurementRequest:
    kind, wires = _read_name_and_wires(entry, _MEASUREMENT_KEYS, n_wires)
    shots = entry.get("shots")
    if isinstance(shots, str) and shots.isdecimal() and len(shots) <= _MAX_SHOTS_DIGITS:
        shots = int(shots)
    if shots is not None:
        shots = validation.require_integer(shots, "shots", 1)
    return MeasurementRequest(kind, wires, shots, _read_metadata(entry))


def _read_registers(metadata: Mapping[str, Any], ops: tuple[Op, ...]) -> tuple[Register, ...]:
    default_registers = build_default_registers(ops)
    if REGISTERS_KEY not in metadata:
        return default_registers
    label = f"metadata.{REGISTERS_KEY}"
    registers = []
    for raw_entry in validation.require_list(metadata[REGISTERS_KEY], label):
        entry = validation.require_object(raw_entry, f"Each of {label}")
        validation.reject_unknown_keys(entry, label, ("name", "size"))
        size = entry.get("size")
        if size is not None:
            size = validation.require_integer(size, f"A size in {label}", 1)
        name = validation.require_string(entry.get("name"), f"A name in {label}")
        registers.append(Register(name, size))
    used_bit_count = sum(register.size or 1 for register in default_registers)
    declared_bit_count = sum(register.size or 1 for register in registers)
    if not used_bit_count <= declared_bit_count <= MAX_CLASSICAL_BITS:
        raise InvalidInputError(
            f"{label} must declare from {used_bit_count} to {MAX_CLASSICAL_BITS} bits, "
            f"got {format_value(declared_bit_count)}."
        )
    bit_labels = [bit_label for register in registers for bit_label in register.labels]
    if len(dict(registers)) < len(registers) or len(set(bit_labels)) < len(bit_labels):
        raise InvalidInputError(f"{label} repeats a name. Register names must be unique.")
    return tuple(registers)


def read_ir(document: object, context: ExecutionContext) -> Circuit:
    """Return the circuit of the decoded ir `document`."""
    if not isinstance(document, dict) or document.get("kind") != IR_KIND:
        raise InvalidInputError(
            f'An ir circuit is an object with "kind": "{IR_KIND}"; flagquantum://ir-schema has '
            "an example. For a list of gates, set circuit_format to 'qir' or omit it."
        )
    validation.reject_unknown_keys(document, "An ir circuit", _DOCUMENT_KEYS)
    version = document.get("version")
    if not isinstance(version, str | float) or str(version) != IR_VERSION:
        raise InvalidInputError(f'version must be "{IR_VERSION}", got {format_value(version)}.')
    n_wires = validation.require_integer(document.get("n_wires"), "n_wires", 1)
    context.check_limit("max_qubits", n_wires, "Wires in the circuit")
    dtype = validation.require_string(document.get("dtype"), "dtype").removeprefix("torch.")
    raw_shape = validation.require_list(document.get("shape", []), "shape")

    def read_entries(key: str, read_entry: Callable[[Mapping[str, Any], int], T]) -> tuple[T, ...]:
        entries = validation.require_list(document.get(key, []), key)
        context.check_limit(
            "max_gates" if key == "instructions" else "max_terms", len(entries), f"Entries in {key}"
        )
        results = []
        for index, entry in enumerate(context.iterate_with_checks(entries)):
            try:
                results.append(read_entry(validation.require_object(entry, "The entry"), n_wires))
            except KetlabError as error:
                raise prefix_error(f"{key}[{index}]", error) from None
        return tuple(results)

    ops = read_entries("instructions", partial(_read_op, StepBudget(context)))
    metadata = _read_metadata(document)
    registers = _read_registers(metadata, ops)
    dtype = validation.require_choice(dtype, "dtype", ("complex64", "complex128"))
    observables = read_entries("observables", _read_observable)
    measurements = read_entries("measurements", _read_measurement_request)
    shape = tuple(validation.require_integer(size, "Each size in shape", 1) for size in raw_shape)
    return Circuit(
        n_wires,
        ops,
        registers,
        dtype,
        observables,
        measurements,
        shape or (1 << n_wires,),
        metadata,
    )
