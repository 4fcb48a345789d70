"""Run jobs and apply matrices with PyTorch, on the CPU or a GPU."""

import copy
import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

from ketlab.circuit.model import Op
from ketlab.errors import KetlabError, LimitExceededError, SdkUnavailableError
from ketlab.interop.flagquantum_ir import translate_sdk_errors
from ketlab.interop.flagquantum_simulators import ComplexArray, to_numpy
from ketlab.runtime.context import format_bytes

T = TypeVar("T")
_MAX_ROW_BITS = 20  # of the multiplied matrices; cuBLAS takes their sizes as 32-bit integers


def prepare_device(thread_count: int, device: str) -> None:
    """Set PyTorch's thread count, and raise SdkUnavailableError if `device` is unavailable."""
    with translate_sdk_errors():
        import torch

        torch.set_num_threads(thread_count)
        if device == "cuda" and not torch.cuda.is_available():
            cause = "PyTorch finds no GPU" if torch.version.cuda else "PyTorch is built for the CPU"
            raise SdkUnavailableError(
                f"This server cannot use device 'cuda': {cause}. Omit options.device."
            )


def run_on_device(job: Callable[[], T], thread_count: int, device: str) -> T:
    """Run `job`, then release cached GPU memory, which an idle worker would otherwise retain."""
    prepare_device(thread_count, device)
    try:
        return job()
    except KetlabError as error:
        detached_error = copy.copy(error)  # without the traceback, which references the tensors
    finally:
        if device == "cuda":
            import torch

            gc.collect()
            with translate_sdk_errors():
                torch.cuda.empty_cache()
    raise detached_error


def evolve_zero_state(
    blocks: Sequence[Op], n_bits: int, precision: str, device: str
) -> tuple[ComplexArray, list[int]]:
    """Apply the matrix ops `blocks` to |0...0⟩. Return the amplitudes and the wire of each bit.

    FlagQuantum's own loops are unsuitable: its GPU kernels index a state with 32-bit integers, and
    it builds each operator on a density matrix one entry at a time.
    """
    with translate_sdk_errors():
        import torch

        dtype = getattr(torch, precision)
        if device == "cuda":
            required_bytes = (2 * dtype.itemsize) << n_bits
            free_bytes, _ = torch.cuda.mem_get_info()
            if required_bytes > free_bytes:
                raise LimitExceededError(
                    f"The run needs {format_bytes(required_bytes)} on the GPU, which has "
                    f"{format_bytes(free_bytes)} free. Use fewer wires."
                )
        state = torch.zeros((2,) * n_bits, dtype=dtype, device=device)
        state[(0,) * n_bits] = 1
        permuted = torch.empty_like(state)
        wire_order = list(range(n_bits))
        for block in blocks:  # its wires move to just after the batch axes, and stay there
            other_wires = [wire for wire in wire_order if wire not in block.wires]
            batch_bits = max(len(other_wires) - _MAX_ROW_BITS, 0)
            new_order = [*other_wires[:batch_bits], *block.wires, *other_wires[batch_bits:]]
            permuted.copy_(state.permute([wire_order.index(wire) for wire in new_order]))
            wire_order = new_order
            shape = (1 << batch_bits, 1 << len(block.wires), -1)
            matrix = torch.tensor(block.matrix, dtype=dtype, device=device)
            torch.bmm(matrix.expand(shape[0], -1, -1), permuted.view(shape), out=state.view(shape))
        del permuted
        return to_numpy(state.view(1, -1)), wire_order
