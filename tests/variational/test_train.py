import itertools
import json
import math

import numpy as np
import pytest

from ketlab.cli.demo import HYDROGEN
from tests.support import oracle
from tests.support.circuits import (
    QASM3,
    draw_random_terms,
    make_gate,
    make_ir,
    make_symbol,
    parse_gates,
)
from tests.support.client import INVALID_INPUT
from tests.support.hamiltonians import build_hamiltonian_matrix, format_spin_chain, parse_terms

RY_CIRCUIT = parse_gates("ry(t) 0")


async def test_adam_steps_match_torch(tools, rng):
    import torch

    gates = parse_gates(
        "ry(a) 0; u3(b,0.3,a) 1; cx 0 2; crx(b) 2 1; rxx(c) 1 0; cphase(c) 2 0; ry(a) 2"
    )
    terms = draw_random_terms(rng, 3, 8)
    initial_values = {"a": 0.4, "b": -1.0, "c": 2.0}

    def compute_energy(point):
        circuit = oracle.to_qiskit(gates, values=dict(zip("abc", point, strict=True)))
        return oracle.compute_energy(oracle.compute_state(circuit), terms)

    point = torch.tensor(list(initial_values.values()), dtype=torch.float64)
    adam = torch.optim.Adam([point], lr=0.2)
    losses = []
    for _ in range(12):
        current_point = point.numpy()
        losses.append(compute_energy(current_point))
        point.grad = torch.tensor(
            [
                (compute_energy(current_point + offset) - compute_energy(current_point - offset))
                / 2e-6
                for offset in 1e-6 * np.eye(3)
            ]
        )
        adam.step()
    reply = await tools(
        "train_parameters",
        make_ir(3, gates, dtype="complex128"),
        hamiltonian=terms,
        values=initial_values,
        steps=12,
        learning_rate=0.2,
    )
    np.testing.assert_allclose(reply["losses"], losses, atol=1e-7)
    np.testing.assert_allclose(list(reply["parameters"].values()), point.numpy(), atol=1e-7)
    assert reply["final_loss"] == pytest.approx(
        compute_energy(list(reply["parameters"].values())), abs=1e-12
    )
    assert reply["execution"]["precision"] == "complex128"


@pytest.mark.parametrize(
    "circuit, hamiltonian",
    [(RY_CIRCUIT, "Z0"), (parse_gates("h 0; h 1; rzz(g) 0 1; rx(b) 0; rx(b) 1"), "Z0 Z1")],
)
async def test_stationary_default_start_is_perturbed(tools, circuit, hamiltonian):
    reply = await tools("train_parameters", circuit, hamiltonian=hamiltonian)
    assert reply["nudged"] and "stationary" in reply["note"]
    assert reply["final_loss"] == pytest.approx(-1, abs=5e-3)
    assert reply["losses"][0] == reply["initial_loss"] and len(reply["losses"]) == 50


async def test_minimum_or_explicit_start_is_not_perturbed(tools):
    at_minimum = await tools("train_parameters", RY_CIRCUIT, hamiltonian="-Z0")
    assert (at_minimum["nudged"], at_minimum["converged"]) == (False, True)
    assert at_minimum["final_loss"] == -1
    explicit_start = await tools("train_parameters", RY_CIRCUIT, hamiltonian="Z0", values={"t": 0})
    assert explicit_start["final_loss"] == 1 and "stationary" in explicit_start["warnings"][0]


async def test_symbol_without_effect_keeps_initial_value(tools):
    circuit = parse_gates("ry(t) 0; h 1; cx 0 1; rx(idle) 1; ry(0.7) 1")
    reply = await tools(
        "train_parameters", circuit, hamiltonian="X0 + 0.3 X1", values={"t": 0.5, "idle": 0.25}
    )
    assert reply["parameters"]["idle"] == 0.25


async def test_best_point_is_reported_and_returned_as_circuit(tools):
    reply = await tools(
        "train_parameters",
        RY_CIRCUIT,
        hamiltonian="X0",
        values={"t": -1.5},
        learning_rate=3,
        steps=20,
    )
    assert reply["final_loss"] > reply["initial_loss"] >= reply["best_loss"]
    assert not reply["converged"] and "momentum" in reply["note"]
    assert reply["best_loss"] == pytest.approx(math.sin(reply["best_parameters"]["t"]), abs=1e-6)
    assert await tools.simulate_value(
        reply["circuit_id"], {"kind": "expectation", "pauli": "X"}
    ) == [pytest.approx(reply["best_loss"], abs=1e-6)]


@pytest.mark.parametrize("name", ["a.b", "values", "training", "θ[0]"])
async def test_training_accepts_any_symbol_name(tools, name):
    reply = await tools(
        "train_parameters", [make_gate("ry", [0], make_symbol(name))], hamiltonian="X0", steps=200
    )
    assert reply["parameters"][name] == pytest.approx(-math.pi / 2, abs=1e-2)


@pytest.mark.parametrize("offset, scale", [(-1e6, 1), (0, 1e25)])
async def test_hamiltonian_offset_and_scale_lose_no_precision(tools, offset, scale):
    terms = [{"pauli": "II", "coefficient": offset}, {"pauli": "X0", "coefficient": scale}]
    program = QASM3 + "input float t; qubit[2] q; ry(t/2) q[0];"
    reply = await tools("train_parameters", program, hamiltonian=terms, values={"t": 1}, steps=1)
    assert (reply["initial_loss"] - offset) / scale == pytest.approx(math.sin(0.5), abs=1e-6)


async def test_timeout_returns_best_point_so_far(server):
    async with server(FLAGQUANTUM_MCP_MAX_TRAIN_SECONDS=1) as tools:
        reply = await tools(
            "train_parameters", RY_CIRCUIT, hamiltonian="Z0", steps=10**9, restarts=2
        )
    assert reply["best_bitstring"]["bitstring"] == "1" and len(reply["restart_losses"]) == 1
    assert reply["stop_reason"] == "deadline" and 0 < reply["completed_steps"] < 10**9
    assert reply["parameters"] == reply["best_parameters"]
    assert reply["final_loss"] == pytest.approx(-1, abs=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"hamiltonian": [{"pauli": "Z", "coefficient": 1e39}]},
        {"hamiltonian": [{"pauli": "Z", "coefficient": True}]},
        {"hamiltonian": []},
        {"learning_rate": 0},
        {"learning_rate": "nan"},
        {"learning_rate": 1e308},
        {"values": {"t": True}},
        {"precision": "half"},
        {"optimizer": "cobyla"},
        {"optimizer": "lbfgs", "learning_rate": 0.5},
        {"restarts": -1},
        {"seed": -1},
        {"circuit": parse_gates("h 0")},
        {"circuit": parse_gates("ry(t) 0; bit_flip(0.1) 0")},
    ],
    ids=str,
)
async def test_invalid_training_arguments_are_rejected(tools, arguments):
    await tools.call_expecting_error(
        INVALID_INPUT,
        "train_parameters",
        **{"circuit": RY_CIRCUIT, "hamiltonian": "X0", **arguments},
    )


@pytest.mark.parametrize(
    ("circuit", "hamiltonian", "values", "ground_energy"),
    [
        ("RY Q0 a\nRY Q1 b", "X0 + Z1", None, -2),
        ("RY Q0 a\nRY Q1 b", "Z0 + Z1", {"a": 1}, -2),
        ("RY Q0 a\nRY Q1 b\nRY Q2 c\nRY Q3 d", "X0 + Z1 - 3 Z2 + 0.5 Z3", None, -5.5),
    ],
)
async def test_stalled_default_symbols_are_perturbed_while_others_train(
    tools, circuit, hamiltonian, values, ground_energy
):
    reply = await tools(
        "train_parameters", circuit, hamiltonian=hamiltonian, values=values, steps=300
    )
    assert reply["best_loss"] == pytest.approx(ground_energy, abs=1e-4)
    assert reply["nudged"]


async def test_explicit_symbol_with_zero_gradient_is_reported(tools):
    reply = await tools(
        "train_parameters", "RY Q0 a\nRY Q1 b", hamiltonian="X0 + Z1", values={"a": 0, "b": 0}
    )
    assert reply["parameters"]["b"] == 0
    assert "['b'] had zero gradient" in reply["warnings"][0].replace('"', "'")


async def test_deep_circuit_loss_is_not_below_ground_energy(tools):
    circuit = QASM3 + (
        "input float a; qubit[2] q; ry(a) q[0];"
        "for int i in [1:2000] { rx(0.37) q[1]; rzz(0.13) q[0], q[1]; }"
    )
    reply = await tools(
        "train_parameters", circuit, hamiltonian="Z0 + 0.00001 Z1", values={"a": 3}, steps=150
    )
    assert reply["best_loss"] == pytest.approx(-1, abs=1.1e-5)


async def test_term_below_single_precision_is_trained_in_double(tools):
    reply = await tools(
        "train_parameters",
        "RY Q0 a\nRY Q1 b",
        hamiltonian="10000 Z0 + 0.001 Z1",
        values={"a": 1, "b": 1},
    )
    assert reply["execution"]["precision"] == "complex128"
    assert reply["parameters"]["b"] == pytest.approx(math.pi, abs=0.1)


@pytest.mark.parametrize("text", ["1 + 0.5i", "0.5+0.2i - 1 Z0", "2*i", "1j Z0", "0.5iZX"])
async def test_imaginary_coefficient_is_not_parsed_as_identity(tools, text):
    message = await tools.call_expecting_error(
        INVALID_INPUT, "train_parameters", "RY Q0 a\nH Q1", hamiltonian=text
    )
    assert "imaginary" in message


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
async def test_interruptible_and_compiled_loops_take_same_steps(tools, monkeypatch, optimizer):
    ansatz = await tools("build_circuit", template="hardware_efficient", n_qubits=6)
    arguments = {
        "hamiltonian": format_spin_chain(6),
        "optimizer": optimizer,
        "steps": 9,
        "restarts": 1,
    }
    arguments["values"] = {name: 0.1 * k for k, name in enumerate(ansatz["parameter_names"])}
    compiled = await tools("train_parameters", ansatz["circuit_id"], **arguments)
    monkeypatch.setattr("ketlab.engine.dense.adjoint._MAX_UNINTERRUPTED_COST_BYTES", 0)
    assert await tools("train_parameters", ansatz["circuit_id"], **arguments) == compiled
    assert compiled["completed_steps"] == 9 and compiled["best_loss"] < compiled["initial_loss"]


@pytest.mark.parametrize(
    "template, arguments, tolerance",
    [
        ("uccsd", {}, 1e-4),
        ("uccsd", {"optimizer": "lbfgs"}, 1e-12),
        ("uccsd", {"optimizer": "lbfgs", "precision": "complex64"}, 1e-6),
        ("hardware_efficient", {"optimizer": "lbfgs", "restarts": 2}, 1e-9),
    ],
)
async def test_hydrogen_reaches_exact_energy(tools, template, arguments, tolerance):
    electron_count = 2 if template == "uccsd" else None
    ansatz = await tools("build_circuit", template=template, n_qubits=4, n_electrons=electron_count)
    reply = await tools("train_parameters", ansatz["circuit_id"], hamiltonian=HYDROGEN, **arguments)
    expected = np.linalg.eigvalsh(build_hamiltonian_matrix(parse_terms(HYDROGEN, 4)))[0]
    assert reply["best_loss"] == pytest.approx(expected, abs=tolerance)
    assert reply["final_loss"] == pytest.approx(expected, abs=tolerance)
    assert reply["stop_reason"] == ("converged" if arguments else "steps")
    assert len(reply["losses"]) == reply["completed_steps"] and "bitstrings" not in reply


@pytest.mark.parametrize("density, max_weight", [(0.25, 1), (0.5, 1), (1, 1), (0.3, 900)])
async def test_qaoa_reports_max_cut_without_initial_values(tools, rng, density, max_weight):
    pairs = [pair for pair in itertools.combinations(range(12), 2) if rng.random() < density]
    edges = [[*pair, int(rng.integers(1, max_weight + 1))] for pair in pairs]
    build_arguments = {"template": "qaoa", "n_qubits": 12, "edges": edges, "layers": 2}
    ansatz = await tools("build_circuit", **build_arguments)
    problem = {"circuit": ansatz["circuit_id"], "hamiltonian": ansatz["hamiltonian"]}
    reply = await tools("train_parameters", **problem)
    bits = (np.arange(4096)[:, None] >> np.arange(11, -1, -1)) & 1
    cuts = sum((bits[:, a] ^ bits[:, b]) * weight for a, b, weight in edges)
    state = oracle.compute_state(
        oracle.to_qiskit(await tools.get_instructions(reply["circuit_id"]))
    )
    assert -reply["best_bitstring"]["cost"] == cuts.max()
    for row in (*reply["bitstrings"], reply["best_bitstring"]):
        index = int(row["bitstring"], 2)
        assert row["cost"] == -cuts[index]
        assert row["probability"] == pytest.approx(abs(state[index]) ** 2, rel=1e-3)
    assert reply["bitstrings"][0]["probability"] == pytest.approx(max(abs(state) ** 2), rel=1e-3)
    assert len(json.dumps([build_arguments, ansatz, problem, reply], separators=(",", ":"))) < 6000


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
async def test_maximize_reports_unnegated_energies(tools, optimizer):
    arguments = {"hamiltonian": "1 + 2 Z0 - Z1", "maximize": True, "optimizer": optimizer}
    reply = await tools("train_parameters", "RY Q0 a\nRY Q1 b\nX Q2", **arguments)
    assert reply["best_loss"] == pytest.approx(4, abs=1e-3)
    assert reply["best_loss"] >= max(reply["losses"]) >= reply["initial_loss"]
    assert reply["best_bitstring"] == reply["bitstrings"][0]
    assert (reply["best_bitstring"]["bitstring"], reply["best_bitstring"]["cost"]) == ("011", 4)


async def test_restarts_escape_local_minimum_and_are_seeded(tools):
    arguments = {"hamiltonian": "0.3 Z0 - Z1", "values": {"a": 0.1}, "optimizer": "lbfgs"}
    program = "RY Q0 a\nRY Q1 2*a"
    assert (await tools("train_parameters", program, **arguments))["best_loss"] > -0.71
    first, repeated, other = [
        await tools("train_parameters", program, **arguments, restarts=6, seed=seed)
        for seed in (1, 1, 2)
    ]
    assert first == repeated and first["initial_parameters"] != other["initial_parameters"]
    assert first["best_loss"] == min(first["restart_losses"]) == pytest.approx(-1.3)
    assert len(first["restart_losses"]) == 7


@pytest.mark.parametrize("offset, scale", [(-1e6, 1), (0, 1e-12), (0, 1e25)])
async def test_lbfgs_perturbs_stalled_symbols_at_any_scale(tools, offset, scale):
    text = f"{offset} + {scale} * (X0 + Z1 + 0.5 Z2)"
    circuit = "RY Q0 a\nRY Q1 b\nRY Q2 c"
    reply = await tools("train_parameters", circuit, hamiltonian=text, optimizer="lbfgs")
    assert (reply["best_loss"] - offset) / scale == pytest.approx(-2.5, abs=1e-8)
    assert reply["nudged"] and reply["converged"]


async def test_wide_circuit_bitstrings_cover_only_hamiltonian_wires(tools):
    reply = await tools("train_parameters", "RY Q70 a\nH Q3\nI Q9 1", hamiltonian="Z70 - 0.5 Z9")
    assert reply["bitstring_wires"] == [9, 70]
    assert (reply["best_bitstring"]["bitstring"], reply["best_bitstring"]["cost"]) == ("01", -1.5)


async def test_dense_labels_are_returned_in_sparse_form(tools):
    reply = await tools("train_parameters", "RY Q0 a\nH Q1", hamiltonian="[('IZ', 2), ('XI', 1)]")
    assert (reply["terms"], reply["label_order"]) == ("2 Z0 + 1 X1", "wire 0 last, as in Qiskit")
    assert reply["best_loss"] == pytest.approx(-1, abs=1e-3)
