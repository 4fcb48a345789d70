"""Admission control: small calls never wait for long runs."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from ketlab.errors import ServerBusyError
from ketlab.runtime import admission
from ketlab.runtime.admission import AdmissionController, SizeClass
from ketlab.runtime.blas import _load_openblas, limit_blas_threads
from ketlab.runtime.context import TransportHooks
from tests.support.cloud.tenants import TenantDeployment, connect_tenant

MIB = 1 << 20
SHORT, LONG = SizeClass.SHORT, SizeClass.LONG
LONG_TRAINING = {
    "circuit": "OPENQASM 3.0; input float a; qubit[16] q; ry(a) q;",
    "hamiltonian": " + ".join(f"X{k}" for k in range(16)),
    "steps": 100_000_000,
}
TRIANGLE = "RY Q0 0.4\nCX Q0 Q1\nCX Q1 Q2\nCX Q0 Q2"
ISING = " + ".join(f"Z{k} Z{k + 1} + 0.7 X{k}" for k in range(9))


def build_ladder(width, layer_count):
    layer = "".join(f"RY Q{k} 0.{k + 1}\nCX Q{k} Q{k + 1}\n" for k in range(width - 1))
    return layer * layer_count


SMALL_CALLS = [
    ("compile_for_device", {"circuit": TRIANGLE, "device": {"edges": [[0, 1], [1, 2]]}}),
    ("route_circuit", {"circuit": TRIANGLE, "strategy": "best"}),
    ("solve_hamiltonian", {"hamiltonian": ISING}),
    ("solve_hamiltonian", {"hamiltonian": ISING, "levels": 30}),
    ("solve_hamiltonian", {"hamiltonian": " + ".join(f"Z{k} Z{k + 1}" for k in range(22))}),
    ("check_equivalence", {"circuit": build_ladder(16, 60), "other": build_ladder(16, 60)}),
    ("simulate_circuit", {"circuit": build_ladder(22, 4), "options": {"shots": 10}}),
    ("sweep_parameters", {
        "circuit": LONG_TRAINING["circuit"], "hamiltonian": LONG_TRAINING["hamiltonian"],
        "grid": {"a": [k / 5000 for k in range(5000)]},  # interpolated from 33 evaluations
    }),
    ("train_parameters", LONG_TRAINING | {"steps": 20}),
    ("draw_circuit", {"circuit": TRIANGLE, "format": "svg", "image": True}),
]  # fmt: skip


@asynccontextmanager
async def run_long_trainings(tools, running_count, waiting_count):
    """Yield the calls once `running_count` of them report progress, and so hold a long slot."""
    started, calls = set(), []

    def start_training(index):
        async def record_progress(progress, total, message):
            if message.startswith("Training"):
                started.add(index)

        return tools.client.call_tool(
            "train_parameters_tool", LONG_TRAINING, progress_handler=record_progress
        )

    try:
        for index in range(running_count + waiting_count):
            calls.append(asyncio.create_task(start_training(index)))
        while len(started) < running_count:
            assert not any(call.done() for call in calls)
            await asyncio.sleep(0.05)
        yield calls
        assert len(started) == running_count
    finally:
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)


async def test_small_calls_finish_during_two_long_trainings(server):
    async with (
        server(KETLAB_MAX_SECONDS=300, KETLAB_THREADS=1) as tools,
        run_long_trainings(tools, 2, 1) as calls,
    ):
        for tool, arguments in SMALL_CALLS:
            await tools(tool, **arguments)
            assert not any(call.done() for call in calls), tool


async def test_tenant_with_full_long_queue_can_compile(tmp_path):
    deployment = TenantDeployment(tmp_path, KETLAB_MAX_SECONDS="300")
    tool, arguments = SMALL_CALLS[0]
    api_key = deployment.create_tenant()[1]
    async with (
        deployment.start_server() as (url, _),
        connect_tenant(url, api_key) as tools,
        run_long_trainings(tools, 1, 4) as calls,
    ):
        await asyncio.gather(*(tools(tool, **arguments) for _ in range(4)))
        assert not any(call.done() for call in calls)


def raise_busy():
    raise ServerBusyError


def test_overrunning_short_run_frees_slot_up_to_limit(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: clock.now))
    controller = AdmissionController(100 * MIB)
    with ExitStack() as stack:

        def admit_run(size_class):
            stack.enter_context(controller.reserve_capacity("", MIB, size_class, raise_busy))

        for size_class in (LONG, LONG, SHORT, SHORT):
            admit_run(size_class)
        for size_class in (LONG, SHORT):
            with pytest.raises(ServerBusyError):
                admit_run(size_class)
        clock.now += 3
        admit_run(SHORT)
        admit_run(SHORT)
        clock.now += 3
        with pytest.raises(ServerBusyError):
            admit_run(SHORT)


def test_short_run_is_admitted_when_long_runs_hold_all_memory():
    controller = AdmissionController(1600 * MIB)
    with controller.reserve_capacity("", 1600 * MIB, LONG, raise_busy), ExitStack() as stack:
        stack.enter_context(controller.reserve_capacity("", 60 * MIB, SHORT, raise_busy))
        for size_class in (SHORT, LONG):
            with pytest.raises(ServerBusyError):
                stack.enter_context(
                    controller.reserve_capacity("", 10 * MIB, size_class, raise_busy)
                )


def test_worker_job_holds_exactly_one_slot(context):
    class SlotListingHooks(TransportHooks):
        def run_isolated(self, seconds, job):
            return [reservation.size_class for reservation in context.admission._running]

    context.hooks = SlotListingHooks()
    assert context.run_in_worker_process(print) == [SHORT]
    with context.reserve_resources(0, "A run", seconds=0):
        assert context.run_in_worker_process(print) == [SHORT]
    with context.reserve_resources(0, "A run", seconds=60):
        assert context.run_in_worker_process(print) == [LONG]


def test_outermost_blas_limit_restores_thread_count():
    if (openblas := _load_openblas()) is None:
        pytest.skip("NumPy does not use its bundled OpenBLAS")
    get_thread_count, default_count = openblas[0].scipy_openblas_get_num_threads64_, openblas[1]
    with limit_blas_threads():
        with limit_blas_threads():
            assert get_thread_count() == 1
        assert get_thread_count() == 1
    with limit_blas_threads(enabled=False):
        assert get_thread_count() == default_count
