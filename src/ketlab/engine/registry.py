"""The table of simulation methods, and the values of `mode` and `backend` that derive from it.

This module holds only data, so that listing the tools imports no simulator.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from ketlab.engine.gpu.availability import has_gpu_engine
from ketlab.settings import Settings

StateKind: TypeAlias = Literal["pure", "dynamic", "noisy"]


class SimulationMethod(NamedTuple):
    """A subclass of Simulator, and the conditions under which it is a candidate."""

    class_path: str  # "module:Class", relative to ketlab.engine.methods
    # The values of options.mode that allow it, besides "auto". The first is its name.
    modes: tuple[str, ...]
    backends: tuple[str, ...]  # the values of options.backend that allow it
    state_kinds: tuple[StateKind, ...]  # the tasks for which it is a candidate without being named
    summary: str = ""  # for MODE_DESCRIPTION; needed only on the first method with its name
    has_slow_startup: bool = False
    is_fallback: bool = False  # planned only if no earlier method fits without truncation
    # If this returns False, the method is a candidate only under an explicit options.backend.
    # Its arguments are the settings and options.device.
    is_configured: Callable[[Settings, str], bool] = lambda settings, device: True
    devices: tuple[str, ...] = ("cpu",)  # the values of options.device that it supports

    @property
    def name(self) -> str:
        """The value of options.mode that selects this method for any state kind."""
        return self.modes[0]


def _can_run_natively(_: Settings, device: str) -> bool:
    return device == "cpu" or has_gpu_engine()


def _needs_pytorch(settings: Settings, device: str) -> bool:
    return not _can_run_natively(settings, device)


_ANY_DEVICE = ("cpu", "cuda")
_NATIVE = ("auto", "ketlab")
_PYTORCH = ("auto", "pytorch")
_NOISELESS: tuple[StateKind, ...] = ("pure", "dynamic")
_MIXED: tuple[StateKind, ...] = ("dynamic", "noisy")

# In planning order. Of two plans with equal cost, the earlier one is selected.
METHODS = (
    SimulationMethod(
        "statevector:StatevectorSimulator",
        modes=("statevector",),
        backends=_NATIVE,
        state_kinds=_NOISELESS,
        summary="noiseless",
        is_configured=_can_run_natively,
        devices=_ANY_DEVICE,
    ),
    SimulationMethod(
        "density_matrix.simulator:DensityMatrixSimulator",
        modes=("density_matrix",),
        backends=_NATIVE,
        state_kinds=_MIXED,
        summary="exact noise",
        is_configured=_can_run_natively,
        devices=_ANY_DEVICE,
    ),
    SimulationMethod(
        "stabilizer.simulator:StabilizerSimulator",
        modes=("stabilizer",),
        backends=_NATIVE,
        state_kinds=("pure", *_MIXED),
        summary="Clifford gates",
    ),
    SimulationMethod(
        "trajectories.simulator:TrajectorySimulator",
        modes=("trajectories", "statevector"),
        backends=_NATIVE,
        state_kinds=_MIXED,
        summary="sampled noise",
    ),
    SimulationMethod(
        "light_cone:LightConeSimulator",
        modes=("density_matrix",),
        backends=_NATIVE,
        state_kinds=("noisy",),
        is_fallback=True,  # it plans most gates many times
    ),
    SimulationMethod(
        "torch_statevector:TorchStatevectorSimulator",
        modes=("statevector",),
        backends=_PYTORCH,
        state_kinds=_NOISELESS,
        is_configured=_needs_pytorch,
        devices=_ANY_DEVICE,
    ),
    SimulationMethod(
        "torch_density_matrix:TorchDensityMatrixSimulator",
        modes=("density_matrix",),
        backends=_PYTORCH,
        state_kinds=_MIXED,
        is_configured=_needs_pytorch,
        devices=_ANY_DEVICE,
    ),
    SimulationMethod(
        "tensor_network:TensorNetworkSimulator",
        modes=("tensor_network",),
        backends=_PYTORCH,
        state_kinds=(),
        summary="wide, shallow",
        devices=_ANY_DEVICE,
    ),
    SimulationMethod(
        "mps.simulator:MpsSimulator",
        modes=("mps",),
        backends=_PYTORCH,
        state_kinds=_NOISELESS,
        summary="low entanglement",
        has_slow_startup=True,
        devices=_ANY_DEVICE,
    ),
    SimulationMethod(
        "sharded.simulator:ShardedSimulator",
        modes=("statevector",),
        backends=("auto", "sharded"),
        state_kinds=_NOISELESS,
        is_fallback=True,  # ranks add memory, not speed
        is_configured=lambda settings, device: (
            device == "cpu" and settings.shard_command is not None
        ),
        devices=_ANY_DEVICE,
    ),
)

MODES = ("auto", *dict.fromkeys(mode for method in METHODS for mode in method.modes))
BACKENDS = tuple(dict.fromkeys(backend for method in METHODS for backend in method.backends))


def _describe_modes() -> str:
    summaries = (f"{method.name} ({method.summary})" for method in METHODS if method.summary)
    return f"auto selects the fastest method that fits. Or: {', '.join(summaries)}."


def _describe_backend(backend: str) -> str:
    names = dict.fromkeys(method.name for method in METHODS if backend in method.backends)
    return f"{backend} runs {', '.join(names)}."


MODE_DESCRIPTION = _describe_modes()
BACKEND_DESCRIPTION = " ".join(_describe_backend(name) for name in BACKENDS if name != "auto")
