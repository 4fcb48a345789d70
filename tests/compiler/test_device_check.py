"""cqlib checks the gates, qubits and couplers of every compiled circuit."""

import math
from dataclasses import replace

import pytest

from ketlab.circuit.gates import create_op
from ketlab.circuit.model import Op
from ketlab.compiler.pipeline_worker import PassPipelineResult
from ketlab.runtime.context import ExecutionContext
from ketlab.server.app import ServerOptions
from tests.support.chips import make_lattice_config, make_line_device
from tests.support.circuits import draw_random_gates
from tests.support.cloud.upstream import ESTIMATE

ESTIMATE_ARGUMENTS = {"computer_code": "tianyan_sw", "name": "plan", "shots": 10}
FAILURE_MESSAGE = "failed cqlib's device check"


@pytest.fixture
def device_config(rng):
    """A 2 × 3 lattice without the qubit Q5 and the coupler between Q0 and Q1."""
    config = make_lattice_config(2, 3, rng, disabled_fraction=0)
    return config | {"disabledQubits": "Q5", "disabledCouplers": "G0"}


@pytest.fixture
async def sandbox_tools(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        yield tools


def inject_compiled_op(monkeypatch, op):
    """Append `op` to the output of the compiler's worker process."""
    run_in_worker_process = ExecutionContext.run_in_worker_process

    def run_and_append_op(*arguments):
        result = run_in_worker_process(*arguments)
        assert isinstance(result, PassPipelineResult)
        return replace(result, native_ops=[*result.native_ops, op])

    monkeypatch.setattr(ExecutionContext, "run_in_worker_process", run_and_append_op)


@pytest.mark.parametrize(
    "circuit",
    [
        "H Q0\nCX Q0 Q1\nCX Q1 Q2\nCX Q2 Q0\nM Q2 Q0",
        "RX Q0 e1*2\nCX Q1 Q0\nRY Q1 theta\nRZ Q0 unused\nRZ Q0 -unused",
        "X Q0\nI Q0 60\nB Q0 Q1 Q3\nCZ Q1 Q0\nM Q0 Q1",
        "qubit[2] q;",
    ],
    ids=["routed", "symbolic", "delay and barrier", "empty"],
)
async def test_compile_reports_device_check(tools, device_config, circuit):
    reply = await tools("compile_for_device", circuit, device=device_config, effort="low")
    assert reply["verification"]["device_check"] == "passed"


async def test_device_check_accepts_504_qubit_device(tools, rng):
    gates = draw_random_gates(rng, 8, 30)
    config = make_lattice_config(21, 24, rng)
    reply = await tools("compile_for_device", gates, device=config, effort="low")
    assert reply["verification"]["device_check"] == "passed"


@pytest.mark.parametrize(
    "op, expected_reason",
    [
        pytest.param(create_op("cz", 0, 4), "P0 -> P4", id="no coupler"),
        pytest.param(create_op("cz", 1, 0), "P1 -> P0", id="disabled coupler"),
        pytest.param(create_op("rx", 5, angle=math.pi / 2), "qubit P5", id="disabled qubit"),
        pytest.param(create_op("rz", 6, angle=0.0), "qubit P6", id="absent qubit"),
        pytest.param(create_op("barrier", 0, 5), "qubit P5", id="barrier on disabled qubit"),
        pytest.param(create_op("rx", 0, angle=0.0), "instruction RX", id="rotation"),
        pytest.param(create_op("cx", 1, 2), "instruction CX", id="cx"),
        pytest.param(Op("u3", (0,), (0.0, 0.0, 0.0)), "'u3'", id="unknown to cqlib"),
    ],
)
async def test_device_check_rejects_invalid_compiler_output(
    tools, monkeypatch, device_config, op, expected_reason
):
    inject_compiled_op(monkeypatch, op)
    message = await tools.call_expecting_error(
        "INTERNAL_ERROR", "compile_for_device", "CZ Q0 Q1", device=device_config, effort="low"
    )
    assert FAILURE_MESSAGE in message
    assert expected_reason in message


async def test_estimate_reports_device_check(sandbox_tools, device_config):
    reply = await sandbox_tools(
        ESTIMATE, "H Q0\nCX Q0 Q1", observable="X0 Y1", device=device_config, **ESTIMATE_ARGUMENTS
    )
    assert reply["compilation"]["device_check"] == "passed"


@pytest.mark.parametrize("stage", ["preparation", "basis change"])
async def test_estimate_rejects_invalid_compiler_output(sandbox_tools, monkeypatch, stage):
    invalid_op = create_op("h", 0)
    if stage == "preparation":
        inject_compiled_op(monkeypatch, invalid_op)
    else:
        monkeypatch.setattr(
            "ketlab.compiler.passes.native_gates.minimize_pulses", lambda *_, **__: [invalid_op]
        )
    arguments = ESTIMATE_ARGUMENTS | {"observable": "X0 Y1", "device": make_line_device(2)}
    message = await sandbox_tools.call_expecting_error(
        "INTERNAL_ERROR", ESTIMATE, "CZ Q0 Q1", **arguments
    )
    assert FAILURE_MESSAGE in message
