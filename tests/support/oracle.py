"""Qiskit as an independent test oracle. All results have wire 0 most significant."""

import numpy as np
from qiskit import QuantumCircuit, qasm2
from qiskit.circuit.library import UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import Operator, SparsePauliOp, Statevector

from ketlab.circuit.gates import GATES

_QISKIT_GATES = get_standard_gate_name_mapping()
_QISKIT_NAMES = {"i": "id", "phase": "p", "cphase": "cp"}


def _evaluate_angle(angle, values):
    if not isinstance(angle, dict):
        return angle
    if "$parameter" in angle:
        return values[angle["$parameter"]]
    a, b = [0, *(_evaluate_angle(arg, values) for arg in angle["$expression"]["args"])][-2:]
    return {"add": a + b, "sub": a - b, "neg": -b, "mul": a * b}[angle["$expression"]["op"]]


def to_qiskit(gates, n_wires=None, values=None):
    """Convert a gate list, or IR instructions, to a Qiskit circuit."""
    wire_lists = [entry.get("index", entry.get("wires")) for entry in gates]
    circuit = QuantumCircuit(n_wires or max(map(max, wire_lists)) + 1)
    for entry, wires in zip(gates, wire_lists, strict=True):
        name = entry.get("name", entry.get("opcode"))
        if rows := entry.get("gate", entry.get("matrix")):
            matrix = [[complex(*cell["$complex"]) for cell in row] for row in rows]
            circuit.append(UnitaryGate(matrix), wires[::-1])
        elif name != "barrier":
            parameters = entry.get("parameters", entry.get("params"))
            angles = [_evaluate_angle(parameters[key], values) for key in GATES[name].params]
            circuit.append(_QISKIT_GATES[_QISKIT_NAMES.get(name, name)].base_class(*angles), wires)
    return circuit


def load_qasm2(text):
    """Load OpenQASM 2 with Qiskit's legacy gates, except those that the program defines."""
    extended = [
        gate for gate in qasm2.LEGACY_CUSTOM_INSTRUCTIONS if f"gate {gate.name}(" not in text
    ]
    return qasm2.loads(text, include_path=(), custom_instructions=extended)


def remove_measurements(circuit):
    result = QuantumCircuit(circuit.num_qubits, global_phase=circuit.global_phase)
    for item in circuit.data:
        if item.name not in ("measure", "barrier"):
            result.append(item.operation, [circuit.find_bit(qubit).index for qubit in item.qubits])
    return result


def compute_state(circuit):
    return Statevector(remove_measurements(circuit).reverse_bits()).data


def compute_unitary(circuit):
    return Operator(remove_measurements(circuit).reverse_bits()).data


def compute_marginal(amplitudes, wires):
    n = len(amplitudes).bit_length() - 1
    return Statevector(amplitudes).probabilities([n - 1 - wire for wire in reversed(wires)])


def compute_energy(amplitudes, terms):
    operator = SparsePauliOp(
        [term["pauli"] for term in terms], [term["coefficient"] for term in terms]
    )
    return Statevector(amplitudes).expectation_value(operator).real


def assert_same_up_to_phase(actual, expected, tolerance=1e-9):
    overlap = np.vdot(actual, expected)
    assert abs(overlap) > 1e-6
    np.testing.assert_allclose(actual * overlap / abs(overlap), expected, atol=tolerance)


def assert_counts_fit(counts, probabilities):
    """Assert that no impossible outcome occurs, and that a chi-squared test gives p > 1e-7."""
    from scipy.stats import chi2

    observed = np.zeros(len(probabilities))
    for bits, count in counts.items():
        observed[int(bits, 2)] = count
    assert not observed[probabilities < 1e-13].any()
    expected = probabilities * observed.sum()
    is_large_bin = expected >= 5
    observed, expected = (
        np.append(bins[is_large_bin], bins[~is_large_bin].sum()) for bins in (observed, expected)
    )
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert chi2.sf(statistic, len(observed)) > 1e-7
