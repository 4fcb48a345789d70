"""End-to-end tool calls compared with the peers' in-process runs."""

import json
import math
from collections import Counter, defaultdict

import numpy as np

from tests.benchmarks import families, peers
from tests.benchmarks.harness import ComparisonTable, start_server, time_peer_runs, time_tool_call
from tests.support.oracle import assert_counts_fit

_CHECKED_WIRES = 6
_HAMILTONIANS = {
    "heisenberg": families.draw_heisenberg_terms,
    "molecular": families.draw_molecular_terms,
}


async def _check_against_qsim(client, n_wires, gates, reply, precision):
    """Check the timed call's counts, and exact amplitudes, against qsim's state."""
    state = peers.compute_qsim_state(n_wires, gates)
    row = reply["outputs"][0]
    (counts,) = row.get("value") or json.loads(
        (await client.read_resource(reply["omitted"][0]["resource"]))[0].text
    )
    marginal_counts = Counter()
    for bits, count in counts.items():
        marginal_counts[bits[:_CHECKED_WIRES]] += count
    assert_counts_fit(
        marginal_counts, (abs(state) ** 2).reshape(1 << _CHECKED_WIRES, -1).sum(axis=1, dtype=float)
    )
    outputs = [{"kind": "amplitudes", "bitstrings": list(counts)[:200]}]
    _, exact = await time_tool_call(
        client,
        "simulate_circuit",
        circuit=reply["circuit_id"],
        outputs=outputs,
        options={"precision": precision},
    )
    actual = np.array(exact["outputs"][0]["value"]) @ [1, 1j]
    expected = state[[int(bits, 2) for bits in outputs[0]["bitstrings"]]]
    assert abs(np.vdot(actual, expected)) / np.vdot(expected, expected).real > 1 - 1e-3


async def benchmark_simulation(args, rng):
    """A simulate call on OpenQASM text with 1,000 shots."""
    peer_names = args.peers or (
        ["qsim"] if args.precision == "complex64" else ["lightning", "qulacs"]
    )
    table = ComparisonTable(
        f"Simulate, {args.precision}, {peers.SHOTS} shots, {args.transport}", peer_names
    )
    all_families = families.FAMILIES | families.HELD_OUT
    options = {"shots": peers.SHOTS, "precision": args.precision}
    async with start_server(transport=args.transport) as (client, _):
        await time_tool_call(client, "simulate_circuit", circuit="H Q0", options=options)
        for n_wires in args.qubits or (22, 24, 26):
            for family in args.families or all_families:
                best_seconds = defaultdict(lambda: math.inf)
                for _ in range(args.repeats):
                    gates = all_families[family](n_wires, rng)
                    seconds, reply = await time_tool_call(
                        client,
                        "simulate_circuit",
                        circuit=families.to_qasm(n_wires, gates),
                        options=options,
                    )
                    best_seconds["ketlab"] = min(best_seconds["ketlab"], seconds)
                    for name in peer_names:
                        seconds, _ = await time_peer_runs(
                            peers.SAMPLERS[name](n_wires, gates, args.precision)
                        )
                        best_seconds[name] = min(best_seconds[name], seconds)
                await _check_against_qsim(client, n_wires, gates, reply, args.precision)
                table.add_row(
                    f"{family}, {n_wires} qubits, {len(gates)} gates",
                    best_seconds["ketlab"],
                    best_seconds,
                )
    table.print_summary()


def _to_pauli_terms(n_wires, hamiltonian):
    return [
        {"pauli": "".join(letters.get(wire, "I") for wire in range(n_wires)), "coefficient": weight}
        for letters, weight in hamiltonian
    ]


async def _time_training_step(client, n_wires, gates, hamiltonian, steps):
    """Time a training call. Return the seconds per step, and the initial energy."""
    gate_list, values = families.to_gate_list(gates, symbolic=True)
    arguments = {
        "hamiltonian": _to_pauli_terms(n_wires, hamiltonian),
        "values": values,
        "steps": steps,
        "learning_rate": 0.01,
    }
    seconds, reply = await time_tool_call(
        client, "train_parameters", circuit=json.dumps(gate_list), circuit_format="qir", **arguments
    )
    return seconds / steps, reply["initial_loss"]


def _get_sample_count(args, n_wires):
    """Return the number of samples to time. Small circuits have noisy timings, so they get more."""
    return 1 + args.repeats * (5 if n_wires < 16 else 1)


async def _time_peer_energies(peer_names, jobs, ketlab_results, precision, gradient):
    """Return each peer's best time. Runs are consecutive, as Ketlab's are, so caches are warm."""
    best_seconds = {}
    for name in peer_names:
        runs = [
            run for job in jobs for run in peers.ENERGY_EVALUATORS[name](*job, precision, gradient)
        ]
        best_seconds[name], energy = await time_peer_runs(runs)
        assert (
            energy is None
            or min(abs(energy - ketlab_energy) for _, ketlab_energy in ketlab_results) < 1e-2
        )
    return best_seconds


async def benchmark_training(args, rng):
    """One step of a 50-step training call, against one gradient by each peer."""
    peer_names = args.peers or list(peers.ENERGY_EVALUATORS)
    table = ComparisonTable(
        "Training step, 3-layer ansatz, complex64 (Qulacs has only double)", peer_names
    )
    async with start_server(transport=args.transport) as (client, _):
        for n_wires in args.qubits or (6, 12, 16, 20):
            for label, draw_terms in _HAMILTONIANS.items():
                jobs = [
                    (
                        n_wires,
                        families.draw_ansatz(n_wires, rng, layers=3, is_ring=True),
                        draw_terms(n_wires, rng),
                    )
                    for _ in range(_get_sample_count(args, n_wires))
                ]
                ketlab_results = [await _time_training_step(client, *job, 50) for job in jobs]
                best_seconds = await _time_peer_energies(
                    peer_names, jobs, ketlab_results, "complex64", gradient=True
                )
                table.add_row(
                    f"{label}, {n_wires} qubits, {len(jobs[0][2])} terms",
                    min(ketlab_results)[0],
                    best_seconds,
                )
    table.print_summary()

    table = ComparisonTable("Training step at 16 qubits, 20-step calls", ["flagquantum-mcp-server"])
    async with start_server() as (client, _), start_server(args.reference) as (reference, _):
        for is_ring in (False, True):
            times = []
            for _ in range(args.repeats + 1):
                job = (
                    16,
                    families.draw_ansatz(16, rng, layers=3, is_ring=is_ring),
                    families.draw_heisenberg_terms(16, rng),
                    20,
                )
                seconds, energy = await _time_training_step(client, *job)
                reference_seconds, expected = await _time_training_step(reference, *job)
                assert abs(energy - expected) < 1e-3
                times.append((seconds, reference_seconds))
            seconds, reference_seconds = np.min(times, axis=0)
            table.add_row(
                f"heisenberg, {'ring' if is_ring else 'chain'} ansatz",
                seconds,
                {"flagquantum-mcp-server": reference_seconds},
            )
    table.print_summary()


async def benchmark_expectation(args, rng):
    """A simulate call for the expectation of 1,000 molecular terms."""
    peer_names = args.peers or list(peers.ENERGY_EVALUATORS)
    table = ComparisonTable(
        f"Expectation of 1,000 terms, {args.precision} (Qulacs has only double)", peer_names
    )
    async with start_server(transport=args.transport) as (client, _):
        for n_wires in args.qubits or (14, 20):
            jobs = [
                (
                    n_wires,
                    families.draw_ring_ansatz(n_wires, rng),
                    families.draw_molecular_terms(n_wires, rng, 1000),
                )
                for _ in range(_get_sample_count(args, n_wires))
            ]
            ketlab_results = []
            for _, gates, hamiltonian in jobs:
                seconds, reply = await time_tool_call(
                    client,
                    "simulate_circuit",
                    circuit=families.to_qasm(n_wires, gates),
                    outputs=[
                        {"kind": "expectation", "terms": _to_pauli_terms(n_wires, hamiltonian)}
                    ],
                    options={"precision": args.precision},
                )
                ketlab_results.append((seconds, reply["expectations"][0]["value"]))
            best_seconds = await _time_peer_energies(
                peer_names, jobs, ketlab_results, args.precision, gradient=False
            )
            table.add_row(f"ring ansatz, {n_wires} qubits", min(ketlab_results)[0], best_seconds)
    table.print_summary()
