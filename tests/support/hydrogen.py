"""A circuit for the ground state of the demo's hydrogen molecule."""

GROUND_ANGLE, GROUND_ENERGY = -0.225911, -1.137276


def write_ansatz(angle=GROUND_ANGLE, qubits=(0, 1, 2, 3)):
    """Return QCIS for cos(angle / 2) |1100⟩ + sin(angle / 2) |0011⟩ on a line of qubits."""
    a, b, c, d = (f"Q{qubit}" for qubit in qubits)
    return f"RY {b} {angle}\nCX {b} {c}\nCX {b} {a}\nCX {c} {d}\nX {a}\nX {b}"
