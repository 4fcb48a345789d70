"""Name the Tianyan simulator that could run a circuit that is too large for this computer."""

from ketlab.circuit.model import Circuit, collect_wires
from ketlab.circuit.static import get_runnable_ops

_MAX_STATEVECTOR_QUBITS = 36


def append_simulator_advice(message: str, circuit: Circuit, *, has_noise_model: bool) -> str:
    """Return `message`, followed by a sentence that names a suitable simulator if there is one."""
    if circuit.first_dynamic_index is not None:  # Tianyan does not run dynamic circuits
        return message
    ops = get_runnable_ops(circuit)
    if has_noise_model or any(op.kraus for op in ops):
        return f"{message} Tianyan's noisy simulator is tianyan_swn."
    if len(collect_wires(ops)) <= _MAX_STATEVECTOR_QUBITS:
        backend = "tianyan_sw (statevector)"
    else:
        backend = "tianyan_tn (tensor network)"
    return f"{message} Or submit the circuit to Tianyan's simulator {backend}."
