"""Every input yields either a successful reply or an error with a specific code."""

import json
import warnings

import pytest
from fastmcp import Client

from ketlab.server.app import ServerOptions, build_app
from ketlab.settings import load_settings
from tests.fuzz.calls import ToolFuzzer
from tests.fuzz.harness import ReaderFuzzer, start_fuzz_run
from tests.fuzz.readers import READERS
from tests.support.circuits import QASM3, make_ir
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED, UNSUPPORTED_FORMAT, ToolClient
from tests.support.oversized import OVERSIZED

SEED = 2027
REDUCED_MAX_GATES = 20_000
INPUT_COUNTS = {"qasm": 200, "qcis": 150, "ir": 300, "qir": 200, "chip": 60}
MAX_DEPTH_EXPRESSION = "(" * 32 + "a" + "+1)" * 32


@pytest.mark.parametrize("name", READERS)
async def test_fuzzed_reader_input_is_rejected_or_usable_downstream(name):
    async with start_fuzz_run(SEED) as run:
        fuzzer = ReaderFuzzer(run, READERS[name])
        for _ in range(INPUT_COUNTS.get(name, 400)):
            await fuzzer.run_step()
    assert not run.faults
    assert 0.1 < run.counts["accepted"] / run.counts["inputs"] < 0.9


async def test_tools_handle_arguments_fuzzed_from_schema(monkeypatch):
    monkeypatch.setenv("KETLAB_MAX_SECONDS", "10")  # time for a worker to load its libraries
    async with start_fuzz_run(SEED) as run:
        fuzzer = await ToolFuzzer.from_run(run)
        tool_list = await run.client.list_tools()
        for tool in tool_list * 9:
            await fuzzer.run_step(tool)
    assert not run.faults
    assert sum(bool(run.counts[f"accepted by {tool.name}"]) for tool in tool_list) > 0.8 * len(
        tool_list
    )


@pytest.mark.parametrize("fault", [lambda _: 1 / 0, lambda _: warnings.warn("!", stacklevel=1)])
async def test_fuzzer_detects_exception_or_warning_in_tool(monkeypatch, fault):
    monkeypatch.setattr("ketlab.tools.local.inspection.describe_gates", fault)
    async with start_fuzz_run(SEED) as run:
        await run.check_input({}, lambda: run.call_tool("describe_gate_set_tool", {}))
    (kind,) = run.faults
    assert "inspection.py" in kind


@pytest.fixture(scope="module")
async def sandbox_client(tmp_path_factory):
    """A sandbox client with a tenth of the default gate limit. The benchmark uses the default."""
    overrides = {"state_dir": tmp_path_factory.mktemp("sandbox"), "max_gates": REDUCED_MAX_GATES}
    settings = load_settings().model_copy(update=overrides)
    async with Client(build_app(settings, ServerOptions(sandbox=True))) as client:
        yield ToolClient(client)


@pytest.mark.parametrize("case", OVERSIZED)
async def test_oversized_input_is_rejected_without_timeout(sandbox_client, monkeypatch, case):
    monkeypatch.setattr("ketlab.formats.parse_budget._MIN_BUDGET_GATES", REDUCED_MAX_GATES)
    tool, build_arguments = OVERSIZED[case]
    error = (await sandbox_client.call_unchecked(tool, **build_arguments()))["error"]
    assert error["code"] != "INTERNAL_ERROR" and not error["retryable"]
    assert "did not finish" not in error["message"]


def make_ir_with_registers(*registers):
    entries = [{"name": name, "size": size} for name, size in registers]
    return make_ir(1, metadata={"classical_registers": entries})


def make_ir_with_channel(name):
    return make_ir(
        1, instructions=[{"opcode": name, "wires": [0], "metadata": {"is_channel": True}}]
    )


@pytest.mark.parametrize(
    "circuit, code, cause",
    [
        (f"{QASM3}qubit q; gphase(1e308);", INVALID_INPUT, "not finite"),
        ("RX Q0 a+1e999", INVALID_INPUT, "not finite"),
        (f"RX Q0 {'9' * 400}*a", INVALID_INPUT, "no finite"),
        (f"XY Q0 {MAX_DEPTH_EXPRESSION}", LIMIT_EXCEEDED, "depth 33"),
        (
            f"{QASM3}qubit q; input float a; gphase({MAX_DEPTH_EXPRESSION});",
            LIMIT_EXCEEDED,
            "depth 33",
        ),
        (make_ir_with_registers(("c", 1), ("c", 2)), INVALID_INPUT, "repeats a name"),
        (make_ir_with_registers(("c", 1), ("c[0]", None)), INVALID_INPUT, "repeats a name"),
        (make_ir(1, metadata={"$parameter": "t"}), INVALID_INPUT, "cannot itself be"),
        *(
            (make_ir_with_channel(name), INVALID_INPUT, "not a channel")
            for name in ("measure", "reset", "barrier")
        ),
    ],
    ids=lambda value: json.dumps(value)[-30:],
)
async def test_input_unusable_downstream_is_rejected_on_load(tools, circuit, code, cause):
    message = await tools.call_expecting_error(code, "analyze_circuit", circuit)
    assert cause in message


async def test_implicit_measure_register_avoids_later_declared_name(tools):
    program = f"{QASM3}qubit q; measure q; measure q; bit[1] m0;"
    assert (await tools("analyze_circuit", program))["bits"] == ["m1[0]", "m2[0]", "m0[0]"]


async def test_delay_too_long_for_qcis_is_rejected(tools):
    message = await tools.call_expecting_error(
        UNSUPPORTED_FORMAT, "emit_qcis", f"{QASM3}qubit q; delay[1e30s] q;"
    )
    assert "delay" in message


async def test_delay_keeps_condition_in_ir(tools):
    program = f"{QASM3}qubit q; bit c; c = measure q; if (c) delay[7ns] q;"
    metadata = (await tools.get_instructions(program))[1]["metadata"]
    assert metadata == {"duration": "7ns", "conditions": [[0, 1]]}
