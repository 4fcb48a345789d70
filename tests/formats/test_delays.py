"""Delay durations in the readers and writers."""

import pytest
from qiskit import QuantumCircuit, qasm2, qasm3

from tests.support.circuits import QASM3
from tests.support.client import UNSUPPORTED_FORMAT

ECHO_TEMPLATE = QASM3 + "qubit q; x q; delay[{}] q; x q;"


@pytest.mark.parametrize(("duration", "ticks"), [("100ns", 200), ("1.5 us", 3000), ("2e-6s", 4000)])
async def test_delay_duration_survives_optimization_and_export(tools, duration, ticks):
    optimized = await tools("optimize_circuit", ECHO_TEMPLATE.format(duration))
    assert optimized["n_instructions"] == 3
    assert f"I Q0 {ticks}\n" in (await tools("emit_qcis", optimized["circuit_id"]))["text"]


async def test_qcis_delay_round_trips_through_openqasm(tools):
    text = (await tools("emit_openqasm", "X Q0\nI Q0 2001\nX Q0", version=3))["text"]
    delay = qasm3.loads(text).data[1].operation
    assert (delay.name, delay.duration, delay.unit) == ("delay", 1000.5, "ns")
    assert "I Q0 2001\n" in (await tools("emit_qcis", text))["text"]


async def test_unrepresentable_delay_raises_error_or_warning(tools):
    message = await tools.call_expecting_error(
        UNSUPPORTED_FORMAT, "emit_qcis", ECHO_TEMPLATE.format("160dt")
    )
    assert "160dt" in message
    message = await tools.call_expecting_error(
        UNSUPPORTED_FORMAT, "emit_qcis", ECHO_TEMPLATE.format("0.2ns")
    )
    assert "0.2ns" in message
    assert "delays" in (await tools("emit_openqasm", "I Q0 80", version=2))["warnings"][0]
    assert (await tools("emit_qcis", "I Q0 0\nX2P Q0"))["text"] == "X2P Q0"


@pytest.mark.parametrize("dumps", [qasm2.dumps, qasm3.dumps])
async def test_reader_accepts_qiskit_delays(tools, dumps):
    circuit = QuantumCircuit(1)
    circuit.delay(10, 0)
    circuit.delay(20, 0)
    text = (await tools("emit_openqasm", dumps(circuit), version=3))["text"]
    assert "delay[10dt] q[0];\ndelay[20dt] q[0];" in text
