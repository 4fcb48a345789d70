import numpy as np
import pytest
from qiskit import QuantumCircuit

from tests.support import oracle
from tests.support.molecule import build_hydrogen_hamiltonian

RECOMMENDED_SETTINGS = {"optimizer": "lbfgs", "restarts": 4}


async def build_ansatz(tools, template="hardware_efficient", **arguments):
    return (await tools("build_circuit", template=template, n_qubits=4, **arguments))["circuit_id"]


def test_hydrogen_hamiltonian_has_published_energy():
    assert build_hydrogen_hamiltonian(0.7414)[1] == pytest.approx(-1.137270, abs=1e-6)


@pytest.mark.parametrize("angstroms", [0.5, 1.6, 3.0])
async def test_default_or_recommended_settings_reach_hydrogen_energy(tools, angstroms):
    terms, expected = build_hydrogen_hamiltonian(angstroms)
    uccsd, hardware_efficient = (
        await build_ansatz(tools, "uccsd", n_electrons=2),
        await build_ansatz(tools),
    )
    reply = await tools("train_parameters", uccsd, hamiltonian=terms)
    assert reply["best_loss"] == pytest.approx(expected, abs=1e-4)
    reply = await tools("train_parameters", hardware_efficient, hamiltonian=terms)
    assert "optimizer lbfgs and restarts 4" in reply["note"]
    assert f"{reply['best_loss'] - expected:.2g} short" in reply["note"]
    reply = await tools(
        "train_parameters", hardware_efficient, hamiltonian=terms, **RECOMMENDED_SETTINGS
    )
    assert reply["best_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("sign, extreme", [(1, "lowest"), (-1, "highest")])
async def test_converged_run_reports_distance_to_exact_energy(tools, sign, extreme):
    arguments = {
        "hamiltonian": f"7 + {sign} * (3 Z0 + 4 Y0)",
        "maximize": sign < 0,
        **RECOMMENDED_SETTINGS,
    }
    suboptimal = await tools("train_parameters", "RY Q0 a", **arguments)
    assert (
        suboptimal["converged"] and f"2 short of the Hamiltonian's {extreme}" in suboptimal["note"]
    )
    assert "short" not in (await tools("train_parameters", "RX Q0 a", **arguments))["note"]


async def test_best_bitstring_excludes_negligible_probabilities(tools):
    reply = await tools("train_parameters", "RY Q0 a\nRY Q1 0.0001", hamiltonian="Z0 + 5 Z1")
    assert (reply["best_bitstring"]["bitstring"], reply["best_bitstring"]["cost"]) == ("10", 4)


@pytest.mark.parametrize("b", [1.23456789e-6, 0.7])
async def test_rounded_parameters_reproduce_trained_circuit(tools, b):
    initial_values = {"a": 0.123456789012, "b": b}
    arguments = {"hamiltonian": "Z0 + Z1", "values": initial_values, "learning_rate": 1.3e-7}
    reply = await tools("train_parameters", "RY Q0 a\nRY Q1 100000*b", **arguments)
    assert reply["initial_parameters"] == initial_values
    source, best = reply["source_circuit_id"], reply["best_parameters"]
    sweep = await tools("sweep_parameters", source, hamiltonian="Z0 + Z1", grid={
        name: [value] for name, value in best.items()
    })  # fmt: skip
    assert sweep["circuit_id"] == reply["circuit_id"] and sweep["source_circuit_id"] == source
    assert sweep["best"]["energy"] == pytest.approx(reply["best_loss"], abs=1e-6)


@pytest.mark.parametrize(
    "circuit, hamiltonian",
    [("RY Q0 0.0001*a", "X0"), ("RY Q0 0.01*a\nH Q1", "X0 + 10000 X1")],
)
async def test_adam_does_not_report_convergence_on_small_gradient(tools, circuit, hamiltonian):
    reply = await tools("train_parameters", circuit, hamiltonian=hamiltonian)
    assert not reply["converged"] and "lbfgs" in reply["note"]


@pytest.mark.parametrize("scales", [(1e-9, 1e-9), (1e4, 1e-3), (3e10, 1), (1e-200, 1e200)])
@pytest.mark.parametrize("hamiltonian", ["XI IX", "ZI IZ"])
async def test_training_is_independent_of_symbol_scale(tools, scales, hamiltonian):
    terms = [
        {"pauli": pauli, "coefficient": weight}
        for pauli, weight in zip(hamiltonian.split(), (1, 0.7), strict=True)
    ]
    circuit = "RY Q0 {}*a\nRY Q1 {}*b".format(*scales)
    reply = await tools("train_parameters", circuit, hamiltonian=terms, optimizer="lbfgs")
    trained = QuantumCircuit(2)
    for wire, name in enumerate("ab"):
        trained.ry(scales[wire] * reply["best_parameters"][name], wire)
    assert oracle.compute_energy(oracle.compute_state(trained), terms) == pytest.approx(
        -1.7, abs=1e-9
    )
    assert reply["best_loss"] == pytest.approx(-1.7, abs=1e-9) and reply["converged"]


async def test_restarts_are_independent_of_symbol_scale(tools):
    arguments = {"hamiltonian": "Z0 + 2 Z1", **RECOMMENDED_SETTINGS, "restarts": 12}
    unscaled = await tools("train_parameters", "RY Q0 a\nRY Q1 4*a", **arguments)
    scaled = await tools("train_parameters", "RY Q0 1e-9*a\nRY Q1 4e-9*a", **arguments)
    angles = np.linspace(0, np.pi, 100_000)
    global_minimum = (np.cos(angles) + 2 * np.cos(4 * angles)).min()
    assert [unscaled["best_loss"], scaled["best_loss"]] == pytest.approx(
        [global_minimum] * 2, abs=1e-6
    )
    assert (
        max(scaled["restart_losses"]) > global_minimum + 1
    )  # some restart ends in a local minimum
