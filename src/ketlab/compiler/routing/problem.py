"""Run the beam search on one ordering of a task's two-qubit steps, and decode its moves.

Qubits in this module are nodes of a WeightedCouplingGraph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from ketlab.circuit.topology import find_connected_components
from ketlab.compiler.routing import beam_kernel
from ketlab.compiler.routing.coupling_graph import WeightedCouplingGraph
from ketlab.compiler.routing.dependencies import (
    WINDOW_SIZE,
    DependencyGraph,
    PlacedStep,
    ReadyQueue,
    RoutingTask,
)
from ketlab.compiler.routing.search_budget import SearchBudget, check_routed_size

_MAX_MOVES_PER_STATE = 64


def _create_initial_state(layout: Sequence[int]) -> beam_kernel.KernelArray:
    last_gates = [beam_kernel.UNTOUCHED] * len(layout)
    return np.array([*layout, *last_gates], np.int32)


def trace_initial_nodes(
    placed_steps: Sequence[PlacedStep], final_nodes: Sequence[int]
) -> list[int]:
    """Return the initial node of the wire that ends on each of `final_nodes`."""
    origins: dict[int, int] = {}
    for step in placed_steps:
        if step.has_swap:
            a, b = step.qubits
            origins[a], origins[b] = origins.get(b, b), origins.get(a, a)
    return [origins.get(node, node) for node in final_nodes]


@dataclass(frozen=True)
class RoutingTrial:
    """An initial layout and, once it has been routed, the cost and moves of the best routing."""

    problem: "RoutingProblem"
    initial_layout: list[int]
    cost: float = np.inf
    moves: beam_kernel.KernelArray | None = None


class RoutingProblem:
    """A task's two-qubit steps in one order, encoded for the beam search kernel.

    `wires` lists the wires that have a two-qubit step. Layouts, `interactions`, `wire_groups` and
    `measured_wires` identify a wire by its index in that list.
    """

    def __init__(
        self,
        task: RoutingTask,
        dependencies: DependencyGraph,
        graph: WeightedCouplingGraph,
        *,
        by_layer: bool,
    ) -> None:
        self.task = task
        self._dependencies = dependencies
        self._graph = graph
        step_order = dependencies.sort_steps(by_layer=by_layer)
        self._step_indices = [index for index in step_order if task.steps[index].cz_count]
        steps = [task.steps[index] for index in self._step_indices]
        self.wires = sorted({wire for step in steps for wire in step.operands[:2]})
        index_by_wire = {wire: index for index, wire in enumerate(self.wires)}
        self.interactions = [[index_by_wire[wire] for wire in step.operands[:2]] for step in steps]
        self.wire_groups = find_connected_components(self.interactions, len(self.wires))
        self.measured_wires = [
            index_by_wire[wire] for wire in self.wires if wire in task.measured_wires
        ]
        self.min_cost = sum(step.cz_count for step in steps)

        rows = [
            [*wires, step.cz_count, step.swap_cz_count]
            for wires, step in zip(self.interactions, steps, strict=True)
        ]
        table = np.array(rows, np.int64).reshape(-1, 4)
        is_measured = np.isin(np.arange(len(self.wires)), self.measured_wires).astype(np.float64)

        def encode_gates(direction: int) -> beam_kernel.GateArrays:
            masks = dependencies.compute_dependency_masks(step_order[::direction])
            return beam_kernel.GateArrays(np.column_stack((table[::direction], masks)), is_measured)

        self._forward_gates = encode_gates(1)
        self._reversed_gates = encode_gates(-1)
        rng = np.random.default_rng(0)
        self._hash_multipliers = rng.integers(1 << 62, size=2 * len(self.wires) + 1)

    def _allocate_swap_log(self) -> beam_kernel.KernelArray:
        return np.empty((len(self._graph.qubits) + 1, 3), np.int32)

    def refine_trial(
        self, trial: RoutingTrial, beam_width: int, seed: int, budget: SearchBudget
    ) -> RoutingTrial:
        """Route forward, in reverse and forward again, and return the cheapest forward trial.

        As in SABRE, the final layout of the reversed circuit is a good initial layout.
        """
        n_wires = len(self.wires)
        rng = Random(seed)
        # The lookahead weights decay exponentially. Their scale and decay length vary by trial.
        decay_length = (2 + n_wires * 0.4) * 2 ** rng.uniform(-1, 1)
        weight_scale = 2 ** rng.uniform(-0.7, 0.7)
        lookahead_length = min(int(3 * decay_length), WINDOW_SIZE)
        lookahead_weights = weight_scale * np.exp(-np.arange(lookahead_length) / decay_length)
        history = np.empty((len(self.interactions), beam_width, 5), np.int32)
        states = np.empty((2, beam_width + 1, 2 * n_wires), np.int32)
        progress = np.empty((2, 3, beam_width + 1), np.int64)
        costs = np.empty((2, 2, beam_width + 1))
        moves = np.empty((_MAX_MOVES_PER_STATE, 4), np.int32)
        layout = trial.initial_layout
        for gates in (self._forward_gates, self._reversed_gates, self._forward_gates):
            if trial.moves is not None and budget.is_expired:
                break
            state = _create_initial_state(layout)
            cost = self.min_cost + beam_kernel.run_beam_search(
                state,
                self._graph.arrays,
                gates,
                lookahead_weights,
                self._hash_multipliers,
                self._allocate_swap_log(),
                history,
                states,
                progress,
                costs,
                moves,
            )
            assert cost < np.inf, "An initial layout must keep each wire group on one component."
            if gates is self._forward_gates and cost < trial.cost:
                trial = RoutingTrial(self, layout, cost, history[:, 0, :4].copy())
            layout = state[:n_wires].tolist()
        return trial

    def replay_trial(
        self, trial: RoutingTrial, budget: SearchBudget
    ) -> tuple[list[PlacedStep], list[int]]:
        """Return the two-qubit steps and swaps of `trial`, and its final layout."""
        state = _create_initial_state(trial.initial_layout)
        swap_log = self._allocate_swap_log()
        gate_table = self._forward_gates.table
        placed_steps: list[PlacedStep] = []
        position_by_gate: dict[int, int] = {}
        for move in () if trial.moves is None else trial.moves:
            beam_kernel.apply_move(state, move, self._graph.arrays, gate_table, swap_log)
            swap_count = swap_log[0, 0]
            for source, target, absorbing_gate in swap_log[1 : swap_count + 1].tolist():
                if absorbing_gate < 0:
                    placed_steps.append(PlacedStep(None, (source, target), has_swap=True))
                else:
                    position = position_by_gate[absorbing_gate]
                    placed_steps[position] = placed_steps[position]._replace(has_swap=True)
            gate = int(move[0])
            position_by_gate[gate] = len(placed_steps)
            nodes = tuple(state[self.interactions[gate]].tolist())
            placed_steps.append(PlacedStep(self._step_indices[gate], nodes))
            check_routed_size(len(placed_steps), budget.settings, "fewer gates")
        return placed_steps, state[: len(self.wires)].tolist()

    def insert_remaining_steps(
        self, two_qubit_steps: Sequence[PlacedStep], initial_layout: Mapping[int, int]
    ) -> list[PlacedStep]:
        """Return `two_qubit_steps` with each other step inserted as early as it can execute.

        `initial_layout` maps the task's wires to nodes.
        """
        node_by_wire = dict(initial_layout)
        wire_by_node = {node: wire for wire, node in initial_layout.items()}
        ready_queue = ReadyQueue(self._dependencies)

        def map_step(step_index: int) -> PlacedStep:
            operands = self.task.steps[step_index].operands
            nodes = tuple(node_by_wire[wire] for wire in operands if wire in node_by_wire)
            return PlacedStep(step_index, nodes)

        placed_steps = list(map(map_step, ready_queue.release_initial_steps()))
        for step in two_qubit_steps:
            placed_steps.append(step)
            if step.has_swap:
                swapped_wires = {
                    target: wire_by_node.pop(source)
                    for source, target in (step.qubits, step.qubits[::-1])
                    if source in wire_by_node
                }
                wire_by_node |= swapped_wires
                node_by_wire |= {wire: node for node, wire in swapped_wires.items()}
            if step.step_index is not None:
                placed_steps += map(map_step, ready_queue.release_successors(step.step_index))
        return placed_steps
