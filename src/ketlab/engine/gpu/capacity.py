"""The largest state that a device holds. The GPU engine is loaded only for device "cuda"."""

from ketlab.engine.dense.lowering import StateTooLargeError
from ketlab.engine.gpu.availability import has_gpu_engine
from ketlab.errors import SdkUnavailableError
from ketlab.runtime.context import ExecutionContext, format_bytes


def get_max_state_bytes(device: str, context: ExecutionContext) -> float:
    """Return the size of the largest state on `device`, "cpu" or "cuda". Raise if it is absent."""
    if device == "cpu":
        return context.settings.max_memory_bytes
    if not has_gpu_engine():
        raise SdkUnavailableError(
            "This server cannot use device 'cuda': it requires an NVIDIA GPU and the extra "
            "ketlab[gpu]. Omit device."
        )
    from ketlab.engine.gpu.device import get_capacity_bytes

    return get_capacity_bytes()


def check_state_fits(state_bytes: int, label: str, device: str, context: ExecutionContext) -> None:
    """Raise StateTooLargeError if `device` is a GPU that cannot hold `state_bytes` for `label`."""
    if device == "cuda" and state_bytes > (max_bytes := get_max_state_bytes(device, context)):
        raise StateTooLargeError(
            f"{label} needs {format_bytes(state_bytes)} on the GPU, which holds at most "
            f"{format_bytes(int(max_bytes))}.",
            "Use fewer wires.",
        )
