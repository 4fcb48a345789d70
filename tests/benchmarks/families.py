"""Circuit families, as lists of (name, wires, angles). Every call draws fresh angles.

Each one entangles all its qubits, so that no simulator can skip the work.
"""

import itertools
import math


def _draw_angle(rng):
    return (float(rng.uniform(0.1, 3.0)),)


def _draw_entangled_input(n_wires, rng):
    """A generic entangled input for circuits that would be trivial on |0…0⟩."""
    rotations = [("ry", (wire,), _draw_angle(rng)) for wire in range(n_wires)]
    return rotations + [("cz", (wire, (wire + 1) % n_wires), ()) for wire in range(n_wires)]


def draw_ansatz(n_wires, rng, layers=6, is_ring=False):
    gates = []
    for _ in range(layers):
        gates += [
            (name, (wire,), _draw_angle(rng)) for wire in range(n_wires) for name in ("ry", "rz")
        ]
        gates += [
            ("cx", (wire, (wire + 1) % n_wires), ())
            for wire in range(n_wires if is_ring else n_wires - 1)
        ]
    return gates


def draw_ring_ansatz(n_wires, rng):
    return draw_ansatz(n_wires, rng, is_ring=True)


def draw_grid_circuit(n_wires, rng, depth=20):
    cols = math.isqrt(n_wires) + 1
    horizontal = [(wire, wire + 1) for wire in range(n_wires - 1) if (wire + 1) % cols]
    vertical = [(wire, wire + cols) for wire in range(n_wires - cols)]
    patterns = [[pair for pair in horizontal if pair[0] % cols % 2 == k] for k in (0, 1)]
    patterns += [[pair for pair in vertical if pair[0] // cols % 2 == k] for k in (0, 1)]
    gates = []
    for layer in range(depth):
        gates += [
            (str(rng.choice(["rx", "ry", "rz"])), (wire,), _draw_angle(rng))
            for wire in range(n_wires)
        ]
        gates += [("cz", pair, ()) for pair in patterns[(0, 2, 1, 3)[layer % 4]]]
    return [("h", (wire,), ()) for wire in range(n_wires)] + gates


def draw_qft(n_wires, rng):
    gates = _draw_entangled_input(n_wires, rng)
    for wire in range(n_wires):
        gates.append(("h", (wire,), ()))
        gates += [
            ("cphase", (k, wire), (math.pi / 2 ** (k - wire),)) for k in range(wire + 1, n_wires)
        ]
    return gates + [("swap", (wire, n_wires - 1 - wire), ()) for wire in range(n_wires // 2)]


def draw_qaoa(n_wires, rng, depth=4):
    order = rng.permutation(n_wires).tolist()
    edges = [(wire, (wire + 1) % n_wires) for wire in range(n_wires)] + list(
        zip(order[::2], order[1::2], strict=False)
    )
    gates = [("h", (wire,), ()) for wire in range(n_wires)]
    for _ in range(depth):
        gamma, beta = _draw_angle(rng), _draw_angle(rng)
        gates += [("rzz", edge, gamma) for edge in edges] + [
            ("rx", (wire,), beta) for wire in range(n_wires)
        ]
    return gates


def draw_trotter_chain(n_wires, rng, steps=5):
    gates = _draw_entangled_input(n_wires, rng)
    for _ in range(steps):
        for wire in (*range(0, n_wires - 1, 2), *range(1, n_wires - 1, 2)):
            gates += [(name, (wire, wire + 1), _draw_angle(rng)) for name in ("rxx", "ryy", "rzz")]
        gates += [("rz", (wire,), _draw_angle(rng)) for wire in range(n_wires)]
    return gates


def _draw_spin_steps(n_wires, rng, get_bonds, field_gate):
    gates = _draw_entangled_input(n_wires, rng)
    for _ in range(8):
        gates += [
            (name, bond, _draw_angle(rng)) for bond in get_bonds() for name in ("rxx", "ryy", "rzz")
        ]
        gates += [(field_gate, (wire,), _draw_angle(rng)) for wire in range(n_wires)]
    return gates


def draw_spin_ring(n_wires, rng):
    """Trotter steps applied bond by bond around a ring, so each gate depends on the last."""
    return _draw_spin_steps(
        n_wires, rng, lambda: [(wire, (wire + 1) % n_wires) for wire in range(n_wires)], "rz"
    )


def draw_driven_ring(n_wires, rng):
    """A spin ring with a transverse field, which needs separate rotations."""
    return _draw_spin_steps(
        n_wires, rng, lambda: [(wire, (wire + 1) % n_wires) for wire in range(n_wires)], "rx"
    )


def draw_spin_pairs(n_wires, rng):
    def draw_bonds():
        order = rng.permutation(n_wires).tolist()
        return list(zip(order[::2], order[1::2], strict=False))

    return _draw_spin_steps(n_wires, rng, draw_bonds, "rx")


def draw_adder(n_wires, rng, repeats=3):
    """Ripple-carry additions on a superposition of all inputs."""
    stages = [(k, k + 1, k + 2) for k in range(0, n_wires - 2, 2)]
    gates = _draw_entangled_input(n_wires, rng)
    for _ in range(repeats):
        for c, b, a in stages:
            gates += [("cx", (a, b), ()), ("cx", (a, c), ()), ("ccx", (c, b, a), ())]
        gates.append(("cx", (n_wires - 2, n_wires - 1), ()))
        for c, b, a in reversed(stages):
            gates += [("ccx", (c, b, a), ()), ("cx", (a, c), ()), ("cx", (c, b), ())]
    return gates


def draw_random_pairs(n_wires, rng, depth=10):
    gates = []
    for _ in range(depth):
        gates += [
            (name, (wire,), _draw_angle(rng))
            for wire in range(n_wires)
            for name in ("rz", "ry", "rz")
        ]
        order = rng.permutation(n_wires).tolist()
        gates += [("cx", pair, ()) for pair in zip(order[::2], order[1::2], strict=False)]
    return gates


def draw_quantum_volume(n_wires, rng, depth=6):
    """Generic two-qubit blocks on random pairs, decomposed as by a transpiler."""
    gates = []
    for _ in range(depth):
        order = rng.permutation(n_wires).tolist()
        for pair in zip(order[::2], order[1::2], strict=False):
            for _ in range(3):
                gates += [
                    (name, (wire,), _draw_angle(rng)) for wire in pair for name in ("rz", "ry")
                ]
                gates.append(("cx", pair, ()))
    return gates


def draw_brickwork(n_wires, rng, depth=30):
    gates = []
    for layer in range(depth):
        gates += [
            (name, (wire,), _draw_angle(rng)) for wire in range(n_wires) for name in ("ry", "rz")
        ]
        gates += [("cx", (wire, (wire + 1) % n_wires), ()) for wire in range(layer % 2, n_wires, 2)]
    return gates


def draw_pauli_exponentials(n_wires, rng, count=40):
    """Exponentials of long Pauli strings, decomposed into basis changes and CX ladders."""
    gates = _draw_entangled_input(n_wires, rng)
    off_diagonal = [
        letters
        for letters, _ in draw_molecular_terms(n_wires, rng)
        if set(letters.values()) != {"Z"}
    ]
    for letters in off_diagonal[:count]:
        wires = sorted(letters)
        to_z_basis, from_z_basis = (
            [
                ("h", (wire,), ()) if letters[wire] == "X" else ("rx", (wire,), (angle,))
                for wire in wires
                if letters[wire] != "Z"
            ]
            for angle in (math.pi / 2, -math.pi / 2)
        )
        cx_ladder = [("cx", pair, ()) for pair in itertools.pairwise(wires)]
        gates += [
            *to_z_basis,
            *cx_ladder,
            ("rz", (wires[-1],), _draw_angle(rng)),
            *cx_ladder[::-1],
            *from_z_basis,
        ]
    return gates


FAMILIES = {
    "ansatz": draw_ansatz,
    "ring": draw_ring_ansatz,
    "grid": draw_grid_circuit,
    "qft": draw_qft,
    "qaoa": draw_qaoa,
    "trotter": draw_trotter_chain,
    "spin_ring": draw_spin_ring,
    "driven_ring": draw_driven_ring,
    "spin_pairs": draw_spin_pairs,
    "adder": draw_adder,
    "pairs": draw_random_pairs,
    "volume": draw_quantum_volume,
    "brickwork": draw_brickwork,
    "chemistry": draw_pauli_exponentials,
}


def draw_spin_ladder(n_wires, rng):
    """Trotter steps on two rings joined by rungs."""
    half = n_wires // 2
    legs = [(side + wire, side + (wire + 1) % half) for wire in range(half) for side in (0, half)]
    return _draw_spin_steps(
        n_wires, rng, lambda: legs + [(wire, wire + half) for wire in range(half)], "rz"
    )


def draw_long_range_ising(n_wires, rng, steps=2):
    """An Ising model in which every pair is coupled by XX."""
    gates = _draw_entangled_input(n_wires, rng)
    for _ in range(steps):
        gates += [
            ("rxx", pair, _draw_angle(rng)) for pair in itertools.combinations(range(n_wires), 2)
        ]
        gates += [("rz", (wire,), _draw_angle(rng)) for wire in range(n_wires)]
    return gates


def draw_fsim_layers(n_wires, rng, depth=14):
    """π/2 rotations, then a partial swap and a phase on pairs one or four wires apart."""
    gates = []
    for layer in range(depth):
        gates += [
            (str(rng.choice(["rx", "ry"])), (wire,), (math.pi / 2,)) for wire in range(n_wires)
        ]
        distance = (1, 4)[layer % 2]
        for wire in (
            wire for wire in range(n_wires - distance) if wire // distance % 2 == layer // 2 % 2
        ):
            swap_angle, pair = _draw_angle(rng), (wire, wire + distance)
            gates += [
                ("rxx", pair, swap_angle),
                ("ryy", pair, swap_angle),
                ("cphase", pair, _draw_angle(rng)),
            ]
    return gates


def draw_strided_rings(n_wires, rng, layers=10):
    """Rings of CX whose stride grows with each layer."""
    gates = []
    for stride in range(1, layers + 1):
        gates += [
            (name, (wire,), _draw_angle(rng))
            for wire in range(n_wires)
            for name in ("rz", "ry", "rz")
        ]
        gates += [("cx", (wire, (wire + stride) % n_wires), ()) for wire in range(n_wires)]
    return gates


def draw_clifford_t(n_wires, rng, count=400):
    gates = _draw_entangled_input(n_wires, rng)
    for _ in range(count):
        a, b, c = rng.choice(n_wires, 3, replace=False).tolist()
        gates += [("h", (a,), ()), ("rz", (b,), (math.pi / 4,)), ("cx", (b, c), ())]
    return gates


# The engine was tuned on FAMILIES. These are only for reporting; replace any that you tune on.
HELD_OUT = {
    "ladder": draw_spin_ladder,
    "long_range": draw_long_range_ising,
    "fsim": draw_fsim_layers,
    "strided": draw_strided_rings,
    "clifford_t": draw_clifford_t,
}


def draw_heisenberg_terms(n_wires, rng):
    """Return a Heisenberg chain in a random field, as ({wire: letter}, weight) terms."""
    bonds = [
        ({wire: letter, wire + 1: letter}, 1.0) for wire in range(n_wires - 1) for letter in "XYZ"
    ]
    return bonds + [({wire: "Z"}, float(rng.normal())) for wire in range(n_wires)]


def draw_molecular_terms(n_wires, rng, count=400):
    """Return Jordan-Wigner term shapes: Z, ZZ, hopping terms and double excitations."""
    terms = [({wire: "Z"}, float(rng.normal())) for wire in range(n_wires)]
    while len(terms) < count:
        a, b, c, d = sorted(rng.choice(n_wires, 4, replace=False).tolist())
        left, right = (dict.fromkeys(range(low + 1, high), "Z") for low, high in ((a, b), (c, d)))
        shapes = [{a: "Z", d: "Z"}] + [{**left, a: p, b: p} for p in "XY"]
        shapes += [
            {**left, **right, **dict(zip((a, b, c, d), letters, strict=True))}
            for letters in ("XXYY", "YYXX", "XYYX", "YXXY")
        ]
        terms += [(shape, float(rng.normal()) / 10) for shape in shapes]
    return terms[:count]


def to_gate_list(gates, symbolic=False):
    """Return the qir gate list and each angle by symbol name. `symbolic` uses the symbols."""
    entries, values = [], {}
    for name, wires, angles in gates:
        entries.append({"name": name, "index": list(wires)})
        if angles:
            values[symbol := f"t{len(values)}"] = angles[0]
            entries[-1]["parameters"] = {"theta": {"$parameter": symbol} if symbolic else angles[0]}
    return entries, values


def to_qasm(n_wires, gates):
    lines = ["OPENQASM 2.0;", 'include "qelib1.inc";', f"qreg q[{n_wires}];", f"creg c[{n_wires}];"]
    for name, wires, angles in gates:
        head = {"cphase": "cu1"}.get(name, name) + (f"({angles[0]!r})" if angles else "")
        lines.append(f"{head} {','.join(f'q[{wire}]' for wire in wires)};")
    return "\n".join([*lines, "measure q -> c;"])
