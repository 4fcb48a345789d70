"""The server survives a pause that lets its idle threads expire."""

import asyncio
import subprocess
import sys
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import numpy as np
import psutil
import pytest
from fastmcp import Client

from ketlab.runtime.extension_loader import install_extension_loader
from tests.benchmarks.soak import scenarios as soak_scenarios
from tests.support.client import ToolClient, create_stdio_transport
from tests.support.cloud.upstream import KEY

# Logs each extension module with the thread that imported it. anyio's threads expire after 10 s.
TRACED_SERVER_SCRIPT = """
import sys, threading
from ketlab.cli import main

def log_extension(event, args):
    if event == "import" and args[1]:
        with open("extensions.log", "a") as log:
            print(args[0], threading.get_native_id(), file=log)

sys.addaudithook(log_extension)
main(["--cloud", "sandbox"])
"""
IDLE_SECONDS = 11
SCENARIOS = (
    soak_scenarios.simulate_circuit,
    soak_scenarios.inspect_circuit,
    soak_scenarios.train_parameters,
    soak_scenarios.optimize_circuit,
    soak_scenarios.route_circuit,
    soak_scenarios.use_pytorch_backend,
    soak_scenarios.draw_circuit,
    soak_scenarios.list_tools_and_backends,
    soak_scenarios.submit_experiment,
    soak_scenarios.estimate_expectation,
)
EXPIRING_THREADS_SCRIPT = """
import threading, time
from ketlab.runtime.extension_loader import install_extension_loader

def decompose_unitaries():
    from qiskit.quantum_info import random_unitary
    from qiskit.synthesis import TwoQubitWeylDecomposition

    for seed in range(50):
        TwoQubitWeylDecomposition(random_unitary(4, seed=seed).data, fidelity=None)
    print("decomposed")

install_extension_loader()
for _ in range(8):
    thread = threading.Thread(target=decompose_unitaries)
    thread.start()
    thread.join()
    time.sleep(0.02)  # join returns before the native thread's destructors have run
"""


class RecordingPeer:
    """Runs the soak's scenarios on a FastMCP client, and records which tools they call."""

    def __init__(self, client, rng):
        self.tools, self.rng, self.tool_names = ToolClient(client), rng, set()

    async def __call__(self, tool, **arguments):
        self.tool_names.add(tool if "quantum" in tool else f"{tool}_tool")
        return await self.tools(tool, **arguments)

    async def send_request(self, method):
        assert method == "tools/list"
        return await self.tools.client.list_tools()


async def call_every_tool(client, rng):
    peer = RecordingPeer(client, rng)
    angle = rng.uniform(0.2, 0.9)
    for scenario in SCENARIOS:
        await scenario(peer, angle)
    assert peer.tool_names == {tool.name for tool in await client.list_tools()}

    # Above 16 wires, verification runs Qiskit's extension in the server's own process.
    pairs = [rng.choice(18, 2, replace=False) for _ in range(40)]
    wide_circuit = "\n".join(
        f"RY Q{a} 0.3\nCX Q{a} Q{b}\nRX Q{b} {angle}\nCX Q{b} Q{a}" for a, b in pairs
    )
    device = {"edges": [[qubit, qubit + 1] for qubit in range(19)]}
    compiled = await peer("compile_for_device", circuit=wide_circuit, device=device, effort="low")
    assert compiled["verification"]["verdict"] == "equivalent"
    await peer("simulate_circuit", circuit="H Q0\nCX Q0 Q1", options={"mode": "stabilizer"})
    await peer("solve_hamiltonian", hamiltonian=" + ".join(f"X{k} + Z{k}" for k in range(10)))


async def test_every_tool_works_after_idle_threads_expire(tmp_path):
    transport = create_stdio_transport(
        cwd=str(tmp_path), TIANYAN_SDK_OPEN_ID=KEY, KETLAB_MAX_SECONDS="200"
    )
    transport.args = ["-c", TRACED_SERVER_SCRIPT]
    other_children, rng = set(psutil.Process().children()), np.random.default_rng(1)
    async with Client(transport) as client:
        (server,) = set(psutil.Process().children()) - other_children
        await call_every_tool(client, rng)
        await asyncio.sleep(IDLE_SECONDS)
        imports = dict(map(str.split, (tmp_path / "extensions.log").read_text().splitlines()))
        assert {"qiskit", "stim", "numba", "scipy", "matplotlib"} <= {
            module.partition(".")[0] for module in imports
        }
        if psutil.LINUX:  # elsewhere psutil's thread ids need not be the native ones
            live_threads = {path.name for path in Path(f"/proc/{server.pid}/task").iterdir()}
            assert [name for name, thread in imports.items() if thread not in live_threads] == []
        await call_every_tool(client, rng)


def test_library_imported_on_exited_thread_stays_usable():
    process = subprocess.run([sys.executable, "-c", EXPIRING_THREADS_SCRIPT], capture_output=True)
    assert (process.returncode, process.stdout.count(b"decomposed")) == (0, 8), process.stderr


def test_unloadable_extension_module_raises_import_error(tmp_path, monkeypatch):
    install_extension_loader()
    (tmp_path / f"corrupt_extension{EXTENSION_SUFFIXES[0]}").write_text("not a library")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="corrupt_extension"):
        import_module("corrupt_extension")
