"""Estimates with one job per term, and validation of version 1 manifests."""

import copy

import pytest

from ketlab.server.app import ServerOptions
from tests.support import oracle
from tests.support.circuits import draw_random_gates, draw_random_terms, parse_gates
from tests.support.cloud.upstream import ESTIMATE, PLAN, READ_ESTIMATE, RESULT

INVALID_PLAN = "INVALID_EXPECTATION_ARGUMENT"
DRY_RUN_PLAN = PLAN | {"dry_run": True, "grouping": "none"}


@pytest.fixture
async def sandbox_client(server):
    async with server(setup=ServerOptions(sandbox=True), KETLAB_MAX_CLOUD_SHOTS=50_000) as tools:
        yield tools


async def test_ungrouped_plan_has_one_job_per_term_on_physical_qubits(sandbox_client):
    observable = [
        {"pauli": pauli, "coefficient": coefficient}
        for pauli, coefficient in [
            ("Y9 X0", 0.25),
            ("I", 1),
            ("Z4", 1),
            ("X0 Y9", 0.25),
            ("Z4", -1),
        ]
    ]
    reply = await sandbox_client(
        ESTIMATE,
        **DRY_RUN_PLAN
        | {"circuit": "h q0\nI Q0\nI Q0 60\nS Q0\nCX Q0 Q9", "observable": observable},
    )
    assert reply["measurements"] == [
        {
            "circuit_index": 0,
            "pauli": "X0 Y9",
            "qubits": [0, 9],
            "circuit": "H Q0\nI Q0 60\nS Q0\nY2M Q9\nCZ Q0 Q9\nY2P Q9\nH Q0\nX2P Q9\nM Q0\nM Q9",
        }
    ]
    assert (reply["job_count"], reply["total_shots"]) == (1, 10)
    assert reply["manifest"] == {
        "version": 1,
        "circuit_count": 1,
        "observable": [{"pauli": "X0 Y9", "coefficient": 0.5}, {"pauli": "I", "coefficient": 1.0}],
        "jobs": [
            {
                "circuit_index": 0,
                "pauli": "X0 Y9",
                "qubits": [0, 9],
                "status": "not_submitted",
                "query_id": None,
                "error_code": None,
            }
        ],
    }


async def test_constant_observable_needs_no_job(sandbox_client):
    for observable, value in (("Z0 - Z0", 0), ("2.5", 2.5)):
        manifest = (await sandbox_client(ESTIMATE, **PLAN | {"observable": observable}))["manifest"]
        assert manifest["jobs"] == []
        assert (await sandbox_client(READ_ESTIMATE, manifest=manifest))["results"][0][
            "value"
        ] == value


@pytest.mark.parametrize(
    "change",
    [
        {"circuit": "H Q0\nM Q0"},
        {"circuit": "PLS Q0 1"},
        {"circuit": parse_gates("rx(a) 0")},
        {"observable": "2e6 Z0"},
        {"observable": "6e5 Z0 + 6e5 Z0"},
        {"observable": "Z0 X0"},
        {"observable": []},
        {"observable": [{"pauli": "Z0", "weight": 1}]},
        {"observable": " + ".join(f"Z{qubit}" for qubit in range(17))},
    ],
    ids=str,
)
async def test_invalid_plan_is_rejected(sandbox_client, change):
    await sandbox_client.call_expecting_error(INVALID_PLAN, ESTIMATE, **DRY_RUN_PLAN | change)


async def test_batch_estimates_match_exact_value_and_cqlib(sandbox, server, rng):
    from cqlib.qis import Hamiltonian, PauliString

    circuits = [draw_random_gates(rng, 3, 12) for _ in range(2)]
    terms = [
        *draw_random_terms(rng, 3, 5),
        {"pauli": "YYY", "coefficient": 1.0},
        {"pauli": "IYX", "coefficient": -0.7},
    ]
    plan = {key: value for key, value in PLAN.items() if key != "circuit"} | {
        "observable": terms,
        "shots": 1000,
        "grouping": "none",
    }
    async with server() as tools:
        for is_exact in (True, False):
            sandbox.set_switches(exact_probabilities=is_exact)
            manifest = (await tools(f"batch_{ESTIMATE}", circuits=circuits, **plan))["manifest"]
            rows = (await tools(READ_ESTIMATE, manifest=manifest, wait_seconds=60))["results"]
            for row, gates in zip(rows, circuits, strict=True):
                expected = oracle.compute_energy(
                    oracle.compute_state(oracle.to_qiskit(gates)), terms
                )
                assert row["platform_value"] == pytest.approx(
                    expected, abs=1e-5 if is_exact else 0.4
                )
        coefficients = {term["pauli"]: term["coefficient"] for term in manifest["observable"]}
        cqlib_values = [coefficients.get("I", 0)] * 2
        for job in manifest["jobs"]:
            basis = PauliString.from_str(
                "".join(factor[0] for factor in reversed(job["pauli"].split()))
            )
            term = Hamiltonian(len(job["qubits"]))
            term.add_term(basis, coefficients[job["pauli"]])
            probabilities = (await tools(RESULT, query_id=job["query_id"]))["probability"]
            cqlib_values[job["circuit_index"]] += term.expectation_probs([(basis, probabilities)])
    assert [row["platform_value"] for row in rows] == pytest.approx(cqlib_values, abs=1e-12)


@pytest.mark.parametrize(
    "path, value",
    [
        (["version"], 3),
        (["version"], True),
        (["circuit_count"], 2),
        (["circuit_count"], 10**9),
        (["extra"], 1),
        (["jobs"], []),
        (["observable", 0, "pauli"], "Z0"),
        (["observable", 0, "coefficient"], 0),
        (["observable", 0, "coefficient"], "1"),
        (["observable", 0, "coefficient"], 1e7),
        (["jobs", 0, "qubits"], [1]),
        (["jobs", 0, "circuit_index"], False),
        (["jobs", 0, "query_id"], 5),
        (["jobs", 0, "query_id"], None),
        (["jobs", 0, "query_id"], "1"),
        (["jobs", 0, "status"], "unknown"),
        (["jobs", 0, "error_code"], "X"),
        (["jobs", 0, "note"], ""),
        (["jobs", 0], None),
    ],
    ids=str,
)
async def test_corrupted_version_1_manifest_is_rejected(sandbox_client, path, value):
    manifest = copy.deepcopy((await sandbox_client(ESTIMATE, **DRY_RUN_PLAN))["manifest"])
    for index, job in enumerate(manifest["jobs"]):
        job.update(status="submitted", query_id=str(index))
    reply = await sandbox_client(READ_ESTIMATE, manifest=manifest)
    assert reply["results"][0]["status"] == "query_error"
    parent = manifest
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    await sandbox_client.call_expecting_error(
        "INVALID_EXPECTATION_MANIFEST", READ_ESTIMATE, manifest=manifest
    )
