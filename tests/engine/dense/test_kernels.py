"""The kernels, compared with Qiskit. Small tiles make small circuits take the large-state paths."""

import os
import subprocess
import sys

import numpy as np
import pytest
from qiskit.quantum_info import Statevector, entropy, partial_trace

from ketlab.engine import precompilation
from ketlab.engine.dense import program, sampling
from ketlab.engine.dense import state as statevector
from ketlab.jit.decorators import FEATURES, VECTOR_BYTES
from tests.support import oracle
from tests.support.circuits import (
    UNITARIES,
    draw_random_gates,
    draw_random_terms,
    make_expression,
    make_gate,
    make_symbol,
    parse_gates,
)
from tests.support.client import ROOT

TOLERANCE = {"complex64": 1e-5, "complex128": 1e-11}
GATE_SETS = [
    None,
    ("h", "cx", "t", "s", "x"),
    ("ry", "cz", "rzz", "cphase"),
    ("ccx", "cswap", "x", "h", "swap"),
    ("rxx", "ryy", "rx", "cx"),
]


@pytest.fixture(params=[2, 4, 11], autouse=True, ids="tile{}".format)
def tile_size(request, monkeypatch):
    monkeypatch.setattr(program, "TILE_BYTES", 2 * VECTOR_BYTES << request.param)
    if "NUMBA_CPU_NAME" in os.environ:  # compile only what these tests reach
        monkeypatch.setattr(precompilation, "_ready_groups", set(precompilation.KERNEL_GROUPS))
    if request.param < 11:
        monkeypatch.setattr(program, "_MIN_PARALLEL_COST_BYTES", 1)
        monkeypatch.setattr(statevector, "_SLICE_BITS", 9)
        monkeypatch.setattr(sampling, "_CHUNKS_PER_SLICE", 1)
        monkeypatch.setattr(statevector, "_TABLE_BITS", 3)


@pytest.fixture(params=list(TOLERANCE))
def precision(request):
    return request.param


def iterate_random_circuits(rng, wire_counts):
    for wire_count in wire_counts:
        for gate_names in GATE_SETS:
            gates = draw_random_gates(
                rng, wire_count, int(rng.integers(1, 14 * wire_count)), gate_names, matrices=0.03
            )
            yield wire_count, gates, oracle.compute_state(oracle.to_qiskit(gates))


async def test_amplitudes_keep_global_phase(tools, rng, precision):
    for _, gates, expected in iterate_random_circuits(rng, [1, 3, 6, 9, 12]):
        actual = await tools.simulate_value(gates, {"kind": "amplitudes"}, precision=precision)
        np.testing.assert_allclose(np.array(actual) @ [1, 1j], expected, atol=TOLERANCE[precision])


async def test_marginals_follow_requested_wire_order(tools, rng, precision):
    for wire_count, gates, expected in iterate_random_circuits(rng, [2, 5, 8, 12]):
        wires = rng.permutation(wire_count)[: rng.integers(1, wire_count + 1)].tolist()
        actual = await tools.simulate_value(
            gates, {"kind": "probabilities", "wires": wires}, precision=precision
        )
        np.testing.assert_allclose(
            actual, oracle.compute_marginal(expected, wires), atol=TOLERANCE[precision]
        )


async def test_pauli_sum_expectations_match_qiskit(tools, rng, precision):
    for wire_count, gates, expected in iterate_random_circuits(rng, [2, 7, 11]):
        terms = draw_random_terms(rng, wire_count, int(rng.choice([1, 40])))
        terms += [
            {**term, "pauli": term["pauli"].replace("X", "Z").replace("Y", "I")} for term in terms
        ]
        outputs = [{"kind": "expectation", "terms": terms}]
        reply = await tools(
            "simulate_circuit", gates, outputs=outputs, options={"precision": precision}
        )
        expected_values = [
            oracle.compute_energy(expected, [{**term, "coefficient": 1}]) for term in terms
        ]
        actual = [row["value"][0] for row in reply["outputs"]]
        np.testing.assert_allclose(actual, expected_values, atol=TOLERANCE[precision])
        expected_total = pytest.approx(
            oracle.compute_energy(expected, terms), abs=10 * TOLERANCE[precision]
        )
        assert reply["expectations"] == [{"name": None, "value": expected_total}]


async def test_samples_follow_distribution(tools, rng, precision):
    for wire_count, gates, expected in iterate_random_circuits(rng, [3, 11]):
        wires = rng.permutation(wire_count)[:7].tolist()
        output = {"kind": "counts", "wires": wires}
        (counts,) = await tools.simulate_value(
            gates, output, precision=precision, shots=40_000, seed=5
        )
        assert sum(counts.values()) == 40_000
        oracle.assert_counts_fit(counts, oracle.compute_marginal(expected, wires))


async def test_entropy_and_selected_amplitudes_match_qiskit(tools, rng):
    for wire_count, gates, expected in iterate_random_circuits(rng, [2, 5, 8]):
        wires = rng.permutation(wire_count)[: rng.integers(1, wire_count)].tolist()
        reduced = partial_trace(Statevector(expected), [wire_count - 1 - wire for wire in wires])
        actual = await tools.simulate_value(
            gates, {"kind": "entropy", "wires": wires}, precision="complex128"
        )
        assert actual == [pytest.approx(entropy(reduced), abs=1e-9)]
        indices = [*rng.integers(len(expected), size=4), np.abs(expected).argmax()]
        output = {
            "kind": "amplitudes",
            "bitstrings": [f"{index:0{wire_count}b}" for index in indices],
        }
        actual = await tools.simulate_value(gates, output, precision="complex128")
        np.testing.assert_allclose(np.array(actual) @ [1, 1j], expected[indices], atol=1e-11)


async def test_gradients_match_finite_differences(rng, precision, context):
    from ketlab.engine.dense.adjoint import AdjointObjective
    from ketlab.engine.dense.lowering import lower_to_rotations
    from ketlab.formats.hamiltonian.reader import read_hamiltonian
    from ketlab.formats.ir.gate_list import read_gate_list

    a, b, c = map(make_symbol, "abc")
    angle_expressions = [
        a,
        b,
        c,
        make_expression("mul", a, b),
        make_expression("sub", 1.5, make_expression("mul", c, 2)),
        make_expression("neg", make_expression("add", b, b)),
    ]
    for wire_count in (2, 5, 10):
        gates = []
        for spec in (spec for spec in UNITARIES if spec.params):
            angles = [angle_expressions[rng.integers(len(angle_expressions))] for _ in spec.params]
            gates += draw_random_gates(rng, wire_count, wire_count // 2)
            gates.append(
                make_gate(spec.name, rng.permutation(wire_count)[: spec.arity].tolist(), *angles)
            )
        terms = draw_random_terms(rng, wire_count, 25)
        point = rng.uniform(-2, 2, 3)

        def compute_reference_energy(values, gates=gates, terms=terms):
            return oracle.compute_energy(
                oracle.compute_state(
                    oracle.to_qiskit(gates, values=dict(zip("abc", values, strict=True)))
                ),
                terms,
            )

        lowered = lower_to_rotations(read_gate_list(gates, context).ops, wire_count, context)
        objective = AdjointObjective(
            lowered,
            "abc",
            read_hamiltonian(terms, "terms", wire_count, context),
            precision,
            context,
        )
        for _ in range(2):  # the second run starts from used buffers
            value, gradient = objective.compute_energy_and_gradient(point)
            expected_gradient = [
                (compute_reference_energy(point + step) - compute_reference_energy(point - step))
                / 2e-6
                for step in 1e-6 * np.eye(3)
            ]
            assert value == pytest.approx(
                compute_reference_energy(point), abs=10 * TOLERANCE[precision]
            )
            np.testing.assert_allclose(
                gradient, expected_gradient, atol=max(30 * TOLERANCE[precision], 1e-7)
            )
            point = np.array([np.pi, 0, np.pi / 2])  # tan(angle / 2) diverges at pi


async def test_many_pi_rotations_do_not_underflow(tools, precision):
    layer = "; ".join(f"ry(t) {wire}" for wire in range(12))
    gates = parse_gates(
        f"{layer}; " + "; ".join(f"cry(t) {wire} 11" for wire in range(11)) + f"; {layer}; {layer}"
    )
    arguments = {
        "hamiltonian": "Z0 + 2 Z11",
        "values": {"t": np.pi},
        "steps": 1,
        "precision": precision,
    }
    assert (await tools("train_parameters", gates, **arguments))["initial_loss"] == pytest.approx(
        1, abs=1e-5
    )


async def test_rotation_pairs_on_same_mask_are_accurate_near_zero_cosine(tools, rng, precision):
    gates = draw_random_gates(rng, 9, 60)
    for _ in range(40):
        wires = rng.permutation(9)[:2].tolist()
        xx_angle = rng.uniform(-3, 3)
        offset = rng.choice([0, 1e-9, 1e-4, 0.0624, 0.0626, 1])
        yy_angle = rng.choice([-1, 1]) * (np.pi + offset - xx_angle)
        gates += [make_gate("rxx", wires, xx_angle), make_gate("ryy", wires, float(yy_angle))]
    actual = await tools.simulate_value(gates, {"kind": "amplitudes"}, precision=precision)
    expected = oracle.compute_state(oracle.to_qiskit(gates))
    np.testing.assert_allclose(np.array(actual) @ [1, 1j], expected, atol=TOLERANCE[precision] / 10)


@pytest.mark.parametrize("tile_size", [11], indirect=True)
async def test_multi_tile_state_is_correct_when_wire_0_is_activated_last(tools, rng, precision):
    wire_count = 18
    gates = [make_gate("ry", [wire], 0.3 + wire / 9) for wire in range(wire_count)]
    gates += [
        {**gate, "index": [wire + 1 for wire in gate["index"]]}
        for gate in draw_random_gates(rng, wire_count - 1, 90)
    ]
    gates += draw_random_gates(rng, wire_count, 60)
    expected = oracle.compute_state(oracle.to_qiskit(gates))
    terms = draw_random_terms(rng, wire_count, 6)
    indices = rng.integers(1 << wire_count, size=50)
    wires = [17, 0, 9, 4]
    outputs = [
        {"kind": "amplitudes", "bitstrings": [f"{index:0{wire_count}b}" for index in indices]},
        {"kind": "probabilities", "wires": wires},
        {"kind": "counts", "wires": wires},
        {"kind": "expectation", "terms": terms},
    ]
    options = {"precision": precision, "shots": 20_000, "seed": 1}
    reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    amplitudes, marginal, (counts,) = (row["value"] for row in reply["outputs"][:3])
    tolerance = TOLERANCE[precision]
    np.testing.assert_allclose(
        np.array(amplitudes) @ [1, 1j], expected[indices], atol=tolerance / 50
    )
    np.testing.assert_allclose(marginal, oracle.compute_marginal(expected, wires), atol=tolerance)
    oracle.assert_counts_fit(counts, oracle.compute_marginal(expected, wires))
    energy = reply["expectations"][0]["value"]
    assert energy == pytest.approx(oracle.compute_energy(expected, terms), abs=tolerance)


async def test_long_runs_of_same_step_type_stay_accurate(tools, rng):
    ry_layer = parse_gates("; ".join(f"ry(0.{wire + 3}) {wire}" for wire in range(6)))
    for gate_names in (("rzz", "cphase"), ("ry", "cz")):
        gates = ry_layer + draw_random_gates(rng, 6, 5000, gate_names) + ry_layer
        actual = await tools.simulate_value(gates, precision="complex128")
        np.testing.assert_allclose(
            actual, abs(oracle.compute_state(oracle.to_qiskit(gates))) ** 2, atol=1e-10
        )


@pytest.mark.parametrize("tile_size", [11], indirect=True)
@pytest.mark.parametrize("cpu", ["haswell", "generic"])
@pytest.mark.parametrize(
    "keyword_expression",
    [
        "complex64 and not (gradients or pi_rotations)",
        pytest.param("not long_runs", marks=pytest.mark.slow),
    ],
    ids=["single", "all"],
)
def test_kernels_are_correct_with_narrower_simd_vectors(cpu, keyword_expression):
    if "NUMBA_CPU_NAME" in os.environ or (cpu == "haswell" and "+avx512f" not in FEATURES):
        pytest.skip("this vector width is already under test")
    features = "+avx2,+fma,+bmi,+popcnt" if cpu == "haswell" else ""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        f"tile4 and {keyword_expression}",
    ]
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    environment["KETLAB_MAX_SECONDS"] = "600"  # the calls include JIT compilation
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
