"""Regression tests for inputs that the fuzzers found."""

from tests.support.circuits import QASM3, make_ir, parse_gates
from tests.support.client import UNSUPPORTED_FORMAT


async def test_circuit_whose_only_channel_never_executes_simulates(tools):
    circuit = make_ir(2, parse_gates("bit_flip(0.5) 1"))
    circuit["instructions"][0]["metadata"] = {"conditions": [[0, 1]]}
    assert await tools.simulate_value(circuit, {"kind": "probabilities"}) == [1, 0, 0, 0]


async def test_largest_integer_in_expression_round_trips(tools):
    program = QASM3 + "qubit q; input float a; const int big = 1e308; rz(a + big) q;"
    serialized = await tools("serialize_circuit", program)
    reloaded = await tools("analyze_circuit", serialized["ir_json"])
    assert reloaded["circuit_id"] == serialized["circuit_id"]


async def test_routing_preserves_default_bit_of_measurement(tools):
    circuit = make_ir(3, parse_gates("x 0; swap 2 0; measure 2; x 2; measure 2"))
    circuit["instructions"][2]["metadata"] = {"note": "its bit is its wire"}
    circuit["instructions"][4]["metadata"] = {"classical_bit": 0}
    assert await tools.simulate_value(circuit) == [{"001": 1024}]
    for strategy in ("persistent_layout", "best"):
        routed = await tools("route_circuit", circuit, strategy=strategy)
        assert await tools.simulate_value(routed["ir_json"]) == [{"001": 1024}]


async def test_condition_wider_than_nesting_limit_round_trips(tools):
    for value, expected_bit in ((2**98 + 1, "1"), (1, "0")):
        program = QASM3 + (
            "qubit[2] q; bit out; bit[99] c; bit d; x q[0]; c[0] = measure q[0]; "
            f"c[98] = measure q[0]; if (c == {value} && !d) x q[1]; out = measure q[1];"
        )
        (counts,) = await tools.simulate_value((await tools("emit_openqasm", program))["text"])
        assert counts == {f"{expected_bit}1{'0' * 97}10": 1024}


async def test_condition_too_long_to_export_is_rejected(tools):
    program = f"{QASM3}qubit q; bit[15000] c; if (c == 0x{'f' * 3750}) x q; c[0] = measure q;"
    for version in (2, 3):
        message = await tools.call_expecting_error(
            UNSUPPORTED_FORMAT, "emit_openqasm", program, version=version
        )
        assert "too long" in message
