"""One scheduled stage: sample its errors, run it on a batch of states, and measure them."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.conditions import ALWAYS, Condition
from ketlab.engine.dense.kernels.table_format import OVERLAP
from ketlab.engine.dense.lowering import FLIPPED_BIT
from ketlab.engine.dense.program import KernelProgram, TileGeometry
from ketlab.engine.dense.scheduling import ScheduledCircuit, build_pauli_program
from ketlab.engine.methods.trajectories.lowering import (
    COLLAPSE_ITEM,
    NORMALIZATION_ITEM,
    Stage,
    StagedProgram,
)
from ketlab.jit.decorators import DoubleArray, IntArray, RealArray
from ketlab.runtime.context import ExecutionContext

# An error event is (location index << _GENERATOR_BITS) | the mask of the generators in its product.
_GENERATOR_BITS = 16
_MAX_POISSON_PROBABILITY = 0.5  # more probable errors are sampled one location at a time


class ShotBranches(NamedTuple):
    """Branches: groups of shots with identical histories. Each array has a row per branch."""

    shot_counts: IntArray
    state_indices: IntArray  # the branch's row in the batch of states
    pauli_frames: IntArray  # the x and z masks of the Pauli error not applied to the stored state
    classical_bits: NDArray[np.uint8]
    scale_factors: DoubleArray  # for the next stage's COLLAPSE_ITEM and NORMALIZATION_ITEM
    error_events: IntArray  # in the next stage, padded with zeros

    @classmethod
    def create_root(cls, shot_count: int, classical_bit_count: int) -> "ShotBranches":
        """Return one branch with all the shots and an empty history."""
        return cls(
            shot_counts=np.array([shot_count]),
            state_indices=np.zeros(1, np.int64),
            pauli_frames=np.zeros((1, 2), np.int64),
            classical_bits=np.zeros((1, classical_bit_count), np.uint8),
            scale_factors=np.ones((1, 2)),
            error_events=np.zeros((1, 0), np.int64),
        )

    def select_rows(self, rows: IntArray | slice) -> "ShotBranches":
        """Return the branches at `rows`, which may repeat."""
        arrays: list[Any] = [array[rows] for array in self]
        return ShotBranches(*arrays)


class StageProgram:
    """The kernel program of one Stage, with the tables for sampling its errors."""

    def __init__(
        self,
        program: StagedProgram,
        stage: Stage,
        geometry: TileGeometry,
        input_bit_count: int,
        column_by_bit: Mapping[int, int],
    ) -> None:
        """Schedule `stage` for states of 2^`input_bit_count` amplitudes.

        `column_by_bit` gives each classical bit's column in `ShotBranches.classical_bits`.
        """
        self._stage = stage
        self._column_by_bit = column_by_bit
        self.geometry = geometry
        self.has_jumps = stage.expected_jumps > 0

        items = slice(stage.start, stage.end)
        self._x_masks = np.array(program.x_masks[items], np.int64)
        self._z_masks = np.array(program.z_masks[items], np.int64)
        self._weights = np.array(program.weights[items])
        self._is_scaling = np.array(
            [index in program.scaling_indices for index in range(stage.start, stage.end)]
        )
        scheduled_circuit = ScheduledCircuit(
            geometry, self._x_masks, self._z_masks, None, self._is_scaling, input_bit_count
        )
        self._kernel_program = scheduled_circuit.forward
        self.n_bits = scheduled_circuit.n_bits

        locations = stage.error_locations
        self._frequent_errors: list[tuple[int, float]] = []
        poisson_rates = [0.0]
        for index, location in enumerate(locations):
            if location.probability > _MAX_POISSON_PROBABILITY:
                self._frequent_errors.append((index, location.probability))
                poisson_rates.append(0.0)
            else:
                poisson_rates.append(-math.log1p(-location.probability))
        self._cumulative_rates = np.cumsum(poisson_rates)
        self._item_indices = np.array([location.item_index for location in locations], np.int64)
        self._is_jump = np.array([location.is_jump for location in locations])
        generator_lists = [location.generators for location in locations]
        self._product_counts = np.array([1 << len(masks) for masks in generator_lists], np.int64)
        max_length = max(map(len, generator_lists), default=0)
        self._generators = np.array(
            [masks + [(0, 0)] * (max_length - len(masks)) for masks in generator_lists], np.int64
        )
        self._conditional_locations = [
            (index, location.condition)
            for index, location in enumerate(locations)
            if location.condition != ALWAYS
        ]

    def _evaluate_condition(
        self, condition: Condition, classical_bits: NDArray[np.uint8]
    ) -> NDArray[np.bool_]:
        is_true = np.zeros(len(classical_bits), np.bool_)
        for clause in condition:
            columns = [self._column_by_bit[bit] for bit, _ in clause]
            is_true |= (classical_bits[:, columns] == [value for _, value in clause]).all(axis=1)
        return is_true

    def _sample_errors(
        self, shot_count: int, rng: np.random.Generator
    ) -> tuple[IntArray, IntArray]:
        """Return the indices of the shots that have errors, and a row of error events for each."""
        location_count = len(self._item_indices)
        # The rare errors of all the shots form one Poisson process.
        total_rate = self._cumulative_rates[-1]
        event_count = rng.poisson(shot_count * total_rate)
        arrivals = rng.random(event_count) * total_rate
        locations = np.searchsorted(self._cumulative_rates, arrivals, side="right") - 1
        shots = rng.integers(shot_count, size=event_count)
        keys = [shots * location_count + locations.clip(0, location_count - 1)]
        for location, probability in self._frequent_errors:
            shots = np.flatnonzero(rng.random(shot_count) < probability)
            keys.append(shots * location_count + location)
        shots, locations = np.divmod(np.unique(np.concatenate(keys)), location_count)
        error_shots, row_starts, rows = np.unique(shots, return_index=True, return_inverse=True)
        columns = np.arange(len(shots)) - row_starts[rows]
        generator_masks = rng.integers(1, self._product_counts[locations])
        error_events = np.zeros((len(error_shots), columns.max(initial=-1) + 1), np.int64)
        error_events[rows, columns] = (locations << _GENERATOR_BITS) | generator_masks
        return error_shots, error_events

    def sample_error_events(self, shot_count: int, rng: np.random.Generator) -> IntArray:
        """Return a zero-padded row of error events for every shot."""
        error_shots, sampled_events = self._sample_errors(shot_count, rng)
        error_events = np.zeros((shot_count, sampled_events.shape[1]), np.int64)
        error_events[error_shots] = sampled_events
        return error_events

    def split_by_errors(self, branches: ShotBranches, rng: np.random.Generator) -> ShotBranches:
        """Split `branches` by their errors in this stage, in descending order of shot count."""
        shot_counts = branches.shot_counts
        branch_count = len(shot_counts)
        parents = np.arange(branch_count)
        error_events = np.zeros((branch_count, 0), np.int64)
        if self.has_jumps:  # any shot may be rejected and resampled, so each is its own branch
            parents = np.repeat(parents, shot_counts)
            shot_counts = np.ones_like(parents)
            error_events = error_events[parents]
        elif self._stage.error_locations:
            error_shots, sampled_events = self._sample_errors(int(shot_counts.sum()), rng)
            error_parents = np.searchsorted(np.cumsum(shot_counts), error_shots, side="right")
            groups, group_sizes = np.unique(
                np.column_stack((error_parents, sampled_events)), axis=0, return_counts=True
            )
            error_free_counts = shot_counts - np.bincount(error_parents, minlength=branch_count)
            error_events = np.pad(groups[:, 1:], ((branch_count, 0), (0, 0)))
            parents = np.append(parents, groups[:, 0])
            shot_counts = np.append(error_free_counts, group_sizes)
        order = np.lexsort((parents, -shot_counts))[: np.count_nonzero(shot_counts)]
        children = branches.select_rows(parents[order])
        return children._replace(shot_counts=shot_counts[order], error_events=error_events[order])

    def _apply_errors(self, branches: ShotBranches, item_values: DoubleArray) -> IntArray:
        """Return each branch's Pauli frame before each item, and after the last.

        A jump also changes its damping item in `item_values` to a projection onto |1⟩.
        """
        rows, columns = np.nonzero(branches.error_events)
        events = branches.error_events[rows, columns]
        locations, generator_masks = np.divmod(events, 1 << _GENERATOR_BITS)
        for location, condition in self._conditional_locations:
            is_active = self._evaluate_condition(condition, branches.classical_bits)[rows]
            generator_masks[(locations == location) & ~is_active] = 0
        is_factor = (generator_masks[:, None] >> np.arange(self._generators.shape[1])) & 1
        errors = np.bitwise_xor.reduce(self._generators[locations] * is_factor[:, :, None], axis=1)
        frame_changes = np.zeros((len(item_values), len(self._x_masks) + 1, 2), np.int64)
        frame_changes[:, 0] = branches.pauli_frames
        np.bitwise_xor.at(frame_changes, (rows, self._item_indices[locations]), errors)
        has_jumped = self._is_jump[locations] & (generator_masks != 0)
        damping_items = self._item_indices[locations[has_jumped]] - 1
        projections = np.copysign(0.0, -self._weights[damping_items])
        item_values[rows[has_jumped], damping_items] = projections
        return np.bitwise_xor.accumulate(frame_changes, axis=1)

    @cached_property
    def _overlap_program(self) -> KernelProgram:
        """Computes ⟨ψ|ψ⟩, and ⟨ψ|Z|ψ⟩ for the measurement that ends the stage."""
        measurement = self._stage.measurement
        z_mask = (measurement.z_mask & ~FLIPPED_BIT) if measurement else 0
        x_masks = np.zeros(2, np.int64)
        z_masks = np.array([0, z_mask])
        return build_pauli_program(self.geometry, self.n_bits, x_masks, z_masks, OVERLAP)

    def run_batch(
        self, states: RealArray, branches: ShotBranches, context: ExecutionContext
    ) -> tuple[IntArray, DoubleArray]:
        """Evolve `states` in place. Return each branch's Pauli frame, and its ⟨ψ|ψ⟩ and ⟨ψ|Z|ψ⟩."""
        item_values = np.tile(self._weights, (len(states), 1))
        item_values[:, [COLLAPSE_ITEM, NORMALIZATION_ITEM]] *= branches.scale_factors
        for items, condition in self._stage.conditional_items:
            is_active = self._evaluate_condition(condition, branches.classical_bits)
            # The identity is 1 for a scaling and 0 for a rotation.
            item_values[~is_active, items] = self._is_scaling[items]
        if branches.error_events.size:
            frames = self._apply_errors(branches, item_values)
        else:
            frames = branches.pauli_frames[:, None]
        if frames.any():
            frame_x = frames[:, : len(self._x_masks), 0]
            frame_z = frames[:, : len(self._x_masks), 1]
            anticommutes = (
                np.bitwise_count((self._z_masks & frame_x) ^ (self._x_masks & frame_z)) & 1
            )
            np.negative(item_values, out=item_values, where=anticommutes.view(np.bool_))
        self._kernel_program.run_batch(states, item_values, context)
        final_frames = frames[:, -1].copy()
        if self._stage.measurement or self.has_jumps:
            overlaps = self._overlap_program.run_batch(states, item_values[:, :0], context)
            return final_frames, overlaps
        return final_frames, np.ones((len(states), 2))

    def split_by_outcome(
        self, branches: ShotBranches, overlaps: DoubleArray, rng: np.random.Generator
    ) -> ShotBranches:
        """Split `branches` by the outcome of the stage's measurement, and by its readout error."""
        squared_norms = overlaps[:, 0]
        scale_factors = np.column_stack((np.ones(len(overlaps)), squared_norms**-0.5))
        if self._stage.measurement is None:
            return branches._replace(scale_factors=scale_factors)
        z_mask, op = self._stage.measurement
        is_flipped = np.bitwise_count((branches.pauli_frames[:, 0] | FLIPPED_BIT) & z_mask) & 1
        odd_probability = (0.5 - 0.5 * overlaps[:, 1] / squared_norms).clip(0, 1)
        is_active = self._evaluate_condition(op.condition, branches.classical_bits)
        one_probability = np.where(is_flipped, 1 - odd_probability, odd_probability) * is_active
        probabilities = np.column_stack((1 - one_probability, one_probability))
        outcome_counts = rng.multinomial(branches.shot_counts, probabilities)
        readout_errors = np.outer(is_active, np.array(op.params, float))
        error_counts = rng.binomial(outcome_counts, readout_errors)
        shot_counts = np.stack((outcome_counts - error_counts, error_counts), axis=2)
        parents, outcomes, readout_flips = np.nonzero(shot_counts)

        children = branches.select_rows(parents)
        is_active = is_active[parents]
        scale_factors = scale_factors[parents]
        scale_factors[is_active, COLLAPSE_ITEM] = np.copysign(0.0, 0.5 - outcomes[is_active])
        scale_factors[:, NORMALIZATION_ITEM] /= np.sqrt(probabilities[parents, outcomes])
        classical_bits = children.classical_bits
        classical_bits[is_active, self._column_by_bit[~op.wires[0]]] = outcomes[is_active]
        if op.bit is not None:
            reported_outcomes = outcomes ^ readout_flips
            classical_bits[is_active, self._column_by_bit[op.bit]] = reported_outcomes[is_active]
        return children._replace(
            shot_counts=shot_counts[parents, outcomes, readout_flips], scale_factors=scale_factors
        )
