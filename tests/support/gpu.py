"""Inputs and an assertion shared by the tests on a GPU and those in numba's CUDA simulator."""

import numpy as np

from tests.support.circuits import draw_random_gates, draw_random_terms, make_gate, make_symbol

TOLERANCES = [("complex64", 2e-5), ("complex128", 1e-10)]
NOISE = {
    "depolarizing_1q": 0.01,
    "depolarizing_2q": 0.03,
    "amplitude_damping": 0.02,
    "phase_damping": 0.01,
    "readout": [0.02, 0.07],
}


async def assert_training_matches_cpu(tools, rng, wire_count, gate_count, precision, tolerance):
    """Compare Adam steps and a sweep with device="cuda" against the CPU in complex128."""
    gates = [make_gate("ry", [wire], rng.uniform(0.3, 1.2)) for wire in range(wire_count)]
    names = ["cry", "rx", "ryy", "cphase", "rz", "rzz"]
    for name in names:
        wires = rng.permutation(wire_count)[: 1 if name in ("rx", "rz") else 2].tolist()
        gates.append(make_gate(name, wires, make_symbol(f"angle_{name}")))
        gates += draw_random_gates(rng, wire_count, gate_count // len(names))
    terms = [*draw_random_terms(rng, wire_count, 12), {"pauli": "Z0 X2"}, {"pauli": "Y1"}]
    values = {f"angle_{name}": rng.uniform(-2, 2) for name in names}
    fixed_values = {name: value for name, value in values.items() if name != "angle_rx"}
    results = []
    for options in ({"device": "cuda", "precision": precision}, {"precision": "complex128"}):
        options["hamiltonian"] = terms
        training = await tools("train_parameters", gates, values=values, steps=2, **options)
        grid = {"angle_rx": [0.4, -1.3]}
        sweep = await tools("sweep_parameters", gates, grid=grid, values=fixed_values, **options)
        fields = [training[name] for name in ("initial_loss", "final_loss", "gradient_norm")]
        results.append([*fields, *sweep["energies"]])
    np.testing.assert_allclose(*results, atol=5 * tolerance)
