import itertools

import numpy as np
import pytest

from tests.support import oracle
from tests.support.circuits import (
    draw_random_gates,
    draw_random_terms,
    make_expression,
    make_gate,
    make_symbol,
    parse_gates,
)
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED

A, B, C = map(make_symbol, "abc")
ANGLES = {
    "periodic": [
        A,
        B,
        make_expression("mul", A, -2),
        make_expression("add", B, C),
        make_expression("neg", A),
    ],
    "irrational": [
        A,
        make_expression("mul", A, 2**0.5),
        B,
        make_expression("mul", 1.0000001, B),
        C,
    ],
    "products": [
        make_expression("mul", A, B),
        A,
        make_expression("mul", B, B),
        make_expression("sub", C, A),
        B,
    ],
}


@pytest.mark.parametrize("precision, tolerance", [("complex64", 2e-5), ("complex128", 1e-11)])
@pytest.mark.parametrize("angles", ANGLES.values(), ids=ANGLES)
async def test_sweep_energies_match_qiskit(tools, rng, angles, precision, tolerance):
    gates = draw_random_gates(rng, 5, 12)
    for angle, (name, wires) in zip(
        angles,
        [("cry", [3, 0]), ("rx", [1]), ("ryy", [4, 2]), ("cphase", [0, 4]), ("rz", [2])],
        strict=True,
    ):
        gates += [make_gate(name, wires, angle), *draw_random_gates(rng, 5, 5)]
    terms = [*draw_random_terms(rng, 5, 20), {"pauli": "IIIII", "coefficient": 2.5}]
    grid = {"b": {"start": 3, "stop": -9, "points": 41}, "a": rng.uniform(-8, 8, 30).tolist()}
    reply = await tools(
        "sweep_parameters",
        gates,
        hamiltonian=terms,
        grid=grid,
        values={"c": 0.7},
        precision=precision,
    )
    assert list(reply["axes"]) == ["b", "a"] and reply["axes"]["a"] == grid["a"]
    energies = np.array(reply["energies"])

    def compute_expected_energy(values):
        state = oracle.compute_state(oracle.to_qiskit(gates, values=values))
        return pytest.approx(oracle.compute_energy(state, terms), abs=tolerance)

    for i, j in itertools.product((0, 17, 40), (0, 11, 29)):
        assert energies[i, j] == compute_expected_energy(
            {"b": 3 - 0.3 * i, "a": grid["a"][j], "c": 0.7}
        )
    assert (
        reply["best"]["energy"]
        == energies.min()
        == compute_expected_energy(reply["best"]["parameters"])
    )


async def test_large_grid_is_evaluated_in_parallel_and_returned_as_resource(tools):
    grid = {name: {"start": 0, "stop": 2, "points": 60} for name in "abc"}
    program = "OPENQASM 3.0; input float a; input float b; input float c; qubit q; ry(a*b - c) q;"
    reply = await tools("sweep_parameters", program, hamiltonian="X0", grid=grid, maximize=True)
    a, b, c = np.meshgrid(*reply["axes"].values(), indexing="ij")
    np.testing.assert_allclose(
        await tools.read_omitted_field(reply, "energies"), np.sin(a * b - c), atol=1e-6
    )
    best = await tools.simulate_value(reply["circuit_id"], {"kind": "expectation", "pauli": "X"})
    assert best == [pytest.approx(1, abs=1e-6)] and "energies" not in reply


async def test_sweep_handles_multi_tile_state_and_symbol_without_effect(tools):
    rotations = "; ".join(f"ry(a) {wire}" for wire in range(21))
    text = " + ".join(f"X{wire}" for wire in range(21))
    grid = {"a": [0.3, -1.0], "idle": [0, 1, 2]}
    reply = await tools(
        "sweep_parameters", parse_gates(f"{rotations}; rx(idle) 22"), hamiltonian=text, grid=grid
    )
    expected = np.outer(21 * np.sin(grid["a"]), np.ones(3))
    np.testing.assert_allclose(reply["energies"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "code, grid, values, expected_text",
    [
        (INVALID_INPUT, {}, {"a": 0, "b": 0}, "grid"),
        (INVALID_INPUT, {"a": [0], "gamma": [0]}, {"b": 0}, "'gamma'"),
        (INVALID_INPUT, {"a": [0]}, {"b": 0, "gamma": 0}, "'gamma'"),
        (INVALID_INPUT, {"a": [0]}, None, "['b']"),
        (INVALID_INPUT, {"a": [0], "b": [0]}, {"b": 0}, "both"),
        (INVALID_INPUT, {"a": []}, {"b": 0}, "grid['a']"),
        (INVALID_INPUT, {"a": [0, True]}, {"b": 0}, "grid['a']"),
        (INVALID_INPUT, {"a": {"start": 0, "stop": 1, "step": 0.1}}, {"b": 0}, "'step'"),
        (INVALID_INPUT, {"a": {"start": 0, "points": 3}}, {"b": 0}, "stop"),
        (INVALID_INPUT, {"a": {"start": 0, "stop": 1, "points": 0}}, {"b": 0}, "points"),
        (INVALID_INPUT, {"a": {"start": -1e308, "stop": 1e308, "points": 3}}, {"b": 0}, "range"),
        (INVALID_INPUT, {"a": [-1e308, 2]}, {"b": 0}, "1e+300"),
        (INVALID_INPUT, {"a": [0]}, {"b": 1e308}, "finite"),
        (
            LIMIT_EXCEEDED,
            {"a": {"start": 0, "stop": 1, "points": 10**15}, "b": [0, 1]},
            None,
            "1,048,576",
        ),
    ],
)
async def test_invalid_grid_is_reported(tools, code, grid, values, expected_text):
    arguments = {"hamiltonian": "Z0", "grid": grid, "values": values}
    assert expected_text in await tools.call_expecting_error(
        code, "sweep_parameters", "RY Q0 a\nRX Q0 9*b", **arguments
    )
