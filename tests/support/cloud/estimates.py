"""Observables and helpers shared by the estimator's tests and benchmark."""

import json
from contextlib import asynccontextmanager
from itertools import combinations

from ketlab.cli.demo import HYDROGEN
from ketlab.sandbox.backends import build_synthetic_config
from tests.support import hydrogen
from tests.support.client import KETLAB_COMMAND, serve_on_loopback
from tests.support.cloud.upstream import ESTIMATE, HARDWARE_ON, KEY, READ_ESTIMATE

ON_CHIP = {"computer_code": "tianyan176", "allow_hardware": True}
CHIP_LINE = (6, 0, 7, 1)  # coupled in this order on the sandbox's chip


def on_qubits(observable, qubits):
    """Return the observable's text with wire k renamed to qubits[k]."""
    tokens = (
        f"{token[0]}{qubits[int(token[1:])]}" if token[0] in "XYZ" else token
        for token in observable.split()
    )
    return " ".join(tokens)


def draw_local_terms(rng, n_wires, count, letters="XYZ", max_weight=3):
    """Draw distinct random terms, each on at most `max_weight` wires."""
    paulis = {}
    while len(paulis) < count:
        wires = sorted(rng.choice(n_wires, rng.integers(1, max_weight + 1), replace=False))
        paulis[" ".join(f"{letters[rng.integers(len(letters))]}{wire}" for wire in wires)] = None
    return [{"pauli": pauli, "coefficient": round(rng.normal(), 6)} for pauli in paulis]


def draw_molecular_terms(rng, n_wires, count):
    """Draw random coefficients for the Pauli strings of a Jordan-Wigner molecular Hamiltonian."""

    def format_hopping_term(a, b, end_letters):
        return " ".join(
            [f"{end_letters[0]}{a}", *(f"Z{w}" for w in range(a + 1, b)), f"{end_letters[1]}{b}"]
        )

    paulis = dict.fromkeys(f"Z{a} Z{b}" for a, b in combinations(range(n_wires), 2))
    while len(paulis) < count:
        a, b, c, d = sorted(rng.choice(n_wires, 4, replace=False))
        for end_letters in ("XXYY", "YYXX", "XYYX", "YXXY"):
            left = format_hopping_term(a, b, end_letters[:2])
            right = format_hopping_term(c, d, end_letters[2:])
            paulis[f"{left} {right}"] = None
    return [{"pauli": pauli, "coefficient": round(rng.normal(), 6)} for pauli in paulis][:count]


def draw_layered_qcis(rng, n_wires, depth):
    """Draw a QCIS circuit that prepares an asymmetric entangled state."""
    lines = []
    for layer in range(depth):
        lines += [f"R{a} Q{w} {rng.uniform(-3, 3):.4f}" for w in range(n_wires) for a in "YZ"]
        lines += [f"CZ Q{w} Q{w + 1}" for w in range(layer % 2, n_wires - 1, 2)]
    return "\n".join(lines)


async def run_estimate(tools, **plan):
    """Submit an estimate and wait for it. Return the submission reply and the result row."""
    submission = await tools(ESTIMATE, **{"name": "estimate", "dry_run": False, **plan})
    (row,) = (await tools(READ_ESTIMATE, manifest=submission["estimate_id"], wait_seconds=60))[
        "results"
    ]
    assert row["status"] == "completed", row
    return submission, row


@asynccontextmanager
async def start_exact_gate_sandbox(directory, seed, readout_error):
    """Start a seeded sandbox without gate noise, and yield the variables that select it."""
    config, path = build_synthetic_config(), directory / "chip.json"
    if not readout_error:
        for table in config["readout"]["readoutArray"].values():
            table["param_list"] = [1] * len(table["param_list"])
    path.write_text(json.dumps(config))
    flags = ["--seed", str(seed), "--chip", str(path), "--switches", '{"gate_noise": false}']
    async with serve_on_loopback([*KETLAB_COMMAND, "sandbox", *flags], "/sandbox/tasks") as (
        url,
        _,
    ):
        yield HARDWARE_ON | {"KETLAB_TIANYAN_URL": url, "TIANYAN_SDK_OPEN_ID": KEY}


async def measure_hydrogen_coverage(tools, repeats, **plan):
    """Return the fraction of 95% intervals that contain hydrogen's energy, and the last row."""
    plan |= {
        "circuit": hydrogen.write_ansatz(qubits=CHIP_LINE),
        "observable": on_qubits(HYDROGEN, CHIP_LINE),
    }
    covered_count = 0
    for _ in range(repeats):
        _, row = await run_estimate(tools, **ON_CHIP, **plan)
        covered_count += abs(row["value"] - hydrogen.GROUND_ENERGY) <= 1.96 * row["standard_error"]
    return covered_count / repeats, row
