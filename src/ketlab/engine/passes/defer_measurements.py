"""Make a dynamic task static: outcomes are copied to new wires, and conditions become controls."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from ketlab.circuit.conditions import ALWAYS, Condition, and_conditions, negate_condition
from ketlab.circuit.gates import create_op
from ketlab.circuit.model import MEASURE, RESET, Op
from ketlab.circuit.pauli import Term
from ketlab.circuit.rewrite import control_op
from ketlab.engine.dense.lowering import StateTooLargeError
from ketlab.engine.noise.models import AMPLITUDE_DAMPING, create_channel
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.task import SimulationTask
from ketlab.runtime.context import ExecutionContext

# The result may have _MAX_GROWTH_FACTOR times the ops of the input, plus _MAX_EXTRA_OPS.
_MAX_GROWTH_FACTOR = 8
_MAX_EXTRA_OPS = 20_000


def _build_readout_channels(wire: int, p01: float, p10: float) -> list[Op]:
    """Return a readout error as a bit flip, then damping towards the value read more often."""
    if not (p01 or p10):
        return []
    smaller, larger = sorted((p01, p10))
    flip_probability = smaller / (smaller + (1 - larger)) if smaller else 0
    ops = [create_channel("bit_flip", (wire,), flip_probability)]
    if bias := larger - smaller:
        x_gates = [create_op("x", wire)] if p01 > p10 else []
        ops += [*x_gates, create_channel(AMPLITUDE_DAMPING, (wire,), bias), *x_gates]
    return ops


class _MeasurementDeferrer:
    """Rewrites ops in order, tracking the wire that holds each qubit and classical bit."""

    def __init__(self, n_wires: int, *, reset_by_damping: bool) -> None:
        self._reset_by_damping = reset_by_damping
        self.new_wires = count(n_wires)
        self._wire_map: dict[int, int] = {}  # for wires that were reset, and each bit b as ~b
        self._ancillas: list[int] = []

    def _map_wire(self, wire: int) -> int:
        if wire < 0 and wire not in self._wire_map:
            self._wire_map[wire] = next(self.new_wires)
        return self._wire_map.get(wire, wire)

    def _control_gate(self, op: Op, condition: Condition) -> Iterator[Op]:
        for clause in condition:
            x_gates = [create_op("x", self._map_wire(~bit)) for bit, value in clause if not value]
            yield from x_gates
            yield from control_op(op, [self._map_wire(~bit) for bit, _ in clause])
            yield from x_gates

    def _apply_condition(self, op: Op, condition: Condition) -> Iterator[Op]:
        """Control a gate. A channel acts on ancillas, which are conditionally swapped in."""
        if op.kraus is None or condition == ALWAYS:
            yield from self._control_gate(op, condition)
            return
        while len(self._ancillas) < len(op.wires):
            self._ancillas.append(next(self.new_wires))
        ancillas = tuple(self._ancillas[: len(op.wires)])
        swaps: list[Op] = []
        for wire, ancilla in zip(op.wires, ancillas, strict=True):
            swaps += self._control_gate(create_op("swap", wire, ancilla), condition)
        yield from (*swaps, op._replace(wires=ancillas), *swaps)

    def _record_measurement(self, op: Op, wire: int) -> Iterator[Op]:
        assert op.bit is not None
        record_wire = next(self.new_wires)
        p01, p10 = op.params
        readout_ops = _build_readout_channels(record_wire, p01, p10)  # type: ignore[arg-type]
        for record_op in (create_op("cx", wire, record_wire), *readout_ops):
            yield from self._apply_condition(record_op, op.condition)
        if op.condition != ALWAYS and ~op.bit in self._wire_map:
            # Where the measurement is skipped, the bit keeps its previous value.
            skipped_and_one = and_conditions(negate_condition(op.condition), (((op.bit, 1),),))
            yield from self._control_gate(create_op("x", record_wire), skipped_and_one)
        self._wire_map[~op.bit] = record_wire

    def rewrite_op(self, op: Op) -> Iterator[Op]:
        """Yield the static ops that replace `op`."""
        wires = tuple(map(self._map_wire, op.wires))
        condition = op.condition
        if op.name == MEASURE:
            yield from self._record_measurement(op, wires[0])
        elif op.name != RESET:
            yield from self._apply_condition(op._replace(wires=wires, condition=ALWAYS), condition)
        elif self._reset_by_damping:
            yield from self._apply_condition(create_channel(AMPLITUDE_DAMPING, wires, 1), condition)
        elif condition == ALWAYS:
            self._wire_map[op.wires[0]] = next(self.new_wires)
        else:
            swap = create_op("swap", *wires, next(self.new_wires))
            yield from self._control_gate(swap, condition)

    def remap_output(self, output: OutputRequest) -> OutputRequest:
        """Return `output` on the wires that now hold its qubits and bits."""
        terms = []
        for pauli, coefficient in output.terms:
            factors = sorted((self._map_wire(wire), letter) for wire, letter in pauli)
            terms.append(Term(tuple(factors), coefficient))
        return replace(output, wires=tuple(map(self._map_wire, output.wires)), terms=tuple(terms))


def defer_measurements(
    task: SimulationTask, context: ExecutionContext, *, reset_by_damping: bool = False
) -> SimulationTask:
    """Return a static task equivalent to `task`.

    A reset allocates a new wire or, with `reset_by_damping`, becomes an amplitude damping channel.
    """
    if not task.is_dynamic:
        return task
    deferrer = _MeasurementDeferrer(task.n_wires, reset_by_damping=reset_by_damping)
    max_op_count = _MAX_GROWTH_FACTOR * len(task.ops) + _MAX_EXTRA_OPS
    rewritten_ops = (static_op for op in task.ops for static_op in deferrer.rewrite_op(op))
    ops = []
    for static_op in context.iterate_with_checks(rewritten_ops):
        ops.append(static_op)
        if len(ops) > max_op_count:
            raise StateTooLargeError(
                "The circuit's conditions require too many controlled gates: over "
                f"{max_op_count:,} ops in total."
            )
    outputs = [deferrer.remap_output(output) for output in task.outputs]
    n_wires = next(deferrer.new_wires)
    return task._replace(ops=ops, n_wires=n_wires, outputs=outputs, is_dynamic=False)
