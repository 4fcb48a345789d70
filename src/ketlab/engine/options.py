"""The options of a simulation."""

from typing import NamedTuple

from ketlab.engine.noise.models import NoiseModel

DEFAULT_SHOTS = 1024
EXACT_DISCARDED_WEIGHT = 1e-10  # weight that an MPS may discard and still count as exact
AMPLITUDE_BYTES = {"complex64": 8, "complex128": 16}
PRECISIONS = tuple(AMPLITUDE_BYTES)
MAX_ENTROPY_BITS = 12
TOP_OUTCOME_COUNT = 32  # outcomes retained from a distribution that is too large to list


class SimulationOptions(NamedTuple):
    """The `options` argument of a simulation, with its noise model."""

    mode: str = "auto"
    backend: str = "auto"
    device: str = "cpu"
    target: str = "auto"
    precision: str | None = None
    shots: int | None = None
    seed: int | None = None
    batch_size: int = 1
    memory_limit_bytes: int | None = None
    require_gradients: bool = False
    allow_approximate: bool = False
    allow_backend_fallback: bool = False
    noise: NoiseModel | None = None
