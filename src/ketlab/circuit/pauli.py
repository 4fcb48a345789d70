"""Pauli strings and weighted sums of them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ketlab.circuit.model import Op

Pauli: TypeAlias = tuple[tuple[int, str], ...]
"""(wire, letter) for each wire that is not the identity, by ascending wire."""

# X2P is rx(π/2), which maps Y to Z. Unlike RX it is native, and a Clifford gate by name.
Z_BASIS_CHANGES = {"X": ("H", "h"), "Y": ("X2P", "sx")}  # in QCIS, and in the gate table


class Term(NamedTuple):
    """A Pauli string with its coefficient."""

    pauli: Pauli
    coefficient: float = 1.0


@lru_cache(4096)
def _format_factor(factor: tuple[int, str]) -> str:
    return f"{factor[1]}{factor[0]}"


def format_pauli(pauli: Pauli) -> str:
    """Return the sparse form, such as "X0 Z3", or "I" for the identity."""
    return " ".join(map(_format_factor, pauli)) or "I"


def get_pauli_wires(pauli: Pauli) -> list[int]:
    """Return the wires on which `pauli` is not the identity."""
    return [wire for wire, _ in pauli]


def build_basis_change(basis: Pauli) -> list[Op]:
    """Return the gates after which a Z measurement measures each factor of `basis`."""
    return [Op(Z_BASIS_CHANGES[letter][1], (wire,)) for wire, letter in basis if letter != "Z"]


def merge_like_terms(terms: Iterable[Term]) -> list[Term]:
    """Add the coefficients of equal Pauli strings, in order of first appearance."""
    coefficients_by_pauli: dict[Pauli, list[float]] = defaultdict(list)
    for pauli, coefficient in terms:
        coefficients_by_pauli[pauli].append(coefficient)
    return [Term(pauli, math.fsum(values)) for pauli, values in coefficients_by_pauli.items()]


def is_diagonal(terms: Iterable[Term]) -> bool:
    """Return True if the terms contain only Z and identity factors."""
    return all(letter == "Z" for term in terms for _, letter in term.pauli)


def format_pauli_sum(terms: Iterable[Term]) -> str:
    """Return the sum as text that parses back to the same terms."""
    parts = []
    for pauli, coefficient in terms:
        magnitude = repr(abs(coefficient)).removesuffix(".0")
        parts.append("-" if coefficient < 0 else "+")
        parts.append(f"{magnitude} {format_pauli(pauli)}" if pauli else magnitude)
    return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])
