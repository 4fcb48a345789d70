"""Other simulators, run in this process.

Each `prepare_` function builds the peer's circuit outside the timed region, and returns one
callable for each setting that may be the fastest.
"""

import os
import sys
from unittest import mock

import numpy as np

SHOTS = 1000
THREADS = int(os.environ["KETLAB_THREADS"])
_QULACS_NAMES = {"h": "H", "cx": "CNOT", "cz": "CZ", "swap": "SWAP"}


def _to_cirq(n_wires, gates):
    import cirq

    power_gates = {"rxx": cirq.XX, "ryy": cirq.YY, "rzz": cirq.ZZ, "cphase": cirq.CZ}
    fixed_gates = {"h": cirq.H, "cx": cirq.CNOT, "cz": cirq.CZ, "swap": cirq.SWAP, "ccx": cirq.CCX}
    qubits, ops = cirq.LineQubit.range(n_wires), []
    for name, wires, angles in gates:
        if name in power_gates:
            gate = power_gates[name] ** (angles[0] / np.pi)
        else:
            gate = fixed_gates[name] if name in fixed_gates else getattr(cirq, name)(*angles)
        ops.append(gate.on(*(qubits[wire] for wire in wires)))
    return cirq.Circuit(ops), qubits


def _create_qsim_simulator(max_fused_size):
    import qsimcirq

    options = qsimcirq.QSimOptions(max_fused_gate_size=max_fused_size, cpu_threads=THREADS)
    return qsimcirq.QSimSimulator(options)


def disable_avx512():
    """Restrict Ketlab's kernels and qsim to AVX2. By default qsim loads its widest SIMD build."""
    os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+bmi,+bmi2,+popcnt")
    probes = {"detect_instructions.return_value": 1}  # 1 means AVX2; other probes find no GPU
    sys.modules["qsimcirq.qsim_decide"] = mock.Mock(**probes)
    import qsimcirq

    assert qsimcirq.qsim.__name__.endswith("avx2")


def compute_qsim_state(n_wires, gates):
    circuit, qubits = _to_cirq(n_wires, gates)
    return _create_qsim_simulator(4).simulate(circuit, qubit_order=qubits).final_state_vector


def prepare_qsim_sampling(n_wires, gates, precision):
    import cirq

    circuit, qubits = _to_cirq(n_wires, gates)
    circuit.append(cirq.measure(*qubits, key="m"))
    return [
        lambda size=max_fused_size: _create_qsim_simulator(size).run(circuit, repetitions=SHOTS)
        for max_fused_size in (3, 4)
    ]


def _to_pennylane(n_wires, gates, precision):
    import pennylane as qml

    gate_classes = {
        "h": qml.Hadamard,
        "cx": qml.CNOT,
        "cz": qml.CZ,
        "swap": qml.SWAP,
        "ccx": qml.Toffoli,
        "rx": qml.RX,
        "ry": qml.RY,
        "rz": qml.RZ,
        "rxx": qml.IsingXX,
        "ryy": qml.IsingYY,
        "rzz": qml.IsingZZ,
        "cphase": qml.ControlledPhaseShift,
    }
    device = qml.device("lightning.qubit", wires=n_wires, c_dtype=getattr(np, precision))
    return qml, device, [gate_classes[name](*angles, wires=wires) for name, wires, angles in gates]


def prepare_lightning_sampling(n_wires, gates, precision):
    qml, device, ops = _to_pennylane(n_wires, gates, precision)
    tape = qml.tape.QuantumScript(ops, [qml.sample(wires=range(n_wires))], shots=SHOTS)
    return [lambda: device.execute(tape)]


def prepare_lightning_energy(n_wires, gates, terms, precision, gradient):
    qml, device, ops = _to_pennylane(n_wires, gates, precision)
    words = [qml.pauli.PauliWord(letters).operation() for letters, _ in terms]
    energy = qml.expval(qml.Hamiltonian([weight for _, weight in terms], words))
    tape = qml.tape.QuantumScript(ops, [energy])
    tape.trainable_params = list(range(sum(len(angles) for _, _, angles in gates)))
    if gradient:
        return [lambda: float(device.execute_and_compute_derivatives(tape)[0])]
    return [lambda: float(device.execute(tape))]


def _to_qulacs(n_wires, gates, parametric):
    from qulacs import ParametricQuantumCircuit, gate

    circuit = ParametricQuantumCircuit(n_wires)
    for name, wires, angles in gates:
        if name[0] == "r":  # Qulacs uses the opposite sign for rotation angles
            method_name = (
                "add_parametric_multi_Pauli_rotation_gate"
                if parametric
                else "add_multi_Pauli_rotation_gate"
            )
            if len(wires) == 1:
                method_name = f"add_{'parametric_' * parametric}{name.upper()}_gate"
                getattr(circuit, method_name)(*wires, -angles[0])
            else:
                getattr(circuit, method_name)(
                    wires, ["ixyz".index(axis) for axis in name[1:]], -angles[0]
                )
        elif name == "cphase":
            circuit.add_gate(gate.DiagonalMatrix(wires, [1, 1, 1, np.exp(1j * angles[0])]))
        else:
            circuit.add_gate(getattr(gate, _QULACS_NAMES.get(name, "TOFFOLI"))(*wires))
    return circuit


def prepare_qulacs_sampling(n_wires, gates, precision):
    from qulacs import QuantumState
    from qulacs.circuit import QuantumCircuitOptimizer

    circuit = _to_qulacs(n_wires, gates, parametric=False)

    def sample_circuit(fused):
        circuit_copy, state = circuit.copy(), QuantumState(n_wires)
        if fused:
            QuantumCircuitOptimizer().optimize_light(circuit_copy)
        circuit_copy.update_quantum_state(state)
        return state.sampling(SHOTS)

    return [lambda: sample_circuit(False), lambda: sample_circuit(True)]


def prepare_qulacs_energy(n_wires, gates, terms, precision, gradient):
    from qulacs import Observable, QuantumState

    circuit, observable = _to_qulacs(n_wires, gates, gradient), Observable(n_wires)
    for letters, weight in terms:
        observable.add_operator(
            weight, " ".join(f"{letter} {wire}" for wire, letter in letters.items())
        )

    def compute_energy():
        state = QuantumState(n_wires)
        circuit.update_quantum_state(state)
        return observable.get_expectation_value(state)

    return [lambda: circuit.backprop(observable) and None] if gradient else [compute_energy]


def prepare_aer_sampling(n_wires, gates, precision):
    from qiskit import QuantumCircuit
    from qiskit_aer import AerSimulator

    circuit = QuantumCircuit(n_wires)
    for name, wires, angles in gates:
        getattr(circuit, {"cphase": "cp"}.get(name, name))(*angles, *wires)
    circuit.measure_all()
    aer_precision = "single" if precision == "complex64" else "double"
    simulator = AerSimulator(
        method="statevector", precision=aer_precision, max_parallel_threads=THREADS
    )
    return [lambda: simulator.run(circuit, shots=SHOTS).result()]


SAMPLERS = {
    "qsim": prepare_qsim_sampling,
    "lightning": prepare_lightning_sampling,
    "qulacs": prepare_qulacs_sampling,
    "aer": prepare_aer_sampling,
}
ENERGY_EVALUATORS = {"lightning": prepare_lightning_energy, "qulacs": prepare_qulacs_energy}
