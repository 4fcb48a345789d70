"""Estimate planning: grouping, shot allocation, folding, compilation and predicted values."""

import json
import re
from itertools import combinations

import numpy as np
import pytest
import rustworkx
from qiskit.quantum_info import SparsePauliOp, Statevector

from ketlab.cli.demo import HYDROGEN
from ketlab.sandbox.backends import build_synthetic_config
from ketlab.server.app import ServerOptions
from tests.support import hydrogen, oracle
from tests.support.circuits import TELEPORT, draw_random_gates, draw_random_terms, parse_gates
from tests.support.cloud.estimates import (
    ON_CHIP,
    draw_layered_qcis,
    draw_local_terms,
    draw_molecular_terms,
)
from tests.support.cloud.upstream import ESTIMATE

INVALID_ARGUMENT = "INVALID_EXPECTATION_ARGUMENT"
SIMULATOR = {"computer_code": "tianyan_sw", "name": "plan"}
HYDROGEN_PLAN = SIMULATOR | {"circuit": hydrogen.write_ansatz(), "observable": HYDROGEN}
CHIP = ON_CHIP | {"device": build_synthetic_config()}


@pytest.fixture
async def default_limit_client(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        yield tools


@pytest.fixture
async def high_limit_client(server):
    limits = {"KETLAB_MAX_CLOUD_JOBS": 4096, "KETLAB_MAX_CLOUD_SHOTS": 100_000}
    async with server(setup=ServerOptions(sandbox=True), **limits) as tools:
        yield tools


def parse_pauli(pauli):
    return {int(factor[1:]): factor[0] for factor in pauli.split()}


async def test_hydrogen_needs_five_jobs_and_maxcut_needs_one(default_limit_client):
    grouped = await default_limit_client(ESTIMATE, **HYDROGEN_PLAN, shots=100)
    ungrouped = await default_limit_client(ESTIMATE, **HYDROGEN_PLAN, shots=100, grouping="none")
    assert (grouped["job_count"], grouped["manifest"]["version"]) == (5, 2)
    assert (ungrouped["job_count"], ungrouped["manifest"]["version"]) == (14, 1)
    assert grouped["predicted_value"] == pytest.approx(hydrogen.GROUND_ENERGY, abs=1e-5)
    edges = [(qubit, (qubit + 1) % 12) for qubit in range(12)]
    edges += [(qubit, qubit + 6) for qubit in range(6)]
    maxcut = " + ".join(f"0.5 - 0.5 Z{first} Z{second}" for first, second in edges)
    uniform_circuit = "\n".join(f"H Q{qubit}" for qubit in range(12))
    reply = await default_limit_client(
        ESTIMATE, uniform_circuit, observable=maxcut, shots=1000, **SIMULATOR
    )
    assert (reply["job_count"], reply["predicted_value"]) == (1, pytest.approx(9))
    assert reply["predicted_standard_error"] == pytest.approx((18 / 4 / 1000) ** 0.5, rel=1e-3)


async def test_group_count_does_not_exceed_dsatur_coloring(high_limit_client, rng):
    grid = [(site, site + 1) for site in range(16) if site % 4 < 3]
    grid += [(site, site + 4) for site in range(12)]
    lattice = [f"{pauli}{first} {pauli}{second}" for first, second in grid for pauli in "XYZ"]
    lattice = [
        {"pauli": str(pauli), "coefficient": rng.normal()} for pauli in rng.permutation(lattice)
    ]
    for terms in (lattice, draw_local_terms(rng, 10, 150), draw_molecular_terms(rng, 8, 120)):
        reply = await high_limit_client(ESTIMATE, "H Q0", observable=terms, shots=10, **SIMULATOR)
        paulis = [parse_pauli(term["pauli"]) for term in terms]
        bases = [parse_pauli(job["pauli"]) for job in reply["measurements"]]
        assert all(any(pauli.items() <= basis.items() for basis in bases) for pauli in paulis)
        graph = rustworkx.PyGraph()
        graph.add_nodes_from(paulis)
        for (first_index, first), (second_index, second) in combinations(enumerate(paulis), 2):
            if any(second.get(wire, letter) != letter for wire, letter in first.items()):
                graph.add_edge(first_index, second_index, None)
        saturation = rustworkx.ColoringStrategy.Saturation
        colors = rustworkx.graph_greedy_color(graph, strategy=saturation)
        assert len(bases) <= max(colors.values()) + 1


async def test_predicted_value_and_error_match_qiskit(high_limit_client, rng):
    for _ in range(4):
        gates = draw_random_gates(rng, 4, 25)
        terms = draw_random_terms(rng, 4, 14)
        reply = await high_limit_client(
            ESTIMATE, gates, observable=terms, shots=100_000, **SIMULATOR
        )
        amplitudes = oracle.compute_state(oracle.to_qiskit(gates, 4))
        assert reply["predicted_value"] == pytest.approx(oracle.compute_energy(amplitudes, terms))
        remaining_terms = [term for term in terms if term["pauli"] != "IIII"]
        variance = 0
        for job in reply["measurements"]:
            basis = parse_pauli(job["pauli"])
            job_terms = [
                term
                for term in remaining_terms
                if all(
                    letter in ("I", basis.get(wire)) for wire, letter in enumerate(term["pauli"])
                )
            ]
            remaining_terms = [term for term in remaining_terms if term not in job_terms]
            operator = SparsePauliOp(
                [term["pauli"] for term in job_terms], [term["coefficient"] for term in job_terms]
            )
            mean, second_moment = map(
                Statevector(amplitudes).expectation_value, (operator, operator @ operator)
            )
            variance += (second_moment - mean**2).real
        assert not remaining_terms
        assert reply["predicted_standard_error"] == pytest.approx((variance / 1e5) ** 0.5, rel=1e-3)


async def test_shots_are_proportional_to_job_standard_deviation(high_limit_client):
    # Two unit-variance terms with coefficients 3 and 1 need (3 + 1)² / 0.02² shots, split 3 to 1.
    plan = SIMULATOR | {"observable": "3 X0 + Y0", "precision": 0.02}
    reply = await high_limit_client(ESTIMATE, "Z Q0", **plan)
    assert reply["shots_per_job"] == pytest.approx([30_000, 10_000], abs=2)
    assert [job["shots"] for job in reply["manifest"]["jobs"]] == reply["shots_per_job"]
    assert reply["total_shots"] == sum(reply["shots_per_job"])
    assert 0.01999 < reply["predicted_standard_error"] <= 0.02


@pytest.mark.parametrize(("angle", "target"), [(0, {}), (1, {}), (hydrogen.GROUND_ANGLE, CHIP)])
async def test_grouping_more_than_halves_hydrogen_shot_count(high_limit_client, angle, target):
    plan = HYDROGEN_PLAN | {"circuit": hydrogen.write_ansatz(angle)} | target
    ungrouped = await high_limit_client(ESTIMATE, **plan, shots=1000, grouping="none")
    grouped = await high_limit_client(
        ESTIMATE, **plan, precision=ungrouped["predicted_standard_error"]
    )
    assert grouped["job_count"] == 5 and grouped["total_shots"] < ungrouped["total_shots"] / 2


@pytest.mark.parametrize(
    ("change", "job_count"),
    [({}, 16), ({"grouping": "none"}, 14), ({"computer_code": "tianyan_tn"}, 5)],
)
async def test_precision_beyond_limits_is_rejected_with_best_achievable(
    default_limit_client, change, job_count
):
    message = await default_limit_client.call_expecting_error(
        INVALID_ARGUMENT, ESTIMATE, **HYDROGEN_PLAN | change, precision=1e-4
    )
    best_precision = float(re.search(r"allow is ([\d.]+),", message)[1])
    reply = await default_limit_client(ESTIMATE, **HYDROGEN_PLAN | change, precision=best_precision)
    assert reply["job_count"] == job_count and np.max(reply["shots_per_job"]) <= 1000
    await default_limit_client.call_expecting_error(
        INVALID_ARGUMENT, ESTIMATE, **HYDROGEN_PLAN | change, precision=best_precision * 0.99
    )


async def test_each_batch_circuit_meets_precision(default_limit_client):
    plan = SIMULATOR | {"observable": "Z0", "precision": 0.02}
    reply = await default_limit_client(f"batch_{ESTIMATE}", circuits=["H Q0", "RY Q0 0.3"], **plan)
    assert [job["circuit_index"] for job in reply["measurements"]] == [0, 0, 0, 1]
    assert reply["predicted_values"] == pytest.approx([0, np.cos(0.3)])
    assert max(reply["predicted_standard_errors"]) <= 0.02


async def test_circuit_too_wide_to_simulate_is_still_planned(default_limit_client, rng):
    chain = " + ".join(f"Z{qubit} Z{qubit + 1}" for qubit in range(69))
    reply = await default_limit_client(
        ESTIMATE, draw_layered_qcis(rng, 70, 3), observable=chain, precision=0.5, **SIMULATOR
    )
    assert reply["predicted_value"] is None and "no predicted value" in reply["warnings"][0]
    assert reply["total_shots"] == pytest.approx(69 / 0.5**2, abs=2)
    high_index_reply = await default_limit_client(
        ESTIMATE, "X Q999999999", observable="Z999999999", shots=9, **SIMULATOR
    )
    assert high_index_reply["measurements"][0]["circuit"] == "X Q999999999\nM Q999999999"


async def test_wide_ghz_prediction_includes_covariance(default_limit_client):
    ghz = "H Q0\n" + "\n".join(f"CX Q{qubit} Q{qubit + 1}" for qubit in range(29))
    total_z = " + ".join(f"Z{qubit}" for qubit in range(30))
    reply = await default_limit_client(ESTIMATE, ghz, observable=total_z, shots=900, **SIMULATOR)
    assert reply["predicted_standard_error"] == pytest.approx(30 / 900**0.5, rel=0.01)


async def test_clifford_state_is_predicted_at_any_width(default_limit_client):
    cluster = [f"H Q{qubit}" for qubit in range(80)] + [
        f"CZ Q{qubit} Q{qubit + 1}" for qubit in range(79)
    ]
    terms = " + ".join(f"Z{qubit} X{qubit + 1} Z{qubit + 2}" for qubit in range(78)) + " + 9 Y5"
    plan = SIMULATOR | {"observable": terms, "shots": 900}
    reply = await default_limit_client(ESTIMATE, "\n".join([*cluster, "I Q0 60", "Z Q1"]), **plan)
    assert (reply["job_count"], reply["predicted_value"]) == (3, 76)
    assert reply["predicted_standard_error"] == pytest.approx(9 / 900**0.5, rel=0.15)


async def test_folded_jobs_match_cqlib_and_preserve_unitary(default_limit_client):
    from cqlib.error_mitigation import ZNEMitigation
    from cqlib.ir import qcis

    native_gates = "X2P Q0\nRZ Q0 0.25\nY2M Q1\nCZ Q0 Q1\nRX Q1 -0.5\nH Q0\nS Q1\nTD Q0"
    plan = SIMULATOR | {"observable": "Z0 Z1", "shots": 10, "zne": True}
    jobs = (await default_limit_client(ESTIMATE, native_gates, **plan))["measurements"]
    reference = ZNEMitigation(qcis.loads(native_gates), [0, 1, 2])
    assert [job["fold"] for job in jobs] == reference.noise_factors
    for job, folded in zip(jobs, reference.fold_circuits(), strict=True):
        lines = job["circuit"].splitlines()
        assert [line for line in lines if line[0] not in "BM"] == qcis.dumps(folded).splitlines()
        assert lines.count("B Q0 Q1") == job["fold"] - 1
    other_gates = (
        "RXY Q0 0.4 1.1\nXY2P Q1 0.3\nI Q0 20\nCX Q1 Q0\nXY2M Q0 -2\nRY Q1 1e-3\nY Q0\nB Q0 Q1"
    )
    unfolded, *folds = [
        await default_limit_client.simulate_unitary(job["circuit"])
        for job in (await default_limit_client(ESTIMATE, other_gates, **plan))["measurements"]
    ]
    for folded in folds:
        oracle.assert_same_up_to_phase(folded, unfolded)


async def test_device_jobs_share_one_compilation_and_measure_correct_state(high_limit_client, rng):
    gates = draw_random_gates(rng, 4, 20)
    terms = draw_random_terms(rng, 4, 5)
    plan = SIMULATOR | CHIP | {"observable": terms, "shots": 10, "zne": True}
    reply = await high_limit_client(ESTIMATE, gates, **plan)
    amplitudes = oracle.compute_state(oracle.to_qiskit(gates, 4))
    compilation = reply["compilation"]
    for job in await high_limit_client.get_full_field(reply, "measurements"):
        basis = parse_pauli(job["pauli"])
        assert job["qubits"] == [compilation["final_layout"][wire] for wire in basis]
        assert job["circuit"].count("CZ") == job["fold"] * compilation["two_qubit_gates"]
        measured_pauli = " ".join(f"Z{qubit}" for qubit in job["qubits"])
        output = {"kind": "expectation", "pauli": measured_pauli}
        dense_pauli = "".join(basis.get(wire, "I") for wire in range(4))
        expected = oracle.compute_energy(amplitudes, [{"pauli": dense_pauli, "coefficient": 1}])
        actual = await high_limit_client.simulate_value(job["circuit"], output)
        assert np.ravel(actual) == pytest.approx(expected, abs=1e-4)


async def test_device_job_contains_only_observable_light_cone(high_limit_client, rng):
    text = draw_layered_qcis(rng, 12, 3)
    plan = SIMULATOR | CHIP | {"observable": "X2 Y3", "shots": 10}
    reply = await high_limit_client(ESTIMATE, text, **plan)
    assert (text.count("CZ"), reply["compilation"]["two_qubit_gates"]) == (17, 6)
    (job,) = reply["measurements"]
    output = {"kind": "expectation", "pauli": " ".join(f"Z{qubit}" for qubit in job["qubits"])}
    amplitudes = oracle.compute_state(
        oracle.to_qiskit(await high_limit_client.get_instructions(text), 12)
    )
    expected = oracle.compute_energy(amplitudes, [{"pauli": "IIXY" + "I" * 8, "coefficient": 1}])
    actual = await high_limit_client.simulate_value(job["circuit"], output)
    assert np.ravel(actual) == pytest.approx(expected, abs=1e-5)
    with_barrier = f"{text}\nB " + " ".join(f"Q{wire}" for wire in range(12))
    assert (await high_limit_client(ESTIMATE, with_barrier, **plan))["compilation"][
        "two_qubit_gates"
    ] == 17


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"shots": None}, "either shots"),
        ({"precision": 0.1}, "either shots"),
        ({"shots": None, "precision": 0}, "precision"),
        ({"shots": None, "precision": "0.1"}, "precision"),
        ({"shots": None, "precision": 1e-300}, "best that they allow"),
        ({"grouping": "full"}, "qubit_wise"),
        ({"zne": True, "grouping": "none"}, "14 terms, at 3 noise levels: 42"),
        ({"zne": True, "circuit": "RY Q0 0.123456789\n" * 300}, "KETLAB_MAX_CLOUD_CHARS"),
        ({"circuit": TELEPORT}, "mid-circuit"),
        (CHIP | {"circuit": TELEPORT}, "mid-circuit"),
        (CHIP | {"circuit": parse_gates("rx(a) 0")}, "symbols"),
        (
            CHIP | {"circuit": "\n".join(f"CX Q{qubit} Q{qubit + 1}" for qubit in range(70)[::-1])},
            "71",
        ),
        (CHIP | {"observable": "Z999999999"}, "Wire count"),
        (CHIP | {"device": {"edges": [[0, 1], [2, 3]]}}, "connected"),
        (CHIP | {"device": {"overview": build_synthetic_config()["overview"]}}, "calibration"),
        (CHIP | {"device": "device:0"}, "device"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_invalid_plan_is_rejected_before_any_request(
    mock_upstream, server, change, expected_text
):
    async with server() as tools:
        plan = HYDROGEN_PLAN | {"shots": 10, "dry_run": False} | change
        assert expected_text in await tools.call_expecting_error(INVALID_ARGUMENT, ESTIMATE, **plan)
    assert not mock_upstream.requests


async def test_plan_is_deterministic(high_limit_client, rng):
    terms = draw_local_terms(rng, 14, 200)
    plan = SIMULATOR | {
        "circuit": draw_layered_qcis(rng, 14, 2),
        "observable": terms,
        "precision": 0.5,
    }
    first, second = [await high_limit_client(ESTIMATE, **plan) for _ in range(2)]
    assert json.dumps(await high_limit_client.get_full_field(first, "manifest")) == json.dumps(
        await high_limit_client.get_full_field(second, "manifest")
    )
