"""Noisy and dynamic circuits, and a reference simulator built on Qiskit's density matrices."""

import itertools
import math
from collections import defaultdict

import numpy as np
from qiskit.quantum_info import DensityMatrix, Kraus, Pauli

from tests.support import oracle
from tests.support.circuits import draw_random_gates, make_gate, make_ir

CLIFFORD = ("h", "s", "sdg", "sx", "sxdg", "x", "y", "z", "cx", "cy", "cz", "swap")
CHANNELS = ("bit_flip", "phase_flip", "depolarizing", "amplitude_damping")
_PROJECTORS = np.diag([1, 0]), np.diag([0, 1])


def build_kraus_operators(name, strength, width=1):
    if name == "amplitude_damping":
        return [np.diag([1, math.sqrt(1 - strength)]), np.array([[0, math.sqrt(strength)], [0, 0]])]
    if name == "phase_damping":
        return [np.diag([1, math.sqrt(1 - strength)]), np.diag([0, math.sqrt(strength)])]
    letters = {"bit_flip": "IX", "phase_flip": "IZ", "depolarizing": "IXYZ"}[name]
    paulis = [
        Pauli("".join(label)).to_matrix() for label in itertools.product(letters, repeat=width)
    ]
    probabilities = [1 - strength] + [strength / (len(paulis) - 1)] * (len(paulis) - 1)
    return [
        math.sqrt(probability) * pauli
        for probability, pauli in zip(probabilities, paulis, strict=True)
    ]


def as_ir(n_wires, gates):
    """Convert gates to IR. A gate may have a target `bit`, and [bit, value] pairs under `when`."""
    circuit = make_ir(n_wires, gates)
    for entry, instruction in zip(gates, circuit["instructions"], strict=True):
        metadata = {"is_dynamic": True} if entry["name"] in ("measure", "reset") else {}
        metadata |= {"classical_bit": entry["bit"]} if "bit" in entry else {}
        metadata |= {"conditions": entry["when"]} if "when" in entry else {}
        instruction |= {"metadata": metadata} | (
            {"matrix": entry["gate"]} if "gate" in entry else {}
        )
    return circuit


def with_channels(rng, gates, names=CHANNELS, channel_rate=0.15):
    noisy_gates = []
    for entry in gates:
        noisy_gates.append(entry)
        if rng.random() < channel_rate:
            strength = float(rng.choice([rng.uniform(0, 0.3), rng.uniform(0, 1), 1, 0.5]))
            noisy_gates.append(make_gate(str(rng.choice(names)), entry["index"][:1], strength))
    return noisy_gates


def draw_dynamic_gates(rng, n_wires, count, names=None, n_bits=3, measurement_rate=0.12):
    gates = []
    for entry in draw_random_gates(rng, n_wires, count, names):
        wire = [int(rng.integers(n_wires))]
        if rng.random() < measurement_rate:
            gates.append({"name": "measure", "index": wire, "bit": int(rng.integers(n_bits))})
        if rng.random() < measurement_rate / 3:
            gates.append({"name": "reset", "index": wire})
        gates.append(entry)
    for entry in gates:
        if rng.random() < 0.2:
            bits = rng.permutation(n_bits)[: rng.integers(1, 3)].tolist()
            entry["when"] = [[bit, int(rng.integers(2))] for bit in bits]
    # The trailing gates make every measurement mid-circuit, so none is dropped as terminal.
    return gates + [make_gate("z", [wire]) for wire in range(n_wires)]


def _build_readout_matrix(noise):
    p01, p10 = np.broadcast_to(noise.get("readout", 0), 2)
    return np.array([[1 - p01, p10], [p01, 1 - p10]])


def _apply_gate_with_noise(rho, entry, noise):
    name, wires = entry["name"], entry["index"]
    if name == "reset":
        return rho.reset(wires)
    if name in CHANNELS:
        return rho.evolve(Kraus(build_kraus_operators(name, *entry["parameters"].values())), wires)
    rho = rho.evolve(oracle.to_qiskit([entry], rho.num_qubits))
    if probability := noise.get("depolarizing_1q" if len(wires) == 1 else "depolarizing_2q"):
        rho = rho.evolve(
            Kraus(build_kraus_operators("depolarizing", probability, len(wires))), wires
        )
    for wire, kind in itertools.product(wires, ("amplitude_damping", "phase_damping")):
        if noise.get(kind):
            rho = rho.evolve(Kraus(build_kraus_operators(kind, noise[kind])), [wire])
    return rho


def compute_branches(n_wires, gates, noise=None, n_bits=3):
    """Return the unnormalized state for each value of the classical bits; wire k is qubit k."""
    noise, states = noise or {}, {(0,) * n_bits: DensityMatrix.from_int(0, 1 << n_wires).data}
    for entry in gates:
        next_states = defaultdict(int)
        for bits, data in states.items():
            rho = DensityMatrix(data)
            if any(bits[bit] != value for bit, value in entry.get("when", ())):
                next_states[bits] += data
            elif entry["name"] != "measure":
                next_states[bits] += _apply_gate_with_noise(rho, entry, noise).data
            else:
                for (reported, actual), probability in np.ndenumerate(_build_readout_matrix(noise)):
                    next_bits = (*bits[: entry["bit"]], reported, *bits[entry["bit"] + 1 :])
                    next_states[next_bits] += (
                        probability * rho.evolve(_PROJECTORS[actual], entry["index"]).data
                    )
        states = next_states
    return states


def compute_density_matrix(n_wires, gates, noise=None):
    """Return the final density matrix, with wire 0 most significant."""
    return DensityMatrix(sum(compute_branches(n_wires, gates, noise).values())).reverse_qargs()


def compute_readout_probabilities(rho, wires, noise=None):
    """Return the outcome probabilities on `wires`, including readout error."""
    probabilities = rho.probabilities([rho.num_qubits - 1 - wire for wire in reversed(wires)])
    for index in range(len(wires)):
        probabilities = _build_readout_matrix(noise or {}) @ probabilities.reshape(
            1 << index, 2, -1
        )
    return probabilities.ravel()


def compute_expectations(rho, terms):
    return np.array([rho.expectation_value(Pauli(term["pauli"])).real for term in terms])


async def assert_agrees(tools, rng, circuit, rho, terms, noise=None, tolerance=2e-5, **options):
    """Check counts, probabilities and expectations against `rho`, within their reported errors."""
    wires = rng.permutation(rho.num_qubits)[:3].tolist()
    outputs = [
        {"kind": "counts", "wires": wires},
        {"kind": "probabilities", "wires": wires},
        {"kind": "expectation", "terms": terms},
    ]
    options = {"shots": 3000, "seed": int(rng.integers(1000)), **options}
    reply = await tools("simulate_circuit", circuit, outputs=outputs, noise=noise, options=options)
    counts, probability_row, *rows = reply["outputs"]
    expected_probabilities = compute_readout_probabilities(rho, wires, noise)
    oracle.assert_counts_fit(counts["value"][0], expected_probabilities)

    def get_sampling_tolerance(row):
        # A rare branch that no shot samples does not contribute to standard_error.
        return 5 * row["standard_error"] + 10 / options["shots"] if "standard_error" in row else 0

    np.testing.assert_allclose(
        probability_row["value"],
        expected_probabilities,
        atol=tolerance + get_sampling_tolerance(probability_row),
    )
    expected = compute_expectations(rho, terms)
    for row, value in zip(rows, expected, strict=True):
        assert abs(row["value"][0] - value) <= tolerance + get_sampling_tolerance(row), (row, value)
    (total,) = reply["expectations"]
    energy = expected @ [term["coefficient"] for term in terms]
    assert abs(total["value"] - energy) <= len(terms) * tolerance + 2 * get_sampling_tolerance(
        total
    )
    return reply
