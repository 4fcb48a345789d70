"""A program and an assertion shared by the tests of the pure-state simulation methods."""

import numpy as np
import pytest
from qiskit.quantum_info import Statevector, entropy, partial_trace

from tests.support import oracle
from tests.support.circuits import QASM2, draw_random_terms
from tests.support.client import DOUBLE_PRECISION


def build_ghz_program(wire_count):
    """Return a GHZ program in H and CZ gates, so that relabelling basis states cannot shrink it."""
    cx_chain = "".join(
        f"h q[{k + 1}]; cz q[{k}], q[{k + 1}]; h q[{k + 1}];" for k in range(wire_count - 1)
    )
    return (
        QASM2
        + f"qreg q[{wire_count}]; creg c[{wire_count}]; h q[0];"
        + cx_chain
        + "measure q -> c;"
    )


async def assert_outputs_match_qiskit(tools, rng, gates, wire_count, **options):
    """Compare each output kind of a pure state with Qiskit, and return the reply."""
    state = oracle.compute_state(oracle.to_qiskit(gates))
    terms = draw_random_terms(rng, wire_count, 40)
    wires = rng.permutation(wire_count)[:3].tolist()
    other_gates = gates[: len(gates) - 2]
    outputs = [
        {"kind": "probabilities", "wires": wires},
        {"kind": "counts"},
        {"kind": "fidelity", "circuit": other_gates},
        {"kind": "expectation", "terms": terms},
    ]
    if options.get("backend") != "sharded":
        outputs.append({"kind": "entropy", "wires": wires})
    options |= {"shots": 3000, "seed": 1, **DOUBLE_PRECISION}
    reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    marginal, (counts,), (fidelity,), *_, (subsystem_entropy,) = (
        row["value"] for row in reply["outputs"]
    )
    np.testing.assert_allclose(marginal, oracle.compute_marginal(state, wires), atol=1e-9)
    oracle.assert_counts_fit(counts, abs(state) ** 2)
    overlap = np.vdot(oracle.compute_state(oracle.to_qiskit(other_gates)), state)
    assert fidelity == pytest.approx(abs(overlap) ** 2, abs=1e-9)
    assert reply["expectations"][0]["value"] == pytest.approx(
        oracle.compute_energy(state, terms), abs=1e-8
    )
    if outputs[-1]["kind"] == "entropy":
        reduced = partial_trace(Statevector(state), [wire_count - 1 - wire for wire in wires])
        assert subsystem_entropy == pytest.approx(entropy(reduced), abs=1e-7)
    return reply
