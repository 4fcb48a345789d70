"""Test Ketlab with third-party clients: uv run python -m tests.real_clients [DIRECTORY]

It needs Node.js 24 and uv, and downloads the clients into DIRECTORY, so pytest does not run it.
"""

import asyncio
import base64
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.support.client import KETLAB_COMMAND, serve_on_loopback

PACKAGES = [
    "@modelcontextprotocol/inspector@2.19.0",
    "@modelcontextprotocol/conformance@0.1.16",
    "next-conformance@npm:@modelcontextprotocol/conformance@0.2.0-alpha.12",
]
FASTMCP_3 = "fastmcp==3.4.18"
# The other scenarios call tools that only the suite's own server has.
LIST_SCENARIOS = ["tools-list", "resources-list", "prompts-list"]
COMMON_SCENARIOS = [*LIST_SCENARIOS, "server-sse-multiple-streams", "dns-rebinding-protection"]
SCENARIOS = [
    ("@modelcontextprotocol/conformance", None, ["server-initialize", "ping", "logging-set-level"]),
    ("@modelcontextprotocol/conformance", None, COMMON_SCENARIOS),
    ("next-conformance", "2025-11-25", ["server-session-lifecycle"]),
    ("next-conformance", "2026-07-28", COMMON_SCENARIOS),
    ("next-conformance", "2026-07-28", ["caching", "http-header-validation"]),
    ("next-conformance", "2026-07-28", ["sep-2164-resource-not-found", "server-stateless"]),
]
SERVER_COMMAND = [*KETLAB_COMMAND, "--cloud", "sandbox"]
ASYMMETRIC_CIRCUIT = "X Q0\nCX Q0 Q2"
CALLS = {
    "success": (
        "simulate_circuit_tool",
        {"circuit": ASYMMETRIC_CIRCUIT + "\nX Q2", "options": {"shots": 5}},
    ),
    "tool error": ("analyze_circuit_tool", {"circuit": "OPENQASM 3.0; qubit q; hh q;"}),
    "bad argument": ("get_quantum_backend", {"identifer": "tianyan176"}),
    "image": ("draw_circuit_tool", {"circuit": ASYMMETRIC_CIRCUIT, "image": True}),
}
FASTMCP_3_SCRIPT = """
import asyncio, json, os, sys
from fastmcp import Client
from fastmcp.client.transports import StdioTransport

async def main(target, calls):
    if isinstance(target, list):
        target = StdioTransport(target[0], target[1:], dict(os.environ), keep_alive=False)
    async with Client(target) as client:
        assert await client.list_tools()
        results = {case: await client.call_tool_mcp(*call) for case, call in calls.items()}
    print(json.dumps({case: result.model_dump(mode="json") for case, result in results.items()}))

asyncio.run(main(*json.loads(sys.argv[1])))
"""


def run_program(program, *argv, expected_status=0):
    command = [shutil.which(program) or program, *map(str, argv)]
    process = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=600, check=False
    )
    assert expected_status in (None, process.returncode), process.stdout + process.stderr
    return process


def check_result(case, result):
    reply, text, *images = result["structuredContent"], *result["content"]
    assert json.loads(text["text"]) == reply
    assert bool(result.get("isError")) == (case in ("tool error", "bad argument")), reply
    match case:
        case "success":
            assert reply["outputs"][0]["value"] == [{"100": 5}]
        case "image":
            assert [base64.b64decode(image["data"])[1:4] for image in images] == [b"PNG"]
        case _:
            assert reply["error"]["code"] and reply["error"]["message"]


def run_inspector(directory, target, protocol_era, case):
    program = directory / "node_modules" / "@modelcontextprotocol" / "inspector"
    program /= json.loads((program / "package.json").read_bytes())["bin"]["mcp-inspector"]
    config = directory / "servers.json"
    config.write_text(json.dumps({"mcpServers": {"ketlab": target}}), encoding="utf-8")
    argv = [
        program,
        "--cli",
        "--config",
        config,
        "--server",
        "ketlab",
        "--protocol-era",
        protocol_era,
    ]
    if case == "strict list":
        process = run_program("node", *argv, "--method", "tools/list", "--strict")
        warnings = [
            line for line in process.stderr.splitlines() if line and "[mcp-insp" not in line
        ]
        assert json.loads(process.stdout)["tools"] and not warnings, process.stderr
        return
    tool, arguments = CALLS[case]
    call = [
        "--method",
        "tools/call",
        "--tool-name",
        tool,
        "--tool-args-json",
        json.dumps(arguments),
    ]
    process = run_program("node", *argv, *call, expected_status=None)
    assert process.stdout, process.stderr
    check_result(case, json.loads(process.stdout))


def run_conformance_scenario(directory, url, package, revision, scenario):
    with tempfile.TemporaryDirectory() as results:
        argv = ["server", "--url", url, "--scenario", scenario, "--output-dir", results]
        argv += ["--spec-version", revision] if revision else []
        run_program(
            "node",
            directory / "node_modules" / package / "dist" / "index.js",
            *argv,
            expected_status=None,
        )
        (report,) = Path(results).rglob("checks.json")
        checks = json.loads(report.read_bytes())
    failed = [check for check in checks if check["status"] == "FAILURE"]
    # A few checks of the stateless scenario need one of the suite's own tools too.
    faults = [check for check in failed if "test_" not in json.dumps(check)]
    assert checks and not faults, faults
    summary = f"{sum(check['status'] == 'SUCCESS' for check in checks)} passed"
    return f"{summary}, {len(failed)} need the suite's tools" if failed else summary


def call_from_fastmcp_3(target):
    python = ["run", "--isolated", "--no-project", "--with", FASTMCP_3, "python"]
    process = run_program("uv", *python, "-c", FASTMCP_3_SCRIPT, json.dumps([target, CALLS]))
    for case, result in json.loads(process.stdout).items():
        check_result(case, result)


def generate_checks(directory, url):
    environment = {
        name: value for name, value in os.environ.items() if name.startswith(("KETLAB", "PYTH"))
    }
    targets = {
        "stdio": {"command": SERVER_COMMAND[0], "args": SERVER_COMMAND[1:], "env": environment},
        "HTTP": {"type": "http", "url": url},
    }
    for transport, protocol_era, case in itertools.product(
        targets, ("legacy", "modern"), ("strict list", *CALLS)
    ):
        yield (
            f"Inspector, {transport}, {protocol_era}: {case}",
            partial(run_inspector, directory, targets[transport], protocol_era, case),
        )
    for package, revision, scenarios in SCENARIOS:
        for scenario in scenarios:
            run_check = partial(
                run_conformance_scenario, directory, url, package, revision, scenario
            )
            yield f"Conformance, {revision or 'released suite'}: {scenario}", run_check
    for transport, target in (("stdio", SERVER_COMMAND), ("HTTP", url)):
        yield f"FastMCP 3, {transport}", partial(call_from_fastmcp_3, target)


async def main(directory):
    run_program("npm", "install", "--prefix", directory, "--no-audit", "--no-fund", *PACKAGES)
    os.environ.update(KETLAB_STATE_DIR=str(directory / "state"), FASTMCP_CHECK_FOR_UPDATES="off")
    os.environ["MCP_INSPECTOR_SECRET_STORE"] = "memory"  # otherwise it opens the user's keychain
    failure_count = 0
    async with serve_on_loopback([*SERVER_COMMAND, "--transport", "http"], "/healthz") as (url, _):
        for name, run_check in generate_checks(directory, f"{url}/mcp"):
            try:
                print("ok    ", name, *filter(None, [run_check()]), sep="  ", flush=True)
            except AssertionError as error:
                failure_count += 1
                print(f"FAILED  {name}\n{str(error)[:2000]}", flush=True)
    return failure_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        install_directory = Path(sys.argv[1] if sys.argv[1:] else temporary_directory).resolve()
        sys.exit(bool(asyncio.run(main(install_directory))))
