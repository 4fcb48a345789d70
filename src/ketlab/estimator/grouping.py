"""Group the terms that commute qubit-wise, so that each group needs one job.

A grouping is a colouring of the graph whose edges join conflicting terms. That graph may have 50
million edges, so it is never built: a set of terms is an integer mask, with one bit for each term.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from ketlab.circuit.pauli import Pauli, Term
from ketlab.estimator.jobs import UNGROUPED
from ketlab.runtime.context import ExecutionContext

PauliFactor = tuple[int, str]
TermGroups = list[list[Term]]

_MAX_RECOLOR_PASSES = 100
# Terms and factors visited. A time limit would make the grouping vary between calls.
_MAX_RECOLOR_VISITS = 400_000


class _ConflictGraph:
    """Bit k of a mask stands for terms[k]. The first of `ordered_terms` has the highest bit."""

    def __init__(self, ordered_terms: Sequence[Term], context: ExecutionContext) -> None:
        self.terms = ordered_terms[::-1]
        self.full_mask = (1 << len(ordered_terms)) - 1
        self._mask_by_factor: dict[PauliFactor, int] = defaultdict(int)
        for index, term in enumerate(context.iterate_with_checks(self.terms)):
            bit = 1 << index
            for factor in term.pauli:
                self._mask_by_factor[factor] |= bit
        self._mask_by_wire: dict[int, int] = defaultdict(int)
        for (wire, _), mask in self._mask_by_factor.items():
            self._mask_by_wire[wire] |= mask

    def find_conflicts(self, factors: Iterable[PauliFactor]) -> int:
        """Return the mask of the terms that have a different Pauli on a wire of `factors`."""
        masks = (self._mask_by_wire[factor[0]] ^ self._mask_by_factor[factor] for factor in factors)
        return reduce(or_, masks, 0)

    def list_terms(self, mask: int) -> list[Term]:
        """Return the terms in `mask`, in their original order."""
        terms = []
        while mask:
            index = mask.bit_length() - 1
            terms.append(self.terms[index])
            mask ^= 1 << index
        return terms

    def compute_clique_size(self) -> int:
        """Return the size of a greedy clique, which is a lower bound on the number of groups."""
        clique_size = 0
        candidates = self.full_mask
        while candidates:
            clique_size += 1
            candidates &= self.find_conflicts(self.terms[candidates.bit_length() - 1].pauli)
        return clique_size

    def color_greedily(self, *, prefer_shared_factors: bool = False) -> TermGroups:
        """Return a colouring that fills one group at a time.

        `prefer_shared_factors` first adds the terms that share a factor with the group, which
        finds the regular pattern of a lattice Hamiltonian.
        """
        groups = []
        ungrouped = self.full_mask
        while ungrouped:
            basis: set[PauliFactor] = set()
            group = []
            compatible = ungrouped
            preferred = 0
            while compatible:
                index = ((compatible & preferred) or compatible).bit_length() - 1
                group.append(self.terms[index])
                compatible ^= 1 << index
                ungrouped ^= 1 << index
                if new_factors := set(self.terms[index].pauli) - basis:
                    basis |= new_factors
                    compatible &= ~self.find_conflicts(new_factors)
                    if prefer_shared_factors:
                        for factor in new_factors:
                            preferred |= self._mask_by_factor[factor]
            groups.append(group)
        return groups


def _get_measurement_basis(group: Iterable[Term]) -> Pauli:
    return tuple(sorted({factor for term in group for factor in term.pauli}))


def _compute_grouping_cost(groups: TermGroups) -> tuple[int, float]:
    """Return the job count, then a proxy for shots, which is lower if large terms share a job."""
    norms = (math.hypot(*(term.coefficient for term in group)) for group in groups)
    return len(groups), math.fsum(norms)


def _minimize_group_count(terms: Sequence[Term], context: ExecutionContext) -> TermGroups:
    """Return the lowest-cost colouring found. The search is deterministic."""
    by_coefficient = _ConflictGraph(sorted(terms, key=lambda term: -abs(term.coefficient)), context)
    by_degree = _ConflictGraph(
        sorted(
            context.iterate_with_checks(terms),
            key=lambda term: -by_coefficient.find_conflicts(term.pauli).bit_count(),
        ),
        context,
    )
    initial_colorings = [
        graph.color_greedily(prefer_shared_factors=prefer_shared_factors)
        for graph in (by_coefficient, by_degree)
        for prefer_shared_factors in (False, True)
    ]
    best = current = min(initial_colorings, key=_compute_grouping_cost)
    min_group_count = by_degree.compute_clique_size()
    rng = random.Random(0)
    visits_per_pass = 1 + sum(4 + len(term.pauli) for term in terms)
    # Culberson's iterated greedy: recolouring group by group never increases the group count.
    for iteration in range(min(_MAX_RECOLOR_PASSES, _MAX_RECOLOR_VISITS // visits_per_pass)):
        if len(best) <= min_group_count:
            break
        reordered = rng.sample(current, len(current)) if iteration % 3 == 2 else current[::-1]
        graph = _ConflictGraph([term for group in reordered for term in group], context)
        current = graph.color_greedily()
        best = min(best, current, key=_compute_grouping_cost)
    return best


def _assign_to_bases(
    terms: Sequence[Term], bases: Sequence[Pauli], context: ExecutionContext
) -> TermGroups:
    """Assign each term to its first compatible basis. Any remaining terms form a last group."""
    graph = _ConflictGraph(terms, context)
    groups = []
    ungrouped = graph.full_mask
    for basis in context.iterate_with_checks([*bases, ()]):
        compatible = ungrouped & ~graph.find_conflicts(basis)
        groups.append(graph.list_terms(compatible))
        ungrouped ^= compatible
    return [group for group in groups if group]


def group_terms(
    observable: Sequence[Term],
    grouping: str,
    context: ExecutionContext,
    bases: Sequence[Pauli] | None = None,
) -> list[tuple[Pauli, list[Term]]]:
    """Return each measurement basis with its terms, omitting the identity term.

    Each group is filled before the next, so the `bases` of an earlier plan reproduce its groups.
    """
    terms = [term for term in observable if term.pauli]
    if grouping == UNGROUPED:
        groups = [[term] for term in terms]
    elif bases is None:
        groups = _minimize_group_count(terms, context)
    else:
        groups = _assign_to_bases(terms, bases, context)
    return [(_get_measurement_basis(group), group) for group in groups]
