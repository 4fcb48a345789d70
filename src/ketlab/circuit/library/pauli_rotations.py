"""Rotations about Pauli strings and fermionic excitations, in few two-wire gates."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ketlab.circuit.angles import Angle
from ketlab.circuit.gates import GATES, create_op
from ketlab.circuit.model import Op
from ketlab.circuit.pauli import Pauli, get_pauli_wires

_BASIS_CHANGE_GATES = {"X": ("h",), "Y": ("sx",), "Z": ()}


class ConjugatedBlock(NamedTuple):
    """The gates `outer`, then `inner`, then the inverse of `outer`."""

    outer: list[Op]
    inner: list[Op]


def _invert_fixed_gates(outer: Sequence[Op]) -> list[Op]:
    return [Op(GATES[step.name].inverse or "", step.wires) for step in reversed(outer)]


def concatenate_blocks(blocks: Iterable[ConjugatedBlock]) -> Iterator[Op]:
    """Yield the blocks in order, cancelling the common prefix of adjacent `outer` gates."""
    applied: list[Op] = []
    for outer, inner in blocks:
        common_length = 0
        while (
            common_length < min(len(outer), len(applied))
            and outer[common_length] == applied[common_length]
        ):
            common_length += 1
        yield from (*_invert_fixed_gates(applied[common_length:]), *outer[common_length:], *inner)
        applied = outer
    yield from _invert_fixed_gates(applied)


def build_pauli_rotation(pauli: Pauli, angle: Angle) -> ConjugatedBlock:
    """Build exp(-i·angle·P/2) for the Pauli string P."""
    wires = get_pauli_wires(pauli)
    letters = "".join(letter for _, letter in pauli)
    if (name := f"r{letters.lower()}") in GATES:
        return ConjugatedBlock([], [create_op(name, *wires, angle=angle)])
    outer = []
    for index, (wire, letter) in enumerate(pauli):
        outer += [create_op(name, wire) for name in _BASIS_CHANGE_GATES[letter]]
        if 0 < index < len(wires) - 1:
            outer.append(create_op("cx", wires[index - 1], wire))
    return ConjugatedBlock(outer, [create_op("rzz", *wires[-2:], angle=angle)])


def _build_pattern_controlled_ry(
    pivot: int, pattern: dict[int, int], angle: Angle, sign: int
) -> list[Op]:
    """Build ry(sign·angle) on `pivot` where the other wires have the values in `pattern`.

    The projector on the pattern is a sum over parities of those wires. A Gray code visits each
    parity with one cx, which flips the sign of the rotation where that parity is odd.
    """
    controls = list(pattern)
    count = 1 << len(pattern)
    ops = []
    for step in range(1, count + 1):
        control = controls[min((step & -step).bit_length(), len(controls)) - 1]
        ops += [
            create_op("ry", pivot, angle=angle * (sign / count)),
            create_op("cx", control, pivot),
        ]
        sign *= -1 if pattern[control] else 1
    return ops


def build_excitation(
    sources: Sequence[int], targets: Sequence[int], angle: Angle
) -> ConjugatedBlock:
    """Build exp(angle·(T - T†)/2) under Jordan-Wigner, for T = a†(t0) a†(t1) … a(s1) a(s0)."""
    involved = sorted((*sources, *targets))
    sign = 1
    occupied = set(sources)
    for wire in (*sources, *reversed(targets)):
        sign *= (-1) ** sum(other < wire for other in occupied)
        occupied ^= {wire}
    ends = zip(involved[::2], involved[1::2], strict=True)
    string = [wire for low, high in ends for wire in range(low + 1, high)]
    pivot = targets[0]
    pattern = {wire: int(wire in sources) for wire in involved if wire != pivot}
    # After the cx fan-out, the two states that T couples differ only on the pivot. Each electron
    # under the Jordan-Wigner string then flips the sign of the rotation.
    outer = [create_op("cx", *pair) for pair in pairwise(string)]
    outer += [create_op("cx", pivot, wire) for wire in pattern]
    outer += [create_op("cx", wire, pivot) for wire in string[-1:]]
    return ConjugatedBlock(outer, _build_pattern_controlled_ry(pivot, pattern, angle, sign))
