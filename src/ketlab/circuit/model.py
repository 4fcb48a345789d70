"""The immutable circuit that every reader produces and every tool takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ketlab.circuit.angles import (
    Angle,
    Expression,
    Symbol,
    Symbolic,
    iterate_symbols,
    substitute_symbols,
)
from ketlab.circuit.conditions import ALWAYS, Condition, get_condition_bits
from ketlab.errors import InvalidInputError, format_value, suggest_names

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MEASURE, RESET, BARRIER = "measure", "reset", "barrier"
MAX_CLASSICAL_BITS = 1 << 16
_SYMBOLIC_TYPES = frozenset((Symbol, Expression))


class IrExtras(NamedTuple):
    """Fields of an ir instruction that do not affect its meaning, kept for the content hash."""

    params: Mapping[str, Any]
    matrix: Any
    metadata: Mapping[str, Any]


class Op(NamedTuple):
    """One instruction. In a matrix the first wire is the most significant bit."""

    name: str
    wires: tuple[int, ...]
    params: tuple[Angle, ...] = ()
    bit: int | None = None
    condition: Condition = ALWAYS
    matrix: NDArray[np.complex128] | None = None
    kraus: tuple[NDArray[np.complex128], ...] | None = None
    extras: IrExtras | None = None

    @property
    def is_symbolic(self) -> bool:
        return not _SYMBOLIC_TYPES.isdisjoint(map(type, self.params))

    @property
    def bits(self) -> set[int]:
        """The classical bits that the instruction reads or writes."""
        return get_condition_bits(self.condition) | (set() if self.bit is None else {self.bit})


def collect_wires(ops: Iterable[Op]) -> set[int]:
    """Return the wires on which any of `ops` acts."""
    return {wire for op in ops for wire in op.wires}


class Register(NamedTuple):
    """A classical register. `size` is None for a single bit, which has no index."""

    name: str
    size: int | None

    @property
    def labels(self) -> list[str]:
        return [self.name] if self.size is None else [f"{self.name}[{k}]" for k in range(self.size)]


class Observable(NamedTuple):
    """A weighted Pauli string that an ir circuit declares."""

    name: str
    wires: tuple[int, ...]
    coefficient: Angle | complex
    metadata: Mapping[str, Any]


class MeasurementRequest(NamedTuple):
    """A result that an ir circuit requests, as opposed to a `measure` instruction."""

    kind: str
    wires: tuple[int, ...]
    shots: int | None
    metadata: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Circuit:
    """Instructions on `n_wires` wires, with the classical registers and ir fields."""

    n_wires: int
    ops: tuple[Op, ...]
    registers: tuple[Register, ...] = ()
    dtype: str = "complex64"
    observables: tuple[Observable, ...] = ()
    measurements: tuple[MeasurementRequest, ...] = ()
    # None stands for the value that FlagQuantum writes when it builds a circuit from gates.
    shape: tuple[int, ...] | None = None
    metadata: Mapping[str, Any] | None = field(default=None, repr=False)
    # The circuit stands for exp(i·omitted_phase) times its ops; None if a tool dropped that phase.
    # It is not in the ir or the content hash, and only composition and export apply it.
    omitted_phase: Angle | None = 0.0

    def with_ops(self, ops: Iterable[Op]) -> Circuit:
        """Return a copy with other instructions."""
        return replace(self, ops=tuple(ops))

    def with_unknown_phase(self) -> Circuit:
        """Return a copy that is marked as correct only up to a global phase."""
        return replace(self, omitted_phase=None)

    @cached_property
    def bit_labels(self) -> list[str]:
        return [label for register in self.registers for label in register.labels]

    @property
    def active_wires(self) -> set[int]:
        """The wires on which any instruction other than a barrier acts."""
        return collect_wires(op for op in self.ops if op.name != BARRIER)

    @cached_property
    def symbols(self) -> list[str]:
        """The sorted names of all symbols."""
        angles = [angle for op in self.ops for angle in op.params if isinstance(angle, Symbolic)]
        angles += [
            observable.coefficient
            for observable in self.observables
            if isinstance(observable.coefficient, Symbolic)
        ]
        return sorted({name for angle in angles for name in iterate_symbols(angle)})

    def check_symbol_names(self, names: Iterable[str], label: str = "values") -> None:
        """Raise InvalidInputError if one of `names`, from the argument `label`, is no symbol."""
        known = set(self.symbols)
        for name in names:
            if name not in known:
                raise InvalidInputError(
                    f"{label} names {format_value(name)}, which is not a symbol of the circuit."
                    f"{suggest_names(name, self.symbols)} Its symbols are "
                    f"{format_value(self.symbols)}."
                )

    def bind_symbols(self, values: Mapping[str, float], *, partial: bool = False) -> Circuit:
        """Return the circuit with `values` for its symbols: all of them, unless `partial`."""
        self.check_symbol_names(values)
        if not partial and (missing := [name for name in self.symbols if name not in values]):
            raise InvalidInputError(
                f"The circuit has symbols with no value: {format_value(missing)}. "
                "Give each one a number in `values`."
            )
        if not values:
            return self

        def bind_angle(angle: Any) -> Any:
            return substitute_symbols(angle, values) if isinstance(angle, Symbolic) else angle

        ops = (
            op._replace(params=tuple(map(bind_angle, op.params))) if op.params else op
            for op in self.ops
        )
        observables = (
            observable._replace(coefficient=bind_angle(observable.coefficient))
            for observable in self.observables
        )
        phase = bind_angle(self.omitted_phase)
        return replace(self, ops=tuple(ops), observables=tuple(observables), omitted_phase=phase)

    @cached_property
    def final_measurement_indices(self) -> frozenset[int]:
        """The indices of the measurements that commute with all later instructions."""
        if not self.registers:
            return frozenset()
        final: set[int] = set()
        later_wires: set[int] = set()
        later_bits: set[int] = set()
        for index in reversed(range(len(self.ops))):
            op = self.ops[index]
            is_unconditional = op.condition == ALWAYS
            if (
                op.name == MEASURE
                and is_unconditional
                and not (op.wires[0] in later_wires or op.bit in later_bits)
            ):
                final.add(index)
            elif op.name != BARRIER:
                later_wires.update(op.wires)
                if op.name == MEASURE or not is_unconditional:
                    later_bits |= op.bits
        return frozenset(final)

    @cached_property
    def initial_reset_indices(self) -> frozenset[int]:
        """The indices of the resets of wires that are still in |0⟩, because no gate used them."""
        indices: set[int] = set()
        used_wires: set[int] = set()
        for index, op in enumerate(self.ops):
            if op.name == RESET and op.wires[0] not in used_wires:
                indices.add(index)
            elif op.name != BARRIER:
                used_wires.update(op.wires)
        return frozenset(indices)

    @cached_property
    def first_dynamic_index(self) -> int | None:
        """The index of the first mid-circuit measurement, reset or conditional instruction."""
        for index, op in enumerate(self.ops):
            if op.name == MEASURE or op.name == RESET:
                if (
                    index not in self.final_measurement_indices
                    and index not in self.initial_reset_indices
                ):
                    return index
            elif op.condition != ALWAYS:
                return index
        return None

    def split_final_measurements(self) -> tuple[list[Op], list[Op]]:
        """Return the other instructions, and the final measurements."""
        final = self.final_measurement_indices
        if not final:
            return list(self.ops), []
        body = [op for index, op in enumerate(self.ops) if index not in final]
        return body, [self.ops[index] for index in sorted(final)]
