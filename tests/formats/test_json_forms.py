"""The ir and qir JSON formats, and the tools that analyze, inspect and bind circuits."""

import json
import re

import numpy as np
import pytest
from qiskit import qasm2

from tests.support.circuits import (
    QASM2,
    TELEPORT,
    make_expression,
    make_gate,
    make_ir,
    make_symbol,
    parse_gates,
)
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED

PAULI_X = [[0, 1], [1, 0]]


def make_rx_circuit(angle):
    return [make_gate("rx", [0], angle)]


def make_nested_expression(depth):
    return (
        make_symbol("a")
        if depth == 0
        else make_expression("neg", make_nested_expression(depth - 1))
    )


@pytest.mark.parametrize(
    "circuit, expected_text",
    [
        (
            [*parse_gates("h 0"), {"name": "hh", "index": [0]}],
            "Gate 1: 'hh' is not a gate. Did you mean 'h'",
        ),
        ([{"name": "x", "index": [1], "control": [0]}], "'control'"),
        ([{"name": "x", "index": [1], "condition": 1}], "'condition'"),
        ([{"opcode": "h", "wires": [0]}], "'name'"),
        ([{"name": "any", "index": [0], "matrix": PAULI_X}], "'gate'"),
        ([{"name": "cx", "index": [0, 0]}], "repeats"),
        ([{"name": "x", "index": [True]}], "true"),
        ([{"name": "x", "index": -1}], "-1"),
        ([{"name": "x", "index": [0], "parameters": {"theta": 1}}], "'theta'"),
        ([{"name": "Z", "index": [0], "gate": PAULI_X}], "'z'"),
        ([{"name": "any", "index": [0], "gate": [[2, 0], [0, 2]]}], "not unitary"),
        ([{"name": "any", "index": [0], "gate": "abc"}], "'abc'"),
        ([{"name": "any", "index": [0, 1], "gate": PAULI_X}], "4 rows"),
        ([{"name": "any", "index": [0], "gate": [[1, 0], [0]]}], "differ"),
        ([{"name": "any", "index": [0], "gate": [[make_symbol("a"), 0], [0, 1]]}], "number"),
        (make_rx_circuit(True), "true"),
        (make_rx_circuit("theta"), "$parameter"),
        (make_rx_circuit({"$complex": [1, 0]}), "real"),
        (make_rx_circuit(make_symbol("")), "non-empty"),
        (make_rx_circuit(make_expression("foo", 1, 2)), "'foo'"),
        (make_rx_circuit(make_expression("add", 1)), "2 args"),
        (make_rx_circuit(make_nested_expression(33)), "32 deep"),
        (make_rx_circuit(make_expression("mul", 1e300, 1e300)), "finite"),
        (make_rx_circuit(10**400), "finite"),
        ('[{"name": "rx", "index": 0, "parameters": {"theta": NaN}}]', "finite"),
        (
            '[{"name": "rx", "index": 0, "parameters": {"theta": {"$parameter": "\\ud800"}}}]',
            "unpaired surrogates",
        ),
        ('[{"name": "x", "index": 0, "index": 1}]', "twice"),
        ('[\n{"name": "x", "index": 0},\n]', "line 3"),
        (parse_gates("bit_flip(1.5) 0"), "0 to 1"),
        ([], "non-empty"),
        ("", "not a circuit"),
        ("hello there", "not a circuit"),
        (make_ir(1, version=1), "version"),
        (make_ir(True), "n_wires"),
        (make_ir(1, dtype="float32"), "dtype"),
        (make_ir(1, shape=[0]), "shape"),
        (
            make_ir(1, instructions=[{"opcode": "x", "wires": [0], "controls": [1]}]),
            "instructions[0]",
        ),
        (make_ir(1, instructions=[{"opcode": "x", "wires": [0], "matrix": PAULI_X}]), "built in"),
        (
            make_ir(
                1, instructions=[{"opcode": "bit_flip", "wires": [0], "matrix": [PAULI_X, PAULI_X]}]
            ),
            "preserve",
        ),
        (make_ir(1, measurements=[{"kind": "counts", "wires": [0], "shots": 2.7}]), "shots"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
async def test_invalid_json_circuit_is_rejected_on_load(tools, circuit, expected_text):
    text = circuit if isinstance(circuit, str) else json.dumps(circuit)
    message = await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", text)
    assert expected_text in message


@pytest.mark.parametrize(
    "circuit",
    [
        "[" * 100_000,
        make_ir(10**9),
        parse_gates("x 1000000000"),
        "H Q4096",
        " " * (5 << 20),
        [{"name": "any", "index": list(range(9)), "gate": [1]}],
    ],
    ids=["nesting", "n_wires", "index", "qcis", "text", "matrix"],
)
async def test_oversized_input_is_rejected(tools, circuit):
    await tools.call_expecting_error(LIMIT_EXCEEDED, "analyze_circuit", circuit)


async def test_explicit_format_must_match_input(tools):
    for circuit, circuit_format in [
        (parse_gates("h 0"), "ir"),
        (make_ir(1), "qir"),
        ("H Q0", "qasm"),
        (TELEPORT, "qir"),
        (make_ir(1), "qcis"),
    ]:
        await tools.call_expecting_error(
            INVALID_INPUT, "analyze_circuit", circuit, circuit_format=circuit_format
        )


async def test_matrix_encodings_give_same_unitary(tools):
    entry = 0.7071
    tensor = {
        "$tensor": {"dtype": "float32", "shape": [2, 2], "data": [entry, entry, entry, -entry]}
    }
    for matrix in (
        [[entry, entry], [entry, -entry]],
        [entry, entry, entry, -entry],
        tensor,
        [[[entry, 0], [entry, 0]], [[entry, 0], [-entry, 0]]],
    ):
        actual = await tools.simulate_unitary([{"name": "mine", "index": 0, "gate": matrix}])
        np.testing.assert_allclose(
            actual, await tools.simulate_unitary(parse_gates("h 0")), atol=1e-12
        )


async def test_gate_list_accepts_tensor_angle(tools):
    angle = {"$tensor": {"dtype": "float64", "shape": [1], "data": [0.5]}}
    assert await tools.simulate_value(make_rx_circuit(angle)) == await tools.simulate_value(
        make_rx_circuit(0.5)
    )


async def test_binding_applies_to_observables_and_preserves_other_fields(tools):
    preserved_fields = {
        "measurements": [{"kind": "counts", "wires": [0], "shots": 5, "metadata": {}}],
        "metadata": {"by": "me"},
    }
    observables = [{"name": "Z", "wires": [0], "coefficient": make_symbol("w")}]
    circuit = make_ir(
        1,
        make_rx_circuit(make_expression("mul", 2, make_symbol("b"))),
        observables=observables,
        **preserved_fields,
    )
    occurrences = (await tools("inspect_parameters", circuit))["occurrences"]
    assert [
        (occurrence["parameter"], occurrence["argument"], occurrence["instruction_index"])
        for occurrence in occurrences
    ] == [
        ("b", "theta", 0),
        ("w", "coefficient", None),
    ]
    bound = json.loads(
        (await tools("bind_parameters", circuit, values={"b": 0.2, "w": 3}))["ir_json"]
    )
    assert (bound["instructions"][0]["params"], bound["observables"][0]["coefficient"]) == (
        {"theta": 0.4},
        3,
    )
    assert {key: bound[key] for key in preserved_fields} == preserved_fields


async def test_dynamic_circuit_ir_round_trips_through_sdk(tools):
    from flagquantum.core.ir import CircuitIR

    text = (await tools("serialize_circuit", TELEPORT))["ir_json"]
    assert CircuitIR.from_json(text).to_json() == text
    for tool in ("analyze_circuit", "describe_layers", "draw_circuit", "emit_openqasm"):
        assert await tools(tool, text) == await tools(tool, TELEPORT)
    reply = await tools("analyze_circuit", text)
    assert (reply["is_dynamic"], reply["bits"]) == (True, ["m[0]", "m[1]", "out"])


async def test_depth_with_barriers_and_classical_bits_matches_qiskit(tools):
    program = (
        QASM2
        + "qreg q[4]; creg c[1]; h q[0]; h q[0]; barrier q[0], q[1]; measure q[1] -> c[0]; if "
        "(c==1) x q[2]; x q[3];"
    )
    analysis = (await tools("analyze_circuit", program))["analysis"]
    assert (
        (analysis["depth"], analysis["two_qubit_gates"])
        == (qasm2.loads(program).depth(), 0)
        == (4, 0)
    )
    layers = (await tools("describe_layers", program))["layers"]
    assert [layer["wires"] for layer in layers] == [[0, 3], [0], [1], [2]]
    assert layers[3]["gates"] == [{"name": "x", "wires": [2], "condition": [{"c[0]": 1}]}]


async def test_gate_list_supports_measure(tools):
    assert await tools.simulate_value(parse_gates("x 1; barrier 0 1; measure 1; measure 0")) == [
        {"10": 1024}
    ]


async def test_canonical_json_formats_angles_like_python_repr(tools, rng):
    angles = [0.0, -0.0, 1e-4, 9.9e-5, 1e15, 1e16, 5e-324, 2.0**-12, 100.0, 3, 10**20]
    angles += (rng.normal(size=250) * 10.0 ** rng.integers(-6, 18, 250)).tolist()
    reply = await tools("serialize_circuit", [make_gate("rx", [0], angle) for angle in angles])
    angle_texts = re.findall(r'"theta":([^}]*)', await tools.get_full_field(reply, "ir_json"))
    assert angle_texts == list(map(repr, angles))
