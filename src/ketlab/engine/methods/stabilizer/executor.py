"""Execute stim instructions: by stim's sampler, on one tableau, or on branching tableaus.

Long runs happen in a worker process, so every argument of the public functions is picklable.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import stim

from ketlab.circuit.conditions import ALWAYS, Condition
from ketlab.circuit.model import Op
from ketlab.circuit.pauli import Pauli
from ketlab.engine.methods.shot_rounds import ShotGroup, run_rounds
from ketlab.engine.methods.stabilizer.state import TableauState, draw_seed, format_pauli_product
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.outputs import ShotAccumulator, compute_outputs
from ketlab.engine.passes.to_stim import build_stim_circuit, format_instruction
from ketlab.engine.results import Weights
from ketlab.engine.simulator import SimulatorResult
from ketlab.errors import DeadlineExceededError
from ketlab.settings import Settings

_MAX_RECORD_BYTES = 1 << 24  # of the measurement records of one batch of shots


class ShotSchedule(NamedTuple):
    """The rounds and the deadline. `stop_time` is a time.monotonic(), shared by all processes."""

    round_sizes: Sequence[int]
    settings: Settings
    stop_time: float

    def check_deadline(self, completed_shots: int) -> None:
        """Raise DeadlineExceededError after `stop_time`, except in the first round."""
        # That round may use the grace period, because starting a worker can take all the time.
        if completed_shots and time.monotonic() > self.stop_time:
            raise DeadlineExceededError("The deadline passed.")


def _create_tableau_simulator(site_count: int, seed: int) -> Any:
    simulator = stim.TableauSimulator(seed=seed)
    simulator.set_num_qubits(site_count)
    return simulator


def _run_sampler(
    instructions: Sequence[Op],
    site_by_wire: Mapping[int, int],
    output: OutputRequest,
    rng: np.random.Generator,
    schedule: ShotSchedule,
) -> SimulatorResult:
    """Sample shots in bulk. Every conditional op must be stim feedback: a Pauli on one bit."""
    lines = []
    measurement_count = 0
    record_index_by_wire: dict[int, int] = {}  # for each output wire, and each bit b as ~b
    final_measurements = [
        Op("M", (site_by_wire[wire],), bit=~wire) for wire in output.wires if wire in site_by_wire
    ]
    for instruction in (*instructions, *final_measurements):
        if instruction.condition == ALWAYS:
            lines.append(format_instruction(instruction))
        else:
            (clause,) = instruction.condition
            ((bit, value),) = clause
            lookback = record_index_by_wire[~bit] - measurement_count
            lines.append(f"C{instruction.name} rec[{lookback}] {instruction.wires[0]}")
            if not value:  # a second, unconditional Pauli inverts the condition
                lines.append(format_instruction(instruction))
        if instruction.bit is not None:
            record_index_by_wire[~instruction.bit] = measurement_count
            measurement_count += 1
    sampler = build_stim_circuit(lines).compile_sampler(seed=draw_seed(rng))
    columns = [column for column, wire in enumerate(output.wires) if wire in record_index_by_wire]
    record_indices = [record_index_by_wire[output.wires[column]] for column in columns]

    def run_round(shot_count: int, completed_shots: int) -> Iterator[ShotGroup]:
        schedule.check_deadline(completed_shots)
        rows = np.zeros((shot_count, len(output.wires)), np.uint8)
        batch_count = 1 + shot_count * measurement_count // _MAX_RECORD_BYTES
        for batch in np.array_split(rows, batch_count):
            batch[:, columns] = sampler.sample(len(batch))[:, record_indices]
        yield rows, None, np.array([shot_count])

    return run_rounds(schedule.round_sizes, run_round, [output], rng)


class _NoisyTableauState(TableauState):
    """The noiseless state, with each expectation scaled by 1 - 2p for every error that flips it."""

    def __init__(self, circuit: Any, site_by_wire: Mapping[int, int]) -> None:
        super().__init__(_create_tableau_simulator(len(site_by_wire), 0), site_by_wire)
        self._circuit = circuit
        self._noiseless_circuit = circuit.without_noise()
        self._simulator.do_circuit(self._noiseless_circuit)

    def compute_expectations(self, paulis: Sequence[Pauli]) -> Weights:
        """Return exact noisy expectations, with a stim detector for each deterministic Pauli."""
        expectations = super().compute_expectations(paulis)
        if self._circuit == self._noiseless_circuit:
            return expectations
        pauli_indices = []  # by detector
        detector_lines = []
        for index in np.flatnonzero(expectations).tolist():
            if site_pauli := self._map_to_sites(paulis[index]):
                pauli_indices.append(index)
                detector_lines += [f"MPP {format_pauli_product(site_pauli)}", "DETECTOR rec[-1]"]
        error_model = (self._circuit + build_stim_circuit(detector_lines)).detector_error_model()
        for error in error_model:
            if error.type == "error":
                flipped_indices = [pauli_indices[target.val] for target in error.targets_copy()]
                expectations[flipped_indices] *= 1 - 2 * error.args_copy()[0]
        return expectations


def run_unbranched(
    instructions: Sequence[Op],
    site_by_wire: Mapping[int, int],
    outputs: Sequence[OutputRequest],
    seed: int | None,
    schedule: ShotSchedule,
) -> SimulatorResult:
    """Return exact values. Only `outputs[0]` may be a sample, and only a sample may be dynamic."""
    has_sample = outputs[0].is_sampled
    state_outputs = outputs[1:] if has_sample else outputs
    state_values = []
    if state_outputs:  # computed first, because only the sample can stop at the deadline
        circuit = build_stim_circuit(map(format_instruction, instructions))
        state = _NoisyTableauState(circuit, site_by_wire)
        state_values = compute_outputs(state, state_outputs, seed, schedule.settings)
    if not has_sample:
        return SimulatorResult(state_values)
    rng = np.random.default_rng(seed)
    sample_result = _run_sampler(instructions, site_by_wire, outputs[0], rng, schedule)
    return sample_result._replace(values=sample_result.values + state_values)


class _StimSegment(NamedTuple):
    """Either a `circuit` of instructions with one condition, or one measurement or reset."""

    circuit: Any
    condition: Condition
    is_noisy: bool
    collapse_op: Op | None


def _split_into_segments(instructions: Sequence[Op]) -> Iterator[_StimSegment]:
    groups = groupby(instructions, lambda op: (op.condition, op.name in ("M", "R")))
    for (condition, is_collapse), group in groups:
        ops = list(group)
        if is_collapse:
            yield from (_StimSegment(None, condition, any(op.params), op) for op in ops)
        else:
            circuit = build_stim_circuit(map(format_instruction, ops))
            yield _StimSegment(circuit, condition, any(op.params for op in ops), None)


def _iterate_leaves(
    segments: Sequence[_StimSegment], site_count: int, total_shots: int, rng: np.random.Generator
) -> Iterator[tuple[Any, dict[int, int], int]]:
    """Yield each branch's final simulator, classical bits and shot count.

    At a split, the branch with fewer shots continues first, which keeps the stack short.
    """
    stack: list[tuple[int, Any, dict[int, int], int]]
    stack = [(0, _create_tableau_simulator(site_count, draw_seed(rng)), {}, total_shots)]
    while stack:
        start, simulator, bits, shot_count = stack.pop()
        for index in range(start, len(segments)):
            circuit, condition, is_noisy, collapse_op = segments[index]
            if not any(
                all(bits.get(bit, 0) == value for bit, value in clause) for clause in condition
            ):
                continue
            if shot_count > 1 and is_noisy:  # each shot samples its own errors
                sibling = simulator.copy(seed=draw_seed(rng))
                stack.append((index, sibling, dict(bits), shot_count - 1))
                shot_count = 1
            if collapse_op is None:
                simulator.do_circuit(circuit)
                continue
            (site,) = collapse_op.wires
            if shot_count > 1 and not simulator.peek_z(site):  # the outcome is random
                one_count = int(rng.binomial(shot_count, 0.5))
                zero_count = shot_count - one_count
                is_one = 0 < one_count <= zero_count or not zero_count
                shot_count = one_count if is_one else zero_count
                if sibling_shots := (zero_count if is_one else one_count):
                    sibling = simulator.copy(seed=draw_seed(rng))
                    sibling.postselect_z(site, desired_value=not is_one)
                    stack.append((index, sibling, dict(bits), sibling_shots))
                simulator.postselect_z(site, desired_value=is_one)
            if collapse_op.bit is None:
                simulator.reset_z(site)
            else:
                outcome = int(simulator.measure(site))
                is_flipped = is_noisy and rng.random() < collapse_op.params[outcome]  # type: ignore[operator]
                bits[collapse_op.bit] = outcome ^ is_flipped
        yield simulator, bits, shot_count


def run_branching(
    instructions: Sequence[Op],
    site_by_wire: Mapping[int, int],
    outputs: Sequence[OutputRequest],
    seed: int | None,
    schedule: ShotSchedule,
) -> SimulatorResult:
    """Run with arbitrary conditions, on branching tableaus. Expectations are means over shots."""
    rng = np.random.default_rng(seed)
    paulis = ShotAccumulator(outputs).paulis
    segments = list(_split_into_segments(instructions))

    def run_round(round_shots: int, completed_shots: int) -> Iterator[ShotGroup]:
        leaves = _iterate_leaves(segments, len(site_by_wire), round_shots, rng)
        for simulator, bits, shot_count in leaves:
            schedule.check_deadline(completed_shots)
            state = TableauState(simulator, site_by_wire)
            rows = None
            if outputs[0].is_sampled:
                wires = outputs[0].wires
                recorded_bits = np.array([bits.get(~wire, 0) for wire in wires], np.uint8)
                rows = state.sample_shots(wires, shot_count, rng).rows | recorded_bits
            expectations = state.compute_expectations(paulis)[None] if paulis else None
            yield rows, expectations, np.array([shot_count])

    return run_rounds(schedule.round_sizes, run_round, outputs, rng)
