"""Builders for test circuits."""

import numpy as np
from scipy.stats import unitary_group

from ketlab.circuit.gates import GATES

UNITARIES = [gate for gate in GATES.values() if gate.kraus is None]
QASM2 = 'OPENQASM 2.0;\ninclude "qelib1.inc";\n'
QASM3 = 'OPENQASM 3.0;\ninclude "stdgates.inc";\n'
TELEPORT = QASM3 + (
    "qubit[3] q; bit[2] m; bit out;\n"
    "ry(0.8) q[0]; h q[1]; cx q[1], q[2]; barrier q;\n"
    "cx q[0], q[1]; h q[0]; m[0] = measure q[0]; m[1] = measure q[1];\n"
    "if (m[1]) x q[2]; if (m[0] == 1) z q[2]; reset q[0]; out = measure q[2];"
)


def make_symbol(name):
    return {"$parameter": name}


def make_expression(op, *args):
    return {"$expression": {"op": op, "args": list(args)}}


def make_gate(name, wires, *angles):
    entry = {"name": name, "index": list(wires)}
    if angles:
        entry["parameters"] = dict(zip(GATES[name].params, angles, strict=True))
    return entry


def parse_gates(text):
    """Parse text such as "h 0; rz(0.5) 1; rx(a) 0". An alphabetic angle is a symbol."""
    gates = []
    for statement in text.split(";"):
        head, *wires = statement.split()
        name, _, angle_text = head.rstrip(")").partition("(")
        angles = [
            make_symbol(angle) if angle[0].isalpha() else float(angle)
            for angle in angle_text.split(",")
            if angle
        ]
        gates.append(make_gate(name, map(int, wires), *angles))
    return gates


def make_matrix_gate(matrix, wires, name="any"):
    rows = [[{"$complex": [entry.real, entry.imag]} for entry in row] for row in matrix.tolist()]
    return {"name": name, "index": list(wires), "gate": rows}


def make_ir(n_wires, gates=(), **fields):
    instructions = [
        {"opcode": entry["name"], "wires": entry["index"], "params": entry.get("parameters", {})}
        for entry in gates
    ]
    header = {"kind": "flagquantum.circuit_ir", "version": "1.0", "dtype": "complex64"}
    return {**header, "n_wires": n_wires, "instructions": instructions, **fields}


def draw_random_gates(rng, n_wires, count, names=None, matrices=0.0):
    """Draw an asymmetric circuit. Some angles are multiples of π/2, to reach the fast paths.

    `matrices` is the fraction of gates that are replaced by random unitary matrices.
    """
    pool = [
        candidate
        for candidate in UNITARIES
        if candidate.arity <= n_wires and (names is None or candidate.name in names)
    ]
    gates = [make_gate("i", [n_wires - 1])]
    for _ in range(count):
        gate = pool[rng.integers(len(pool))]
        wires = rng.permutation(n_wires)[: gate.arity].tolist()
        if rng.random() < matrices:
            gates.append(
                make_matrix_gate(unitary_group.rvs(2**gate.arity, random_state=rng), wires)
            )
            continue
        use_clifford_angles = rng.random() < 0.25
        angle_count = len(gate.params)
        angles = (
            rng.integers(-4, 5, angle_count) * np.pi / 2
            if use_clifford_angles
            else rng.uniform(-7, 7, angle_count)
        )
        gates.append(make_gate(gate.name, wires, *angles.tolist()))
    return gates


def draw_random_terms(rng, n_wires, count):
    labels = ("".join(rng.choice(list("IIXYZ"), n_wires)) for _ in range(count))
    return [{"pauli": pauli, "coefficient": float(rng.normal())} for pauli in labels]


def draw_brickwork(rng, n_wires, layers):
    gates = []
    for layer in range(layers):
        gates += [
            make_gate("u3", [wire], *rng.uniform(0, 3, 3).tolist()) for wire in range(n_wires)
        ]
        gates += [make_gate("cz", [wire, wire + 1]) for wire in range(layer % 2, n_wires - 1, 2)]
    return gates
