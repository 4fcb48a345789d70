"""Routing strategies, which insert swaps so that every two-qubit gate acts on an edge.

Every strategy except `best` ends with wire k on qubit k. `best` instead remaps measurements and
observables to its final layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.device import Device
from ketlab.circuit.gates import GATES
from ketlab.circuit.model import BARRIER, Circuit, Op
from ketlab.circuit.rewrite import decompose_until
from ketlab.circuit.topology import Topology, find_connected_components
from ketlab.compiler.layouts import remap_requests
from ketlab.compiler.routing.dependencies import RoutingStep, RoutingTask
from ketlab.compiler.routing.search_budget import (
    SearchBudget,
    check_routed_size,
    estimate_search_bytes,
    estimate_search_seconds,
    warn_search_timeout,
)
from ketlab.compiler.routing.worker import run_routing_search
from ketlab.errors import InvalidInputError, UnsupportedError, format_value, suggest_names
from ketlab.formats.ir.writer import build_ir_metadata
from ketlab.interop.flagquantum_routing import route_with_sabre
from ketlab.runtime.context import ExecutionContext

RESTORE = "restore_after_each_gate"
PERSISTENT = "persistent_layout"
BEST = "best"
STRATEGIES = (RESTORE, PERSISTENT, "sabre", "sabre_layout", BEST)
_BLOCH_AXES = {"x": (1.0, 0.0, 0.0), "y": (0.0, 1.0, 0.0), "z": (0.0, 0.0, 1.0)}


@dataclass(frozen=True)
class RoutedCircuit:
    """A circuit whose two-qubit gates all act on edges of a topology."""

    circuit: Circuit
    swap_count: int
    initial_layout: list[int]  # entry k is the qubit that wire k starts on
    final_layout: list[int]


def check_strategy(strategy: str) -> None:
    """Raise UnsupportedError unless `strategy` is in STRATEGIES."""
    if strategy not in STRATEGIES:
        raise UnsupportedError(
            f"Unknown routing strategy {format_value(strategy)}."
            f"{suggest_names(strategy, STRATEGIES)} Valid strategies: {', '.join(STRATEGIES)}."
        )


def _needs_edge(op: Op) -> bool:
    return len(op.wires) > 1 and op.name != BARRIER


@lru_cache(1 << 14)
def _get_swap_op(a: int, b: int) -> Op:
    """Return a shared instance, since a long routing repeats a few swaps up to a million times."""
    return Op("swap", (a, b))


class _RoutedCircuitBuilder:
    """Collects routed instructions, and tracks the current layout."""

    def __init__(self, topology: Topology, context: ExecutionContext) -> None:
        self.topology = topology
        self._context = context
        self.qubit_by_wire = list(range(topology.n_wires))
        self._wire_by_qubit = list(range(topology.n_wires))
        self.ops: dict[int, Op] = {}  # by position
        self.inserted_swaps: dict[int, tuple[int, ...]] = {}  # their qubits, by position
        self.routed_gate_count = 0  # gates that needed at least one swap
        self._positions_by_qubit: list[list[int]] = [[] for _ in range(topology.n_wires)]
        self._next_position = 0

    def append_op(self, op: Op, qubits: tuple[int, ...]) -> None:
        """Append `op` on the physical `qubits`."""
        self.ops[self._next_position] = op if qubits == op.wires else op._replace(wires=qubits)
        for qubit in qubits:
            self._positions_by_qubit[qubit].append(self._next_position)
        self._next_position += 1
        if self._next_position % 1024 == 0:
            self._context.check_deadline()
            check_routed_size(
                len(self.ops), self._context.settings, "the persistent_layout strategy"
            )

    def insert_swap(self, a: int, b: int) -> None:
        """Swap the qubits `a` and `b`, cancelling an inserted swap that directly precedes."""
        wire_by_qubit = self._wire_by_qubit
        wire_by_qubit[a], wire_by_qubit[b] = wire_by_qubit[b], wire_by_qubit[a]
        self.qubit_by_wire[wire_by_qubit[a]] = a
        self.qubit_by_wire[wire_by_qubit[b]] = b
        positions_a = self._positions_by_qubit[a]
        positions_b = self._positions_by_qubit[b]
        has_same_last_op = positions_a and positions_b and positions_a[-1] == positions_b[-1]
        if has_same_last_op and positions_a[-1] in self.inserted_swaps:
            del self.ops[positions_a.pop()]
            del self.inserted_swaps[positions_b.pop()]
        else:
            swap = _get_swap_op(a, b)
            self.inserted_swaps[self._next_position] = swap.wires
            self.append_op(swap, swap.wires)

    def route_op(self, op: Op, *, restore_layout: bool) -> None:
        """Swap the first wire of `op` along a shortest path to its second, then append `op`."""
        path = None
        if _needs_edge(op):
            path = self.topology.find_path(*[self.qubit_by_wire[wire] for wire in op.wires])
        swaps = list(pairwise(path[:-1])) if path else []
        if swaps:
            self.routed_gate_count += 1
        for swap in swaps:
            self.insert_swap(*swap)
        self.append_op(op, tuple([self.qubit_by_wire[wire] for wire in op.wires]))
        if restore_layout:
            for swap in reversed(swaps):
                self.insert_swap(*swap)

    def _find_sorting_swaps(self, swap_limit: int) -> list[tuple[int, ...]] | None:
        """Return swaps that restore the identity layout, or None if they reach `swap_limit`.

        A spanning tree is filled from its leaves inward, so that no restored wire moves again.
        """
        wire_by_qubit = self._wire_by_qubit.copy()
        qubit_by_wire = self.qubit_by_wire.copy()
        swaps: list[tuple[int, ...]] = []
        pending_qubits = set(range(len(wire_by_qubit)))
        for root in range(len(wire_by_qubit)):
            if root not in pending_qubits:
                continue
            for target in reversed(self.topology.get_bfs_tree(root)):
                self._context.check_deadline()
                path = self.topology.find_path_within(qubit_by_wire[target], target, pending_qubits)
                for a, b in pairwise(path):
                    wire_by_qubit[a], wire_by_qubit[b] = wire_by_qubit[b], wire_by_qubit[a]
                    qubit_by_wire[wire_by_qubit[a]] = a
                    qubit_by_wire[wire_by_qubit[b]] = b
                    swaps.append((a, b))
                pending_qubits.remove(target)
                if len(swaps) >= swap_limit:
                    return None
        return swaps

    def restore_initial_layout(self) -> None:
        """Restore the identity layout by sorting or by reversing the swaps, whichever is fewer."""
        if self.qubit_by_wire == sorted(self.qubit_by_wire):
            return
        sorting_swaps = self._find_sorting_swaps(len(self.inserted_swaps))
        for swap in sorting_swaps or list(self.inserted_swaps.values())[::-1]:
            self.insert_swap(*swap)


def _route_with_sabre(
    ops: Sequence[Op], builder: _RoutedCircuitBuilder, strategy: str, context: ExecutionContext
) -> list[int]:
    """Route `ops` into `builder` with FlagQuantum's SABRE, and return the initial layout."""
    steps: list[tuple[bool, tuple[int, ...]]] = []
    op_by_step: dict[int, Op] = {}
    last_classical_wires: tuple[int, ...] = ()
    for op in ops:
        if op.bit is not None or op.condition != ALWAYS:
            # A placeholder step on the wires of both keeps classical operations in order.
            steps.append((False, tuple({*last_classical_wires, *op.wires})))
            last_classical_wires = op.wires
        op_by_step[len(steps)] = op
        steps.append((_needs_edge(op), op.wires))
    topology = builder.topology
    placed_steps, initial_layout = context.run_in_worker_process(
        route_with_sabre, steps, topology.n_wires, topology.edges, strategy
    )
    for step_index, qubits in placed_steps:
        if step_index is None:
            builder.insert_swap(*qubits)
        elif step_index in op_by_step:
            builder.append_op(op_by_step[step_index], qubits)
    return initial_layout


def _to_routing_step(op: Op, n_wires: int) -> RoutingStep:
    """Convert `op`. Classical bit b becomes the operand `n_wires` + b."""
    operands = (*op.wires, *(n_wires + bit for bit in op.bits))
    gate = GATES.get(op.name)
    axes = []
    if gate and op.kraus is None and op.condition == ALWAYS:
        axes = [_BLOCH_AXES.get(letter) for letter in gate.axes[: gate.arity]]
    return RoutingStep(operands, axes or [None] * len(operands), int(_needs_edge(op)))


def _route_with_search(
    ops: Sequence[Op],
    n_wires: int,
    builder: _RoutedCircuitBuilder,
    seed: int,
    context: ExecutionContext,
) -> tuple[list[int], list[int]]:
    """Route `ops` into `builder` by beam search, and return the initial and final layouts."""
    topology = builder.topology
    device = Device.from_edges(topology.edges, range(topology.n_wires))
    steps = [_to_routing_step(op, n_wires) for op in context.iterate_with_checks(ops)]
    task = RoutingTask(steps, n_wires, active_wires=range(n_wires), measured_wires=())
    estimated_seconds = estimate_search_seconds(len(ops), "normal")
    estimated_bytes = estimate_search_bytes(device, len(ops))
    with context.reserve_resources(estimated_bytes, "Routing", seconds=estimated_seconds):
        budget = SearchBudget.from_effort("normal", seed, None, context)
        routing = context.run_in_worker_process(run_routing_search, [task], device, budget)
    if routing.timed_out:
        warn_search_timeout(context)
    for step_index, qubits, has_swap in routing.placed_steps:
        if step_index is not None:
            builder.append_op(ops[step_index], qubits)
        if has_swap:
            builder.insert_swap(*qubits)
    initial_layout = [routing.initial_layout[wire] for wire in range(n_wires)]
    final_layout = [routing.final_layout[wire] for wire in range(n_wires)]
    return initial_layout, final_layout


def _check_connectivity(ops: Sequence[Op], topology: Topology) -> None:
    components = find_connected_components(topology.edges, topology.n_wires)
    component_by_wire = {wire: index for index, wires in enumerate(components) for wire in wires}
    for op in filter(_needs_edge, ops):
        if component_by_wire[op.wires[0]] != component_by_wire[op.wires[1]]:
            raise InvalidInputError(
                f"Gate {format_value(op.name)} acts on wires {op.wires[0]} and {op.wires[1]}, but "
                "the topology has no path between them. Add edges that connect them."
            )


def _move_initial_resets_first(circuit: Circuit) -> Circuit:
    """Reorder resets of unused wires, since a swap before one would make the circuit dynamic."""
    reset_indices = {
        index for index in circuit.initial_reset_indices if circuit.ops[index].condition == ALWAYS
    }
    if not reset_indices:
        return circuit
    resets = (circuit.ops[index] for index in sorted(reset_indices))
    other_ops = (op for index, op in enumerate(circuit.ops) if index not in reset_indices)
    return circuit.with_ops((*resets, *other_ops))


def route_circuit(
    circuit: Circuit, topology: Topology, strategy: str, context: ExecutionContext, seed: int = 0
) -> RoutedCircuit:
    """Route `circuit` on `topology` with one of STRATEGIES. Only `best` uses `seed`."""
    # Final measurements follow all swaps, since a swap after one would make it mid-circuit.
    body, measure_ops = _move_initial_resets_first(circuit).split_final_measurements()
    decomposed_ops = decompose_until(body, lambda op: len(op.wires) < 3, context, minimize_cx=True)
    ops = list(context.iterate_with_checks(decomposed_ops))
    for op in ops:
        if len(op.wires) > 2 and _needs_edge(op):
            raise UnsupportedError(
                f"Instruction {format_value(op.name)} acts on {len(op.wires)} wires and has no "
                "decomposition. Routing requires instructions on at most 2 wires."
            )
    if strategy != BEST:
        _check_connectivity(ops, topology)

    builder = _RoutedCircuitBuilder(topology, context)
    initial_layout = final_layout = list(range(topology.n_wires))
    if strategy == BEST:
        initial_layout, final_layout = _route_with_search(
            ops, circuit.n_wires, builder, seed, context
        )
        circuit = remap_requests(circuit, dict(enumerate(final_layout)))
    elif strategy in (RESTORE, PERSISTENT):
        for op in ops:
            builder.route_op(op, restore_layout=strategy == RESTORE)
        builder.restore_initial_layout()
    else:
        initial_layout = _route_with_sabre(ops, builder, strategy, context)

    swap_count = len(builder.inserted_swaps)
    routing_metadata = {
        "schema": "flagquantum_routing_plan_v1",
        "strategy": strategy,
        "coupling_n_wires": topology.n_wires,
        "coupling_edges": topology.edges,
        "initial_logical_to_physical": initial_layout,
        "final_logical_to_physical": final_layout,
        "mapping_restored": strategy != BEST,
        "direction_semantics": "logical_wire_order_preserved",
        "topology_gate_count": sum(map(_needs_edge, ops)),
        "inserted_swap_count": swap_count,
    }
    if strategy in (RESTORE, PERSISTENT):
        routing_metadata["routed_gate_count"] = builder.routed_gate_count
    measure_ops = [op._replace(wires=(final_layout[op.wires[0]],)) for op in measure_ops]
    routed = replace(
        circuit,
        n_wires=topology.n_wires,
        ops=(*builder.ops.values(), *measure_ops),
        shape=circuit.shape if topology.n_wires == circuit.n_wires else None,
        metadata={**build_ir_metadata(circuit), "routing": routing_metadata},
    )
    return RoutedCircuit(
        routed, swap_count, initial_layout[: circuit.n_wires], final_layout[: circuit.n_wires]
    )
