"""Per-caller quotas: one caller cannot exhaust the slots or memory that others need."""

import asyncio
import threading
import time
from contextlib import ExitStack

import pytest

from ketlab.errors import ServerBusyError
from ketlab.runtime.admission import AdmissionController, SizeClass
from tests.support.client import LIMIT_EXCEEDED
from tests.support.cloud.tenants import TenantDeployment, connect_tenant

MIB = 1 << 20
INSTANT, LONG = SizeClass.INSTANT, SizeClass.LONG
LONG_TRAINING = {
    "circuit": "OPENQASM 3.0; input float a; qubit[16] q; ry(a) q;",
    "hamiltonian": " + ".join(f"X{k}" for k in range(16)),
    "steps": 1_000_000,
}


def test_callers_are_admitted_round_robin():
    controller = AdmissionController(100 * MIB, 100 * MIB)
    admission_order = []

    def run_job(owner, queued):
        with controller.reserve_capacity(owner, 60 * MIB, LONG, queued.set):
            admission_order.append(owner)
            time.sleep(0.01)

    threads = []
    with controller.reserve_capacity("a", 60 * MIB, LONG, print):
        for owner in "aaabc":
            queued = threading.Event()
            threads.append(threading.Thread(target=run_job, args=(owner, queued)))
            threads[-1].start()
            queued.wait()
    for thread in threads:
        thread.join()
    assert "".join(admission_order) == "bcaaa"


def test_instant_run_is_admitted_when_memory_is_exhausted():
    def raise_busy():
        raise ServerBusyError

    controller = AdmissionController(100 * MIB, 50 * MIB)
    with ExitStack() as stack:
        for owner in "ab":
            stack.enter_context(controller.reserve_capacity(owner, 50 * MIB, LONG, raise_busy))
        for size_bytes in (1000, 2 * MIB):  # too small to count, then within the headroom
            stack.enter_context(controller.reserve_capacity("c", size_bytes, INSTANT, raise_busy))
        with pytest.raises(ServerBusyError):
            stack.enter_context(controller.reserve_capacity("c", 5 * MIB, INSTANT, raise_busy))


async def test_full_queue_of_one_tenant_does_not_block_another(tmp_path):
    deployment = TenantDeployment(tmp_path, KETLAB_MAX_MEMORY_BYTES=str(200 * MIB))
    heavy_key, light_key = deployment.create_tenant()[1], deployment.create_tenant()[1]
    async with (
        deployment.start_server() as (url, _),
        connect_tenant(url, heavy_key) as heavy_client,
        connect_tenant(url, light_key) as light_client,
    ):
        too_wide = "OPENQASM 3.0; qubit[24] q; ry(1) q;"
        options = {"mode": "statevector"}
        assert "100 MiB" in await light_client.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", too_wide, options=options
        )
        await light_client("simulate_circuit", "H Q0")
        calls = [
            asyncio.create_task(heavy_client.call_unchecked("train_parameters", **LONG_TRAINING))
            for _ in range(6)
        ]
        (done,), waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        error = done.result()["error"]
        assert (error["code"], error["retryable"]) == (LIMIT_EXCEEDED, True)
        reply = await light_client("train_parameters", **LONG_TRAINING | {"steps": 200})
        assert reply["best_loss"] < -15.9
        await heavy_client("analyze_circuit", "H Q0")
        assert not any(call.done() for call in waiting)
        for call in waiting:
            call.cancel()
        await asyncio.wait(waiting)
