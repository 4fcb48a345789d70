"""The size limits that an operator configures."""

import pytest

from tests.support.circuits import QASM2, QASM3, make_ir, parse_gates
from tests.support.client import LIMIT_EXCEEDED

BELL = parse_gates("h 0; cx 0 1")
BELL_QASM = QASM2 + "qreg q[2]; h q[0]; cx q[0], q[1];"


@pytest.mark.parametrize(
    "suffix, value, tool, arguments",
    [
        ("QUBITS", 1, "analyze_circuit", {"circuit": BELL}),
        ("QUBITS", 1, "draw_circuit", {"circuit": BELL_QASM}),
        ("QUBITS", 1, "describe_topology", {"n_qubits": 2}),
        ("GATES", 1, "analyze_circuit", {"circuit": make_ir(2, BELL)}),
        ("GATES", 1, "analyze_circuit", {"circuit": BELL_QASM}),
        ("GATES", 1, "analyze_circuit", {"circuit": "H Q0\nH Q1"}),
        ("IR_BYTES", 40, "analyze_circuit", {"circuit": BELL}),
        ("IR_BYTES", 200, "serialize_circuit", {"circuit": BELL}),
        ("QASM_CHARS", 20, "emit_openqasm", {"circuit": BELL}),
        ("QASM_CHARS", 20, "emit_qcis", {"circuit": BELL}),
        ("QASM_CHARS", 20, "draw_circuit", {"circuit": BELL}),
        ("COMPARE_TOPOLOGIES", 2, "compare_topologies", {"circuit": BELL}),
        (
            "HAMILTONIAN_TERMS",
            1,
            "train_parameters",
            {"circuit": parse_gates("rx(a) 0"), "hamiltonian": "Z0 + X0"},
        ),
        ("RESPONSE_VALUES", 3, "simulate_circuit", {"circuit": BELL}),
        (
            "RESPONSE_VALUES",
            1,
            "simulate_circuit",
            {"circuit": BELL, "outputs": [{"kind": "counts"}]},
        ),
    ],
)
async def test_configured_limits_are_enforced(server, suffix, value, tool, arguments):
    variable = f"FLAGQUANTUM_MCP_MAX_{suffix}"
    async with server(**{variable: value}) as tools:
        message = await tools.call_expecting_error(LIMIT_EXCEEDED, tool, **arguments)
        assert variable in message


async def test_oversized_ir_warning_suggests_openqasm(server):
    async with server(KETLAB_MAX_REPLY_BYTES=1 << 25) as tools:
        program = QASM3 + "qubit[2] q; for int i in [1:65000] h q[0];"
        assert "emit_openqasm" in (await tools("serialize_circuit", program))["warnings"][0]
        text = (await tools("emit_openqasm", program))["text"]
        assert (await tools("analyze_circuit", text))["analysis"]["gate_counts"]["h"] == 65000


async def test_oversized_probability_output_is_rejected_before_simulation(tools):
    message = await tools.call_expecting_error(
        LIMIT_EXCEEDED,
        "simulate_circuit",
        QASM3 + "qubit[20] q; ry(0.3) q;",
        outputs=[{"kind": "probabilities"}] * 100,
        options={"memory_limit_bytes": 1000},
    )
    assert "Numbers in the result" in message
