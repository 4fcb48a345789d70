"""A run that reaches its deadline returns its completed part, and `fits` predicts failures."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from ketlab.engine.dense.adjoint import AdjointObjective
from ketlab.engine.methods import shot_rounds
from ketlab.engine.methods.stabilizer import executor as stabilizer_executor
from ketlab.engine.methods.stabilizer import simulator as stabilizer
from ketlab.engine.methods.trajectories import simulator as trajectories
from ketlab.engine.methods.trajectories.executor import TrajectoryExecutor
from ketlab.engine.options import SimulationOptions
from ketlab.engine.output_kinds import OutputRequest
from ketlab.engine.simulate import simulate_circuit
from ketlab.errors import DeadlineExceededError
from ketlab.formats.qcis.reader import read_qcis
from ketlab.runtime import deadlines
from ketlab.runtime.context import ExecutionContext
from ketlab.solvers import lanczos
from tests.support.circuits import QASM3, parse_gates
from tests.support.client import LIMIT_EXCEEDED

ROUND_SHOTS = 1000
ROUND_COUNT = 8
TRAJECTORY_OPTIONS = {"mode": "trajectories", "shots": ROUND_SHOTS * ROUND_COUNT, "seed": 5}
FIELD_STRENGTHS = 1 + np.arange(10) / 7
FIELD_HAMILTONIAN = " + ".join(f"{h} X{wire}" for wire, h in enumerate(FIELD_STRENGTHS))


def expire_deadline(context):
    context.start_time -= context.remaining_seconds + 1e-3


def build_layered_program(wire_count, layer_count):
    ring = "".join(f"cx q[{k}], q[{(k + 1) % wire_count}];" for k in range(wire_count))
    body = f"ry(0.3) q; rz(0.2) q; {ring}"
    return QASM3 + f"qubit[{wire_count}] q; for i in [1:{layer_count}] {{ {body} }}"


@pytest.fixture
def equal_rounds(monkeypatch):
    for module in (trajectories, stabilizer):
        monkeypatch.setattr(module, "plan_rounds", lambda *_: [ROUND_SHOTS] * ROUND_COUNT)


@pytest.fixture
def timeout_in_fourth_round(monkeypatch, equal_rounds):
    """The deadline passes after the first batch of the fourth round, which holds rare histories."""
    original = TrajectoryExecutor._iterate_leaves
    round_numbers = itertools.count(1)

    def generate_leaves(self, shot_count):
        self._batch_size = 1
        round_number = next(round_numbers)
        for leaf in original(self, shot_count):
            yield leaf
            if round_number == 4:
                expire_deadline(self._context)

    monkeypatch.setattr(TrajectoryExecutor, "_iterate_leaves", generate_leaves)


def assert_partial_counts(reply, completed_shots, expected_probability):
    row = reply["outputs"][0]
    execution = reply["execution"]
    assert reply["partial"] is True and "Partial result" in reply["warnings"][-1]
    assert execution["requested_shots"] == ROUND_SHOTS * ROUND_COUNT
    (counts,) = row["value"]
    assert execution["completed_shots"] == row["shots"] == sum(counts.values()) == completed_shots
    actual = sum(count for bits, count in counts.items() if bits[0] == "1") / completed_shots
    variance = expected_probability * (1 - expected_probability) / completed_shots
    assert actual == pytest.approx(expected_probability, abs=4 * math.sqrt(variance))


async def test_noisy_run_returns_only_complete_rounds(tools, timeout_in_fourth_round):
    outputs = [{"kind": "counts"}, {"kind": "expectation", "pauli": "Z0"}]
    noise = {"depolarizing_1q": 0.3, "readout": 0.1}
    reply = await tools(
        "simulate_circuit", "RY Q0 0.8", outputs=outputs, noise=noise, options=TRAJECTORY_OPTIONS
    )
    expected = 0.6 * math.cos(0.8)
    assert_partial_counts(reply, 3 * ROUND_SHOTS, (1 - 0.8 * expected) / 2)
    row = reply["outputs"][1]
    assert row["shots"] == 3 * ROUND_SHOTS
    assert row["value"][0] == pytest.approx(expected, abs=4 * row["standard_error"])


async def test_dynamic_run_returns_only_complete_rounds(tools, timeout_in_fourth_round):
    body = "ry(0.8) q[0]; c[0] = measure q[0]; if (c[0]) ry(1) q[1]; c[1] = measure q[1];"
    program = QASM3 + "qubit[2] q; bit[2] c; " + body
    reply = await tools("simulate_circuit", program, options=TRAJECTORY_OPTIONS)
    assert_partial_counts(reply, 3 * ROUND_SHOTS, math.sin(0.4) ** 2)


def test_internal_callers_never_receive_partial_result(context, timeout_in_fourth_round):
    circuit = read_qcis("RY Q0 0.8\nM Q0\nRY Q0 0.8\nM Q0", context)
    outputs = [OutputRequest("sample", (0,), shots=ROUND_SHOTS * ROUND_COUNT)]
    with pytest.raises(DeadlineExceededError, match="3,000 of 8,000 shots"):
        simulate_circuit(circuit, SimulationOptions(mode="trajectories"), outputs, context)


@pytest.mark.parametrize("feedback", ["x", "h"], ids=["sampler", "branching"])
async def test_stabilizer_run_returns_only_complete_rounds(
    tools, monkeypatch, equal_rounds, feedback
):
    monkeypatch.setattr(stabilizer_executor, "time", SimpleNamespace(monotonic=lambda: math.inf))
    body = f"h q[0]; c[0] = measure q[0]; if (c[0]) {feedback} q[1]; c[1] = measure q[1];"
    options = TRAJECTORY_OPTIONS | {"mode": "stabilizer"}
    reply = await tools(
        "simulate_circuit", QASM3 + "qubit[2] q; bit[2] c; " + body, options=options
    )
    assert_partial_counts(reply, ROUND_SHOTS, 0.5)


async def test_complete_run_in_rounds_is_reproducible_and_not_partial(tools, equal_rounds):
    arguments = {"noise": {"depolarizing_1q": 0.3}, "options": TRAJECTORY_OPTIONS}
    first, second = [await tools("simulate_circuit", "RY Q0 0.8", **arguments) for _ in range(2)]
    assert first == second and "partial" not in first
    assert sum(first["outputs"][0]["value"][0].values()) == ROUND_SHOTS * ROUND_COUNT


@pytest.mark.parametrize("shot_count", [1, 2, 7, 1000, 99_991])
@pytest.mark.parametrize("total_seconds", [0.1, 30, 110])
@pytest.mark.parametrize("history_count", [64, math.inf])
def test_rounds_cover_all_shots(shot_count, total_seconds, history_count):
    def predict_seconds(size):
        return total_seconds * min(size, history_count) / min(shot_count, history_count)

    sizes = shot_rounds.plan_rounds(shot_count, predict_seconds, 50)
    assert sum(sizes) == shot_count and min(sizes) >= min(shot_count, 2)
    if total_seconds < 50:
        assert sum(map(predict_seconds, sizes)) <= 1.25 * total_seconds
    if shot_count >= 1000:
        assert predict_seconds(sizes[0]) <= 50 / 7


async def test_solver_returns_converged_levels(tools, monkeypatch):
    original = lanczos._find_level

    def find_three_levels(vectors, level, count, tolerance, context):
        if level == 3:
            expire_deadline(context)
            context.check_deadline()
        return original(vectors, level, count, tolerance, context)

    monkeypatch.setattr(lanczos, "_find_level", find_three_levels)
    reply = await tools("solve_hamiltonian", hamiltonian=FIELD_HAMILTONIAN, levels=20)
    expected = -FIELD_STRENGTHS.sum() + 2 * np.array([0, *FIELD_STRENGTHS[:2]])
    assert reply["energies"] == pytest.approx(expected) and reply["partial"] is True
    assert "3 of levels=20" in reply["warnings"][0]


async def test_solver_returns_upper_bound_if_no_level_converged(tools, monkeypatch):
    steps = itertools.count()

    def report_progress(context, done, total, message):
        if message.startswith("Solving") and next(steps) == 6:
            raise DeadlineExceededError("The deadline passed.")

    monkeypatch.setattr(ExecutionContext, "report_progress", report_progress)
    reply = await tools("solve_hamiltonian", hamiltonian=FIELD_HAMILTONIAN + " + 100")
    assert (reply["energies"], reply["gap"], reply["partial"]) == ([], None, True)
    assert 100 - FIELD_STRENGTHS.sum() < reply["ground_energy_upper_bound"] < 90


@pytest.fixture
def timeout_after_ten_points(monkeypatch):
    original = AdjointObjective.compute_energies

    def compute_energies(self, count, points, report, out):
        original(self, 10, points, report, out[:10])
        expire_deadline(self._context)
        self._context.check_deadline()

    monkeypatch.setattr(AdjointObjective, "compute_energies", compute_energies)


async def test_sweep_returns_completed_points(tools, timeout_after_ten_points):
    """Axis a is interpolated from 3 samples, so 10 evaluations finish 3 values of b."""
    a = np.linspace(0, 3, 7)
    b = np.linspace(0.2, 1.4, 5)
    reply = await tools(
        "sweep_parameters",
        "RY Q0 a\nRY Q1 b*b",
        hamiltonian="Z0 + 0.5 Z1",
        grid={"a": a.tolist(), "b": b.tolist()},
        image=True,
    )
    expected = np.add.outer(np.cos(a), 0.5 * np.cos(b * b))[:, :3]
    assert (reply["partial"], reply["completed_points"]) == (True, 21)
    assert all(row[3:] == [None, None] for row in reply["energies"])
    assert np.array([row[:3] for row in reply["energies"]]) == pytest.approx(expected, abs=1e-5)
    assert reply["best"]["parameters"] == {"a": a[-1], "b": b[2]}


async def test_sweep_with_no_completed_point_fails(tools, timeout_after_ten_points):
    grid = {name: [0, 1, 2, 3] for name in "abc"}
    circuit = "RY Q0 a\nRY Q1 b\nRY Q2 c"
    await tools.call_expecting_error(
        LIMIT_EXCEEDED, "sweep_parameters", circuit, hamiltonian="Z0 Z1 Z2", grid=grid
    )


@pytest.mark.parametrize(
    "tool, arguments",
    [
        ("simulate_circuit", {"circuit": build_layered_program(20, 20)}),
        ("solve_hamiltonian", {"hamiltonian": " + ".join(f"Z{wire}" for wire in range(20))}),
    ],
    ids=["statevector", "scan"],
)
async def test_run_without_partial_result_stops_early_if_measured_rate_is_too_low(
    tools, monkeypatch, tool, arguments
):
    clock = itertools.count(step=1000)
    monkeypatch.setattr(deadlines, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    message = await tools.call_expecting_error(LIMIT_EXCEEDED, tool, **arguments)
    assert "at the measured rate" in message


async def test_training_is_rejected_if_one_evaluation_exceeds_deadline(server):
    program = build_layered_program(26, 200).replace("qubit[", "input float a; qubit[") + "ry(a) q;"
    async with server(KETLAB_MAX_SECONDS=5, KETLAB_THREADS=1) as tools:
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "train_parameters", program, hamiltonian="Z0"
        )
    assert "for one evaluation" in message


async def test_fits_is_false_past_deadline_unless_result_can_be_partial(server):
    noisy_arguments = {"noise": {"depolarizing_1q": 0.05}, "options": {"shots": 3000}}
    exact_arguments = {"options": {"mode": "statevector"}}
    for circuit, arguments in (
        (build_layered_program(20, 6), noisy_arguments),
        (build_layered_program(28, 30), exact_arguments),
    ):
        async with server(KETLAB_MAX_SECONDS=3600, KETLAB_THREADS=1) as tools:
            seconds = (await tools("plan_execution", circuit, **arguments))["estimate"]["seconds"]
        async with server(KETLAB_MAX_SECONDS=round(seconds / 2)) as tools:
            reply = await tools("plan_execution", circuit, **arguments)
        assert reply["estimate"]["fits"] is (arguments is noisy_arguments)
        explanation = (
            reply["warnings"][0] if arguments is noisy_arguments else reply["estimate"]["reason"]
        )
        assert "partial result" in explanation


@pytest.mark.parametrize(
    "circuit, arguments",
    [
        (parse_gates("h 0; cx 0 11"), {"outputs": [{"kind": "unitary"}]}),
        (parse_gates("h 0; cx 0 39"), {"outputs": [{"kind": "amplitudes"}]}),
        (build_layered_program(29, 80), {"options": {"mode": "statevector"}}),
    ],
    ids=["unitary", "amplitudes", "deadline"],
)
async def test_fits_is_false_for_rejected_run(server, circuit, arguments):
    async with server(KETLAB_MAX_SECONDS=20, KETLAB_THREADS=1) as tools:
        estimate = (await tools("plan_execution", circuit, **arguments))["estimate"]
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "simulate_circuit", circuit, **arguments
        )
    assert (estimate["fits"], estimate["reason"]) == (False, message)


@pytest.mark.parametrize("allow_approximate", [False, True])
async def test_mps_that_may_truncate_fits_only_with_allow_approximate(tools, allow_approximate):
    options = {"shots": 10, "allow_approximate": allow_approximate}
    estimate = (await tools("plan_execution", build_layered_program(66, 12), options=options))[
        "estimate"
    ]
    assert (estimate["mode"], estimate["fits"]) == ("mps", allow_approximate)


async def test_fits_is_false_for_entropy_that_may_be_too_wide(tools):
    outputs = [{"kind": "entropy", "wires": list(range(0, 26, 2))}]
    arguments = {"outputs": outputs, "options": {"mode": "statevector"}}
    estimate = (await tools("plan_execution", build_layered_program(26, 80), **arguments))[
        "estimate"
    ]
    assert not estimate["fits"] and "entropy" in estimate["reason"]


async def test_fits_is_false_for_circuit_too_narrow_to_shard(server):
    async with server(KETLAB_SHARD_COMMAND="torchrun --nproc-per-node 2") as tools:
        reply = await tools(
            "plan_execution", parse_gates("h 0; cx 0 1"), options={"backend": "sharded"}
        )
    assert not reply["estimate"]["fits"] and "too narrow" in reply["estimate"]["reason"]


async def test_fits_agrees_with_execution_on_gpu_availability(tools):
    arguments = {"circuit": parse_gates("ry(0.3) 0; cx 0 1"), "options": {"device": "cuda"}}
    estimate = (await tools("plan_execution", **arguments))["estimate"]
    reply = await tools.call_unchecked("simulate_circuit", **arguments)
    assert estimate["fits"] is (reply["status"] == "success")


async def test_training_that_reaches_deadline_is_partial(tools, monkeypatch):
    monkeypatch.setattr(
        ExecutionContext, "report_progress", lambda context, *_: expire_deadline(context)
    )
    reply = await tools("train_parameters", "RY Q0 a", hamiltonian="X0", steps=10**9)
    assert (reply["stop_reason"], reply["partial"]) == ("deadline", True)
