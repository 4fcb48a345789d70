"""The measured speeds from which each simulation method predicts its duration.

They rank the methods, and are accurate to a factor of about three. A sweep is one full pass over
a dense state.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ketlab.engine.options import AMPLITUDE_BYTES
from ketlab.engine.output_kinds import OutputRequest
from ketlab.runtime.context import ExecutionContext

# The dense kernels, on one core.
_SWEEP_BYTES_PER_SECOND = 1.2e11
_ALLOCATION_BYTES_PER_SECOND = 3e9  # first access to pages from the operating system
_PHASES_PER_SWEEP = 8
_READOUT_SWEEP_COUNT = 16
AMPLITUDE_UPDATES_PER_SECOND = 1e10  # a coarser rate, for any precision

# The GPU engine on an H100, estimated from the instruction counts of its kernels.
_GPU_SWEEP_BYTES_PER_SECOND = 2e13

# Trajectories, in addition to the sweeps of their rotations.
STAGE_OVERHEAD_SWEEPS = 10  # to copy a state and read it
SECONDS_PER_STAGE = 4e-4
SECONDS_PER_BATCH = 2e-4
SECONDS_PER_ITEM = 1.5e-7

# PyTorch, by device. The rates are the bytes of state that one gate is applied to per second.
WORKER_STARTUP_SECONDS = 3.0  # to start a worker and import torch
GATE_BYTES_PER_SECOND = {"cpu": 3e9, "cuda": 1e11}  # by FlagQuantum's executors
BLOCK_BYTES_PER_SECOND = {"cpu": 3e9, "cuda": 3e12}  # by the block executor, evolve_zero_state
READOUT_BYTES_PER_SECOND = 6e8  # to copy a state to the host and read it

# Matrix product states.
SVD_SECONDS = {"cpu": (3e-4, 2.5e-8), "cuda": (2.5e-3, 5e-9)}  # (fixed, per bond³)
MPS_READOUT_SECONDS = 1e-9  # at each site: per bond² of a shot, and per bond³ of a sweep

# Planning a method: (fixed, per op).
_PLANNING_SECONDS = (0.01, 2e-5)
_SLOW_STARTUP_PLANNING_SECONDS = (WORKER_STARTUP_SECONDS, 5e-4)


def predict_planning_seconds(op_count: int, *, has_slow_startup: bool) -> float:
    """Return the predicted duration of planning and starting a method for `op_count` ops."""
    fixed_seconds, seconds_per_op = (
        _SLOW_STARTUP_PLANNING_SECONDS if has_slow_startup else _PLANNING_SECONDS
    )
    return fixed_seconds + seconds_per_op * op_count


def sweep_seconds(
    sweep_count: float, n_bits: int, precision: str, context: ExecutionContext
) -> float:
    """Return the predicted duration of `sweep_count` sweeps of 2^`n_bits` amplitudes."""
    state_bytes = AMPLITUDE_BYTES[precision] << n_bits
    thread_count = min(context.settings.thread_count, 1 + (state_bytes >> 20))
    return sweep_count * state_bytes / _SWEEP_BYTES_PER_SECOND / thread_count


def predict_run_seconds(
    sweep_count: float, n_bits: int, precision: str, context: ExecutionContext
) -> float:
    """Return the predicted duration of allocating one state and sweeping it."""
    allocation_seconds = (AMPLITUDE_BYTES[precision] << n_bits) / _ALLOCATION_BYTES_PER_SECOND
    return allocation_seconds + sweep_seconds(sweep_count, n_bits, precision, context)


def predict_gpu_seconds(sweep_count: float, n_bits: int, precision: str) -> float:
    """Return the predicted duration of `sweep_count` sweeps of 2^`n_bits` amplitudes on a GPU."""
    return sweep_count * (AMPLITUDE_BYTES[precision] << n_bits) / _GPU_SWEEP_BYTES_PER_SECOND


def count_rotation_sweeps(x_masks: list[int]) -> float:
    """Return the approximate sweep count of the rotations. An x mask of 0 is a phase."""
    phase_count = x_masks.count(0)
    return len(x_masks) - phase_count + phase_count / _PHASES_PER_SWEEP


def count_scheduled_sweeps(
    rotation_sweeps: float, phase_count: float, outputs: Sequence[OutputRequest] = ()
) -> float:
    """Return the sweep count of the rotations, the phases and the readout of `outputs`."""
    term_count = sum(len(output.paulis) for output in outputs)
    return rotation_sweeps + phase_count / _PHASES_PER_SWEEP + term_count + _READOUT_SWEEP_COUNT


def count_unscheduled_sweeps(x_masks: list[int], outputs: Sequence[OutputRequest]) -> float:
    """Return the sweep count of the rotations with `x_masks` and the readout of `outputs`."""
    return count_scheduled_sweeps(count_rotation_sweeps(x_masks), 0, outputs)


class StabilizerCost(NamedTuple):
    """The size of a stim circuit, and the durations that follow from it."""

    site_count: int  # n, for a tableau of 2n × 2n bits
    instruction_count: int
    collapse_count: int  # measurements and resets
    noise_count: int
    term_count: int

    def _predict_tableau_seconds(self) -> float:
        n = self.site_count
        seconds = 1e-3 + self.instruction_count * (1e-7 + 2e-10 * n)
        seconds += n * n * (3e-10 * self.collapse_count + 2e-11 * n)
        return seconds + self.term_count * (2e-5 + 1e-10 * n * n)

    def predict_setup_seconds(self) -> float:
        """Return the duration of an unbranched run without its shots."""
        error_model_seconds = 1e-7 * self.term_count * self.noise_count
        return self._predict_tableau_seconds() + 3e-6 * self.instruction_count + error_model_seconds

    def predict_sampling_seconds(self, shot_count: int) -> float:
        """Return the duration of `shot_count` shots of an unbranched run."""
        record_seconds = 3e-9 * (self.site_count + self.collapse_count)
        return shot_count * (record_seconds + 2e-10 * self.instruction_count)

    def predict_branching_seconds(self, shot_count: int, leaf_count: int) -> float:
        """Return the duration of `shot_count` shots that end in `leaf_count` distinct tableaus."""
        n = self.site_count
        leaf_seconds = self._predict_tableau_seconds() / 2 + 1e-5 * self.collapse_count
        return leaf_count * leaf_seconds + 1e-11 * shot_count * n * n
