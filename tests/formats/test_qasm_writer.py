"""The OpenQASM 2 and 3 writers, checked with Qiskit's loaders."""

import numpy as np
import pytest
from qiskit import qasm2, qasm3

from tests.support import oracle
from tests.support.circuits import (
    QASM2,
    QASM3,
    TELEPORT,
    UNITARIES,
    draw_random_gates,
    make_expression,
    make_gate,
    make_ir,
    make_symbol,
    parse_gates,
)
from tests.support.client import UNSUPPORTED_FORMAT

LOADERS = {2: lambda text: qasm2.loads(text, strict=True), 3: qasm3.loads}
parametrize_version = pytest.mark.parametrize("version", LOADERS)


async def export_qasm(tools, circuit, version, **arguments):
    return (await tools("emit_openqasm", circuit, version=version, **arguments))["text"]


@parametrize_version
async def test_exports_are_equivalent_in_strict_qiskit(tools, rng, version):
    single_gate_circuits = [
        [make_gate(spec.name, (2, 0, 1)[: spec.arity], *rng.uniform(-9, 9, len(spec.params)))]
        for spec in UNITARIES
    ]
    for gates in (
        *single_gate_circuits,
        parse_gates("rx(1e-7) 0; rz(1e22) 0"),
        draw_random_gates(rng, 3, 15, matrices=0.3),
    ):
        text = await export_qasm(tools, gates, version)
        expected = oracle.compute_unitary(oracle.to_qiskit(gates))
        oracle.assert_same_up_to_phase(oracle.compute_unitary(LOADERS[version](text)), expected)
        np.testing.assert_allclose(await tools.simulate_unitary(text), expected, atol=1e-9)


async def test_version_2_writes_decimal_point_and_full_precision(tools):
    circuit_id = (await tools("optimize_circuit", parse_gates("rz(0.123456789012) 0; rx(1e-7) 1")))[
        "circuit_id"
    ]
    assert "rz(0.123456789012) q[0];\nrx(1.0e-07) q[1];" in await export_qasm(tools, circuit_id, 2)


@parametrize_version
async def test_dynamic_circuits_round_trip(tools, version):
    register_program = (
        QASM2 + "qreg q[2]; creg a[2]; creg b[1]; measure q -> a; if (a == 2) sx q[1]; if (b == 0) "
        "measure q[0] -> b[0];"
    )
    for program in (TELEPORT, register_program.replace("sx", "h")):
        text = await export_qasm(tools, program, version)
        assert LOADERS[version](text).count_ops()["if_else"] == 2
        assert await tools.get_instructions(text) == await tools.get_instructions(program)


@parametrize_version
async def test_multi_clause_condition_exports_as_exclusive_branches(tools, version):
    text = await export_qasm(
        tools, QASM3 + "qubit[2] q; bit[2] c = measure q; if (c != 1) x q[0];", version
    )
    LOADERS[version](text)
    clauses = [
        entry["metadata"]["conditions"] for entry in (await tools.get_instructions(text))[2:]
    ]
    assert [
        sum(all(value >> bit & 1 == state for bit, state in clause) for clause in clauses)
        for value in range(4)
    ] == [1, 0, 1, 1]


async def test_symbols_export_as_inputs_with_sanitized_names(tools):
    names = ["theta", "q", "a.b", "a_b", "pi", "h", "1;\nx q[0]", "θ"]
    angle = make_expression(
        "sub",
        make_symbol("theta"),
        make_expression(
            "mul",
            -2,
            make_expression("add", make_symbol("q"), make_expression("neg", make_symbol("θ"))),
        ),
    )
    gates = [
        make_gate("rx", [0], angle),
        *(make_gate("crx", [k % 2, 1 - k % 2], make_symbol(name)) for k, name in enumerate(names)),
    ]
    reply = await tools("emit_openqasm", gates)
    values = {name: 0.3 * k + 0.1 for k, name in enumerate(names)}
    loaded = qasm3.loads(reply["text"]).assign_parameters(
        {reply["renamed"].get(name, name): value for name, value in values.items()}
    )
    oracle.assert_same_up_to_phase(
        oracle.compute_unitary(loaded),
        oracle.compute_unitary(oracle.to_qiskit(gates, values=values)),
    )
    assert "theta" not in reply["renamed"]


@parametrize_version
async def test_register_names_are_sanitized(tools, version):
    for program in (
        "H Q1\nM Q1 Q0",
        QASM2 + "qreg a[1]; creg q[1]; creg C[1]; measure a -> q; measure a -> C;",
    ):
        assert (
            LOADERS[version](await export_qasm(tools, program, version)).count_ops()["measure"] == 2
        )


async def test_writer_emits_ir_measurements_and_never_drops_conditions(tools):
    circuit = make_ir(2, parse_gates("x 0"), measurements=[{"kind": "counts", "wires": [1]}])
    assert (await export_qasm(tools, circuit, 3)).endswith(
        "bit[1] c;\nx q[0];\nc[0] = measure q[1];"
    )
    for metadata in ({"conditions": [[0, 1]]}, {"condition": {"bit": 0}}):
        circuit["instructions"][0]["metadata"] = metadata
        await tools.call_expecting_error(UNSUPPORTED_FORMAT, "emit_openqasm", circuit)


@pytest.mark.parametrize(
    "circuit, arguments",
    [
        (parse_gates("rx(a) 0"), {"version": 2}),
        (parse_gates("bit_flip(0.1) 0"), {}),
        (parse_gates("h 0"), {"result_wires": []}),
        (parse_gates("h 0"), {"result_wires": [0, 0]}),
        (parse_gates("h 0"), {"result_wires": [1]}),
        (parse_gates("h 0"), {"version": 2.5}),
        (TELEPORT, {"result_wires": [2]}),
    ],
)
async def test_writer_rejects_unsupported_circuits_and_arguments(tools, circuit, arguments):
    await tools.call_expecting_error(UNSUPPORTED_FORMAT, "emit_openqasm", circuit, **arguments)
