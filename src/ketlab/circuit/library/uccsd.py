"""The unitary coupled-cluster ansatz with single and double excitations, under Jordan-Wigner."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, combinations, product
from math import comb
from typing import NamedTuple

from ketlab.circuit.angles import Symbol
from ketlab.circuit.gates import create_op
from ketlab.circuit.library.pauli_rotations import build_excitation, concatenate_blocks
from ketlab.circuit.model import Op
from ketlab.errors import InvalidInputError

SPIN_ORDERS = ("interleaved", "blocked")
_MIN_GATES_PER_DOUBLE = 16


class Excitation(NamedTuple):
    """Electrons that move from the spin orbitals `sources` to `targets`."""

    sources: tuple[int, ...]
    targets: tuple[int, ...]

    @property
    def symbol(self) -> Symbol:
        kind = "s" if len(self.sources) == 1 else "d"
        return Symbol("_".join(map(str, (kind, *self.sources, *self.targets))))


class _SpinOrbitals(NamedTuple):
    occupied: range
    virtual: range

    def iterate_excitations(self, size: int) -> Iterator[Excitation]:
        for sources in combinations(self.occupied, size):
            for targets in combinations(self.virtual, size):
                yield Excitation(sources, targets)

    def count_excitations(self, size: int) -> int:
        return comb(len(self.occupied), size) * comb(len(self.virtual), size)


@dataclass(frozen=True)
class Orbitals:
    """The Hartree-Fock state. An odd electron has spin up."""

    up: _SpinOrbitals
    down: _SpinOrbitals

    @classmethod
    def from_electron_count(cls, n_wires: int, n_electrons: int, spin_order: str) -> "Orbitals":
        """Occupy the lowest spin orbitals. `spin_order` is one of SPIN_ORDERS."""
        if n_wires % 2:
            raise InvalidInputError(
                f"uccsd needs two wires for each orbital, so n_qubits must be even, not {n_wires}."
            )
        if not 0 < n_electrons < n_wires:
            raise InvalidInputError(
                f"uccsd needs both filled and empty spin orbitals, so n_electrons must be from 1 "
                f"to {n_wires - 1}, not {n_electrons}."
            )
        if n_wires == 2:
            raise InvalidInputError(
                "uccsd has no excitation within one orbital. Use n_qubits of 4 or more."
            )
        wires = range(n_wires)
        if spin_order == "blocked":
            up, down = wires[: n_wires // 2], wires[n_wires // 2 :]
        else:
            up, down = wires[::2], wires[1::2]
        up_count = (n_electrons + 1) // 2
        down_count = n_electrons // 2
        return cls(
            _SpinOrbitals(up[:up_count], up[up_count:]),
            _SpinOrbitals(down[:down_count], down[down_count:]),
        )

    @property
    def up_wires(self) -> list[int]:
        return [*self.up.occupied, *self.up.virtual]

    @property
    def _double_count(self) -> int:
        return (
            self.up.count_excitations(1) * self.down.count_excitations(1)
            + self.up.count_excitations(2)
            + self.down.count_excitations(2)
        )

    @property
    def excitation_count(self) -> int:
        return self._double_count + self.up.count_excitations(1) + self.down.count_excitations(1)

    @property
    def min_gate_count(self) -> int:
        doubles = self._double_count
        return _MIN_GATES_PER_DOUBLE * doubles if doubles > 1 else 1

    def list_excitations(self) -> list[Excitation]:
        """Return the excitations that conserve the spin's z component: doubles, then singles."""
        mixed = (
            Excitation(tuple(sorted(a.sources + b.sources)), tuple(sorted(a.targets + b.targets)))
            for a, b in product(self.up.iterate_excitations(1), self.down.iterate_excitations(1))
        )
        doubles = chain(mixed, self.up.iterate_excitations(2), self.down.iterate_excitations(2))
        return sorted(doubles) + sorted(
            chain(self.up.iterate_excitations(1), self.down.iterate_excitations(1))
        )


def _generate_two_orbital_circuit(orbitals: Orbitals) -> Iterator[Op]:
    """Yield the state for two electrons in two orbitals (hydrogen), in 3 or 4 two-wire gates.

    Each electron has two spin orbitals, so one wire encodes its occupation until the end.
    """
    double, *singles = orbitals.list_excitations()
    up, down = double.targets
    yield from (create_op("ry", up, angle=double.symbol), create_op("cx", up, down))
    yield from (create_op("ry", single.targets[0], angle=single.symbol) for single in singles)
    if double.sources[1] < up:  # interleaved: an excited up electron crosses the down one
        yield from (create_op("cz", up, down), create_op("z", up))
    for (source,), (target,) in singles:
        yield from (create_op("x", source), create_op("cx", target, source))


def generate_uccsd(orbitals: Orbitals) -> Iterator[Op]:
    """Yield the Hartree-Fock state and one rotation for each excitation."""
    if all(len(wires) == 1 for wires in (*orbitals.up, *orbitals.down)):
        yield from _generate_two_orbital_circuit(orbitals)
        return
    yield from (
        create_op("x", wire) for wire in sorted((*orbitals.up.occupied, *orbitals.down.occupied))
    )
    yield from concatenate_blocks(
        build_excitation(*excitation, excitation.symbol)
        for excitation in orbitals.list_excitations()
    )
