"""The Hamiltonian reader, on the notations of Qiskit, OpenFermion and PennyLane."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.quantum_info import SparsePauliOp

from ketlab.circuit.pauli import Term, format_pauli_sum
from ketlab.errors import KetlabError
from ketlab.formats.hamiltonian.reader import read_operator
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import load_settings
from tests.support.circuits import parse_gates
from tests.support.client import INVALID_INPUT

EXPECTED_SUM = "-1.5 + 0.25 Z0 - 2e-05 X1 Y2"
QISKIT_OPERATOR = SparsePauliOp(["III", "IIZ", "YXI"], [-1.5, 0.25, -2e-5])


@pytest.mark.parametrize(
    "text",
    [
        EXPECTED_SUM,
        "\ufeff```text\r\nH = \u22121.5 + z\u2080/4\r\n  \u2212 2E-5\u00b7X_1\u2297Y_2\r\n```\r\n",
        "-1.5 III + 0.25 * ZII + -2e-5 IXY",
        "-0.5 * (3 - 0.5 Z0 + 4e-5 Y2*X1)",
        repr(QISKIT_OPERATOR),
        str(QISKIT_OPERATOR.to_list()),
        f"SparsePauliOp.from_sparse_list({QISKIT_OPERATOR.to_sparse_list()}, num_qubits=3)",
        'op = SparsePauliOp.from_list([\n("III", -1.5),\n("IIZ", .25),\n("YXI", -2e-5),\n])',
        "SparsePauliOp(['-III', 'IIZ', 'iYXI'], np.array([1.5, 0.25, 2e-5j]))",
        "(-1.5+0j) [] +\n(0.25+1e-18j) [Z0] +\n-2e-05 [X1 Y2]",
        "QubitOperator('', -1.5) + 0.25 * QubitOperator('Z0') + of.QubitOperator('X1 Y2', -2e-5)",
        "  (-1.5) [I0]\n+ (0.25) [Z0]\n+ (-2e-05) [X1 Y2]",
        "(\n    -1.5 * I([0, 1, 2])\n  + 0.25 * Z(0)\n  + -2e-05 * (X(1) @ Y(2))\n)",
        "-1.5 * I\n+ (0.25+0j) * Z(0)\n+ -2e-05 * X(1) @ Y(2)",
        "-1.5 * I() + 0.25*(PauliZ(wires=[0])) + (-2e-5 * qml.PauliX(1)) @ qml.Y(2)",
        "qml.Hamiltonian([-1.5, 1/4, -2e-5],\n[qml.I([0, 1]), qml.Z(0), qml.X(1) @ qml.Y(2),])",
        "qml.dot(coeffs=[-1.5, 0.25, -2e-5], ops=[I(0), PauliZ(wires=[0]), X(1) @ Y(2)])",
        json.dumps([["III", -1.5], ["Z0", 0.25], ["X1 Y2", -2e-5]]),
    ],
)
def test_supported_notations_parse_to_same_terms(context, text):
    operator = read_operator(text, "h", None, context)
    assert (format_pauli_sum(operator.terms), operator.n_wires) == (EXPECTED_SUM, 3)


@pytest.mark.parametrize(
    "source, expected_text",
    [
        ("0.5 Z0 + (0.1+0.2j) X0 Y1", "'X0 Y1' is not Hermitian"),
        ("0.5 [Z0] +\n0.25j [X1]", "'X1' is not Hermitian"),
        ("SparsePauliOp(['IZ', 'XI'], coeffs=[1.+0.j, 0.+1.j])", "'X1' is not Hermitian"),
        ("1e20 + Z0 + 1e-3j X1", "'X1' is not Hermitian"),
        ([{"pauli": "X1", "coefficient": {"$complex": [1, 2]}}], "'X1' is not Hermitian"),
        ([{"pauli": "X1", "coefficient": "1j"}], "'X1': A Hermitian"),
        ([["ZI", 0.5]], "which end is wire 0"),
        ("SparsePauliOp(['IZ', 'XI'], coeffs=[1.+0.j, ..., 1.+0.j])", "truncated"),
        ("SparsePauliOp(['IZ', 'XI'], coeffs=[1.+0.j])", "2 labels but 1"),
        ("SparsePauliOp(['IZ'], coeffs=[1 2])", "Cannot read"),
        ("SparsePauliOp(['IZ']) + SparsePauliOp(['XI'])", "Cannot read"),
        ("[('ZX', [0], 1.0)]", "one wire for each letter"),
        ("qml.Hamiltonian([1, 2], [qml.Z(0)])", "1 operator but 2"),
        ("0.5 * SparsePauliOp('ZI')", "to_list"),
        ("<SparseObservable with 1 term on 2 qubits: (1+0j)(Z_0)>", "to_sparse_list"),
        ("-J Z0 Z1", "Unexpected token 'J'. Replace a variable"),
        ("sqrt(2) Z0", "Unexpected token 'sqrt'"),
        ("0.5J Z0", "not Hermitian"),
        ("0,5 Z0", "decimals with a point"),
        ("0.5 Z0 + ...", "truncated"),
        ("1.0 [0^ 1]", "jordan_wigner"),
        ("Z0\nZ1", "joined by +"),
        ("(0.5) [Z0] (0.3) [Z1]", "joined by +"),
        ("I Z + Z I", "numbered wires"),
        ("Z0.5", "joined by +"),
        ("X('a') + Z(1)", "numbered wires"),
        ("X(0) @ (X(0) + Z(1))", "wire 0 twice"),
        ("ZZ + ZZZ", "earlier term has 2"),
        ("ZZ + Z2", "names wire 2"),
        ("Z0 / 0", "A divisor must be"),
        ("(Z0 + Z1", "Unexpected end of text"),
        ("1e999 Z0", "Rescale"),
        ("(" * 5000, "nest"),
        ("(" + "X0+" * 9000 + "X0) " + " ".join(f"Z{k}" for k in range(1, 999)), "to expand"),
        (" ".join(f"(X{k} + Z{k})" for k in range(40)), "HAMILTONIAN_TERMS"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_hamiltonian_error_states_cause(context, source, expected_text):
    with pytest.raises(KetlabError) as error_info:
        read_operator(source, "h", None, context)
    assert expected_text in str(error_info.value)


COEFFICIENTS = st.floats(-1e30, 1e30)
PAULIS = st.dictionaries(st.integers(0, 5000), st.sampled_from("XYZ"), max_size=4)
TEXT_FRAGMENTS = [*"()[]+-*/@,'ij. \n", "Z0", "X(1)", "ZZ", "0.5", "1e308", "SparsePauliOp(", "[('"]


@given(st.lists(st.tuples(PAULIS, COEFFICIENTS), min_size=1, max_size=6))
def test_formatted_terms_round_trip(pairs):
    terms = [Term(tuple(sorted(letters.items())), coefficient) for letters, coefficient in pairs]
    context = ExecutionContext.create_standalone(load_settings())
    assert read_operator(format_pauli_sum(terms), "h", None, context).terms == terms


def test_random_text_gives_real_terms_or_ketlab_error(rng, context):
    accepted = []
    for _ in range(5000):
        try:
            text = "".join(rng.choice(TEXT_FRAGMENTS, rng.integers(1, 7)))
            accepted += read_operator(text, "h", None, context).terms
        except KetlabError:
            continue
    assert accepted and all(
        type(coefficient) is float and abs(coefficient) <= 1e30 for _, coefficient in accepted
    )


async def test_qiskit_labels_parse_right_to_left_with_warning(tools):
    outputs = [{"kind": "expectation", "terms": repr(SparsePauliOp(["IZ", "ZI"], [1, 0.25]))}]
    reply = await tools("simulate_circuit", parse_gates("x 0; i 1"), outputs=outputs)
    assert reply["expectations"][0]["value"] == -0.75
    assert "wire 0 last, as in Qiskit: 1 Z0 + 0.25 Z1" in reply["warnings"][0]


@pytest.mark.parametrize(
    "hamiltonian",
    [
        "-x0 - 2 x1 + 3 x0 x1",
        "y = 2x_0 + 1",
        "3*x₀*x₁",
        "x0^2",
        "2 x",
        '[["x0", -1], ["x0 x1", 3]]',
    ],
)
async def test_lowercase_x_only_hamiltonian_is_rejected_as_ambiguous(tools, hamiltonian):
    message = await tools.call_expecting_error(
        INVALID_INPUT, "solve_hamiltonian", hamiltonian=hamiltonian
    )
    assert "ambiguous" in message and "(1 - Z0)/2" in message


@pytest.mark.parametrize(
    ("hamiltonian", "expected"),
    [
        ("-(1 - Z0)/2 - 2 (1 - Z1)/2 + 3 (1 - Z0)/2 (1 - Z1)/2", -2),
        ("-X0 - 2 X1 + 3 X0 X1", -4),
        ("3 x0 + 4 z0", -5),
        ([{"pauli": "x0", "coefficient": 2}], -2),
    ],
)
async def test_unambiguous_x_notation_is_accepted(tools, hamiltonian, expected):
    reply = await tools("solve_hamiltonian", hamiltonian=hamiltonian)
    assert reply["energies"][0] == pytest.approx(expected)
