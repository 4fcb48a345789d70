"""Noisy simulation by density matrix, trajectories and Stim, compared with Qiskit and Aer."""

import copy
import math

import numpy as np
import pytest
from qiskit.quantum_info import DensityMatrix, Kraus, entropy, partial_trace, random_quantum_channel

from ketlab.engine.dense import program
from ketlab.engine.methods.trajectories import simulator as trajectories
from ketlab.formats.device.config import read_device_config
from ketlab.jit.decorators import VECTOR_BYTES
from ketlab.sandbox.backends import build_synthetic_config
from tests.support import mixed, oracle
from tests.support.circuits import (
    QASM2,
    draw_brickwork,
    draw_random_gates,
    draw_random_terms,
    make_gate,
    make_ir,
    make_matrix_gate,
    parse_gates,
)
from tests.support.client import DOUBLE_PRECISION, INVALID_INPUT, LIMIT_EXCEEDED

DEVICE_CONFIG = build_synthetic_config()
DEVICE = read_device_config(DEVICE_CONFIG)
NOISE_MODELS = [
    None,
    {"depolarizing_1q": 0.01, "depolarizing_2q": 0.04, "readout": [0.02, 0.1]},
    {"amplitude_damping": 0.03, "phase_damping": 0.05, "depolarizing_2q": 0.02, "readout": 0.05},
]


@pytest.mark.parametrize("noise", NOISE_MODELS, ids=["gates", "pauli", "damping"])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "density_matrix"},
        {"mode": "density_matrix", "tolerance": 1e-10, **DOUBLE_PRECISION},
        {"mode": "trajectories"},
    ],
    ids=["density", "double", "trajectories"],
)
async def test_random_noisy_circuits_match_reference(tools, rng, noise, options):
    for wire_count, gate_names in [(1, None), (3, None), (4, mixed.CLIFFORD), (5, None)]:
        gates = draw_random_gates(rng, wire_count, 5 * wire_count, gate_names, matrices=0.05)
        gates = mixed.with_channels(rng, gates, channel_rate=0.05 if noise else 0.3)
        rho = mixed.compute_density_matrix(wire_count, gates, noise)
        terms = draw_random_terms(rng, wire_count, 8)
        reply = await mixed.assert_agrees(tools, rng, gates, rho, terms, noise, **options)
        assert reply["execution"]["simulation_engine"] == f"ketlab_{options['mode']}"


@pytest.mark.parametrize("mode", ["density_matrix", "trajectories"])
@pytest.mark.parametrize("noise", NOISE_MODELS[1:], ids=["pauli", "damping"])
async def test_small_tiles_and_batches_match_reference(tools, rng, monkeypatch, mode, noise):
    # Small tiles and batches make an 8-wire circuit take the code paths of wide circuits.
    monkeypatch.setattr(program, "TILE_BYTES", 2 * VECTOR_BYTES << 2)
    monkeypatch.setattr(trajectories, "_BATCH_BYTES", 1 << (10 if noise["readout"] != 0.05 else 14))
    gates = draw_random_gates(rng, 8, 40, ("u3", "cx", "cz", "rzz"))
    noise = {key: np.divide(value, 4).tolist() for key, value in noise.items()}
    rho = mixed.compute_density_matrix(8, gates, noise)
    terms = draw_random_terms(rng, 8, 4)
    terms += [{"pauli": "IIZIIIII", "coefficient": 1}, {"pauli": "IIIIIIXI", "coefficient": 2}]
    await mixed.assert_agrees(tools, rng, gates, rho, terms, noise, mode=mode, shots=600)


async def test_noisy_clifford_expectations_are_exact_on_stim(tools, rng):
    for noise in (NOISE_MODELS[1], {"phase_damping": 0.1}):
        gates = draw_random_gates(rng, 3, 14, mixed.CLIFFORD) + parse_gates("bit_flip(0.8) 0")
        rho = mixed.compute_density_matrix(3, gates, noise)
        terms = draw_random_terms(rng, 3, 60)
        reply = await mixed.assert_agrees(tools, rng, gates, rho, terms, noise, mode="stabilizer")
        assert "standard_error" not in reply["expectations"][0]
    noise = {"depolarizing_1q": 0.9}  # above 3/4, which Stim's error models reject
    rho = mixed.compute_density_matrix(1, parse_gates("x 0"), noise)
    terms = [{"pauli": "Z", "coefficient": 1}]
    await mixed.assert_agrees(tools, rng, parse_gates("x 0"), rho, terms, noise, mode="stabilizer")


@pytest.mark.parametrize("precision, tolerance", [("complex64", 2e-5), ("complex128", 1e-10)])
async def test_pytorch_density_matrix_matches_reference(tools, rng, precision, tolerance):
    options = {"backend": "pytorch", "precision": precision}
    static_gates = mixed.with_channels(rng, draw_random_gates(rng, 6, 30, matrices=0.1))
    dynamic_gates = mixed.draw_dynamic_gates(rng, 3, 8, measurement_rate=0.3)
    for wire_count, gates, noise in [
        (6, static_gates, NOISE_MODELS[2]),
        (3, dynamic_gates, {"readout": [1, 0.1]}),
    ]:
        rho = mixed.compute_density_matrix(wire_count, gates, noise)
        terms = draw_random_terms(rng, wire_count, 20)
        arguments = mixed.as_ir(wire_count, gates), rho, terms, noise, tolerance
        reply = await mixed.assert_agrees(tools, rng, *arguments, **options)
        assert reply["execution"]["simulation_engine"] == "pytorch_density_matrix"
    actual = await tools.simulate_value(
        static_gates, {"kind": "entropy", "wires": [4, 1]}, **options
    )
    expected = entropy(partial_trace(mixed.compute_density_matrix(6, static_gates), [0, 2, 3, 5]))
    assert actual == pytest.approx([expected], abs=10 * tolerance)


async def test_noise_model_matches_aer(tools, rng):
    aer = pytest.importorskip("qiskit_aer")
    from qiskit_aer.noise import NoiseModel, amplitude_damping_error, depolarizing_error

    gates = draw_random_gates(rng, 4, 30, ("ry", "rz", "cx"))[1:]
    model = NoiseModel()
    damping = amplitude_damping_error(0.02)
    model.add_all_qubit_quantum_error(depolarizing_error(0.04, 1).compose(damping), ["ry", "rz"])
    model.add_all_qubit_quantum_error(
        depolarizing_error(0.16, 2).compose(damping.tensor(damping)), ["cx"]
    )
    circuit = oracle.to_qiskit(gates, 4).reverse_bits()
    circuit.save_probabilities()
    simulator = aer.AerSimulator(method="density_matrix", noise_model=model)
    expected = simulator.run(circuit).result().data()["probabilities"]
    noise = {"depolarizing_1q": 0.03, "depolarizing_2q": 0.15, "amplitude_damping": 0.02}
    reply = await tools("simulate_circuit", make_ir(4, gates), noise=noise)
    np.testing.assert_allclose(reply["outputs"][0]["value"], expected, atol=1e-6)
    assert reply["execution"]["exactness"] == "exact"


async def test_local_terms_of_wide_noisy_circuit_are_exact(tools, rng):
    gates = draw_brickwork(rng, 60, 3)
    noise = {"depolarizing_2q": 0.02, "amplitude_damping": 0.03}
    gates[70:70] = [
        {"name": "measure", "index": [1], "bit": 0},
        make_gate("ry", [2], 0.9) | {"when": [[0, 1]]},
    ]
    local_terms = [
        {"pauli": pauli, "coefficient": 1} for pauli in ("XYIIIII", "IIZIIII", "IZXIIII", "ZZIIIII")
    ]
    terms = [{"pauli": term["pauli"].ljust(60, "I")} for term in [*local_terms, {"pauli": "I"}]]
    terms += [{"pauli": f"Z{k} Z{k + 1}"} for k in range(1, 59)]
    outputs = [{"kind": "expectation", "terms": terms}]
    reply = await tools("simulate_circuit", mixed.as_ir(60, gates), outputs=outputs, noise=noise)
    rho = mixed.compute_density_matrix(
        7, [entry for entry in gates if max(entry["index"]) < 7], noise
    )
    actual = [row["value"][0] for row in reply["outputs"][:5]]
    np.testing.assert_allclose(
        actual, [*mixed.compute_expectations(rho, local_terms), 1], atol=1e-5
    )
    assert reply["execution"]["exactness"] == "exact"
    message = await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", gates[:70] + gates[72:], noise=noise
    )
    assert "term by term" in message


async def test_noise_applies_to_gates_that_would_cancel(tools):
    reply = await tools(
        "simulate_circuit", parse_gates("x 0; x 0"), noise={"depolarizing_1q": 0.15}
    )
    assert reply["outputs"][0]["value"] == pytest.approx([0.82, 0.18])
    assert "non-identity Pauli" in reply["execution"]["noise"]


@pytest.mark.parametrize("mode", ["density_matrix", "trajectories"])
async def test_custom_kraus_channel_matches_reference(tools, rng, mode):
    gates = draw_random_gates(rng, 3, 10)
    circuit = make_ir(3, gates)
    rho = mixed.compute_density_matrix(3, gates).reverse_qargs()
    for wires, operators in [
        ([1], Kraus(random_quantum_channel(2, seed=1)).data),
        ([2, 0], Kraus(random_quantum_channel(4, rank=2, seed=2)).data),
        ([0, 1], mixed.build_kraus_operators("depolarizing", 0.2, 2)),
        ([2], mixed.build_kraus_operators("phase_damping", 0.3)),
    ]:
        matrix = [
            make_matrix_gate(np.asarray(operator, complex), wires)["gate"] for operator in operators
        ]
        circuit["instructions"].append(
            {"opcode": "mine", "wires": wires, "matrix": matrix, "metadata": {"is_channel": True}}
        )
        rho = rho.evolve(Kraus(list(operators)), wires[::-1])
    terms = draw_random_terms(rng, 3, 8)
    await mixed.assert_agrees(tools, rng, circuit, rho.reverse_qargs(), terms, mode=mode)
    matrix[0][0][0] = {"$complex": [1.2, 0]}
    message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", circuit)
    assert "preserve probability" in message


async def test_weak_damping_channel_is_not_approximated(tools):
    gamma = 5e-7
    channel_count = 2000
    operators = mixed.build_kraus_operators("amplitude_damping", gamma)
    matrix = [make_matrix_gate(np.asarray(each, complex), [0])["gate"] for each in operators]
    circuit = make_ir(1, parse_gates("x 0"))
    decay = {"opcode": "t1", "wires": [0], "matrix": matrix, "metadata": {"is_channel": True}}
    circuit["instructions"] += [decay] * channel_count
    survival_probability = (1 - gamma) ** channel_count
    assert await tools.simulate_value(circuit, **DOUBLE_PRECISION) == pytest.approx(
        [1 - survival_probability, survival_probability], abs=1e-9
    )


async def test_mixed_state_entropy_bloch_and_fidelity_match_reference(tools, rng):
    gates = draw_random_gates(rng, 4, 20)
    other_gates = draw_random_gates(rng, 4, 3)
    noise = NOISE_MODELS[2]
    rho = mixed.compute_density_matrix(4, gates, NOISE_MODELS[2])
    ideal_state = oracle.compute_state(oracle.to_qiskit(gates))
    outputs = [
        {"kind": "fidelity", "circuit": gates},
        {"kind": "bloch", "wires": [2]},
        {"kind": "entropy", "wires": [3, 1]},
        {"kind": "fidelity", "circuit": other_gates},
    ]
    reply = await tools("simulate_circuit", gates, outputs=outputs, noise=noise)
    ideal_fidelity, bloch, subsystem_entropy, other_fidelity = (
        row["value"][0] for row in reply["outputs"]
    )
    assert ideal_fidelity == pytest.approx(
        np.vdot(ideal_state, rho.data @ ideal_state).real, abs=1e-5
    )
    assert subsystem_entropy == pytest.approx(entropy(partial_trace(rho, [1, 3])), abs=1e-5)
    assert other_fidelity == pytest.approx(
        rho.expectation_value(
            DensityMatrix(oracle.compute_state(oracle.to_qiskit(other_gates))).data
        ).real,
        abs=1e-5,
    )
    axes = [{"pauli": f"II{axis}I"} for axis in "XYZ"]
    np.testing.assert_allclose(bloch, mixed.compute_expectations(rho, axes), atol=1e-5)
    options = {"mode": "trajectories", "shots": 2000, "seed": 1}
    reply = await tools(
        "simulate_circuit", gates, outputs=outputs[:2], noise=noise, options=options
    )
    for row, expected in zip(reply["outputs"], (ideal_fidelity, bloch), strict=True):
        assert (
            abs(np.subtract(row["value"], expected)) < 5 * np.array(row["standard_error"])
        ).all()
    assert reply["execution"]["exactness"] == "sampled"


async def test_standard_error_matches_deviation_across_seeds(tools):
    outputs = [{"kind": "expectation", "terms": "Z0 + Z1"}]
    z_scores = []
    for seed in range(60):
        options = {"mode": "trajectories", "shots": 400, "seed": seed}
        gates = parse_gates("bit_flip(0.2) 0; cx 0 1")  # Z0 and Z1 are fully correlated
        reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
        (total,) = reply["expectations"]
        z_scores.append((total["value"] - 1.2) / total["standard_error"])
    assert 0.75 < np.std(z_scores) < 1.25


async def test_repeated_damping_preserves_normalization(tools):
    gates = parse_gates("; ".join(["h 0; amplitude_damping(1) 0"] * 400) + "; ry(1) 0")
    for mode in ("density_matrix", "trajectories"):
        actual = await tools.simulate_value(gates, {"kind": "bloch"}, mode=mode, shots=20)
        assert actual == [pytest.approx([math.sin(1), 0, math.cos(1)], abs=1e-4)]


async def test_readout_only_noise_uses_statevector_and_flips_bits_independently(tools):
    program_text = QASM2 + "qreg q[1]; creg c[2]; x q; measure q[0] -> c[0]; measure q[0] -> c[1];"
    options = {"shots": 5000, "seed": 1}
    reply = await tools(
        "simulate_circuit", program_text, noise={"readout": [0, 0.2]}, options=options
    )
    oracle.assert_counts_fit(reply["outputs"][0]["value"][0], np.array([0.04, 0.16, 0.16, 0.64]))
    assert reply["execution"]["mode"] == "statevector"
    wide_gates = parse_gates("; ".join(f"x {wire}" for wire in range(30)))
    reply = await tools(
        "simulate_circuit", wide_gates, noise={"readout": 0.01}, options={"seed": 1}
    )
    row = reply["outputs"][0]
    assert abs(row["top"]["1" * 30] - 0.99**30) < 5 * row["standard_error"]


@pytest.mark.parametrize(
    "gate, pulse_count", [("X Q0", 2), ("Y Q0", 2), ("RY Q0 1.1", 2), ("H Q0", 1), ("T Q0", 0)]
)
async def test_device_noise_and_compiler_agree_on_pulse_count(tools, gate, pulse_count):
    compiled = await tools("compile_for_device", gate, device=DEVICE_CONFIG, effort="low")
    assert compiled["pulses"] == pulse_count
    outputs = [{"kind": "expectation", "pauli": f"{letter}0"} for letter in "XYZ"]
    reply = await tools("simulate_circuit", gate, outputs=outputs, noise={"device": DEVICE_CONFIG})
    bloch_length = np.linalg.norm([row["value"] for row in reply["outputs"]])
    # Depolarizing with probability p scales the Bloch vector by 1 - 4p/3.
    expected = (1 - 4 * DEVICE.gate_errors[0] / 3) ** pulse_count
    assert bloch_length == pytest.approx(expected, abs=1e-6)


async def test_device_noise_applies_calibrated_error_per_pulse_and_cz(tools):
    text = "X2P Q6\nRZ Q6 0.4\nRY Q0 1.1\nCX Q0 Q6\nXY2P Q6 0.3\nT Q0\nM Q6 Q0"
    q0_error = DEVICE.gate_errors[0]
    q6_error = DEVICE.gate_errors[6]
    cz_error = DEVICE.cz_errors[0, 6]
    rho = DensityMatrix.from_int(0, 4)
    for gates, errors in [
        (parse_gates(f"rx({math.pi / 2}) 1; rz(0.4) 1"), [([1], q6_error)]),
        (parse_gates("ry(1.1) 0"), [([0], q0_error)] * 2),
        (parse_gates("cx 0 1"), [([0, 1], cz_error), ([1], q6_error)]),
        ([make_gate("u3", [1], math.pi / 2, 0.3 - math.pi / 2, 0)], [([1], q6_error)]),
    ]:
        if gates[0]["name"] == "cx":  # the pulse before its CZ
            rho = rho.evolve(Kraus(mixed.build_kraus_operators("depolarizing", q6_error)), [1])
        if gates[0]["name"] == "u3":
            gates[0]["parameters"]["lbd"] = math.pi / 2 - 0.3
        rho = rho.evolve(oracle.to_qiskit(gates, 2))
        for wires, error in errors:
            rho = rho.evolve(
                Kraus(mixed.build_kraus_operators("depolarizing", error, len(wires))), wires
            )
    confusion_matrices = [
        [[f0, 1 - f1], [1 - f0, f1]]
        for f0, f1 in (DEVICE.readout_fidelities[6], DEVICE.readout_fidelities[0])
    ]
    expected = np.kron(*confusion_matrices) @ rho.probabilities()
    outputs = [{"kind": "probabilities", "wires": [6, 0]}]
    reply = await tools("simulate_circuit", text, outputs=outputs, noise={"device": DEVICE_CONFIG})
    np.testing.assert_allclose(reply["outputs"][0]["value"], expected, atol=1e-6)


async def test_uncalibrated_readout_uses_worst_error(tools):
    config = copy.deepcopy(DEVICE_CONFIG)
    for table in config["readout"]["readoutArray"].values():
        index = table["qubit_used"].index("Q6")
        del table["qubit_used"][index], table["param_list"][index]
    worst_error = max(
        1 - zero_fidelity
        for qubit, (zero_fidelity, _) in DEVICE.readout_fidelities.items()
        if qubit != 6
    )
    outputs = [{"kind": "probabilities", "wires": [6]}]
    reply = await tools("simulate_circuit", "Z Q6", outputs=outputs, noise={"device": config})
    assert reply["outputs"][0]["value"] == pytest.approx([1 - worst_error, worst_error], abs=1e-6)
    assert "worst" in str(reply["warnings"])


@pytest.mark.parametrize("tool", ["simulate_circuit", "plan_execution"])
@pytest.mark.parametrize(
    "expected_text, circuit, noise",
    [
        ("from 0 to 1", "X Q0", {"depolarizing_1q": 1.5}),
        ("from 0 to 1", "X Q0", {"readout": [0.1, -0.1]}),
        ("valid number", "X Q0", {"phase_damping": True}),
        ("P(1|0)", "X Q0", {"readout": [0.1]}),
        ("depolarizing_1q", "X Q0", {"depolarizing": 0.1}),
        ("alone", "X Q0", {"device": DEVICE_CONFIG, "readout": 0.1}),
        ("no calibration", "X Q0", {"device": {"edges": [[0, 1]]}}),
        ("compile_for_device_tool", "CZ Q0 Q1", {"device": DEVICE_CONFIG}),
        ("Q52 is disabled", "X Q0\nM Q0 Q52", {"device": DEVICE_CONFIG}),
        ("Q70 is not on", "X Q70", {"device": DEVICE_CONFIG}),
    ],
)
async def test_invalid_noise_error_names_cause(tools, tool, expected_text, circuit, noise):
    message = await tools.call_expecting_error(INVALID_INPUT, tool, circuit, noise=noise)
    assert expected_text in message


async def test_requests_incompatible_with_noise_are_rejected(tools):
    noise = NOISE_MODELS[1]
    bell = parse_gates("h 0; cx 0 1")
    for kind in ("amplitudes", "unitary"):
        outputs = [{"kind": kind}]
        message = await tools.call_expecting_error(
            INVALID_INPUT, "simulate_circuit", bell, outputs=outputs, noise=noise
        )
        assert "mixed" in message
    outputs = [{"kind": "expectation", "pauli": "ZZ"}]
    await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", bell, outputs=outputs, noise={"readout": 0.1}
    )
    wide_gates = parse_gates("; ".join(f"ry(1) {wire}" for wire in range(26)))
    options = {"shots": 10**6}
    message = await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", wide_gates, noise=noise, options=options
    )
    assert all(word in message for word in ("density_matrix", "shots", "tianyan_swn"))
