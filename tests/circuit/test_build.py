import itertools
from functools import reduce

import numpy as np
import pytest
from qiskit.circuit.library import PauliEvolutionGate, QFTGate, efficient_su2
from qiskit.quantum_info import Operator, SparsePauliOp
from qiskit.synthesis import LieTrotter, SuzukiTrotter
from scipy.linalg import expm

from tests.support import oracle
from tests.support.circuits import draw_random_terms
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED
from tests.support.hamiltonians import build_annihilator, build_hamiltonian_matrix, parse_terms


async def build_circuit(tools, template, rng=None, **arguments):
    """Return the reply, random values for its symbols, and the bound Qiskit circuit."""
    reply = await tools("build_circuit", template=template, **arguments)
    values = {name: rng.uniform(-3, 3) for name in reply["parameter_names"]}
    instructions = await tools.get_instructions(reply["circuit_id"])
    return reply, values, oracle.to_qiskit(instructions, reply["analysis"]["n_wires"], values)


@pytest.mark.parametrize("wire_count", [1, 2, 3, 6])
async def test_ghz_w_and_qft_match_definitions(tools, wire_count):
    ghz_state, w_state = np.zeros((2, 1 << wire_count))
    ghz_state[[0, -1]] = 0.5**0.5
    w_state[1 << np.arange(wire_count)] = wire_count**-0.5
    for template, expected, two_qubit_gate_count in (
        ("ghz", ghz_state, wire_count - 1),
        ("w", w_state, max(2 * wire_count - 3, 0)),
    ):
        reply, _, circuit = await build_circuit(tools, template, n_qubits=wire_count)
        np.testing.assert_allclose(oracle.compute_state(circuit), expected, atol=1e-12)
        assert reply["analysis"]["two_qubit_gates"] == two_qubit_gate_count
    *_, circuit = await build_circuit(tools, "qft", n_qubits=wire_count)
    np.testing.assert_allclose(
        oracle.compute_unitary(circuit), Operator(QFTGate(wire_count)).data, atol=1e-12
    )


@pytest.mark.parametrize("edges", [None, [[2, 0], [1, 3]]])
async def test_hardware_efficient_matches_qiskit_efficient_su2(tools, rng, edges):
    reply, values, circuit = await build_circuit(
        tools, "hardware_efficient", rng, n_qubits=4, layers=3, edges=edges
    )
    expected = efficient_su2(4, entanglement=edges or "linear", reps=3)
    assert Operator(circuit) == Operator(expected.assign_parameters(list(values.values())))
    assert reply["parameter_names"] == sorted(values)


@pytest.mark.parametrize(
    "problem, cost_scale",
    [
        ({"edges": [[0, 1], [3, 1], [1, 2]]}, 1),
        ({"edges": [[0, 1, 2.5], [3.0, 1.0, -4], [1, 2]]}, 4),
        ({"hamiltonian": "3 + 0.2 Z3 - 0.7 Z0 Z1 Z3 + 0.1 Z0 Z1 Z2"}, 1.4),
    ],
)
async def test_qaoa_alternates_cost_and_mixer(tools, rng, problem, cost_scale):
    reply, values, circuit = await build_circuit(tools, "qaoa", rng, layers=2, **problem)
    assert reply["parameter_names"] == ["gamma_1", "beta_1", "gamma_2", "beta_2"]
    cost = build_hamiltonian_matrix(parse_terms(reply["hamiltonian"], 4))
    mixer = build_hamiltonian_matrix(parse_terms("1 X0 + 1 X1 + 1 X2 + 1 X3", 4))
    state = np.full(16, 0.25)
    for generator, angle in zip([cost / cost_scale, mixer] * 2, values.values(), strict=True):
        state = expm(-1j * angle * generator) @ state
    oracle.assert_same_up_to_phase(oracle.compute_state(circuit), state)
    assert (f"divided by {cost_scale}." in reply.get("note", "")) == (cost_scale != 1)
    if edges := problem.get("edges"):
        cuts = [
            sum([*edge, 1][2] for edge in edges if bits[int(edge[0])] != bits[int(edge[1])])
            for bits in itertools.product("01", repeat=4)
        ]
        np.testing.assert_allclose(np.diag(cost), -np.array(cuts))


@pytest.mark.parametrize("order, formula", [(1, LieTrotter(reps=3)), (2, SuzukiTrotter(2, 3))])
async def test_trotter_matches_qiskit_product_formula(tools, rng, order, formula):
    fixed_terms = parse_terms("0.3 X0 X3 + 0.2 Y1 Y2 - 1 Y4 + 1 X0 Y1 Z2 X3 + 2 X0 Y1 Z2 Y4", 5)
    terms = fixed_terms + draw_random_terms(rng, 5, 12)
    _, values, circuit = await build_circuit(
        tools, "trotter", rng, hamiltonian=terms, time="t", layers=3, order=order
    )
    operator = SparsePauliOp.from_list(
        [(term["pauli"][::-1], term["coefficient"]) for term in terms]
    )
    expected = formula.synthesize(PauliEvolutionGate(operator, values["t"]))
    assert Operator(circuit).equiv(Operator(expected))


@pytest.mark.parametrize("text, layers", [("2 + 0.4 Z0 Y2", 10**15), ("0.4 X0 + 1 Z0 Y2", 200)])
async def test_trotter_converges_to_exact_evolution(tools, text, layers):
    *_, circuit = await build_circuit(
        tools, "trotter", hamiltonian=text, time=-0.7, layers=layers, order=2
    )
    expected = expm(0.7j * build_hamiltonian_matrix(parse_terms(text, 3)))
    oracle.assert_same_up_to_phase(oracle.compute_unitary(circuit), expected, 1e-5)


@pytest.mark.parametrize("spin_order", ["interleaved", "blocked"])
@pytest.mark.parametrize(
    "wire_count, electron_count, parameter_count", [(4, 2, 3), (4, 1, 1), (6, 3, 8), (8, 4, 26)]
)
async def test_uccsd_is_product_of_fermionic_rotations(
    tools, rng, spin_order, wire_count, electron_count, parameter_count
):
    _, values, circuit = await build_circuit(
        tools, "uccsd", rng, n_qubits=wire_count, n_electrons=electron_count, spin_order=spin_order
    )
    orbital_to_wire = [
        k // 2 + k % 2 * wire_count // 2 if spin_order == "blocked" else k
        for k in range(wire_count)
    ]
    annihilators = [build_annihilator(wire, wire_count) for wire in range(wire_count)]
    state = np.eye(1 << wire_count)[
        sum(1 << (wire_count - 1 - wire) for wire in orbital_to_wire[:electron_count])
    ]
    for name, angle in values.items():
        sources, targets = np.split(np.array(name.split("_")[1:], int), 2)
        orbitals = [[orbital_to_wire.index(wire) for wire in wires] for wires in (sources, targets)]
        assert max(orbitals[0]) < electron_count <= min(orbitals[1])
        assert sum(k % 2 for k in orbitals[0]) == sum(k % 2 for k in orbitals[1])
        excitation = reduce(
            np.matmul,
            [annihilators[w].T for w in targets] + [annihilators[w] for w in sources[::-1]],
        )
        generator = excitation - excitation.T  # G³ = -G, so exp(θG/2) has the closed form below
        excited_state = generator @ state
        state = (
            state
            + np.sin(angle / 2) * excited_state
            + (1 - np.cos(angle / 2)) * generator @ excited_state
        )
    assert len(values) == parameter_count
    np.testing.assert_allclose(oracle.compute_state(circuit), state, atol=1e-12)


@pytest.mark.parametrize("spin_order, two_qubit_gate_count", [("interleaved", 4), ("blocked", 3)])
async def test_hydrogen_uccsd_has_expected_two_qubit_gate_count(
    tools, spin_order, two_qubit_gate_count
):
    reply = await tools(
        "build_circuit", template="uccsd", n_qubits=4, n_electrons=2, spin_order=spin_order
    )
    assert reply["analysis"]["two_qubit_gates"] == two_qubit_gate_count


@pytest.mark.parametrize(
    "code, template, arguments, expected_text",
    [
        (INVALID_INPUT, "grover", {"n_qubits": 2}, "grover"),
        (INVALID_INPUT, "ghz", {}, "requires n_qubits"),
        (INVALID_INPUT, "ghz", {"n_qubits": 0}, "n_qubits"),
        (INVALID_INPUT, "ghz", {"n_qubits": 3, "layers": 2}, "does not use layers"),
        (INVALID_INPUT, "qft", {"n_qubits": 3, "spin_order": "blocked"}, "does not use spin_order"),
        (INVALID_INPUT, "hardware_efficient", {"n_qubits": 3, "layers": 0}, "layers"),
        (INVALID_INPUT, "hardware_efficient", {"n_qubits": 3, "edges": [[0, 1, 2]]}, "weights"),
        (INVALID_INPUT, "qaoa", {"n_qubits": 3}, "edges"),
        (INVALID_INPUT, "qaoa", {"edges": []}, "edges is empty"),
        (INVALID_INPUT, "qaoa", {"edges": [[0, 0]]}, "edges[0]"),
        (INVALID_INPUT, "qaoa", {"edges": [[0, 1], [1, 0]]}, "edges[1]"),
        (INVALID_INPUT, "qaoa", {"edges": [[0, 1.5]]}, "edges[0]"),
        (INVALID_INPUT, "qaoa", {"edges": [[0, 1, "a"]]}, "weight"),
        (INVALID_INPUT, "qaoa", {"edges": [[0, 1, 0]]}, "constant"),
        (INVALID_INPUT, "qaoa", {"edges": [[0, 3]], "n_qubits": 3}, "wire 3"),
        (INVALID_INPUT, "qaoa", {"hamiltonian": "Z0 + X1"}, "X1"),
        (INVALID_INPUT, "trotter", {"hamiltonian": "Z0"}, "requires time"),
        (INVALID_INPUT, "trotter", {"hamiltonian": "Z0", "time": "pi"}, "time"),
        (INVALID_INPUT, "trotter", {"hamiltonian": "9 Z0", "time": 1e308}, "finite"),
        (INVALID_INPUT, "trotter", {"hamiltonian": "Z0", "time": 1, "order": 4}, "order"),
        (INVALID_INPUT, "uccsd", {"n_qubits": 4, "n_electrons": 5}, "n_electrons"),
        (INVALID_INPUT, "uccsd", {"n_qubits": 5, "n_electrons": 2}, "even"),
        (INVALID_INPUT, "uccsd", {"n_qubits": 2, "n_electrons": 1}, "no excitation"),
        (LIMIT_EXCEEDED, "ghz", {"n_qubits": 10**12}, "MAX_QUBITS"),
        (LIMIT_EXCEEDED, "qaoa", {"edges": [[0, 10**12]]}, "MAX_QUBITS"),
        (LIMIT_EXCEEDED, "qft", {"n_qubits": 4000}, "MAX_GATES"),
        (LIMIT_EXCEEDED, "hardware_efficient", {"n_qubits": 2, "layers": 10**30}, "MAX_GATES"),
        (
            LIMIT_EXCEEDED,
            "trotter",
            {"hamiltonian": "Z0 + X0", "time": 1, "layers": 10**30},
            "MAX_GATES",
        ),
        (LIMIT_EXCEEDED, "uccsd", {"n_qubits": 4000, "n_electrons": 2000}, "MAX_GATES"),
    ],
)
async def test_invalid_template_arguments_are_reported(
    tools, code, template, arguments, expected_text
):
    assert expected_text in await tools.call_expecting_error(
        code, "build_circuit", template=template, **arguments
    )
