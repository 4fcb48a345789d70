"""Check a UCCSD circuit's spin order against the symmetries of a Hamiltonian.

UCCSD conserves the electron count on its spin-up wires. A Hamiltonian in the same spin order does
too: it commutes with the sum of Z over those wires.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from ketlab.circuit.library.uccsd import SPIN_ORDERS, Orbitals
from ketlab.circuit.model import Circuit
from ketlab.circuit.pauli import Term
from ketlab.engine.precision import SINGLE
from ketlab.errors import InvalidInputError, format_value
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers.spectrum import RealVector
from ketlab.variational.objective import open_objective

_EXCITATION_SYMBOL = re.compile(r"s(?:_\d+){2}|d(?:_\d+){4}")
# Commutator norms, relative to the norm of the off-diagonal coefficients.
_MIN_VIOLATION = 1e-6
_MAX_VIOLATION_RATIO = 0.05  # of a conserved count to a violated one; allows rounded coefficients
_MAX_WIRES = 64  # a wider UCCSD state cannot be simulated


def _match_templates(circuit: Circuit) -> list[tuple[int, str, Orbitals]]:
    """Return (n_electrons, spin_order, orbitals) for each template with the circuit's symbols."""
    wire_count = circuit.n_wires
    symbols = set(circuit.symbols)
    if wire_count % 2 or not 4 <= wire_count <= _MAX_WIRES:
        return []
    if not all(map(_EXCITATION_SYMBOL.fullmatch, symbols)):
        return []
    candidates = (
        (
            electron_count,
            spin_order,
            Orbitals.from_electron_count(wire_count, electron_count, spin_order),
        )
        for electron_count in range(1, wire_count)
        for spin_order in SPIN_ORDERS
    )
    return [
        (electron_count, spin_order, orbitals)
        for electron_count, spin_order, orbitals in candidates
        if orbitals.excitation_count == len(symbols)
        and {excitation.symbol.name for excitation in orbitals.list_excitations()} == symbols
    ]


def _compute_commutator_gram(
    terms: Sequence[Term], wire_count: int, context: ExecutionContext
) -> RealVector:
    """Return G such that s·G·s is the squared relative norm of [H, Σ s[k] Z_k] / 2."""
    from scipy.sparse import coo_array

    off_diagonal = [term for term in terms if any(letter != "Z" for _, letter in term.pauli)]
    norm = math.hypot(*(term.coefficient for term in off_diagonal))
    if not norm:
        return np.zeros((wire_count, wire_count))
    row_by_pauli: dict[tuple[int, int], int] = {}
    rows = []
    columns = []
    entries = []
    for pauli, coefficient in context.iterate_with_checks(off_diagonal):
        x_mask = sum(1 << wire for wire, letter in pauli if letter != "Z")
        z_mask = sum(1 << wire for wire, letter in pauli if letter != "X")
        for wire, letter in pauli:
            if letter != "Z":  # [X, Z] = -2iY and [Y, Z] = 2iX
                commutator_masks = (x_mask, z_mask ^ (1 << wire))
                rows.append(row_by_pauli.setdefault(commutator_masks, len(row_by_pauli)))
                columns.append(wire)
                entries.append(coefficient / norm * (1 if letter == "Y" else -1))
    commutators = coo_array((entries, (rows, columns)), (len(row_by_pauli), wire_count)).tocsr()
    return np.asarray((commutators.T @ commutators).toarray())


def _compute_violation(gram: RealVector, wires: Sequence[int]) -> float:
    return math.sqrt(max(float(gram[np.ix_(wires, wires)].sum()), 0.0))


def _find_conserved_half(gram: RealVector, tolerance: float) -> list[int] | None:
    """Return half of the wires, including wire 0, whose electron count H conserves, or None."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    null_space = eigenvectors[:, eigenvalues * len(gram) <= tolerance**2]
    distances = np.linalg.norm(null_space - null_space[0], axis=1)
    wires = sorted(np.argsort(distances)[: len(gram) // 2].tolist())
    return wires if _compute_violation(gram, wires) <= tolerance else None


def _is_up_count_conserved(circuit: Circuit, orbitals: Orbitals, context: ExecutionContext) -> bool:
    """Return True if the circuit conserves the electron count on `orbitals.up_wires`.

    A routed circuit keeps the template's symbols but not its wires, so test it at a random point.
    """
    terms = [Term(((wire, "Z"),)) for wire in orbitals.up_wires]
    point = np.random.default_rng(0).uniform(0.5, 1.5, (1, len(circuit.symbols)))
    with open_objective(
        circuit, terms, SINGLE, "cpu", 1, "Checking the spin order", context
    ) as objective:
        (actual_z_sum,) = objective.compute_energies(1, lambda start, stop: point)
    expected_z_sum = len(orbitals.up.virtual) - len(orbitals.up.occupied)
    return bool(abs(actual_z_sum - expected_z_sum) < 1e-3)


def check_spin_order(
    circuit: Circuit, terms: Sequence[Term], context: ExecutionContext, *, refuse: bool = True
) -> None:
    """Raise InvalidInputError if `circuit` is UCCSD and its spin order is not the Hamiltonian's.

    With `refuse` False, add the message as a warning.
    """
    if not (templates := _match_templates(circuit)):
        return
    wire_count = circuit.n_wires
    gram = _compute_commutator_gram(terms, wire_count, context)
    violations = [_compute_violation(gram, orbitals.up_wires) for *_, orbitals in templates]
    violation = min(violations)
    electron_count, spin_order, orbitals = templates[violations.index(violation)]
    if violation <= _MIN_VIOLATION:
        return
    tolerance = _MAX_VIOLATION_RATIO * violation
    (other_order,) = set(SPIN_ORDERS) - {spin_order}
    other_wires = Orbitals.from_electron_count(wire_count, electron_count, other_order).up_wires
    conserves_total = _compute_violation(gram, range(wire_count)) <= tolerance
    mismatch = (
        f"The circuit is uccsd with spin_order={spin_order!r}, which conserves the electron count "
        f"on wires {format_value(orbitals.up_wires)}, but the Hamiltonian does not"
    )
    if conserves_total and _compute_violation(gram, other_wires) <= tolerance:
        advice = (
            f"The Hamiltonian is in spin_order={other_order!r}. Use the circuit_id from "
            "build_circuit_tool with "
            f'{{"template": "uccsd", "n_qubits": {wire_count}, "n_electrons": {electron_count}, '
            f'"spin_order": "{other_order}"}}.'
        )
    elif conserves_total and (wires := _find_conserved_half(gram, tolerance)):
        advice = (
            f"The Hamiltonian conserves the count on wires {format_value(wires)}, which matches "
            "neither spin_order. Renumber the Hamiltonian's wires so that those become "
            f"{format_value(orbitals.up_wires)}."
        )
    else:
        if violation > _MAX_VIOLATION_RATIO and _is_up_count_conserved(circuit, orbitals, context):
            context.add_warning(
                f"{mismatch}, so the circuit may not reach its ground state. uccsd requires a "
                "Jordan-Wigner Hamiltonian that conserves the count of each spin."
            )
        return
    if _is_up_count_conserved(circuit, orbitals, context):
        if refuse:
            raise InvalidInputError(f"{mismatch}. {advice}")
        context.add_warning(f"{mismatch}. {advice}")
