"""QASMBench programs with default options, compared with Aer."""

import re
from collections import Counter

import pytest

from tests.support import oracle
from tests.support.client import INVALID_INPUT, SHARED, needs_shared

QASMBENCH_PATHS = sorted((SHARED / "data" / "qasmbench").glob("*.qasm"))


def sample_aer_counts(path, shots):
    """Return Aer's counts for the program at `path`, with the first classical bit leftmost."""
    aer = pytest.importorskip("qiskit_aer")
    from qiskit import transpile

    circuit = oracle.load_qasm2(path.read_text())
    if path.stem == "qugan_n39":  # interleaving the two compared registers keeps bonds small
        order = [0, *range(1, 39, 2), *range(2, 39, 2)]
        circuit = circuit.copy_empty_like().compose(circuit, order)
    transpiled = transpile(
        circuit, basis_gates=["u", "cx", "if_else", "reset"], optimization_level=0
    )
    method = "matrix_product_state" if circuit.num_qubits > 15 else "statevector"
    simulator = aer.AerSimulator(method=method, enable_truncation=False, seed_simulator=1)
    counts = simulator.run(transpiled, shots=shots).result().get_counts()
    return {bits.replace(" ", "")[::-1]: count for bits, count in counts.items()}


def assert_same_distribution(actual_counts, expected_counts):
    """Run a two-sample chi-squared test on overlapping windows of four adjacent bits."""
    from scipy.stats import chi2_contingency

    for start in range(0, len(next(iter(expected_counts))), 3):
        marginals = Counter(), Counter()
        for marginal, counts in zip(marginals, (actual_counts, expected_counts), strict=True):
            for bits, count in counts.items():
                marginal[bits[start : start + 4]] += count
        table = [[marginal[key] for key in marginals[0] | marginals[1]] for marginal in marginals]
        assert chi2_contingency(table).pvalue > 1e-6, (start, marginals)


@needs_shared
@pytest.mark.parametrize("path", QASMBENCH_PATHS, ids=lambda path: path.stem)
async def test_qasmbench_counts_match_aer_with_default_options(tools, path):
    if path.stem == "vqe_uccsd_n4":
        message = await tools.call_expecting_error(
            INVALID_INPUT, "simulate_circuit", path.read_text()
        )
        assert re.search(
            "Line [0-9]+",
            message,
        )
        return
    (counts,) = await tools.simulate_value(path.read_text(), seed=1)
    assert_same_distribution(counts, sample_aer_counts(path, 500))
