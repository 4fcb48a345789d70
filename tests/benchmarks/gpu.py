"""Compare end-to-end calls on the GPU and CPU engines: python -m tests.benchmarks.gpu"""

import asyncio

import numpy as np

from tests.benchmarks import families
from tests.benchmarks.harness import start_server, time_tool_call

DAMPING_NOISE = {"depolarizing_1q": 0.001, "depolarizing_2q": 0.01, "amplitude_damping": 0.002}
OUTPUTS = [{"kind": "expectation", "pauli": "Z0 X1"}]
FAMILIES = ["grid_circuit", "ansatz", "qft", "qaoa", "random_pairs"]
CASES = [
    *(("statevector", "complex64", n_wires, "grid_circuit") for n_wires in (20, 24, 28)),
    *(("statevector", "complex64", 30, family) for family in FAMILIES),
    ("statevector", "complex128", 30, "grid_circuit"),
    ("statevector", "complex64", 33, "grid_circuit"),
    ("density_matrix", "complex64", 14, "grid_circuit"),
    ("mps", "complex128", 50, "ansatz"),
]
TRAINING_WIRES = 26
TRAINING_STEPS = (1, 4)  # the difference between two calls excludes planning


async def time_simulation(client, rng, mode, precision, n_wires, family):
    """Return the gate count, and the seconds and the expectation on each device."""
    seconds = {"cuda": [], "cpu": []}
    for _ in range(2 if n_wires <= 30 else 1):
        gates, _ = families.to_gate_list(getattr(families, f"draw_{family}")(n_wires, rng))
        # Counts on every wire keep the whole circuit in the outputs' light cone.
        arguments = {"circuit": gates, "outputs": [{"kind": "counts"}, *OUTPUTS]}
        arguments["noise"] = DAMPING_NOISE if mode == "density_matrix" else None
        values = []
        for device, durations in seconds.items():
            options = {"mode": mode, "precision": precision, "device": device}
            duration, reply = await time_tool_call(
                client, "simulate_circuit", options=options, **arguments
            )
            durations.append(duration)
            values.append(reply["expectations"][0]["value"])
    return len(gates), [min(durations) for durations in seconds.values()], values


async def time_training_step(client, rng, precision):
    """Return the gate count, and the seconds of one Adam step and the energy on each device."""
    ansatz = families.draw_ansatz(TRAINING_WIRES, rng)
    gates, initial_values = families.to_gate_list(ansatz, symbolic=True)
    hamiltonian = [
        {"pauli": " ".join(f"{letter}{wire}" for wire, letter in pauli.items()), "coefficient": c}
        for pauli, c in families.draw_heisenberg_terms(TRAINING_WIRES, rng)
    ]
    arguments = {"circuit": gates, "hamiltonian": hamiltonian, "values": initial_values}
    seconds, values = [], []
    for device in ("cuda", "cpu"):
        _, (short_seconds, _), (long_seconds, reply) = [
            await time_tool_call(
                client, "train_parameters", steps=steps, precision=precision, device=device,
                **arguments,
            )
            for steps in (1, *TRAINING_STEPS)
        ]  # fmt: skip
        seconds.append((long_seconds - short_seconds) / np.ptp(TRAINING_STEPS))
        values.append(reply["final_loss"])
    return len(gates), seconds, values


def print_row(labels, gate_count, seconds, values):
    cells = [*labels, gate_count, *(f"{duration:.2g}" for duration in seconds)]
    print("|", *(f"{cell} |" for cell in cells), f"{np.ptp(values):.0e} |", flush=True)


async def main():
    rng = np.random.default_rng()
    async with start_server() as (client, _):
        for precision in ("complex64", "complex128"):
            options = {"device": "cuda", "precision": precision}
            seconds, _ = await time_tool_call(
                client, "simulate_circuit", circuit="H Q0", options=options
            )
            print(f"The first call in {precision} took {seconds:.2g} s.")
        print("\n| Work | Precision | Wires | Circuit | Gates | GPU, s | CPU, s | Difference |")
        print("|---|---|--:|---|--:|--:|--:|--:|")
        for case in CASES:
            print_row(case, *await time_simulation(client, rng, *case))
        for precision in ("complex64", "complex128"):
            labels = ("training step", precision, TRAINING_WIRES, "ansatz")
            print_row(labels, *await time_training_step(client, rng, precision))


if __name__ == "__main__":
    asyncio.run(main())
