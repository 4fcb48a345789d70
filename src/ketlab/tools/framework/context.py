"""The state available to a tool function: server-wide services and the current call."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, TypeVar

import anyio
from fastmcp import Context
from fastmcp.server.dependencies import get_http_request

from ketlab.circuit.model import Circuit
from ketlab.cloud.session import CloudSession
from ketlab.cloud.submission import InFlightSubmissions
from ketlab.cloud.task_cache import TaskCache
from ketlab.cloud.tianyan.transport import HttpTransport
from ketlab.errors import KetlabError
from ketlab.formats.files import AllowedDirectories
from ketlab.formats.ir.writer import write_ir
from ketlab.formats.loader import CircuitResolver, LoadedCircuit, load_circuit
from ketlab.identity.caller import Caller, IdentityMode
from ketlab.runtime.admission import POLL_SECONDS, AdmissionController
from ketlab.runtime.cancellation import CancellationGroup
from ketlab.runtime.context import ExecutionContext, TransportHooks
from ketlab.runtime.extension_loader import install_extension_loader
from ketlab.runtime.quotas import CallerQuota, QuotaRegistry
from ketlab.runtime.worker_process import run_in_worker
from ketlab.settings import Settings
from ketlab.tools.framework.confirmation import HardwareConfirmations
from ketlab.tools.framework.object_store import ObjectStore
from ketlab.tools.framework.threads import check_cancelled, run_in_thread, run_on_event_loop

T = TypeVar("T")
CALLER_KEY = "ketlab.caller"  # key of the Caller in an HTTP request's ASGI scope


class ServerServices:
    """The services shared by all calls to one server. `settings` holds the per-caller limits."""

    def __init__(
        self,
        settings: Settings,
        allowed_directories: AllowedDirectories,
        admission: AdmissionController,
        transport: HttpTransport,
        mode: IdentityMode,
    ) -> None:
        install_extension_loader()
        self.settings = settings
        self.allowed_directories = allowed_directories
        self.admission = admission
        self.transport = transport
        self.mode = mode
        self.store = ObjectStore(settings.store_bytes)
        self.task_cache = TaskCache()
        self.quotas = QuotaRegistry(many_callers=mode.has_many_callers)
        self.submissions = InFlightSubmissions()
        self.running_calls = CancellationGroup()  # cancelled when a shutdown stops waiting for them
        self.confirmations = HardwareConfirmations()

    def get_caller(self) -> Caller:
        """Return the caller of the current request."""
        try:
            caller: Caller | None = get_http_request().scope.get(CALLER_KEY)
        except RuntimeError:  # not an HTTP request
            caller = self.mode.local_caller
        if caller is None:
            raise KetlabError("The request has no caller.")
        return caller


class _McpTransportHooks(TransportHooks):
    """Hooks for an MCP call. All methods but `send_progress` run in the call's worker thread."""

    def __init__(self, mcp_context: Context, quota: CallerQuota) -> None:
        self._mcp_context = mcp_context
        self._quota = quota
        self._reported_percent = -1.0
        self._last_thread_id = 0
        self._last_cpu_time = 0.0

    def check_cancelled(self) -> None:
        check_cancelled()

    def throttle_thread(self) -> None:
        thread_id = threading.get_ident()
        cpu_time = time.thread_time()
        # The CPU clocks of different threads are not comparable.
        cpu_seconds = cpu_time - self._last_cpu_time if thread_id == self._last_thread_id else 0.0
        self._last_thread_id = thread_id
        self._last_cpu_time = cpu_time
        resume_time = time.monotonic() + self._quota.compute_pause_seconds(cpu_seconds)
        while (remaining_seconds := resume_time - time.monotonic()) > 0:
            time.sleep(min(remaining_seconds, POLL_SECONDS))
            self.check_cancelled()

    async def send_progress(self, completed: float, total: float, message: str) -> None:
        # MCP requires progress to increase, even when a call's next stage restarts from 0.
        percent = round(100 * completed / total, 2)
        self._reported_percent = max(percent, round(self._reported_percent + 0.01, 2))
        await self._mcp_context.report_progress(self._reported_percent, 100, message)

    def report_progress(self, done: float, total: float, message: str) -> None:
        run_on_event_loop(partial(self.send_progress, done, total, message))

    def run_isolated(self, seconds: float, job: Callable[[], Any]) -> Any:
        async def report_elapsed_time() -> None:
            """Report elapsed time as progress, since a worker process reports none."""
            for elapsed_seconds in itertools.count(1):
                await anyio.sleep(1)
                await self.send_progress(elapsed_seconds, max(seconds, elapsed_seconds), "Working")

        async def run_job() -> Any:
            with ExitStack() as stack, anyio.fail_after(seconds):
                progress_task = asyncio.create_task(report_elapsed_time())
                stack.callback(progress_task.cancel)
                return await run_in_worker(job)

        return run_on_event_loop(run_job)


class ToolCall:
    """One call to a tool: its caller, its execution context and the caller's stored objects."""

    def __init__(self, services: ServerServices, mcp_context: Context) -> None:
        self.services = services
        self.mcp_context = mcp_context
        self.settings = services.settings
        self.caller = services.get_caller()
        self.owner = self.caller.owner
        self.quota = services.quotas.get_quota(self.owner)
        hooks = _McpTransportHooks(mcp_context, self.quota)
        self.context = ExecutionContext(services.settings, services.admission, hooks, self.owner)
        self.images: list[bytes] = []  # PNGs to attach to the response
        self.send_progress = hooks.send_progress
        store = services.store
        self.resolver = CircuitResolver(
            partial(store.get_circuit, self.owner),
            services.allowed_directories,
            partial(store.is_phase_omitted, self.owner),
        )
        self.store_circuit = partial(store.store_circuit, self.owner)
        self.record_inexact_export = partial(store.record_inexact_export, self.owner)
        self.has_circuit = partial(store.has_circuit, self.owner)
        self.store_result = partial(store.store_result, self.owner)

    @cached_property
    def cloud(self) -> CloudSession:
        """The caller's Tianyan session."""
        caller = self.caller
        return CloudSession(
            self.settings,
            self.services.submissions,
            caller.account,
            caller.journal,
            self.owner,
            is_single_user=caller.is_single_user,
        )

    async def run_in_thread(self, job: Callable[..., T], *args: Any) -> T:
        """Run `job(*args)` off the event loop, as all code that uses `self.context` must."""
        async with self.quota.thread_limiter, self.services.quotas.server_quota.thread_limiter:
            running_calls = self.services.running_calls
            return await run_in_thread(partial(job, *args), lambda: running_calls.is_cancelled)

    def load_circuit(self, source: object, circuit_format: str) -> LoadedCircuit:
        """Load a circuit argument, resolving the caller's circuit ids and file paths."""
        return load_circuit(source, circuit_format, self.resolver, self.context)

    def serialize_ir(self, circuit: Circuit, text: str | None = None) -> str:
        """Return `text`, or else the ir JSON of `circuit`, checked against `max_text_bytes`.

        Exceeding the limit is an error if the operator set it, and otherwise a warning.
        """
        text = text or write_ir(circuit)
        if self.settings.is_set("max_text_bytes"):
            self.context.check_limit("max_text_bytes", len(text), "Bytes in the resulting ir_json")
        elif len(text) > self.settings.max_text_bytes:
            self.context.add_warning(
                "ir_json exceeds FLAGQUANTUM_MCP_MAX_IR_BYTES, so this server will not accept it "
                "as input. To save the circuit, use emit_openqasm_tool, whose output is much "
                "shorter."
            )
        return text
