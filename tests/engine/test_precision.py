"""With no precision given, each tool uses one that is sufficient for its result."""

import math

import numpy as np
import pytest

from tests.support import oracle
from tests.support.circuits import QASM3, make_gate

SMALL_ANGLE = 0.0003
WIDE_CIRCUIT = "\n".join(f"RY Q{wire} {SMALL_ANGLE}" for wire in range(16))
WIDE_HAMILTONIAN = "16e6 - " + " - ".join(f"1e6 Z{wire}" for wire in range(16))


def create_expectation(hamiltonian):
    return [{"kind": "expectation", "terms": hamiltonian}]


def get_total(reply):
    return reply["expectations"][0]["value"]


@pytest.mark.parametrize("scale", [1e6, 1, 1e-6])
async def test_cancelling_terms_keep_precision_at_any_scale(tools, scale):
    outputs = create_expectation(f"{scale} - {scale} Z0")
    reply = await tools("simulate_circuit", f"RY Q0 {SMALL_ANGLE}", outputs=outputs)
    assert get_total(reply) == pytest.approx(scale * (1 - math.cos(SMALL_ANGLE)), rel=1e-6, abs=0)
    assert reply["execution"]["precision"] == "complex128" and "warnings" not in reply


async def test_plan_reports_execution_precision(tools):
    outputs = create_expectation("1e6 - 1e6 Z0")
    reply = await tools("plan_execution", f"RY Q0 {SMALL_ANGLE}", outputs=outputs)
    assert reply["estimate"]["precision"] == reply["plan"]["precision"] == "complex128"


@pytest.mark.parametrize("hamiltonian", ["Z0 Z1 + 0.5 X0", "Y0 + Y1", "-1e6 + Z0", "X1"])
async def test_ordinary_expectations_use_single_precision(tools, hamiltonian):
    outputs = create_expectation(hamiltonian)
    reply = await tools("simulate_circuit", "RY Q0 0.7\nCX Q0 Q1", outputs=outputs)
    assert reply["execution"]["precision"] == "complex64"


async def test_explicit_precision_is_respected(tools):
    arguments = {
        "outputs": create_expectation("1e6 - 1e6 Z0"),
        "options": {"precision": "complex64"},
    }
    reply = await tools("simulate_circuit", f"RY Q0 {SMALL_ANGLE}", **arguments)
    assert reply["execution"]["precision"] == "complex64"


async def test_default_precision_matches_qiskit_for_random_scales(tools, rng):
    for scale in 10.0 ** np.arange(0, 9):
        gates = [make_gate("ry", [wire], rng.uniform(0, 3)) for wire in range(3)]
        gates += [make_gate("cx", [0, 2]), make_gate("rxx", [1, 2], rng.uniform(0, 3))]
        terms = [
            {"pauli": label, "coefficient": scale * rng.normal()} for label in ("ZIX", "IYY", "ZZI")
        ]
        reply = await tools("simulate_circuit", gates, outputs=create_expectation(terms))
        expected = oracle.compute_energy(oracle.compute_state(oracle.to_qiskit(gates)), terms)
        assert get_total(reply) == pytest.approx(expected, abs=1e-4)


async def test_many_gate_repetitions_use_double_precision(tools):
    layer = "rx(0.7) q[0]; rx(0.7) q[1]; rzz(0.9) q[0], q[1];"
    program = QASM3 + f"qubit[2] q; for i in [1:4000] {{ {layer} }}"
    assert (await tools("simulate_circuit", program))["execution"]["precision"] == "complex128"


async def test_weak_noise_channel_is_resolved(tools):
    reply = await tools("simulate_circuit", "RY Q0 0\nX Q0", noise={"amplitude_damping": 3e-8})
    assert reply["outputs"][0]["value"][0] == pytest.approx(3e-8, rel=1e-6, abs=0)


async def test_single_precision_warns_of_error_if_double_exceeds_memory_limit(tools):
    arguments = {
        "outputs": create_expectation(WIDE_HAMILTONIAN),
        "options": {"memory_limit_bytes": 12 << 16, "mode": "statevector"},
    }
    for tool, field in (("simulate_circuit", "execution"), ("plan_execution", "estimate")):
        reply = await tools(tool, WIDE_CIRCUIT, **arguments)
        assert reply[field]["precision"] == "complex64"
        assert any("rounding error of about 0.7" in warning for warning in reply["warnings"])


@pytest.mark.parametrize("scale", [1e6, 1])
async def test_sweep_resolves_small_energy_differences(tools, scale):
    angles = [0.0001, SMALL_ANGLE]
    reply = await tools(
        "sweep_parameters", "RY Q0 a", hamiltonian=f"{scale} - {scale} Z0", grid={"a": angles}
    )
    assert reply["energies"] == pytest.approx(scale * (1 - np.cos(angles)), rel=1e-6, abs=0)


@pytest.mark.parametrize("hamiltonian", ["500 - 500 Z0", "500 Z1 - 500 Z0"])
@pytest.mark.parametrize("small_count", [1, 5])  # five points cost more than the interpolated grid
async def test_sweep_recomputes_cancelled_energies(tools, hamiltonian, small_count):
    angles = [SMALL_ANGLE * (index + 1) for index in range(small_count)] + [1.0]
    reply = await tools(
        "sweep_parameters", "RY Q0 t\nRZ Q1 0.2", hamiltonian=hamiltonian, grid={"t": angles}
    )
    assert reply["energies"] == pytest.approx(500 * (1 - np.cos(angles)), rel=1e-6, abs=0)
    assert reply["best"]["energy"] == reply["energies"][0]


async def test_sweep_through_zero_recomputes_only_that_point(tools, monkeypatch):
    from ketlab.engine.dense.adjoint import AdjointObjective

    point_counts = []
    compute_energies = AdjointObjective.compute_energies

    def record_point_count(objective, point_count, *arguments):
        point_counts.append(point_count)
        return compute_energies(objective, point_count, *arguments)

    monkeypatch.setattr(AdjointObjective, "compute_energies", record_point_count)
    grid = {"t": {"start": 0, "stop": math.pi, "points": 101}}
    reply = await tools("sweep_parameters", "RY Q0 t\nCX Q0 Q1", hamiltonian="Z0 + Z1", grid=grid)
    assert point_counts == [3, 1]
    assert reply["energies"][50] == 0
    assert reply["execution"]["precision"] == "complex64"


async def test_training_resolves_small_energy_of_large_terms(tools):
    reply = await tools(
        "train_parameters", "RY Q0 a", hamiltonian="1e6 - 1e6 Z0", values={"a": SMALL_ANGLE}
    )
    assert reply["initial_loss"] == pytest.approx(0.045, rel=1e-6)


@pytest.mark.parametrize("maximize", [False, True])
async def test_adam_recomputes_a_cancelled_initial_loss(tools, maximize):
    reply = await tools(
        "train_parameters",
        "RY Q0 t",
        hamiltonian="500 - 500 Z0",
        values={"t": SMALL_ANGLE},
        steps=1,
        maximize=maximize,
    )
    expected = pytest.approx(500 * (1 - math.cos(SMALL_ANGLE)), rel=1e-6)
    assert reply["initial_loss"] == reply["losses"][0] == expected
    # When minimizing, the step overshoots, so the best point is the start.
    assert maximize or reply["best_loss"] == expected


async def test_adam_repeats_a_run_whose_later_losses_cancel(tools):
    arguments = {"hamiltonian": "500 - 500 Z0", "values": {"t": SMALL_ANGLE}, "learning_rate": 1e-5}
    reply = await tools("train_parameters", "RY Q0 t", steps=3, **arguments)
    angles = SMALL_ANGLE - 1e-5 * np.arange(4)
    losses = [*reply["losses"], reply["final_loss"]]
    assert losses == pytest.approx(500 * (1 - np.cos(angles)), rel=1e-3)
    assert reply["execution"]["precision"] == "complex128"
    reply = await tools("train_parameters", "RY Q0 t", precision="complex64", **arguments)
    assert reply["execution"]["precision"] == "complex64"


async def test_ordinary_sweeps_and_training_use_single_precision(tools):
    sweep_reply = await tools(
        "sweep_parameters", "RY Q0 a", hamiltonian="1 - Z0", grid={"a": [0, 1]}
    )
    training_reply = await tools("train_parameters", "RY Q0 a", hamiltonian="1 - Z0")
    assert (
        sweep_reply["execution"]["precision"]
        == training_reply["execution"]["precision"]
        == "complex64"
    )


async def test_estimate_prediction_resolves_cancelling_terms(server, sandbox):
    async with server() as tools:
        reply = await tools(
            "estimate_quantum_expectation",
            f"RY Q0 {SMALL_ANGLE}",
            observable="1e6 - 1e6 Z0",
            computer_code="tianyan_sw",
            name="cancellation",
            shots=100,
        )
    assert reply["predicted_value"] == pytest.approx(0.045, rel=1e-6)
