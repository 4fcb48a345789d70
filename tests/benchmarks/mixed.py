"""Noisy, dynamic and wide circuits: end-to-end tool calls compared with Aer's in-process runs."""

import json
import math
from collections import Counter, defaultdict

from scipy.stats import chi2_contingency

from tests.benchmarks import families
from tests.benchmarks.harness import ComparisonTable, start_server, time_peer_runs, time_tool_call
from tests.benchmarks.peers import SHOTS, THREADS

PAULI_NOISE = {"depolarizing_1q": 0.001, "depolarizing_2q": 0.01}
DAMPING_NOISE = PAULI_NOISE | {"amplitude_damping": 0.002}
_TRAJECTORIES = 200
_CHECKED_BITS = 4


def _build_aer_noise_model(noise):
    from qiskit_aer.noise import NoiseModel, amplitude_damping_error, depolarizing_error

    error_1q = depolarizing_error(noise["depolarizing_1q"] * 4 / 3, 1)
    error_2q = depolarizing_error(noise["depolarizing_2q"] * 16 / 15, 2)
    if gamma := noise.get("amplitude_damping"):
        decay = amplitude_damping_error(gamma)
        error_1q, error_2q = error_1q.compose(decay), error_2q.compose(decay.tensor(decay))
    model = NoiseModel()
    model.add_all_qubit_quantum_error(error_1q, ["rx", "ry", "rz", "h"])
    model.add_all_qubit_quantum_error(error_2q, ["cx", "cz"])
    return model


def _prepare_aer_runs(text, method, noise, shots, precision):
    """Return one callable for each combination of settings that may be Aer's fastest."""
    from qiskit import qasm2
    from qiskit_aer import AerSimulator

    circuit = qasm2.loads(text)
    shared = {
        "method": method,
        "noise_model": noise and _build_aer_noise_model(noise),
        "precision": "single" if precision == "complex64" else "double",
        "max_parallel_threads": THREADS,
    }
    settings = [{}] if method == "stabilizer" else [{}, {"fusion_enable": False}]
    if method == "statevector":
        branching = {"shot_branching_enable": True, "shot_branching_sampling_enable": True}
        settings += [branching | setting for setting in settings]
    simulators = [AerSimulator(**shared, **setting) for setting in settings]
    return [
        lambda simulator=simulator: simulator.run(circuit, shots=shots).result().get_counts()
        for simulator in simulators
    ]


def _draw_dynamic_qasm(n_wires, rng, rounds=6):
    """Entangling layers, each followed by two measurements, a correction and a reset."""
    lines = families.to_qasm(n_wires, []).splitlines()[:-1]
    lines += [f"creg m{k}[1];" for k in range(2 * rounds)]
    for k in range(rounds):
        lines += families.to_qasm(
            n_wires, families.draw_ansatz(n_wires, rng, layers=1)
        ).splitlines()[4:-1]
        a, b, c = rng.permutation(n_wires)[:3]
        lines += [f"measure q[{a}] -> m{2 * k}[0];", f"measure q[{b}] -> m{2 * k + 1}[0];"]
        lines += [f"if (m{2 * k} == 1) rx({rng.uniform(0, 3)!r}) q[{c}];", f"reset q[{b}];"]
    lines += families.to_qasm(n_wires, families.draw_ansatz(n_wires, rng, layers=1)).splitlines()[
        4:
    ]
    return "\n".join(lines)


def _make_ghz_qasm(n_wires, _rng):
    links = [
        [("h", (k + 1,), ()), ("cz", (k, k + 1), ()), ("h", (k + 1,), ())]
        for k in range(n_wires - 1)
    ]
    return families.to_qasm(n_wires, [("h", (0,), ()), *(gate for link in links for gate in link)])


def _draw_ansatz_qasm(n_wires, rng):
    return families.to_qasm(n_wires, families.draw_ansatz(n_wires, rng))


def _draw_shallow_qasm(n_wires, rng):
    return families.to_qasm(n_wires, families.draw_ansatz(n_wires, rng, layers=4))


async def _assert_same_distribution(client, reply, aer_counts):
    """Apply a two-sample chi-squared test to each group of _CHECKED_BITS consecutive bits."""
    (ketlab_counts,) = reply["outputs"][0].get("value") or json.loads(
        (await client.read_resource(reply["omitted"][0]["resource"]))[0].text
    )
    aer_counts = {bits.replace(" ", "")[::-1]: count for bits, count in aer_counts.items()}
    for start in range(0, len(next(iter(ketlab_counts))), _CHECKED_BITS):
        marginals = Counter(), Counter()
        for marginal, counts in zip(marginals, (ketlab_counts, aer_counts), strict=True):
            for bits, count in counts.items():
                marginal[bits[start : start + _CHECKED_BITS]] += count
        table = [[marginal[key] for key in marginals[0] | marginals[1]] for marginal in marginals]
        assert chi2_contingency(table).pvalue > 1e-7


# Name, circuit, widths, noise, shots, Ketlab's mode, Aer's method.
_CASES = [
    (
        "density matrix",
        _draw_ansatz_qasm,
        (10, 12),
        PAULI_NOISE,
        SHOTS,
        "density_matrix",
        "density_matrix",
    ),
    (
        "density matrix, damped",
        _draw_ansatz_qasm,
        (10,),
        DAMPING_NOISE,
        SHOTS,
        "density_matrix",
        "density_matrix",
    ),
    ("trajectories", _draw_shallow_qasm, (18,), PAULI_NOISE, _TRAJECTORIES, "auto", "statevector"),
    (
        "trajectories, damped",
        _draw_shallow_qasm,
        (14,),
        DAMPING_NOISE,
        _TRAJECTORIES,
        "auto",
        "statevector",
    ),
    ("dynamic", _draw_dynamic_qasm, (16,), None, SHOTS, "auto", "statevector"),
    ("GHZ from H and CZ", _make_ghz_qasm, (1000,), None, SHOTS, "auto", "stabilizer"),
]


async def benchmark_mixed_states(args, rng):
    """Noisy, dynamic and wide simulate calls, against Aer at its best settings."""
    table = ComparisonTable(f"Noisy, dynamic and wide circuits, {args.precision}", ["aer"])
    async with start_server(transport=args.transport) as (client, _):
        for name, draw_circuit, widths, noise, shots, mode, method in _CASES:
            options = {"shots": shots, "precision": args.precision, "mode": mode}
            arguments = {"noise": noise, "options": options}
            await time_tool_call(
                client, "simulate_circuit", circuit=draw_circuit(4, rng), **arguments
            )
            for n_wires in widths:
                best_seconds = defaultdict(lambda: math.inf)
                for _ in range(args.repeats):
                    text = draw_circuit(n_wires, rng)
                    ketlab_seconds, reply = await time_tool_call(
                        client, "simulate_circuit", circuit=text, **arguments
                    )
                    aer_seconds, counts = await time_peer_runs(
                        _prepare_aer_runs(text, method, noise, shots, args.precision)
                    )
                    best_seconds["ketlab"] = min(best_seconds["ketlab"], ketlab_seconds)
                    best_seconds["aer"] = min(best_seconds["aer"], aer_seconds)
                    await _assert_same_distribution(client, reply, counts)
                table.add_row(
                    f"{name}, {n_wires} qubits, {shots} shots", best_seconds["ketlab"], best_seconds
                )
    table.print_summary()
