"""Reject, before anything is sent, the circuits that a backend is certain to reject."""

from collections.abc import Sequence

from ketlab.circuit.device import Device
from ketlab.cloud.tianyan.backends import HARDWARE, Backend
from ketlab.errors import InvalidInputError, error_context
from ketlab.formats.qcis.job import JobText
from ketlab.formats.qcis.reader import QcisLine

_ONE_BASED_BACKENDS = ("tianyan-287",)  # accepts a circuit that uses Q0, and then fails the task
_SUGGESTED_QUBIT_COUNT = 4


def _format_qubits(qubits: Sequence[int]) -> str:
    return ", ".join(f"Q{qubit}" for qubit in qubits) or "none"


def _check_qubit(qubit: int, backend: Backend, device: Device | None) -> None:
    if device:
        if qubit not in device.gate_errors:
            problem = "is disabled on" if qubit in device.disabled_qubits else "does not exist on"
            by_distance = sorted(device.gate_errors, key=lambda other: abs(other - qubit))
            raise InvalidInputError(
                f"Q{qubit} {problem} {backend.code}. Working qubits with nearby numbers: "
                f"{_format_qubits(sorted(by_distance[:_SUGGESTED_QUBIT_COUNT]))}."
            )
    elif qubit == 0 and backend.code in _ONE_BASED_BACKENDS:
        raise InvalidInputError(f"Q0 does not exist on {backend.code}, whose qubits start at Q1.")
    elif qubit in backend.parse_disabled_qubits():
        raise InvalidInputError(f"Q{qubit} is disabled on {backend.code}. Use another qubit.")


def _check_line(line: QcisLine, backend: Backend, device: Device | None) -> None:
    for qubit in line.qubits:
        _check_qubit(qubit, backend, device)
    if not line.is_known or line.mnemonic in ("M", "B") or len(line.qubits) < 2:
        return
    if line.mnemonic != "CZ" and line.mnemonic not in backend.gates:
        raise InvalidInputError(
            f"{backend.code} has no {line.mnemonic} gate. Use CZ (CX a b is Y2M b, CZ a b, Y2P b); "
            "emit_qcis_tool rewrites a whole circuit."
        )
    first, second = line.qubits[:2]
    if device and len(line.qubits) == 2 and second not in device.get_neighbours(first):
        raise InvalidInputError(
            f"{backend.code} has no working coupler between Q{first} and Q{second}, and Tianyan "
            f"does not route. Working neighbours of Q{first}: "
            f"{_format_qubits(device.get_neighbours(first))}. Of Q{second}: "
            f"{_format_qubits(device.get_neighbours(second))}."
        )


def check_batch(circuits: Sequence[JobText]) -> None:
    """Require the `circuits` of one hardware request to measure the same qubits in one order."""
    for index, circuit in enumerate(circuits):
        expected_qubits = circuits[0].measured_qubits
        if circuit.measured_qubits != expected_qubits:
            raise InvalidInputError(
                "Every circuit of a hardware batch must measure the same qubits in the same "
                f"order, but circuits[0] measures {_format_qubits(expected_qubits)} and "
                f"circuits[{index}] {_format_qubits(circuit.measured_qubits)}. Submit them "
                "separately."
            )


def check_circuit(circuit: JobText, shots: int, backend: Backend, device: Device | None) -> None:
    """Check `circuit` and `shots` against `backend`, and against its `device` if that is known."""
    max_shots = backend.get_integer("maxShots")
    if max_shots and shots > max_shots > 0:
        raise InvalidInputError(f"{backend.code} accepts at most {max_shots} shots, got {shots}.")
    if backend.resource_type == HARDWARE:
        checked_signatures = set()
        for line in circuit.lines:
            signature = (line.mnemonic, line.qubits, line.is_known)
            if signature not in checked_signatures:
                with error_context(circuit.describe_line(line)):
                    _check_line(line, backend, device)
                checked_signatures.add(signature)
        return
    max_qubits = backend.get_integer("bitWidth")
    if max_qubits and len(circuit.qubits) > max_qubits > 0:
        raise InvalidInputError(
            f"The circuit uses {len(circuit.qubits)} qubits, but {backend.code} supports at most "
            f"{max_qubits}."
        )
