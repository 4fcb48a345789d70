"""Boolean operations on classical conditions."""

import random
from itertools import product

from ketlab.circuit.conditions import and_conditions, negate_condition, or_conditions

SEED = 2027


def test_condition_operators_match_truth_tables_with_disjoint_clauses():
    rng = random.Random(SEED)
    states = list(product((0, 1), repeat=4))

    def compute_truth_table(condition):
        """Return the number of satisfied clauses for each bit assignment."""
        return [
            sum(all(state[bit] == value for bit, value in clause) for clause in condition)
            for state in states
        ]

    conditions = [(((bit, 1),),) for bit in range(4)]
    for _ in range(500):
        a = rng.choice(conditions)
        b = rng.choice(conditions)
        results = and_conditions(a, b), or_conditions(a, b), negate_condition(a)
        pairs = list(zip(compute_truth_table(a), compute_truth_table(b), strict=True))
        assert compute_truth_table(results[0]) == [x & y for x, y in pairs]
        assert compute_truth_table(results[1]) == [x | y for x, y in pairs]
        assert compute_truth_table(results[2]) == [1 - x for x, _ in pairs]
        conditions += [
            condition for condition in results if 0 < sum(compute_truth_table(condition)) < 16
        ]
