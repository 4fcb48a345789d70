"""Expectation values and standard errors computed from shots, and version 2 manifests."""

import copy
import json
from functools import reduce

import numpy as np
import pytest
from scipy.stats import binom

from ketlab.cli.demo import HYDROGEN
from ketlab.estimator.statistics import compute_squared_error
from ketlab.sandbox.backends import build_synthetic_config
from ketlab.server.app import ServerOptions
from tests.support import hydrogen, oracle
from tests.support.circuits import draw_random_gates, draw_random_terms
from tests.support.cloud.estimates import (
    ON_CHIP,
    draw_layered_qcis,
    draw_local_terms,
    measure_hydrogen_coverage,
    run_estimate,
    start_exact_gate_sandbox,
)
from tests.support.cloud.submissions import LIST_SUBMISSIONS
from tests.support.cloud.upstream import (
    ESTIMATE,
    HARDWARE_ON,
    PLAN,
    QUERY_ID,
    READ_ESTIMATE,
    RESULT,
    SUBMIT,
    make_result_reply,
)

INVALID_MANIFEST = "INVALID_EXPECTATION_MANIFEST"
SIMULATOR = {"computer_code": "tianyan_sw"}
HYDROGEN_PLAN = {"circuit": hydrogen.write_ansatz(), "observable": HYDROGEN}
FIDELITIES = {"9": [0.97, 0.88], "4": [0.99, 0.93], "7": [0.9, 0.95]}
TERMS = {"I": 0.5, "X0": 0.7, "X0 Z1": -1.2, "Z1 Y2": 0.4, "X0 Z1 Y2": 0.9}


@pytest.fixture
async def client(sandbox, server):
    sandbox.set_switches(gate_noise=False)
    limits = {"KETLAB_MAX_CLOUD_JOBS": 64, "KETLAB_MAX_CLOUD_SHOTS": 20_000}
    async with server(**HARDWARE_ON, **limits) as tools:
        yield tools


def is_within_error(row, exact, key="value"):
    error = row["raw_standard_error" if key == "raw_value" else "standard_error"]
    return abs(row[key] - exact) < 4.5 * error


def build_manifest(**overrides):
    job = {"circuit_index": 0, "pauli": "X0 Z1 Y2", "qubits": [9, 4, 7], "fold": 1, "shots": 400}
    return {
        "version": 2,
        "circuit_count": 1,
        "observable": [
            {"pauli": pauli, "coefficient": coefficient} for pauli, coefficient in TERMS.items()
        ],
        "grouping": "qubit_wise",
        "simulator": False,
        "readout": FIDELITIES,
        "jobs": [job | {"status": "submitted", "query_id": QUERY_ID, "error_code": None}],
    } | overrides


async def test_readout_correction_matches_inverse_confusion_matrix(mock_upstream, server, rng):
    header, shots = [7, 9, 4], 4000  # wires 2, 0 and 1
    outcomes = rng.choice(8, shots, p=rng.dirichlet(np.ones(8)))
    rows = ((outcomes[:, None] >> [2, 1, 0]) & 1).tolist()
    item = {
        "experimentTaskId": QUERY_ID,
        "resultStatus": [header, *rows],
        "probability": {"001": 1},
    }
    parities = {
        pauli: reduce(np.kron, [[1, -1 if str(wire) in pauli else 1] for wire in (2, 0, 1)])
        for pauli in TERMS
    }
    energies = sum(coefficient * parities[pauli] for pauli, coefficient in TERMS.items())
    fidelities = (FIDELITIES[str(qubit)] for qubit in header)
    inverse_confusion = np.linalg.inv(
        reduce(np.kron, [[[f0, 1 - f1], [1 - f0, f1]] for f0, f1 in fidelities])
    )

    async def read_estimate(manifest, **change):
        mock_upstream.replies["find"] = make_result_reply(item | change)
        return await tools(READ_ESTIMATE, manifest=manifest)

    async with server() as tools:
        (row,) = (await read_estimate(build_manifest()))["results"]
        for prefix, shot_values in (("", energies @ inverse_confusion), ("raw_", energies)):
            assert row[f"{prefix}value"] == pytest.approx(shot_values[outcomes].mean())
            error = shot_values[outcomes].std(ddof=1) / shots**0.5
            assert row[f"{prefix}standard_error"] == pytest.approx(error, rel=1e-4)
        assert row["platform_value"] == pytest.approx(energies[0b100])
        assert (row["mitigation"], row["value_source"]) == (["readout"], "shot_rows")
        for term in row["terms"]:
            shot_values = (parities[term["pauli"]] @ inverse_confusion)[outcomes]
            assert term["value"] == pytest.approx(shot_values.mean())
            assert term["standard_error"] == pytest.approx(
                shot_values.std(ddof=1) / shots**0.5, 1e-3, 1e-9
            )

        for manifest, change in (
            (build_manifest(), {"resultStatus": [header]}),
            (build_manifest(readout={"9": FIDELITIES["9"]}), {}),
        ):
            reply = await read_estimate(manifest, **change)
            (platform_row,) = reply["results"]
            assert (
                platform_row["value"] == row["platform_value"]
                and platform_row["standard_error"] is None
            )
            assert platform_row["mitigation"] == ["platform"] and "clipped" in reply["warnings"][0]
        reply = await read_estimate(build_manifest(readout={}), probability=None)
        assert reply["results"][0]["value"] == row["raw_value"]
        assert "uncorrected" in reply["warnings"][0]
        frequencies = {f"{outcome:03b}"[::-1]: np.mean(outcomes == outcome) for outcome in range(8)}
        reply = await read_estimate(build_manifest(readout={}), probability=frequencies)
        assert reply["results"][0]["value"] == pytest.approx(row["raw_value"])
        assert "uncorrected" in reply["warnings"][0]


@pytest.mark.parametrize("shots", [1, 5, 30, 200, 1000])
def test_intervals_keep_coverage_with_few_shots_or_zero_variance(shots):
    one_counts = np.arange(shots + 1)
    means = 1 - 2 * one_counts / shots
    variances = (1 - means**2) * shots / max(shots - 1, 1)
    half_widths = 1.96 * np.sqrt(compute_squared_error(variances, 1 + means**2, shots))
    coverages = [
        binom.pmf(one_counts, shots, probability)
        @ (abs(means - (1 - 2 * probability)) <= half_widths)
        for probability in np.geomspace(1e-4, 0.5, 200)
    ]
    assert min(coverages) > 0.88 and np.mean(coverages) > 0.94


async def test_identical_shots_have_nonzero_standard_error(client):
    _, row = await run_estimate(client, **SIMULATOR, circuit="X Q0", observable="Z0", shots=100)
    assert row["value"] == -1 and row["standard_error"] == pytest.approx(0.028, abs=1e-3)


@pytest.mark.parametrize("readout_error", [pytest.param(False, marks=pytest.mark.slow), True])
async def test_confidence_interval_covers_hydrogen_energy(server, tmp_path, readout_error):
    async with (
        start_exact_gate_sandbox(tmp_path, 5, readout_error) as variables,
        server(**variables) as tools,
    ):
        coverage, row = await measure_hydrogen_coverage(tools, 40, shots=1000)
    assert coverage >= 0.875 and row["standard_error"] < (0.015 if readout_error else 0.008)
    assert is_within_error(row, hydrogen.GROUND_ENERGY, "raw_value") != readout_error


@pytest.mark.parametrize("grouping", ["qubit_wise", "none"])
async def test_logical_circuit_estimate_on_chip_matches_exact_value(client, rng, grouping):
    gates = draw_random_gates(rng, 4, 20)
    terms = draw_random_terms(rng, 4, 8)
    amplitudes = oracle.compute_state(oracle.to_qiskit(gates, 4))
    chip = await client("get_quantum_backend", identifier="tianyan176", include_calibration=True)
    plan = ON_CHIP | {"device": chip["device_id"], "precision": 0.04, "grouping": grouping}
    submission, row = await run_estimate(client, circuit=gates, observable=terms, **plan)
    assert (
        is_within_error(row, oracle.compute_energy(amplitudes, terms))
        and "warnings" not in submission
    )
    assert row["standard_error"] == pytest.approx(0.04, rel=0.2)
    assert row["shots"] == submission["total_shots"]
    for term in row["terms"]:
        factors = {factor[1:]: factor[0] for factor in term["pauli"].split()}
        dense_pauli = "".join(factors.get(str(wire), "I") for wire in range(4))
        exact = oracle.compute_energy(amplitudes, [{"pauli": dense_pauli, "coefficient": 1}])
        assert abs(term["value"] - exact) <= 4.5 * term["standard_error"] + 1e-9


async def test_readout_correction_ignores_device_that_differs_from_backend(client, sandbox):
    other_config = build_synthetic_config()
    table = other_config["readout"]["readoutArray"]["|1> readout fidelity"]
    table["param_list"] = [0.7] * len(table["param_list"])
    for target, mitigation in ((SIMULATOR, []), (ON_CHIP, ["readout"])):
        submission, row = await run_estimate(
            client, **HYDROGEN_PLAN, **target, device=other_config, shots=2000
        )
        assert is_within_error(row, hydrogen.GROUND_ENERGY) and row["mitigation"] == mitigation
    assert "differs from the current tianyan176" in submission["warnings"][0]
    task_count = len(sandbox.list_tasks())
    line_device = {"edges": [[0, 1], [1, 2], [2, 3]]}
    plan = (
        HYDROGEN_PLAN
        | ON_CHIP
        | {"device": line_device, "shots": 10, "name": "x", "dry_run": False}
    )
    assert "compiled for a device" in await client.call_expecting_error(
        "INVALID_EXPECTATION_ARGUMENT", ESTIMATE, **plan
    )
    assert len(sandbox.list_tasks()) == task_count


async def test_extrapolation_removes_most_gate_noise(client, sandbox):
    from cqlib.error_mitigation import ZNEMitigation
    from cqlib.ir import qcis

    sandbox.set_switches(gate_noise=True)
    plan = ON_CHIP | {"circuit": "X Q0\n" + "CZ Q0 Q6\n" * 8, "observable": "Z6 - Z0"}
    _, row = await run_estimate(client, **plan, shots=20_000, zne=True)
    values, errors = (
        [level[key] for level in row["noise_scaling"]] for key in ("value", "standard_error")
    )
    assert values == sorted(values, reverse=True) and row["mitigation"] == ["readout", "zne"]
    assert 2 - values[0] > 10 * errors[0] and abs(2 - row["value"]) < (2 - values[0]) / 2
    reference = ZNEMitigation(qcis.loads("H Q0"), [0, 1, 2]).poly_extrapolate(values, 2)
    assert row["value"] == pytest.approx(reference)
    assert row["standard_error"] == pytest.approx(
        np.linalg.norm(np.multiply(errors, [15, 10, 3])) / 8
    )


async def test_version_1_manifest_is_corrected_only_with_journal_calibration(
    client, server, tmp_path
):
    plan = ON_CHIP | {"circuit": "X Q0", "observable": "Z0", "shots": 5000, "grouping": "none"}
    submission, row = await run_estimate(client, **plan)
    assert is_within_error(row, -1) and not is_within_error(row, -1, "raw_value")
    assert (await client(READ_ESTIMATE, manifest=submission["manifest"]))["results"] == [row]
    grouped, corrected = await run_estimate(client, **plan | {"grouping": "qubit_wise"})
    async with server(KETLAB_STATE_DIR=tmp_path) as other_client:
        (uncorrected,) = (await other_client(READ_ESTIMATE, manifest=submission["manifest"]))[
            "results"
        ]
        assert (uncorrected["value"], uncorrected["mitigation"]) == (
            row["platform_value"],
            ["platform"],
        )
        reply = await other_client(READ_ESTIMATE, manifest=grouped["manifest"])
        assert reply["results"] == [corrected]
        await other_client.call_expecting_error(
            INVALID_MANIFEST, READ_ESTIMATE, manifest=submission["estimate_id"]
        )


async def test_per_job_shots_match_in_prompt_backend_and_journal(sandbox, server):
    prompts = []

    async def handle_elicitation(message, *_):
        prompts.append(message)
        return {"value": True}

    plan = ON_CHIP | {"circuit": "Z Q0", "observable": "3 X0 + Y0", "request_id": "r"}
    async with server(client={"elicitation_handler": handle_elicitation}, **HARDWARE_ON) as tools:
        submission, row = await run_estimate(tools, **plan, precision=0.08)
        shots = [task["shots"] for task in sandbox.list_tasks()]
        (entry,) = (await tools(LIST_SUBMISSIONS))["submissions"]
        assert shots == submission["shots_per_job"] == entry["shots"] and len(shots) == 3
        assert f"{min(shots)} to {max(shots)} shots ({sum(shots)} in all)" in prompts[0]
        assert row["standard_error"] == pytest.approx(0.08, rel=0.2)
        repeat, _ = await run_estimate(tools, **plan, precision=0.08)
        assert repeat["repeated"] and repeat["estimate_id"] == entry["estimate_id"]
        assert "other arguments" in await tools.call_expecting_error(
            "INVALID_EXPECTATION_ARGUMENT", ESTIMATE, **plan, name="estimate", precision=0.081,
            dry_run=False,
        )  # fmt: skip
    assert len(sandbox.list_tasks()) == 3


async def test_failed_job_can_be_replaced_manually(client, sandbox):
    plan = SIMULATOR | {"circuit": "H Q0", "observable": "X0", "shots": 10, "name": "x"}
    sandbox.set_switches(fail_tasks=True)
    submission = await client(ESTIMATE, **plan, dry_run=False)
    (row,) = (await client(READ_ESTIMATE, manifest=submission["estimate_id"]))["results"]
    assert row["failed_query_ids"] == [submission["manifest"]["jobs"][0]["query_id"]]
    sandbox.set_switches()
    repeat = await client(
        SUBMIT, submission["measurements"][0]["circuit"], **SIMULATOR, name="x", shots=10
    )
    submission["manifest"]["jobs"][0]["query_id"] = repeat["query_id"]
    assert (await client(READ_ESTIMATE, manifest=submission["manifest"]))["results"][0][
        "value"
    ] == 1


async def test_platform_value_matches_cqlib(client, rng):
    from cqlib.qis import Hamiltonian, PauliString

    terms = {"XZY": 0.3, "XII": -0.8, "IZY": 1.1}
    observable = [
        {"pauli": pauli, "coefficient": coefficient} for pauli, coefficient in terms.items()
    ]
    plan = SIMULATOR | {
        "circuit": draw_layered_qcis(rng, 3, 2),
        "observable": observable,
        "shots": 500,
    }
    _, row = await run_estimate(client, **plan)
    reference = Hamiltonian(3)
    for pauli, coefficient in terms.items():
        reference.add_term(PauliString.from_str(pauli[::-1]), coefficient)
    probabilities = (await client(RESULT, query_id=row["query_ids"][0]))["probability"]
    expected = reference.expectation_probs([(PauliString.from_str("YZX"), probabilities)])
    assert row["platform_value"] == pytest.approx(expected)


async def test_large_observable_is_read_by_estimate_id_and_keeps_full_manifest(client, rng):
    terms = draw_local_terms(rng, 16, 10_000, "Z", 7)
    plan = SIMULATOR | {
        "circuit": draw_layered_qcis(rng, 16, 2),
        "observable": terms,
        "shots": 1000,
    }
    submission, row = await run_estimate(client, **plan)
    assert submission["job_count"] == 1 and is_within_error(row, submission["predicted_value"])
    assert row["standard_error"] == pytest.approx(submission["predicted_standard_error"], rel=0.3)
    assert "manifest" not in submission and submission["query_ids"] == row["query_ids"]
    manifest = await client.read_omitted_field(submission, "manifest")
    assert manifest["observable"] == terms and "terms" not in row
    (entry,) = (await client(LIST_SUBMISSIONS))["submissions"]
    contents = await client.client.read_resource(entry["manifest_resource"])
    assert json.loads(contents[0].text) == manifest


@pytest.mark.parametrize("term_count", [60, 600])
async def test_reply_omits_long_circuits_before_manifest(client, rng, term_count):
    terms = draw_local_terms(rng, 12, term_count, "XZ")
    plan = {
        "circuit": draw_layered_qcis(rng, 12, 42),
        "observable": terms,
        "shots": 10,
        "dry_run": False,
    }
    reply = await client(ESTIMATE, **SIMULATOR, **plan, name="long")
    assert reply["manifest"]["observable"] == terms
    assert len(reply["manifest"]["jobs"]) == reply["job_count"]
    assert all(entry["field"].startswith("measurements") for entry in reply["omitted"])


async def test_corrupted_version_2_manifest_is_rejected(server):
    plan = ON_CHIP | {"circuit": "H Q0", "observable": "X0 + Z0 Z6 + 2 Z6", "shots": 9, "zne": True}
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        submission, _ = await run_estimate(tools, **plan)
        jobs = submission["manifest"]["jobs"]
        swapped = [
            job | {"query_id": other["query_id"]}
            for job, other in zip(jobs, jobs[2::-1] + jobs[3:], strict=True)
        ]
        for path, value in [
            (["version"], 1),
            (["grouping"], "none"),
            (["grouping"], None),
            (["simulator"], True),
            (["simulator"], 0),
            (["circuit_count"], 2),
            (["readout"], None),
            (["readout", "0"], [0.9]),
            (["readout", "0"], [0.5, 0.5]),
            (["readout", "0"], [1.1, 0.9]),
            (["readout", "0"], [True, 0.9]),
            (["readout", "1"], [0.9, 0.9]),
            (["observable", 0, "pauli"], "Y0"),
            (["observable", 0, "pauli"], "X0 X3"),
            (["jobs"], jobs[:3]),
            (["jobs"], jobs[1:]),
            (["jobs"], jobs[::-1]),
            (["jobs"], swapped),
            (["jobs", 0, "pauli"], "Z6 Z0"),
            (["jobs", 0, "pauli"], "I"),
            (["jobs", 0, "qubits"], [6, 0]),
            (["jobs", 0, "qubits"], [0]),
            (["jobs", 0, "fold"], 3),
            (["jobs", 2, "fold"], 7),
            (["jobs", 0, "shots"], 0),
            (["jobs", 0, "shots"], 9.0),
            (["jobs", 0, "shots"], 10**400),
            (["jobs", 0, "terms"], []),
        ]:
            manifest = copy.deepcopy(submission["manifest"])
            reduce(lambda parent, key: parent[key], path[:-1], manifest)[path[-1]] = value
            await tools.call_expecting_error(INVALID_MANIFEST, READ_ESTIMATE, manifest=manifest)
        for estimate_id in ("estimate:", "estimate:1", f"estimate:{jobs[1]['query_id']}", "x"):
            await tools.call_expecting_error(INVALID_MANIFEST, READ_ESTIMATE, manifest=estimate_id)
        submission["manifest"]["observable"][0]["coefficient"] = 1.1
        submission["manifest"]["readout"]["0"][0] = 0.9
        assert len((await tools(READ_ESTIMATE, manifest=submission["manifest"]))["warnings"]) == 2


async def test_manifest_with_swapped_query_ids_is_rejected(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        manifest = (await tools(ESTIMATE, **PLAN))["manifest"]
        x_job, z_job = manifest["jobs"][:2]
        x_job["query_id"], z_job["query_id"] = z_job["query_id"], x_job["query_id"]
        message = await tools.call_expecting_error(
            "INVALID_EXPECTATION_MANIFEST", READ_ESTIMATE, manifest=manifest
        )
    assert "measured Z0" in message
