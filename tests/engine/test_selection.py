"""Automatic selection of the simulation method and device."""

import subprocess
import sys

import pytest

from ketlab.engine.gpu.availability import has_gpu_engine
from tests.support.circuits import TELEPORT, draw_brickwork, parse_gates
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED
from tests.support.pure_states import build_ghz_program


async def test_auto_mode_selects_cheapest_method_and_plan_agrees(tools, rng):
    noise = {"depolarizing_2q": 0.01}
    shot_options = {"shots": 100}
    for mode, circuit, arguments in [
        ("statevector", build_ghz_program(5), {}),
        ("statevector", TELEPORT, {}),
        ("stabilizer", build_ghz_program(28), {}),
        ("stabilizer", build_ghz_program(60), {"noise": noise}),
        ("density_matrix", draw_brickwork(rng, 6, 4), {"noise": noise}),
        ("trajectories", draw_brickwork(rng, 15, 4), {"noise": noise}),
        ("trajectories", draw_brickwork(rng, 12, 4), {"noise": noise, "options": shot_options}),
        ("mps", draw_brickwork(rng, 50, 4), {"options": shot_options}),
    ]:
        estimate = (await tools("plan_execution", circuit, **arguments))["estimate"]
        execution = (await tools("simulate_circuit", circuit, **arguments))["execution"]
        assert all(estimate[key] == execution[key] for key in ("mode", "backend", "reason"))
        assert (estimate["mode"], estimate["fits"]) == (mode, True)
        assert 0 < estimate["seconds"] < 10 and estimate["memory_bytes"] >= estimate["state_bytes"]


async def test_infeasible_circuit_error_suggests_alternatives(server, rng):
    async with server(KETLAB_MAX_MEMORY_BYTES=1 << 22) as tools:
        deep_gates = draw_brickwork(rng, 20, 14)
        options = {"shots": 10}
        estimate = (await tools("plan_execution", deep_gates, options=options))["estimate"]
        assert not estimate["fits"] and "tianyan_sw" in estimate["reason"]
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", deep_gates, options=options
        )
        assert message == estimate["reason"]
        deep_gates = draw_brickwork(rng, 40, 14)
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", deep_gates, options=options
        )
        assert all(
            alternative in message
            for alternative in ("allow_approximate", "fewer wires", "tianyan_tn")
        )


async def test_cuda_request_runs_or_reports_missing_gpu(tools):
    probe_command = [
        sys.executable,
        "-c",
        "import torch; raise SystemExit(torch.cuda.is_available())",
    ]
    reply = await tools.call_unchecked(
        "simulate_circuit", parse_gates("x 0; h 1"), options={"device": "cuda"}
    )
    if reply["status"] == "success":
        assert subprocess.run(probe_command).returncode and reply["execution"]["device"] == "cuda"
        assert reply["outputs"][0]["value"] == pytest.approx([0, 0, 0.5, 0.5], abs=1e-6)
    else:
        assert reply["error"]["code"] == "SDK_UNAVAILABLE" and "'cuda'" in reply["error"]["message"]
    for options in [{"mode": "stabilizer"}] + ([] if has_gpu_engine() else [{"backend": "ketlab"}]):
        options["device"] = "cuda"
        message = await tools.call_expecting_error(
            INVALID_INPUT, "simulate_circuit", "X Q0", options=options
        )
        assert "cuda" in message
