"""Layout and routing search: many trials with a narrow beam, then the best with wider beams."""

from collections.abc import Sequence
from random import Random

from ketlab.circuit.device import Device
from ketlab.compiler.routing.coupling_graph import WeightedCouplingGraph
from ketlab.compiler.routing.dependencies import (
    DependencyGraph,
    PlacedStep,
    RoutingResult,
    RoutingTask,
)
from ketlab.compiler.routing.initial_layouts import InitialLayoutFinder
from ketlab.compiler.routing.problem import RoutingProblem, RoutingTrial, trace_initial_nodes
from ketlab.compiler.routing.search_budget import SearchBudget
from ketlab.errors import InvalidInputError, format_count
from ketlab.runtime.context import ExecutionContext
from ketlab.runtime.parallel import parallel_map

_EXPANDED_STATE_COUNT = 2_500_000  # over all rounds, at normal effort
_BEAM_WIDTHS = (2, 6, 16, 48, 128)  # one for each round
_MAX_TRIAL_COUNT = 400  # in the first round, at normal effort
_MAX_REMAPPED_TRIAL_COUNT = 6  # in each round
_VF2_CALL_LIMIT = 100_000


class _TrialSearch:
    """Refines a shrinking set of routing trials. `problems` is sorted by `min_cost`."""

    def __init__(
        self, problems: Sequence[RoutingProblem], graph: WeightedCouplingGraph, budget: SearchBudget
    ) -> None:
        self._problems = problems
        self._graph = graph
        self._budget = budget
        self._rng = Random(budget.seed)
        self._layout_finder = InitialLayoutFinder(graph)

    def _create_initial_trials(self, trial_count: int) -> list[RoutingTrial]:
        """Return VF2 and SABRE layouts for each task, then random ones up to `trial_count`."""
        trials = []
        call_limit = int(10 * _VF2_CALL_LIMIT * self._budget.scale)
        for problem in self._problems[::2]:  # each task has two consecutive problems
            n_wires = len(problem.wires)
            vf2_layout = self._layout_finder.find_vf2_layout(
                problem.interactions, n_wires, problem.measured_wires, call_limit
            )
            sabre_layout = self._layout_finder.find_sabre_layout(
                problem.interactions, n_wires, self._rng.getrandbits(31)
            )
            trials += [
                RoutingTrial(problem, layout) for layout in (vf2_layout, sabre_layout) if layout
            ]
        for index in range(trial_count - len(trials)):
            problem = self._problems[index % len(self._problems)]
            layout = self._graph.sample_layout(problem.wire_groups, self._rng)
            trials.append(RoutingTrial(problem, layout))
        return trials

    def _remap_trial(self, trial: RoutingTrial) -> RoutingTrial:
        """Return a trial on the lowest-error subgraph that supports the same routing."""
        problem = trial.problem
        placed_steps, final_layout = problem.replay_trial(trial, self._budget)
        used_nodes = dict.fromkeys(node for step in placed_steps for node in step.qubits)
        index_by_node = {node: index for index, node in enumerate(used_nodes)}
        # A swap that cancels its step leaves no CZ, but the search still needs a coupler there.
        interactions = [
            [index_by_node[node] for node in step.qubits]
            for step in placed_steps
            for _ in range(max(problem.task.count_cz_gates(step), 1))
        ]
        measured_indices = [index_by_node[final_layout[wire]] for wire in problem.measured_wires]
        embedding = self._layout_finder.find_vf2_layout(
            interactions, len(used_nodes), measured_indices, _VF2_CALL_LIMIT
        )
        if not embedding:
            return trial
        initial_nodes = trace_initial_nodes(placed_steps, final_layout)
        return RoutingTrial(problem, [embedding[index_by_node[node]] for node in initial_nodes])

    def _run_job(self, job: tuple[RoutingTrial, int, int]) -> RoutingTrial:
        trial, beam_width, seed = job
        return trial.problem.refine_trial(trial, beam_width, seed, self._budget)

    def _is_optimal(self, trial: RoutingTrial) -> bool:
        return self._graph.is_uniform and trial.cost <= self._problems[0].min_cost

    def find_best_trial(self) -> RoutingTrial:
        """Run one round for each beam width, and return the cheapest trial."""
        budget = self._budget
        problem = self._problems[0]
        states_per_slot = 3 * len(problem.interactions) * (1 + len(problem.wires) / 20)
        slots_per_round = _EXPANDED_STATE_COUNT * budget.scale / len(_BEAM_WIDTHS) / states_per_slot
        ranked_trials: list[RoutingTrial] = []
        for beam_width in _BEAM_WIDTHS:
            max_trial_count = _MAX_TRIAL_COUNT * budget.scale * 4 / (2 + beam_width)
            trial_count = int(min(slots_per_round / beam_width, max_trial_count))
            if not ranked_trials:
                trials = self._create_initial_trials(max(trial_count, 2))
            elif not trial_count or budget.is_expired or self._is_optimal(ranked_trials[0]):
                break
            else:
                trials = ranked_trials[: max(trial_count * 3 // 4, 1)]
                if not self._graph.is_uniform:
                    remapped_count = min(trial_count - len(trials), _MAX_REMAPPED_TRIAL_COUNT)
                    trials += [self._remap_trial(trial) for trial in trials[:remapped_count]]
            jobs = [(trial, beam_width, self._rng.getrandbits(31)) for trial in trials]
            context = ExecutionContext.create_standalone(budget.settings)
            refined_trials = parallel_map(self._run_job, jobs, context)
            trial_by_cost = {
                round(trial.cost, 4): trial for trial in (*refined_trials, *ranked_trials)
            }
            ranked_trials = [trial_by_cost[cost] for cost in sorted(trial_by_cost)]
        return ranked_trials[0]


def _assign_isolated_wires(
    problem: RoutingProblem,
    two_qubit_steps: Sequence[PlacedStep],
    occupied_nodes: Sequence[int],
    graph: WeightedCouplingGraph,
) -> dict[int, int]:
    """Return the final node of each wire that has no two-qubit step, while free nodes remain.

    Nodes that no swap touches come first, then those with the lowest readout error.
    """
    task = problem.task
    routed_nodes = {node for step in two_qubit_steps for node in step.qubits}
    free_nodes = sorted(set(range(len(graph.qubits))) - set(occupied_nodes))
    free_nodes.sort(key=lambda node: (node in routed_nodes, graph.arrays.readout_cost[node]))
    wires = sorted(set(range(task.n_wires)) - set(problem.wires))
    wires.sort(key=lambda wire: (wire not in task.measured_wires, wire not in task.active_wires))
    return dict(zip(wires, free_nodes, strict=False))


def search_layout_and_routing(
    tasks: Sequence[RoutingTask], device: Device, budget: SearchBudget
) -> RoutingResult:
    """Return the cheapest routing found for any of `tasks`, which are variants of one circuit."""
    wire_count = len(tasks[0].active_wires)
    qubit_count = len(device.gate_errors)
    if wire_count > qubit_count:
        raise InvalidInputError(
            f"The circuit uses {format_count(wire_count, 'wire')}, but the device has only "
            f"{format_count(qubit_count, 'working qubit')}. Use fewer wires, or a larger device."
        )
    graph = WeightedCouplingGraph(device)
    problems = []
    for task in tasks:
        dependencies = DependencyGraph(task.steps)
        for by_layer in (True, False):
            problems.append(RoutingProblem(task, dependencies, graph, by_layer=by_layer))
    problems.sort(key=lambda problem: problem.min_cost)
    graph.require_capacity(problems[0].wire_groups)
    problems = [problem for problem in problems if graph.assign_components(problem.wire_groups)]
    if problems[0].interactions:
        trial = _TrialSearch(problems, graph, budget).find_best_trial()
    else:
        trial = RoutingTrial(problems[0], [])
    timed_out = budget.is_expired and bool(trial.initial_layout)

    problem = trial.problem
    two_qubit_steps, final_nodes = problem.replay_trial(trial, budget)
    final_layout = dict(zip(problem.wires, final_nodes, strict=True))
    final_layout |= _assign_isolated_wires(problem, two_qubit_steps, final_nodes, graph)
    initial_nodes = trace_initial_nodes(two_qubit_steps, list(final_layout.values()))
    initial_layout = dict(zip(final_layout, initial_nodes, strict=True))
    qubits = graph.qubits
    return RoutingResult(
        task_index=tasks.index(problem.task),
        placed_steps=[
            step._replace(qubits=tuple(qubits[node] for node in step.qubits))
            for step in problem.insert_remaining_steps(two_qubit_steps, initial_layout)
        ],
        initial_layout={wire: qubits[node] for wire, node in initial_layout.items()},
        final_layout={wire: qubits[node] for wire, node in final_layout.items()},
        timed_out=timed_out,
    )
