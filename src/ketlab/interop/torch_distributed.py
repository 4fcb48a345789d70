"""FlagQuantum's torch.distributed executor, and the collective operations between its ranks."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ketlab.circuit.model import Op
from ketlab.errors import LimitExceededError
from ketlab.interop.flagquantum_ir import to_flagquantum_ir, translate_sdk_errors
from ketlab.interop.flagquantum_simulators import ComplexArray, to_numpy
from ketlab.interop.torch_executor import prepare_device

T = TypeVar("T")
# FlagQuantum processes a shard in chunks, and its index arrays take about twelve times a chunk.
_CHUNK_BYTES = {"cpu": 8 << 20, "cuda": 128 << 20}
_MAX_TRITON_AMPLITUDES = 1 << 31  # FlagQuantum's kernels accept more, but their indices overflow
_HEARTBEAT_SECONDS = 0.5


def _monitor_store_connection(store: Any, finished: threading.Event) -> None:
    """Exit the process if the rendezvous store becomes unreachable before `finished` is set.

    The store is on node 0, so ranks on every host detect that node stopping. Otherwise a rank would
    compute until its next message to another rank.
    """
    with suppress(RuntimeError):
        while not finished.wait(_HEARTBEAT_SECONDS):
            store.check(["heartbeat"])
    if not finished.is_set():
        os._exit(1)


class RankGroup:
    """The process group that torchrun started. Ketlab's own messages always use gloo."""

    def __enter__(self) -> "RankGroup":
        dist.init_process_group("gloo")
        self.rank: int = dist.get_rank()
        self.rank_count: int = dist.get_world_size()
        self.thread_count: int = torch.get_num_threads()
        self._device = "cpu"
        self._nccl_group = None
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self._finished = threading.Event()
        self._heartbeat = threading.Thread(
            target=_monitor_store_connection, args=(store, self._finished)
        )
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._heartbeat.join()
        dist.destroy_process_group()

    def use_device(self, device: str) -> None:
        """Select "cpu" or "cuda". With "cuda", each rank uses the GPU of its LOCAL_RANK."""
        prepare_device(self.thread_count, device)
        if device == "cuda":
            self._device = f"cuda:{os.environ['LOCAL_RANK']}"
            torch.cuda.set_device(self._device)
            self._nccl_group = dist.new_group(backend="nccl")

    def simulate_shard(self, ops: Sequence[Op], n_wires: int, precision: str) -> ComplexArray:
        """Run `ops`, and return the amplitudes whose index modulo `rank_count` is this rank."""
        uses_triton = self._device != "cpu" and precision == "complex64"
        if uses_triton and (1 << n_wires) > self.rank_count * _MAX_TRITON_AMPLITUDES:
            raise LimitExceededError(
                "A complex64 shard on a GPU holds at most 2^31 amplitudes, got "
                f"2^{n_wires} over {self.rank_count} ranks. Use fewer wires."
            )
        with translate_sdk_errors():
            from flagquantum.runtime.executors import statevector as sharded_executor

            result = sharded_executor.execute_torch_distributed_statevector(
                to_flagquantum_ir(ops, n_wires, precision),
                device=self._device,
                dtype=getattr(torch, precision),
                process_group=self._nccl_group,
                exchange_buffer_bytes=_CHUNK_BYTES[self._device.partition(":")[0]],
                compact_index_threshold=0,  # an index for each amplitude would double the memory
            )
        assert result.logical_to_physical_qubits == tuple(range(n_wires))
        return to_numpy(result.shard_state.amplitudes)

    def broadcast_value(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        buffer = [value]
        dist.broadcast_object_list(buffer)
        return buffer[0]

    def gather_values(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.rank_count
        dist.all_gather_object(values, value)
        return values

    def sum_arrays(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        """Sum `array` over the ranks in place, and return it."""
        dist.all_reduce(torch.from_numpy(array))
        return array

    def exchange_arrays(self, array: NDArray[Any], partner_rank: int) -> NDArray[Any]:
        """Send `array` to `partner_rank`, and return that rank's array of the same shape."""
        received = np.empty_like(array)
        send_request = dist.isend(torch.from_numpy(array.view(np.uint8)), partner_rank)
        dist.recv(torch.from_numpy(received.view(np.uint8)), partner_rank)
        send_request.wait()
        return received
