"""The server over stdio and HTTP, on both MCP protocol versions."""

import asyncio
import json

import httpx
import psutil
import pytest
from fastmcp import Client
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from ketlab import __version__
from tests.support.circuits import QASM3, parse_gates
from tests.support.client import (
    INVALID_INPUT,
    KETLAB_COMMAND,
    LIMIT_EXCEEDED,
    UNSUPPORTED_FORMAT,
    ToolClient,
    create_stdio_transport,
    serve_on_loopback,
)

BELL = parse_gates("h 0; cx 0 1")
parametrize_protocol_mode = pytest.mark.parametrize("mode", ["legacy", "auto"])


def build_long_circuit(qubit_count):
    ring = "".join(
        f"cx q[{index}], q[{(index + 1) % qubit_count}];" for index in range(qubit_count)
    )
    return QASM3 + f"qubit[{qubit_count}] q; for i in [1:1500] {{ ry(0.3) q; rz(0.2) q; {ring} }}"


@pytest.mark.parametrize(
    "tool, arguments, expected_text",
    [
        ("analyze_circuit", {}, "circuit is required"),
        ("analyze_circuit", {"circuit": 7}, "circuit"),
        ("draw_circuit", {"circuit": BELL, "decimal": 2}, "'decimals'"),
        ("describe_topology", {"n_qubits": 3, "edges": [[0, "x"]]}, "edges[0][1]"),
        ("simulate_circuit", {"circuit": BELL, "options": "{oops"}, "not valid JSON"),
        ("simulate", {}, "simulate_circuit_tool"),
    ],
)
async def test_invalid_arguments_return_error_envelope(tools, tool, arguments, expected_text):
    assert expected_text in await tools.call_expecting_error(INVALID_INPUT, tool, **arguments)


async def test_unexpected_exception_is_redacted_and_next_call_succeeds(tools, monkeypatch, caplog):
    def raise_unexpected_error(secret):
        raise RuntimeError("hunter" + "2")

    with monkeypatch.context() as patch:
        patch.setattr(
            "ketlab.tools.framework.response_types.analyze_circuit", raise_unexpected_error
        )
        message = await tools.call_expecting_error("INTERNAL_ERROR", "analyze_circuit", BELL)
    assert "hunter2" not in message + caplog.text and "RuntimeError" in caplog.text
    await tools("analyze_circuit", BELL)


async def test_server_publishes_resources_and_prompts(tools):
    async def read_json_resource(name):
        (content,) = await tools.client.read_resource(f"flagquantum://{name}")
        assert content.mime_type == "application/json"
        return json.loads(content.text)

    assert len(await tools.client.list_resources()) == 3
    assert len(await tools.client.list_prompts()) == 5
    assert (await read_json_resource("version"))["server_version"] == __version__
    assert (await read_json_resource("gate-set"))["gates"] == (await tools("describe_gate_set"))[
        "gates"
    ]
    schema = await read_json_resource("ir-schema")
    example = await tools("deserialize_circuit", ir_json=schema["example"])
    assert example["content_hash"] == schema["content_hash"]
    assert schema["observable_example"]["canonical"]["observables"][0]["name"] == "zz"
    for name, arguments, tool in [
        ("build_and_analyze_circuit", {"circuit_description": "GHZ"}, "analyze_circuit_tool"),
        ("compile_for_topology", {"circuit": "H Q0"}, "route_circuit_tool"),
        ("export_circuit", {"circuit": "H Q0", "target_format": "qcis"}, "emit_qcis_tool"),
    ]:
        (message,) = (await tools.client.get_prompt(name, arguments)).messages
        assert tool in message.content.text
        assert next(iter(arguments.values())) in message.content.text


async def test_expired_result_returns_invalid_params_with_remedy(tools):
    with pytest.raises(MCPError, match="do not submit again") as exc_info:
        await tools.client.read_resource("ketlab://results/0123")
    assert exc_info.value.code == INVALID_PARAMS


AUDITED_SERVER_SCRIPT = """
import sys
from ketlab.cli import main

calls = []
outbound = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, _: event in outbound and calls.append(event))
try:
    main([])
finally:
    heavy = ("numba", "torch", "flagquantum", "qiskit", "matplotlib", "stim", "cqlib")
    loaded = [name for name in heavy if name in sys.modules]
    open("observed", "w").write(" ".join(loaded + calls))
"""


@pytest.mark.parametrize(
    "tool, expected_modules", [("emit_openqasm", ""), ("simulate_circuit", "numba")]
)
async def test_heavy_libraries_load_lazily_and_server_opens_no_connection(
    tmp_path, tool, expected_modules
):
    (tmp_path / ".env").write_text("FASTMCP_LOG_LEVEL=nonsense")
    transport = create_stdio_transport(cwd=str(tmp_path), FASTMCP_PORT="nonsense")
    transport.args = ["-c", AUDITED_SERVER_SCRIPT]
    async with Client(transport) as client:
        for tool_name in ("analyze_circuit", "route_circuit", "draw_circuit", tool):
            await ToolClient(client)(tool_name, BELL)
    assert (tmp_path / "observed").read_text() == expected_modules


async def measure_cpu_fraction(process):
    """Return the fraction of one core that the server and its workers use over 0.4 s."""
    workers = [child for child in process.children() if child.cmdline()[-1:] != ["warm"]]
    processes = [process, *workers]  # excludes `ketlab warm`, which serves no call
    start_seconds = sum(sum(member.cpu_times()[:2]) for member in processes)
    await asyncio.sleep(0.4)
    return (sum(sum(member.cpu_times()[:2]) for member in processes) - start_seconds) / 0.4


@pytest.mark.parametrize(
    "mode, tool, arguments",
    [
        ("legacy", "simulate_circuit", {"circuit": build_long_circuit(24)}),
        (
            "auto",
            "simulate_circuit",
            {"circuit": build_long_circuit(20), "options": {"backend": "pytorch"}},
        ),
        (
            "auto",
            "train_parameters",
            {"circuit": parse_gates("ry(a) 0"), "hamiltonian": "X0", "steps": 10**9},
        ),
    ],
    ids=["kernels", "sdk", "training"],
)
async def test_long_call_does_not_block_short_calls_and_stops_when_cancelled(mode, tool, arguments):
    existing_children = set(psutil.Process().children())
    async with Client(create_stdio_transport(), mode=mode) as client:
        (process,) = set(psutil.Process().children()) - existing_children
        tools = ToolClient(client)
        await tools.simulate_value(BELL)
        long_call = asyncio.create_task(tools(tool, **arguments))
        await asyncio.sleep(2)
        assert await tools.simulate_value(BELL) == [0.5, 0, 0, 0.5]
        assert await measure_cpu_fraction(process) > 0.1 and not long_call.done()
        long_call.cancel()
        await asyncio.sleep(1.5)  # the benchmark enforces a 0.5 s limit
        assert await measure_cpu_fraction(process) < 0.1
        backend = arguments.get("options", {}).get("backend")
        assert await tools.simulate_value(BELL, backend=backend) == [0.5, 0, 0, 0.5]


@pytest.mark.parametrize("options", [{}, {"backend": "pytorch"}], ids=str)
async def test_deadline_terminates_call(server, options):
    async with server(KETLAB_MAX_SECONDS=1) as tools:
        assert "KETLAB_MAX_SECONDS" in await tools.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", build_long_circuit(24), options=options
        )


async def test_concurrent_runs_under_memory_limit_match_sequential_runs(server):
    circuits = [
        parse_gates(
            "; ".join(f"ry(0.{index + 1}) {wire}; cx {wire} {wire + 1}" for wire in range(19))
            + "; h 19"
        )
        for index in range(8)
    ]
    output = {"kind": "probabilities", "wires": [19, 0]}
    async with server(KETLAB_MAX_MEMORY_BYTES=20 << 20) as tools:
        concurrent_results = await asyncio.gather(
            *(tools.simulate_value(circuit, output) for circuit in circuits)
        )
        assert concurrent_results == [
            await tools.simulate_value(circuit, output) for circuit in circuits
        ]


@pytest.fixture(scope="module")
async def url():
    flags = [
        "--transport",
        "http",
        "--allowed-host",
        "ketlab.test:443",
        "--allowed-origin",
        "https://app.test",
    ]
    async with serve_on_loopback([*KETLAB_COMMAND, *flags], "/healthz") as (address, _):
        yield address


@parametrize_protocol_mode
async def test_http_serves_tools_with_progress_but_no_files(url, mode):
    reports = []

    async def record_progress(progress, total, message):
        reports.append(progress)

    async with Client(f"{url}/mcp", mode=mode, progress_handler=record_progress) as client:
        tools = ToolClient(client)
        circuit_id = (await tools("analyze_circuit", BELL))["circuit_id"]
        assert await tools.simulate_value(circuit_id) == [0.5, 0, 0, 0.5]
        await tools.call_expecting_error(UNSUPPORTED_FORMAT, "analyze_circuit", "file:bell.qasm")
        reports.clear()
        training_arguments = {"hamiltonian": "X0", "steps": 10**9}
        training = asyncio.create_task(tools("train_parameters", "RY Q0 a", **training_arguments))
        while len(reports) < 3 and not training.done():
            await asyncio.sleep(0.05)
        training.cancel()
    assert len(reports) >= 3 and reports == sorted(set(reports))


@pytest.mark.parametrize("path", ["/healthz", "/mcp"])
@pytest.mark.parametrize(
    "headers, rejection_status",
    [
        ({}, None),
        ({"Host": "ketlab.test"}, None),
        ({"Host": "localhost:1"}, None),
        ({"Host": "other.test"}, 421),
        ({"Origin": "https://app.test"}, None),
        ({"Origin": "https://other.test"}, 403),
    ],
)
def test_http_checks_host_and_origin(url, path, headers, rejection_status):
    status = httpx.get(url + path, headers=headers, trust_env=False).status_code
    assert status == (200 if path == "/healthz" else rejection_status or 400)
