"""The passes that run in a worker process: reduction, consolidation, routing and synthesis."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ketlab.circuit.device import Device
from ketlab.circuit.model import BARRIER, Op, collect_wires
from ketlab.compiler.passes.consolidate_blocks import (
    BlockConsolidator,
    InteractionBlock,
    compute_mirror_angles,
    consolidate_blocks,
    count_interaction_cz_gates,
)
from ketlab.compiler.passes.measurement_reduction import reduce_ops
from ketlab.compiler.passes.native_gates import create_phase_gates, synthesize_pulses
from ketlab.compiler.passes.peephole import simplify_ops
from ketlab.compiler.passes.two_qubit_synthesis import (
    check_native_gate_count,
    compute_min_gate_count,
    synthesize_blocks,
)
from ketlab.compiler.routing.dependencies import RoutingStep, RoutingTask
from ketlab.compiler.routing.search_budget import SearchBudget
from ketlab.compiler.routing.worker import run_routing_search
from ketlab.runtime.context import ExecutionContext

_SINGLE_VARIANT_GATE_COUNT = 5000  # from this size up, only one variant of the circuit is routed


@dataclass(frozen=True)
class PassPipelineResult:
    """Native gates and their layouts. An idle wire maps to None if no qubit is left for it."""

    native_ops: list[Op]  # on physical qubits
    reduced_ops: list[Op]  # on the source's wires, with the same unitary as `native_ops`
    initial_layout: list[int | None]
    final_layout: list[int | None]
    timed_out: bool


@dataclass(frozen=True)
class _CircuitVariant:
    """The circuit under one choice of Toffoli control order and swap elision."""

    ops: list[Op]
    consolidated: BlockConsolidator
    task: RoutingTask


def _to_routing_step(block: InteractionBlock) -> RoutingStep:
    if not block.is_two_qubit:
        return RoutingStep(block.wires, block.axes)
    cz_count = count_interaction_cz_gates(block.angles)
    mirrored_cz_count = count_interaction_cz_gates(compute_mirror_angles(block.angles))
    return RoutingStep(block.wires, block.axes, cz_count, mirrored_cz_count - cz_count)


def _build_variant(
    ops: Sequence[Op],
    n_wires: int,
    measured_wires: Collection[int],
    *,
    elide_swaps: bool,
    context: ExecutionContext,
) -> _CircuitVariant:
    active_wires = {
        *measured_wires,
        *collect_wires(op for op in ops if op.name != BARRIER),
    }
    # A wire that only barriers touch stays idle, so it is removed from them.
    narrowed_ops = (
        op._replace(wires=tuple(filter(active_wires.__contains__, op.wires))) for op in ops
    )
    active_ops = [op for op in narrowed_ops if op.wires]
    consolidated = consolidate_blocks(active_ops, n_wires, context, elide_swaps=elide_swaps)
    measured_qubits = {consolidated.qubit_by_wire[wire] for wire in measured_wires or active_wires}
    steps = [_to_routing_step(block) for block in consolidated.blocks]
    task = RoutingTask(steps, n_wires, active_wires, measured_qubits)
    return _CircuitVariant(active_ops, consolidated, task)


def _build_variants(
    ops: Sequence[Op],
    n_wires: int,
    measured_wires: Collection[int],
    measurements_only: bool,
    context: ExecutionContext,
) -> list[_CircuitVariant]:
    """Return the variants of the circuit that differ in their routing steps."""
    is_small = len(ops) < _SINGLE_VARIANT_GATE_COUNT
    has_toffolis = any(len(op.wires) == 3 for op in ops)
    control_order_choices = (False, True) if is_small and has_toffolis else (False,)
    elision_choices = (True, False) if is_small else (True,)
    preserved_wires = measured_wires if measurements_only else None
    variants: dict[object, _CircuitVariant] = {}
    for reverse_controls in control_order_choices:
        reduced_ops = reduce_ops(ops, preserved_wires, reverse_controls=reverse_controls)
        for elide_swaps in elision_choices:
            variant = _build_variant(
                reduced_ops, n_wires, measured_wires, elide_swaps=elide_swaps, context=context
            )
            signature = tuple((step.operands, step.cz_count) for step in variant.task.steps)
            variants.setdefault(signature, variant)
    return list(variants.values())


def run_pass_pipeline(
    ops: Sequence[Op],
    n_wires: int,
    device: Device,
    measured_wires: Collection[int],
    measurements_only: bool,
    budget: SearchBudget,
) -> PassPipelineResult:
    """Compile `ops` to native gates on the qubits of `device`.

    With `measurements_only`, only the measurement statistics of `measured_wires` are preserved.
    """
    context = ExecutionContext.create_standalone(budget.settings)
    ops = simplify_ops(ops, n_wires, context, keep_gate_set=False)
    variants = _build_variants(ops, n_wires, measured_wires, measurements_only, context)

    # Before each expensive stage, reject a circuit that is certain to exceed the gate limit.
    min_gate_count = min(
        compute_min_gate_count(step.cz_count for step in variant.task.steps) for variant in variants
    )
    check_native_gate_count(min_gate_count, context)
    routing = run_routing_search([variant.task for variant in variants], device, budget)
    variant = variants[routing.task_index]
    routed_cz_counts = map(variant.task.count_cz_gates, routing.placed_steps)
    check_native_gate_count(compute_min_gate_count(routed_cz_counts), context)
    physical_ops = synthesize_blocks(variant.consolidated, routing, context)
    native_ops, trailing_phases = synthesize_pulses(physical_ops, context)

    initial_layout = [routing.initial_layout.get(wire) for wire in range(n_wires)]
    final_layout = [
        routing.final_layout.get(virtual_qubit)
        for virtual_qubit in variant.consolidated.qubit_by_wire
    ]
    reduced_ops = list(variant.ops)
    if measurements_only:  # the trailing phases are not executed, so `reduced_ops` inverts them
        reduced_ops += create_phase_gates(
            (wire, -trailing_phases.get(qubit, 0.0))
            for wire, qubit in enumerate(final_layout)
            if qubit is not None
        )
    else:
        native_ops += create_phase_gates(trailing_phases.items())
    return PassPipelineResult(
        native_ops, reduced_ops, initial_layout, final_layout, routing.timed_out
    )
