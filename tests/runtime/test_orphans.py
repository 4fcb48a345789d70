"""Workers, ranks and their children exit when the server is killed."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import pytest
from fastmcp import Client

from tests.support.client import ToolClient, create_stdio_transport, find_free_port

CX_RING = "".join(f"cx q[{k}], q[{(k + 1) % 20}];" for k in range(20))
LONG_CIRCUIT = f"OPENQASM 3.0; qubit[20] q; for int i in [1:1500] {{ ry(0.3) q; {CX_RING} }}"
# The regular expression backtracks for hours without releasing the GIL.
GIL_HOLDER_SCRIPT = """
import os, re, subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
open("started.tmp", "w").write(f"{os.getpid()} {child.pid}")
os.rename("started.tmp", "started")
re.match("(a+)+b", "a" * 60)
"""
WORKER_PARENT_SCRIPT = f"""
import anyio, functools, os
from ketlab.runtime.worker_process import run_in_worker
from ketlab.runtime import watchdog

async def main():
    await run_in_worker(os.getpid)
    watchdog._watchdog.kill()  # its replacement must track the existing worker
    watchdog._watchdog.wait()
    await run_in_worker(functools.partial(exec, {GIL_HOLDER_SCRIPT!r}, {{}}))

anyio.run(main)
"""
IDLE_RANK_SCRIPT = """
import os, time
from ketlab.interop.torch_distributed import RankGroup

with RankGroup() as ranks:
    open(f"rank{ranks.rank}", "w").close()
    time.sleep(600)
"""


async def wait_until(predicate, timeout=120):
    async with asyncio.timeout(timeout):
        while not predicate():
            await asyncio.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


async def assert_all_exit(processes):
    try:
        await wait_until(lambda: not any(map(is_alive, processes)), timeout=30)
    finally:
        for process in filter(is_alive, processes):
            process.kill()


def find_descendants(process, argument):
    matches = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if argument in child.cmdline():
                matches.append(child)
    return matches


@asynccontextmanager
async def start_long_simulation(backend, **variables):
    """Yield the server's process. The client's errors after it is killed are expected."""
    other_children = set(psutil.Process().children())
    client = Client(create_stdio_transport(KETLAB_MAX_SECONDS="3000", **variables))
    await client.__aenter__()
    (server,) = set(psutil.Process().children()) - other_children
    options = {"backend": backend, "mode": "statevector", "shots": 1}
    call = asyncio.create_task(
        ToolClient(client).call_unchecked("simulate_circuit", LONG_CIRCUIT, options=options)
    )
    try:
        yield server
    finally:
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        with suppress(Exception):
            await client.__aexit__(None, None, None)


async def test_busy_worker_and_watchdog_exit_when_server_is_killed():
    async with start_long_simulation("pytorch") as server:
        await wait_until(lambda: find_descendants(server, "ketlab.runtime.watchdog"))
        workers = find_descendants(server, "anyio.to_process")
        await wait_until(lambda: sum(worker.cpu_times().user for worker in workers) > 1.5)
        processes = [*workers, *find_descendants(server, "ketlab.runtime.watchdog")]
        server.kill()
        await assert_all_exit(processes)


async def test_worker_holding_gil_and_its_child_exit_when_parent_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WORKER_PARENT_SCRIPT], cwd=tmp_path) as parent:
        try:
            await wait_until((tmp_path / "started").exists)
            pids = (tmp_path / "started").read_text().split()
            processes = [psutil.Process(int(pid)) for pid in pids]
        finally:
            parent.kill()
    await assert_all_exit(processes)


@pytest.mark.parametrize("kill_group", [False, True], ids=["server", "process_group"])
async def test_ranks_exit_when_server_is_killed(kill_group, tmp_path):
    if kill_group and not psutil.POSIX:
        pytest.skip("Windows has no signal for a process group")
    # Like torchrun, this launcher starts its rank in a new session. Both ignore SIGTERM.
    launcher = tmp_path / "launcher.py"
    launcher.write_text(
        "import signal, subprocess, sys\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "command = [sys.executable, '-c', 'import time; time.sleep(600)', 'fake-rank']\n"
        "subprocess.run(command, start_new_session=True)\n"
    )
    command = f"{sys.executable} {launcher}"
    async with start_long_simulation("sharded", KETLAB_SHARD_COMMAND=command) as server:
        await wait_until(lambda: find_descendants(server, "fake-rank"))
        processes = find_descendants(server, "fake-rank") + find_descendants(server, str(launcher))
        if kill_group:
            await asyncio.sleep(2)  # for the watchdog to start and scan the launcher's descendants
            assert os.getpgid(server.pid) == server.pid  # the client gave it its own group
            os.killpg(server.pid, signal.SIGKILL)
        else:
            server.kill()
        await assert_all_exit(processes)


async def test_ranks_exit_when_rendezvous_host_is_killed(tmp_path):
    """No watchdog runs here, as on a host other than the server's."""
    (tmp_path / "idle_rank.py").write_text(IDLE_RANK_SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "1"]
    command += [
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(find_free_port()),
        "idle_rank.py",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as launcher:
        try:
            await wait_until((tmp_path / "rank0").exists)
            ranks = find_descendants(psutil.Process(launcher.pid), "idle_rank.py")
        finally:
            launcher.kill()
    assert ranks
    await assert_all_exit(ranks)
