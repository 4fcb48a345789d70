"""Write ir. The compact text is byte for byte the SDK's, so content hashes agree with it.

The exception is a channel from a gate list: the SDK rounds its operators in a way that depends on
the processor, and this writer keeps every digit.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from ketlab.circuit.angles import Angle
from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.gates import GATES
from ketlab.circuit.model import MEASURE, Circuit, Op, Register
from ketlab.formats.ir.tagged_values import encode_tensor, encode_value

IR_KIND = "flagquantum.circuit_ir"
IR_VERSION = "1.0"
REGISTERS_KEY = "classical_registers"

_SDK_METADATA = {
    "batch_size": 1,
    "logical_state_shape": None,
    "runtime_config": {
        "backend": "pytorch",
        "complex_dtype": "complex64",
        "device": "cpu",
        "drawing_style": "black_white",
        "jax_enable_x64": False,
        "jax_matmul_precision": "highest",
        "real_dtype": "float32",
        "schema": "flagquantum_runtime_config",
        "version": "1.0",
    },
}
_to_compact_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
# Each getter reorders a gate's angles to match its sorted parameter names.
_ANGLE_SORTER_BY_GATE = {
    name: itemgetter(*map(gate.params.index, sorted(gate.params)))
    for name, gate in GATES.items()
    if gate.params
}
_text_cache: WeakKeyDictionary[Circuit, str] = WeakKeyDictionary()


def build_default_registers(ops: Iterable[Op]) -> tuple[Register, ...]:
    """Return the registers of a circuit that declares none: `c`, covering the bits of `ops`."""
    bits_per_op = [op.bits for op in ops if op.bit is not None or op.condition != ALWAYS]
    bit_count = max((bit + 1 for bits in bits_per_op for bit in bits), default=0)
    return (Register("c", bit_count),) if bit_count else ()


def build_ir_metadata(circuit: Circuit) -> Mapping[str, Any]:
    """Return the ir's top-level metadata, with the registers unless they are the default."""
    metadata = _SDK_METADATA if circuit.metadata is None else circuit.metadata
    if circuit.registers and circuit.registers != build_default_registers(circuit.ops):
        registers = [{"name": name, "size": size} for name, size in circuit.registers]
        return {**metadata, REGISTERS_KEY: registers}
    return metadata


def _encode_instruction(op: Op) -> dict[str, Any]:
    params = {}
    if op.params:
        params = dict(zip(GATES[op.name].params, encode_value(op.params), strict=True))
    matrix: Any = None if op.matrix is None else encode_value(op.matrix.tolist())
    metadata: dict[str, Any] = {}
    if op.extras is not None:
        params.update(op.extras.params)
        matrix = op.extras.matrix
        metadata = dict(op.extras.metadata)
    elif op.kraus is not None:
        matrix = [encode_tensor(operator + 0) for operator in op.kraus]  # + 0 turns -0.0 into 0.0
        metadata = {"is_channel": True}
    elif op.name not in GATES and matrix is None:
        metadata["is_dynamic"] = True
    # An ir may omit a bit whose index equals its wire, which holds until routing moves the wire.
    if op.name == MEASURE and (op.extras is None or op.bit != op.wires[0]):
        metadata["classical_bit"] = op.bit
    if op.condition != ALWAYS and not metadata.keys() & {"conditions", "condition_clauses"}:
        if len(op.condition) > 1:
            metadata["condition_clauses"] = op.condition
        else:  # a condition with no clause is never true, so write a contradiction
            metadata["conditions"] = op.condition[0] if op.condition else [[0, 0], [0, 1]]
    return {
        "opcode": op.name,
        "wires": op.wires,
        "params": params,
        "matrix": matrix,
        "metadata": metadata,
    }


@lru_cache(1 << 13)
def _build_gate_template(name: str, wires: tuple[int, ...]) -> str:
    """Return the JSON text of an unconditional table gate, with %s for each angle."""
    params_text = ",".join([f'"{key}":%s' for key in sorted(GATES[name].params)])
    wires_text = ",".join(map(str, wires))
    return (
        f'{{"matrix":null,"metadata":{{}},"opcode":"{name}",'
        f'"params":{{{params_text}}},"wires":[{wires_text}]}}'
    )


def _serialize_value(value: Any) -> str:
    return repr(value) if type(value) is float else _to_compact_json(encode_value(value))


def _serialize_values(values: list[Any]) -> list[str]:
    """Return the text that `_serialize_value` gives for each of `values`.

    Pydantic is far faster with floats, but formats exponents differently, so it gets only the
    floats that need no exponent.
    """
    fixed_point_values = [
        value if type(value) is float and 1e-4 <= abs(value) < 1e15 else None for value in values
    ]
    texts = to_json(fixed_point_values)[1:-1].decode().split(",") if values else []
    return [
        text if text != "null" else _serialize_value(value)
        for text, value in zip(texts, values, strict=True)
    ]


def _serialize_instructions(ops: Iterable[Op]) -> str:
    templates: list[str] = []
    values: list[Angle | dict[str, Any]] = []
    for op in ops:
        name, wires, params, _, condition, _, kraus, extras = op
        if extras is None and kraus is None and condition == ALWAYS and name in GATES:
            templates.append(_build_gate_template(name, wires))
            values += params if len(params) < 2 else _ANGLE_SORTER_BY_GATE[name](params)
        else:
            templates.append("%s")
            values.append(_encode_instruction(op))
    return ",".join(templates) % tuple(_serialize_values(values))


def _serialize_circuit(circuit: Circuit) -> str:
    observables = [
        {
            "name": name,
            "wires": wires,
            "coefficient": encode_value(coefficient),
            "metadata": metadata,
        }
        for name, wires, coefficient, metadata in circuit.observables
    ]
    measurements = [
        {"kind": kind, "wires": wires, "shots": shots, "metadata": metadata}
        for kind, wires, shots, metadata in circuit.measurements
    ]
    # These keys sort after "dtype" and "instructions".
    trailing_fields = {
        "kind": IR_KIND,
        "measurements": measurements,
        "metadata": build_ir_metadata(circuit),
        "n_wires": circuit.n_wires,
        "observables": observables,
        "shape": circuit.shape or (1, 1 << circuit.n_wires),
        "version": IR_VERSION,
    }
    instructions_text = _serialize_instructions(circuit.ops)
    trailing_text = _to_compact_json(trailing_fields)[1:]
    return f'{{"dtype":"{circuit.dtype}","instructions":[{instructions_text}],{trailing_text}'


def write_ir(circuit: Circuit) -> str:
    """Return the canonical ir text of `circuit`. The text is cached while the circuit exists."""
    if circuit not in _text_cache:
        _text_cache[circuit] = _serialize_circuit(circuit)
    return _text_cache[circuit]


def compute_content_hash(circuit: Circuit) -> str:
    """Return the hexadecimal SHA-256 of the canonical ir text."""
    return hashlib.sha256(write_ir(circuit).encode()).hexdigest()
