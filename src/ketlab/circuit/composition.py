"""Join circuits: slice, invert, control, repeat and map each onto the wires of the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from ketlab.circuit.angles import Angle, Symbolic
from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.gates import create_op, is_unitary
from ketlab.circuit.model import BARRIER, MAX_CLASSICAL_BITS, MEASURE, RESET, Circuit, Op, Register
from ketlab.circuit.rewrite import (
    GLOBAL_PHASE,
    build_global_phase,
    control_op,
    decompose_until,
    invert_op,
    require_valid_angles,
)
from ketlab.errors import InvalidInputError, LimitExceededError, UnsupportedError, format_value
from ketlab.runtime.context import ExecutionContext

_BIT_METADATA_KEYS = ("classical_bit", "conditions", "condition_clauses")
# Approximate lengths in the ir text, which repeats whatever the ops share in memory.
_CHARS_PER_WIRE = 4
_CHARS_PER_EXPRESSION_NODE = 40
_CHARS_PER_MATRIX_ENTRY = 40
_CHARS_PER_LITERAL = 8


class Part(NamedTuple):
    """A circuit and how to append it. Its wire k becomes `wires[k]`."""

    circuit: Circuit
    wires: tuple[int, ...]
    controls: tuple[int, ...] = ()
    inverse: bool = False
    repeat: int = 1


def slice_circuit(circuit: Circuit, start: int | None, stop: int | None) -> Circuit:
    """Return the ops from `start` up to `stop`. A negative index counts from the end."""
    op_count = len(circuit.ops)
    ops = circuit.ops[start:stop]
    if not ops or max(abs(start or 0), abs(stop or 0)) > op_count:
        raise InvalidInputError(
            f"start={format_value(start)} and stop={format_value(stop)} must select at least one "
            f"of the circuit's {op_count} instructions, and be within ±{op_count}."
        )
    # An omitted phase belongs to the whole circuit, so a slice's share of it is undefined.
    has_phase = len(ops) == op_count or circuit.omitted_phase == 0
    return replace(circuit, ops=ops, omitted_phase=circuit.omitted_phase if has_phase else None)


def _describe_non_unitary(op: Op) -> str | None:
    if op.name in (MEASURE, RESET):
        return f"a {op.name}"
    if op.kraus is not None:
        return f"the noise channel {format_value(op.name)}"
    return None if op.condition == ALWAYS else f"a condition on {format_value(op.name)}"


def _check_part(part: Part, context: ExecutionContext) -> None:
    for op in context.iterate_with_checks(part.circuit.ops):
        if op.kraus is None and not is_unitary(op) and op.name not in (MEASURE, RESET, BARRIER):
            raise UnsupportedError(
                f"{format_value(op.name)} on wire {op.wires[0]} is an instruction with no "
                "definition. Remove it."
            )
        if (part.inverse or part.controls) and (description := _describe_non_unitary(op)):
            raise InvalidInputError(
                f"{'controls' if part.controls else 'inverse'} requires a unitary circuit, but it "
                f"has {description} on wire {op.wires[0]}. Remove that instruction, or exclude it "
                "with start and stop."
            )
    if part.controls and part.circuit.omitted_phase is None:
        raise InvalidInputError(
            "controls makes the global phase observable, and this circuit's is unknown: it is, or "
            "equals, or derives from an optimized, routed or exported circuit, a qaoa circuit, or "
            "a slice of a trotter circuit. Control the original circuit and transform the result, "
            "or set this part's global_phase; 0 controls its gates exactly as they are."
        )


def _generate_ops(part: Part, context: ExecutionContext) -> Iterator[Op]:
    """Yield one repetition of `part` on the result's wires, without its omitted phase."""
    ops: Iterable[Op] = part.circuit.ops
    if part.inverse:  # a delay is an identity, and keeps its duration
        ops = (op if op.name == "i" else invert_op(op) for op in reversed(part.circuit.ops))
    ops = (op._replace(wires=tuple([part.wires[wire] for wire in op.wires])) for op in ops)
    if part.controls:
        gates = decompose_until(ops, lambda op: op.matrix is None, context, minimize_cx=True)
        ops = (step for op in gates for step in control_op(op, part.controls))
    return map(require_valid_angles, ops)


def _generate_phase_ops(part: Part, phase: Angle) -> Iterable[Op]:
    """Return the gates that apply `phase` for all repetitions of `part`."""
    phase = phase * float(-part.repeat if part.inverse else part.repeat)
    if not part.controls:
        return build_global_phase(phase, part.wires[0])
    ops = control_op(create_op(GLOBAL_PHASE, angle=phase), part.controls)
    return map(require_valid_angles, ops)


def _estimate_payload_chars(op: Op) -> int:
    """Estimate the ir text of the fields of `op` whose size varies."""
    node_count = sum(angle.size for angle in op.params if isinstance(angle, Symbolic))
    matrix_count = len(op.kraus or ()) + (op.matrix is not None)
    return (
        _CHARS_PER_WIRE * len(op.wires)
        + _CHARS_PER_EXPRESSION_NODE * node_count
        + (_CHARS_PER_MATRIX_ENTRY * matrix_count * 4 ** len(op.wires) if matrix_count else 0)
        + _CHARS_PER_LITERAL * sum(map(len, op.condition))
        + (len(repr((op.extras.params, op.extras.metadata))) if op.extras else 0)
    )


def _remap_bits(op: Op, bits: Sequence[int]) -> Op:
    if op.bit is None and op.condition == ALWAYS:
        return op
    extras = None if op.name == MEASURE else op.extras
    if extras is not None:  # the writer restores these keys from the op's fields
        kept = {key: item for key, item in extras.metadata.items() if key not in _BIT_METADATA_KEYS}
        extras = extras._replace(metadata=kept)
    condition = tuple(
        tuple(sorted((bits[bit], value) for bit, value in clause)) for clause in op.condition
    )
    bit = None if op.bit is None else bits[op.bit]
    return op._replace(bit=bit, condition=condition, extras=extras)


class CircuitComposer:
    """Appends parts within the limits. Parts share the classical registers of the same name."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._segments: list[tuple[list[Op], int, tuple[Register, ...]]] = []  # with repeat counts
        self._registers: dict[str, Register] = {}
        self._op_count = 0
        self._payload_chars = 0
        self._has_known_phase = True
        self._dtype = "complex64"
        self.active_wires: set[int] = set()

    def append_part(self, part: Part) -> None:
        """Append `part`, or raise if it is invalid or the result would exceed a limit."""
        circuit = part.circuit
        self._context.check_limit("max_gates", part.repeat, "repeat")
        self._check_op_count(self._op_count + len(circuit.ops) * part.repeat)
        _check_part(part, self._context)
        uses_bits = any(op.bit is not None or op.condition != ALWAYS for op in circuit.ops)
        registers = circuit.registers if uses_bits else ()
        self._merge_registers(registers)
        self._append_ops(_generate_ops(part, self._context), part.repeat, registers)
        if circuit.omitted_phase is None:
            self._has_known_phase = False
        elif circuit.omitted_phase != 0:
            self._append_ops(_generate_phase_ops(part, circuit.omitted_phase), 1, ())
        if circuit.dtype == "complex128":
            self._dtype = circuit.dtype

    def _check_op_count(self, op_count: int) -> None:
        self._context.check_limit("max_gates", op_count, "Minimum gate count of the result")

    def _append_ops(self, ops: Iterable[Op], repeat: int, registers: tuple[Register, ...]) -> None:
        segment = []
        for op in self._context.iterate_with_checks(ops):
            self._op_count += repeat
            self._check_op_count(self._op_count)
            self._payload_chars += repeat * _estimate_payload_chars(op)
            if self._payload_chars > self._context.settings.store_bytes // 4:
                raise LimitExceededError(
                    "The result's matrices, expressions and metadata are too large to store. "
                    "Lower repeat, or raise KETLAB_STORE_BYTES on the server."
                )
            if op.name == RESET:
                self.active_wires.difference_update(op.wires if op.condition == ALWAYS else ())
            elif op.name != BARRIER:
                self.active_wires.update(op.wires)
            segment.append(op)
        self._segments.append((segment, repeat, registers))

    def _merge_registers(self, registers: Sequence[Register]) -> None:
        for register in registers:
            earlier = self._registers.setdefault(register.name, register)
            if (earlier.size is None) != (register.size is None):
                raise InvalidInputError(
                    f"{format_value(register.name)} is a single bit in one part and a register in "
                    "another. Rename one of them."
                )
            if (register.size or 0) > (earlier.size or 0):
                self._registers[register.name] = register
        if registers and (bit_count := sum(self._count_register_bits())) > MAX_CLASSICAL_BITS:
            raise LimitExceededError(
                f"The parts have {bit_count} classical bits; the limit is {MAX_CLASSICAL_BITS}."
            )

    def _count_register_bits(self) -> list[int]:
        return [1 if size is None else size for _, size in self._registers.values()]

    def build_circuit(self, n_wires: int) -> Circuit:
        """Return the appended parts as one circuit, with every recorded phase as gates."""
        offsets = accumulate(self._count_register_bits(), initial=0)
        offset_by_name = dict(zip(self._registers, offsets, strict=False))
        ops: list[Op] = []
        written_bits: set[int] = set()
        for segment, repeat, registers in self._segments:
            self._context.throttle_and_check()
            bits = [
                offset_by_name[name] + index
                for name, size in registers
                for index in range(1 if size is None else size)
            ]
            remapped = [_remap_bits(op, bits) for op in self._context.iterate_with_checks(segment)]
            new_bits = {op.bit for op in remapped if op.bit is not None}
            if new_bits & written_bits:
                self._context.add_warning(
                    "A part overwrites classical bits that an earlier part measured, because parts "
                    "share the registers of the same name. To keep both results, rename one."
                )
            written_bits |= new_bits
            ops += remapped * repeat
        return Circuit(
            n_wires,
            tuple(ops),
            tuple(self._registers.values()),
            self._dtype,
            omitted_phase=0.0 if self._has_known_phase else None,
        )
