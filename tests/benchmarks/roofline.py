"""Kernel throughput compared with one core's peak arithmetic rate and memory bandwidth."""

import timeit

import numba
import numpy as np

from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import ScheduledCircuit
from ketlab.jit.decorators import MAX_CROSS_BLOCK_SLOTS, VECTOR_BYTES
from ketlab.jit.simd import LoopVariable, emit_loop, trace_intrinsic
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import load_settings

_CHAIN_COUNT = 12  # independent dependency chains, to hide instruction latency
# Per amplitude: a phase takes four multiply-adds, and each rotation takes two.
_ROW_FLOPS = 8 + 4 * MAX_CROSS_BLOCK_SLOTS


@trace_intrinsic
def _emit_multiply_adds(data, iteration_count):
    factor = data.load_vector(0)
    chains = [LoopVariable(data.load_vector(k)) for k in range(_CHAIN_COUNT)]
    with emit_loop(iteration_count):
        for chain in chains:
            chain.store_value(chain.load_value() * factor + factor)
    for k, chain in enumerate(chains, 1):
        data.store_vector(k * data.lane_count, chain.load_value())


@numba.njit
def _run_multiply_adds(data, iteration_count):
    _emit_multiply_adds((data, iteration_count))


def _measure_best_seconds(function):
    return min(timeit.repeat(function, number=1, repeat=5))


def _time_pass(n_wires, row_count, rng):
    """Return the seconds per amplitude of one pass of full rows over the state's top bits."""
    settings = load_settings().model_copy(update={"thread_count": 1})
    context = ExecutionContext.create_standalone(settings)
    x_masks, z_masks = [], []
    for row in range(row_count):
        bits = [
            1 << (n_wires - 1 - (row * MAX_CROSS_BLOCK_SLOTS + k) % 6)
            for k in range(MAX_CROSS_BLOCK_SLOTS)
        ]
        x_masks += [0] * MAX_CROSS_BLOCK_SLOTS + bits
        z_masks += bits * 2
    geometry = TileGeometry.from_precision("complex64")
    program = ScheduledCircuit(
        geometry, np.array(x_masks), np.array(z_masks), None, None, n_wires
    ).forward
    assert [len(table) for table in program.records[:2]] == [1, row_count]
    state, angles = geometry.allocate_state(n_wires), rng.uniform(0.1, 3, len(x_masks))
    state[:] = 2 ** (-n_wires / 2)
    return (
        _measure_best_seconds(lambda: program.run_passes(state, state, angles, context))
        / 2**n_wires
    )


async def benchmark_roofline(args, rng):
    """One core's kernels against bare multiply-adds and an in-place stream."""
    stream, iteration_count = np.ones(1 << 26, np.float32), 1 << 22
    peak_flops = (
        2
        * _CHAIN_COUNT
        * iteration_count
        * (VECTOR_BYTES // 4)
        / _measure_best_seconds(lambda: _run_multiply_adds(stream, iteration_count))
    )
    bandwidth = 2 * stream.nbytes / _measure_best_seconds(lambda: np.negative(stream, out=stream))
    print("\n## One core's limits\n\n| Kernel | Reached | Limit | Share |\n|---|--:|--:|--:|")
    for name, measured, limit in (
        ("A pass of 12 rows, GFLOP/s", 12 * _ROW_FLOPS / _time_pass(26, 12, rng), peak_flops),
        ("A pass of 2 rows, GB/s", 16 / _time_pass(26, 2, rng), bandwidth),
    ):
        print(f"| {name} | {measured / 1e9:.0f} | {limit / 1e9:.0f} | {measured / limit:.0%} |")
