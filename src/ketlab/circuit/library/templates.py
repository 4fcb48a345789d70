"""Generators of standard circuits, whose size is checked before they are built."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby, islice
from typing import NamedTuple

from ketlab.circuit.angles import Angle, Symbol, require_valid_angle
from ketlab.circuit.gates import PI, create_op
from ketlab.circuit.library.pauli_rotations import build_pauli_rotation, concatenate_blocks
from ketlab.circuit.model import Circuit, Op
from ketlab.circuit.pauli import Term, merge_like_terms
from ketlab.runtime.context import ExecutionContext


class LazyCircuit(NamedTuple):
    """A circuit whose gates are not yet generated, with a lower bound on their count."""

    n_wires: int
    min_gate_count: int
    ops: Iterable[Op]


def build_within_limits(lazy_circuit: LazyCircuit, name: str, context: ExecutionContext) -> Circuit:
    """Generate the circuit, and raise LimitExceededError as soon as it exceeds max_gates."""
    label = f"Minimum gate count of this {name} circuit"
    context.check_limit("max_gates", lazy_circuit.min_gate_count, label)
    ops = tuple(
        islice(context.iterate_with_checks(lazy_circuit.ops), context.settings.max_gates + 1)
    )
    context.check_limit("max_gates", len(ops), label)
    return Circuit(lazy_circuit.n_wires, ops)


def generate_ghz(n_wires: int) -> Iterator[Op]:
    """Yield a GHZ circuit. Entangling outward from the middle wire halves the depth."""
    middle = (n_wires - 1) // 2
    yield create_op("h", middle)
    yield from (create_op("cx", wire, wire + 1) for wire in range(middle, n_wires - 1))
    yield from (create_op("cx", wire, wire - 1) for wire in range(middle, 0, -1))


def generate_w_state(n_wires: int) -> Iterator[Op]:
    """Yield a W state in 2n - 3 cx: each wire keeps 1/n of the excitation and passes the rest."""
    yield create_op("x", 0)
    for wire in range(1, n_wires):
        kept_amplitude = math.sqrt(1 / (n_wires - wire + 1))
        if wire == 1:
            yield create_op("ry", wire, angle=2 * math.acos(kept_amplitude))
        else:  # on a target in |0⟩, a controlled rotation takes one cx
            angle = math.asin(kept_amplitude)
            yield from (
                create_op("ry", wire, angle=angle),
                create_op("cx", wire - 1, wire),
                create_op("ry", wire, angle=-angle),
            )
        yield create_op("cx", wire, wire - 1)


def generate_qft(n_wires: int) -> Iterator[Op]:
    """Yield the quantum Fourier transform, with its final swaps."""
    for wire in range(n_wires):
        yield create_op("h", wire)
        for other in range(wire + 1, n_wires):
            yield create_op("cphase", other, wire, angle=math.ldexp(PI, wire - other))
    yield from (create_op("swap", wire, n_wires - 1 - wire) for wire in range(n_wires // 2))


def generate_hardware_efficient(
    n_wires: int, layers: int, pairs: Sequence[Sequence[int]]
) -> Iterator[Op]:
    """Yield `layers` of cx on `pairs`, between layers of ry and rz with their own symbols."""
    digits = len(str(2 * n_wires * (layers + 1) - 1))  # so that sorted names keep their order
    symbols = (Symbol(f"theta_{k:0{digits}}") for k in count())
    for layer in range(layers + 1):
        if layer:
            yield from (create_op("cx", *pair) for pair in pairs)
        for name in ("ry", "rz"):
            yield from (create_op(name, wire, angle=next(symbols)) for wire in range(n_wires))


def merge_non_identity_terms(terms: Iterable[Term]) -> list[Term]:
    """Add like terms, and drop zero and identity terms, which change only the global phase."""
    return [term for term in merge_like_terms(terms) if term.pauli and term.coefficient]


def build_maxcut_terms(edges: Sequence[tuple[int, int, float]]) -> list[Term]:
    """Return minus the weight of the cut, so that the lowest energy is the maximum cut."""
    couplings = [Term(((min(a, b), "Z"), (max(a, b), "Z")), weight / 2) for a, b, weight in edges]
    return [Term((), -math.fsum(term.coefficient for term in couplings)), *couplings]


def get_cost_scale(terms: Sequence[Term]) -> float:
    """Return the largest edge weight of a cut. Dividing by it keeps optimal angles near 1."""
    return 2 * max(abs(term.coefficient) for term in terms)


def generate_qaoa(n_wires: int, layers: int, terms: Sequence[Term]) -> Iterator[Op]:
    """Yield `layers` of QAOA for the diagonal `terms`, with the symbols gamma_k and beta_k."""
    cost_scale = get_cost_scale(terms)
    yield from (create_op("h", wire) for wire in range(n_wires))
    for layer in range(1, layers + 1):
        gamma, beta = Symbol(f"gamma_{layer}"), Symbol(f"beta_{layer}")
        yield from concatenate_blocks(
            build_pauli_rotation(pauli, gamma * (2 * weight / cost_scale))
            for pauli, weight in terms
        )
        yield from (create_op("rx", wire, angle=beta * 2) for wire in range(n_wires))


def generate_trotter(terms: Sequence[Term], time: Angle, layers: int, order: int) -> Iterator[Op]:
    """Yield exp(-iHt) in `layers` steps. At order 2 a step runs the terms forward and backward."""
    layer = terms if order == 1 else [*terms, *reversed(terms)]
    runs = groupby(term for _ in range(layers) for term in layer)
    time_fractions = ((term, sum(1 for _ in run) / (layers * order)) for term, run in runs)
    if len(terms) == 1:  # one term needs no splitting
        time_fractions = ((term, 1.0) for term in terms)
    return concatenate_blocks(
        build_pauli_rotation(pauli, require_valid_angle(time * (2 * weight * fraction)))
        for (pauli, weight), fraction in time_fractions
    )
