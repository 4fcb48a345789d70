"""Simulate a state vector across the ranks that the operator's torchrun command starts."""

import os
import pickle
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ketlab.circuit.light_cone import compact_wires
from ketlab.circuit.rewrite import decompose_until
from ketlab.engine.cost_model import GATE_BYTES_PER_SECOND, WORKER_STARTUP_SECONDS
from ketlab.engine.dense.lowering import StateTooLargeError
from ketlab.engine.options import AMPLITUDE_BYTES, SimulationOptions
from ketlab.engine.output_kinds import Readout, can_list_probabilities
from ketlab.engine.outputs import estimate_output_bytes
from ketlab.engine.passes.defer_measurements import defer_measurements
from ketlab.engine.simulator import Simulator, SimulatorResult, UnsupportedTaskError
from ketlab.engine.task import SimulationTask
from ketlab.errors import InvalidInputError, KetlabError, SdkUnavailableError
from ketlab.runtime.admission import POLL_SECONDS
from ketlab.runtime.context import ExecutionContext, format_bytes
from ketlab.runtime.processes import build_child_environment, terminate_process_tree
from ketlab.runtime.watchdog import register_process, start_watchdog
from ketlab.settings import Settings

# Files in a run's private directory. Of the ranks, only rank 0 opens them.
JOB_FILE_NAME = "job"
RESULT_FILE_NAME = "result"
_SHARD_COPIES = 6  # peak memory of a rank, in copies of its shard
_SHUTDOWN_TIMEOUT_SECONDS = 5  # for the launcher to signal its ranks, including remote ones
_ranks_lock = threading.Lock()  # the ranks serve one run at a time


@contextmanager
def _acquire_ranks(context: ExecutionContext) -> Iterator[None]:
    while not _ranks_lock.acquire(timeout=POLL_SECONDS):
        context.check_deadline()
    try:
        yield
    finally:
        _ranks_lock.release()


def _run_launcher(job_directory: Path, context: ExecutionContext) -> int:
    """Return the launcher's exit code. Its stderr is the server's log; it gets no credentials."""
    command = context.settings.shard_command or ""
    arguments = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    environment = build_child_environment()
    start_watchdog()  # first, so that registering the launcher takes only one write
    try:
        launcher = subprocess.Popen(
            [*arguments, "-m", "ketlab.engine.rank", str(job_directory)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            cwd=job_directory,
        )
    except OSError as error:
        raise SdkUnavailableError(
            f"{Settings.get_variable_name('shard_command')} could not be started: {error.strerror}."
        ) from None
    try:
        register_process(launcher.pid, is_launcher=True)
        while True:
            context.check_deadline()
            with suppress(subprocess.TimeoutExpired):
                return launcher.wait(POLL_SECONDS)
    finally:
        terminate_process_tree(launcher, _SHUTDOWN_TIMEOUT_SECONDS)


class ShardedSimulator(Simulator):
    """Plans a sharded run, and is itself pickled as the job for `ketlab.engine.rank`."""

    mode = "statevector"
    backend = "sharded"
    needs_kernels = False  # only the ranks do
    reason = "the state is sharded across the operator's ranks"

    def __init__(
        self, task: SimulationTask, options: SimulationOptions, context: ExecutionContext
    ) -> None:
        task = defer_measurements(task, context)
        super().__init__(task, options, context)
        settings = context.settings
        if settings.shard_command is None:
            raise InvalidInputError(
                f"options.backend='sharded' requires {Settings.get_variable_name('shard_command')}"
                ", which is not set on this server. Omit options.backend."
            )
        for output in task.outputs:
            if output.readout is Readout.ENTROPY:
                raise UnsupportedTaskError(
                    f"A sharded run does not support the output {output.kind!r}."
                )
        # For a wider gate across ranks, FlagQuantum allocates eleven copies of a shard.
        narrow_ops = decompose_until(task.ops, lambda op: len(op.wires) < 3, context)
        self.ops, self.site_by_wire = compact_wires(list(narrow_ops), context)
        site_count = len(self.site_by_wire)
        self.description = f"Reading a sharded state on {site_count} wires"
        self.state_bytes = AMPLITUDE_BYTES[self.precision] << site_count
        required_bytes = _SHARD_COPIES * self.state_bytes
        limit_bytes = settings.shard_memory_bytes or settings.max_memory_bytes
        if required_bytes > limit_bytes:
            raise StateTooLargeError(
                f"The ranks would need {format_bytes(required_bytes)}, which exceeds the limit of "
                f"{format_bytes(limit_bytes)} ({Settings.get_variable_name('shard_memory_bytes')})."
            )
        self.memory_bytes = 2 * estimate_output_bytes(task.outputs, site_count, settings)
        self._has_unlisted_marginal = any(
            output.readout is Readout.PROBABILITIES
            and not can_list_probabilities(output, settings)
            and not self.site_by_wire.keys() <= set(output.wires)
            for output in task.outputs
        )
        gate_seconds = len(self.ops) * self.state_bytes / GATE_BYTES_PER_SECOND[options.device]
        single_rank_seconds = 2 * WORKER_STARTUP_SECONDS + gate_seconds
        # Only the launcher knows the rank count, so the prediction is capped at the deadline.
        self.predicted_seconds = min(single_rank_seconds, settings.max_seconds)

    def describe_failure_risk(self) -> str | None:
        """Return why the ranks would reject the job, or None."""
        if len(self.site_by_wire) <= max((len(op.wires) for op in self.ops), default=1):
            return "The circuit is too narrow to shard. Omit options.backend."
        if self._has_unlisted_marginal:
            return (
                "Sharded probabilities that are too many to list must cover all wires. Request "
                "counts instead."
            )
        return None

    def run_task(self, context: ExecutionContext) -> SimulatorResult:
        """Launch the ranks, and return their result or raise their error."""
        with _acquire_ranks(context), tempfile.TemporaryDirectory(prefix="ketlab-") as directory:
            job_directory = Path(directory)
            job_bytes = pickle.dumps((self, context.settings.max_values))
            (job_directory / JOB_FILE_NAME).write_bytes(job_bytes)
            exit_code = _run_launcher(job_directory, context)
            result_path = job_directory / RESULT_FILE_NAME
            if not result_path.exists():
                raise SdkUnavailableError(
                    f"The ranks exited with code {exit_code} and no result; the server's log has "
                    f"their messages. Check {Settings.get_variable_name('shard_command')}."
                )
            result: SimulatorResult | KetlabError = pickle.loads(result_path.read_bytes())
        if isinstance(result, KetlabError):
            raise result
        return result
