"""Check a compiled circuit's gates, qubits and couplers with cqlib, the vendor's library.

Circuits are built through cqlib's API, because its parsers can crash the process and read files.
"""

from collections.abc import Sequence, Set

import cqlib

from ketlab.circuit.device import Device
from ketlab.circuit.gates import PI
from ketlab.circuit.model import BARRIER, Op
from ketlab.errors import KetlabError, format_value
from ketlab.runtime.context import ExecutionContext

_NATIVE_GATES = ("X2P", "X2M", "Y2P", "Y2M", "RZ", "CZ", "I")
_PULSE_NAMES: dict[tuple[str, object], str] = {
    ("rx", (PI / 2,)): "x2p",
    ("rx", (-PI / 2,)): "x2m",
    ("ry", (PI / 2,)): "y2p",
    ("ry", (-PI / 2,)): "y2m",
}


def _append_op(circuit: cqlib.Circuit, op: Op) -> None:
    """Append `op`, native or not. cqlib's methods have the names of the gate table."""
    if op.name == BARRIER:
        circuit.barrier(list(op.wires))
    elif pulse_name := _PULSE_NAMES.get((op.name, op.params)):
        getattr(circuit, pulse_name)(*op.wires)
    elif append_gate := getattr(circuit, op.name, None):
        # No other angle affects validity, and cqlib would have to parse a symbolic one.
        append_gate(*op.wires, *[0.0] * len(op.params))
    else:
        raise ValueError(f"cqlib has no instruction {format_value(op.name)}")


def _build_device(device: Device, used_qubits: Set[int]) -> cqlib.Device:
    """Return the working qubits and couplers of `device` among `used_qubits`."""
    qubits = sorted(used_qubits & device.gate_errors.keys())
    couplers = [(a, b) for a, b in device.cz_errors if a in used_qubits and b in used_qubits]
    directed_couplers = couplers + [(b, a) for a, b in couplers]  # a CZ is symmetric
    topology = cqlib.Topology([*qubits], [(a, b, "CZ") for a, b in directed_couplers])
    cqlib_device = cqlib.Device(device.backend or "custom", [*qubits], topology)
    cqlib_device.native_gates = [cqlib.Instruction.from_name(name) for name in _NATIVE_GATES]
    return cqlib_device


def validate_native_ops(ops: Sequence[Op], device: Device, context: ExecutionContext) -> None:
    """Raise KetlabError unless `device` can execute `ops`, whose wire k is its qubit k."""
    used_qubits = {qubit for op in ops for qubit in op.wires}
    cqlib_device = _build_device(device, used_qubits)
    circuit = cqlib.Circuit(sorted(used_qubits))
    try:
        for op in context.iterate_with_checks(ops):
            _append_op(circuit, op)
        cqlib_device.validate_circuit(circuit)
    except (ValueError, cqlib.CqlibError) as error:
        raise KetlabError(
            f"The compiled circuit failed cqlib's device check, so it was not returned: {error}."
        ) from error
