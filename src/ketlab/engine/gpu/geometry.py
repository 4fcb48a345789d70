"""The size of a tile on the GPU."""

from typing import NamedTuple

import numpy as np

from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.gpu.intrinsics import IS_SIMULATED
from ketlab.engine.options import AMPLITUDE_BYTES

# Every tile of the scheduler includes this many of the lowest block bits.
CONTIGUOUS_BLOCK_BITS = 2
_TILE_BYTES = 1 << 15  # several thread blocks fit in one multiprocessor's shared memory
_LINE_BYTES = 128  # of a cache line, and of one access to all the banks of shared memory
_SIMULATED_TILE_BITS = 6  # the simulator starts a Python thread for each GPU thread


class DeviceGeometry(NamedTuple):
    """Tiles of 2^tile_bits amplitudes, which consist of whole lines of 2^line_bits amplitudes."""

    dtype: type[np.float32] | type[np.float64]
    line_bits: int
    tile_bits: int

    @classmethod
    def from_precision(cls, precision: str) -> "DeviceGeometry":
        """Return the geometry for `precision`, "complex64" or "complex128"."""
        dtype = np.float32 if precision == "complex64" else np.float64
        if IS_SIMULATED:
            return cls(dtype, CONTIGUOUS_BLOCK_BITS, _SIMULATED_TILE_BITS)
        amplitude_bits = AMPLITUDE_BYTES[precision].bit_length()
        return cls(
            dtype,
            _LINE_BYTES.bit_length() - amplitude_bits,
            _TILE_BYTES.bit_length() - amplitude_bits,
        )

    def to_tile_geometry(self) -> TileGeometry:
        """Return the geometry for which the scheduler's passes fit these tiles."""
        lane_bits = self.line_bits - CONTIGUOUS_BLOCK_BITS
        return TileGeometry(self.dtype, lane_bits, self.tile_bits - lane_bits)

    def pad_bits(self, n_bits: int) -> int:
        """Return log2 of the amplitudes allocated for `n_bits` stored bits: at least one tile."""
        return max(n_bits, self.tile_bits)
