"""The outputs, options and errors of simulate_circuit and plan_execution."""

import json
import math

import numpy as np
import pytest
from qiskit.quantum_info import DensityMatrix, Kraus, Pauli

from tests.support import oracle
from tests.support.circuits import (
    QASM2,
    QASM3,
    draw_random_gates,
    draw_random_terms,
    make_expression,
    make_gate,
    make_ir,
    make_symbol,
    parse_gates,
)
from tests.support.client import DOUBLE_PRECISION, INVALID_INPUT, LIMIT_EXCEEDED, UNSUPPORTED_FORMAT

BELL = parse_gates("h 0; cx 0 1")
SDK_OPTIONS = [
    {"backend": "pytorch"},
    {"mode": "mps"},
    {"mode": "tensor_network"},
    {"mode": "density_matrix", "backend": "pytorch"},
]


async def simulate_expectation(tools, circuit, terms, **options):
    outputs = [{"kind": "expectation", "terms": terms}]
    reply = await tools("simulate_circuit", circuit, outputs=outputs, options=options)
    return reply["expectations"][0]["value"]


async def test_measured_program_returns_counts_with_first_bit_leftmost(tools):
    program = QASM2 + "qreg a[1]; qreg b[2]; creg r[2]; creg s[2]; x b[1];"
    reply = await tools(
        "simulate_circuit",
        program + "measure b[1] -> r[0]; measure a[0] -> s[0]; measure b[1] -> s[1];",
    )
    assert reply["outputs"] == [
        {
            "kind": "counts",
            "wires": [2, None, 0, 2],
            "bits": ["r[0]", "r[1]", "s[0]", "s[1]"],
            "shots": 1024,
            "value": [{"1001": 1024}],
        }
    ]
    assert reply["execution"]["exactness"] == "sampled"


async def test_explicit_outputs_ignore_terminal_measurements(tools):
    program = QASM3 + "qubit[2] q; reset q; x q[1]; barrier q; bit[2] c = measure q;"
    assert await tools.simulate_value(program, {"kind": "probabilities"}) == [0, 1, 0, 0]


async def test_idle_wires_use_no_memory(tools):
    options = {"memory_limit_bytes": 10**6, "shots": 50}
    reply = await tools(
        "simulate_circuit", "X Q42\nH Q48\nCZ Q42 Q48\nH Q48\nM Q48 Q4000 Q42", options=options
    )
    assert (reply["outputs"][0]["bits"], reply["outputs"][0]["value"]) == (
        ["Q48", "Q4000", "Q42"],
        [{"101": 50}],
    )
    row = (await tools("simulate_circuit", "H Q42\nCZ Q42 Q48"))["outputs"][0]
    assert (row["wires"], row["value"]) == ([42, 48], [0.5, 0, 0.5, 0])


async def test_wide_ghz_circuit_returns_sparse_probabilities(tools):
    ghz = parse_gates("h 0; " + "; ".join(f"cx {k} {k + 1}" for k in range(299)))
    row = (await tools("simulate_circuit", ghz))["outputs"][0]
    assert (row["top"], row["distinct"]) == ({"0" * 300: 0.5, "1" * 300: 0.5}, 2)
    assert (
        await simulate_expectation(
            tools, ghz, [{"pauli": "X" * 300}, {"pauli": "X0"}, {"pauli": "Z7 Z299"}]
        )
        == 2
    )


async def test_counts_are_sorted_and_consistent_with_samples(tools):
    outputs = [
        {"kind": "samples", "wires": [0]},
        {"kind": "samples", "wires": 1},
        {"kind": "counts"},
    ]
    reply = await tools(
        "simulate_circuit",
        parse_gates("ry(2.2) 0; cx 0 1"),
        outputs=outputs,
        options={"shots": 400},
    )
    first, second, (counts,) = (row["value"] for row in reply["outputs"])
    assert first == second != sorted(first)
    assert list(counts.items()) == [("11", first.count([1])), ("00", first.count([0]))]


async def test_declared_measurements_use_seed_and_shots_options(tools):
    measurements = [
        {"kind": "counts", "wires": [0, 1, 2]},
        {"kind": "sample", "wires": [1], "shots": 3},
    ]
    circuit = make_ir(3, parse_gates("h 0; h 1; h 2"), measurements=measurements)
    replies = [
        await tools("simulate_circuit", circuit, options={"shots": 500, "seed": seed})
        for seed in (7, 7, 8)
    ]
    assert replies[0]["outputs"] == replies[1]["outputs"] != replies[2]["outputs"]
    assert [row["shots"] for row in replies[0]["outputs"]] == [500, 3]


async def test_declared_expectations_and_observables_are_evaluated(tools):
    measurements = [
        {"kind": "expectation_z", "wires": [2, 0]},
        {"kind": "expectation_ps", "wires": [0, 2]},
        {"kind": "expectation_ps", "wires": [2], "metadata": {"x": [2]}},
    ]
    observables = [{"name": "xz", "wires": [2, 0], "coefficient": make_symbol("w")}]
    circuit = make_ir(
        3,
        parse_gates("x 0; ry(1) 2"),
        measurements=measurements,
        observables=observables,
        dtype="complex128",
    )
    reply = await tools("simulate_circuit", circuit, values={"w": 2})
    cos = math.cos(1)
    sin = math.sin(1)
    assert [value for row in reply["outputs"] for value in row["value"]] == pytest.approx(
        [cos, -1, -cos, sin, -sin]
    )
    assert reply["expectations"][-1] == {"name": "observables", "value": pytest.approx(-2 * sin)}


async def test_expectation_reply_has_row_per_term_and_total_per_request(tools):
    outputs = [
        {"kind": "expectation", "pauli": "zii", "name": "dense"},
        {"kind": "expectation", "terms": "2.5 I + 0.75 Z0 - 0.25*Z0 Z2 -1e-1", "name": "text"},
    ]
    reply = await tools(
        "simulate_circuit",
        parse_gates(f"x 0; ry({math.pi / 3}) 2"),
        outputs=outputs,
        options=DOUBLE_PRECISION,
    )
    rows = [
        (row["name"], row["pauli"], row["wires"], row["coefficient"], row["value"])
        for row in reply["outputs"]
    ]
    assert rows == [
        ("dense", "Z0", [0], 1, [-1]),
        ("text", "I", [], 2.5, [1]),
        ("text", "Z0", [0], 0.75, [-1]),
        ("text", "Z0 Z2", [0, 2], -0.25, [pytest.approx(-0.5)]),
        ("text", "I", [], -0.1, [1]),
    ]
    assert [(entry["name"], entry["value"]) for entry in reply["expectations"]] == [
        ("dense", -1),
        ("text", pytest.approx(1.775)),
    ]
    assert "leftmost" in reply["execution"]["bit_order"]
    assert await simulate_expectation(tools, BELL, [{"pauli": "II", "coefficient": 3}]) == 3


@pytest.mark.parametrize(
    "terms",
    [
        "",
        "Z0 +",
        "0.5 0.5 Z0",
        "Z0 Z0",
        "Z9",
        "ZZZ",
        "1j Z0",
        "Z0\n0.5 Z1",
        "1e39 Z0",
        "2 * * Z0",
        "2 *",
    ],
)
async def test_malformed_hamiltonian_is_rejected(tools, terms):
    await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", BELL, outputs=[{"kind": "expectation", "terms": terms}]
    )


async def test_bloch_unitary_and_fidelity_outputs_match_reference(tools, rng):
    gates = draw_random_gates(rng, 3, 25, matrices=0.1)
    other_gates = draw_random_gates(rng, 3, 25, matrices=0.1)
    np.testing.assert_allclose(
        await tools.simulate_unitary(gates),
        oracle.compute_unitary(oracle.to_qiskit(gates)),
        atol=1e-12,
    )
    overlap = np.vdot(
        *(oracle.compute_state(oracle.to_qiskit(circuit)) for circuit in (gates, other_gates))
    )
    assert await tools.simulate_value(
        gates, {"kind": "fidelity", "circuit": other_gates}, **DOUBLE_PRECISION
    ) == [pytest.approx(abs(overlap) ** 2)]
    bloch = await tools.simulate_value(
        parse_gates("rx(0.5) 0; h 1"), {"kind": "bloch", "wires": [1, 0]}, **DOUBLE_PRECISION
    )
    np.testing.assert_allclose(bloch, [[1, 0, 0], [0, -math.sin(0.5), math.cos(0.5)]], atol=1e-12)


@pytest.mark.parametrize("method_options", [{}, *SDK_OPTIONS], ids=str)
async def test_large_angle_keeps_precision(tools, method_options):
    expected = math.cos(1000000000.5 / 2) ** 2
    assert await tools.simulate_value(
        parse_gates("rx(1000000000.5) 0"), **method_options
    ) == pytest.approx([expected, 1 - expected], abs=1e-6)


@pytest.mark.parametrize("precision, tolerance", [("complex64", 2e-5), ("complex128", 1e-10)])
@pytest.mark.parametrize("method_options", SDK_OPTIONS, ids=str)
async def test_sdk_simulators_match_qiskit(tools, rng, method_options, precision, tolerance):
    gates = draw_random_gates(rng, 5, 60, matrices=0.1)
    # Shift wires 2 and above by one, so that wire 2 is idle.
    gates = [{**entry, "index": [wire + (wire > 1) for wire in entry["index"]]} for entry in gates]
    expected = oracle.compute_state(oracle.to_qiskit(gates))
    terms = draw_random_terms(rng, 6, 12)
    outputs = [
        {"kind": "probabilities", "wires": [4, 2, 0]},
        {"kind": "counts"},
        {"kind": "expectation", "terms": terms},
    ]
    options = {**method_options, "precision": precision, "shots": 20_000, "seed": 1}
    reply = await tools("simulate_circuit", gates, outputs=outputs, options=options)
    probabilities = reply["outputs"][0]["value"]
    np.testing.assert_allclose(
        probabilities, oracle.compute_marginal(expected, [4, 2, 0]), atol=tolerance
    )
    assert min(probabilities) >= 0
    oracle.assert_counts_fit(reply["outputs"][1]["value"][0], abs(expected) ** 2)
    assert reply["expectations"][0]["value"] == pytest.approx(
        oracle.compute_energy(expected, terms), abs=5 * tolerance
    )
    assert (
        reply["execution"]["simulation_engine"]
        == f"pytorch_{method_options.get('mode', 'statevector')}"
    )


async def test_pytorch_backend_amplitudes_match_qiskit(tools, rng):
    gates = draw_random_gates(rng, 4, 80)
    actual = await tools.simulate_value(
        gates, {"kind": "amplitudes"}, backend="pytorch", **DOUBLE_PRECISION
    )
    np.testing.assert_allclose(
        np.array(actual) @ [1, 1j], oracle.compute_state(oracle.to_qiskit(gates)), atol=1e-10
    )


async def test_wide_mps_and_tensor_network_match_statevector(tools, rng):
    gates = [make_gate("ry", [wire], float(rng.uniform(0, 1))) for wire in range(24)]
    gates += [
        make_gate("cry", [wire, wire + 1], float(rng.uniform(0, 1))) for wire in range(23)
    ] + parse_gates("cx 5 1; s 2; rx(1) 3")
    terms = [{"pauli": "Y2 X3"}, {"pauli": "Z1 Z23"}]
    marginal_output = {"kind": "probabilities", "wires": [23, 1, 5]}
    all_wires = list(range(24))
    expected = np.array(await tools.simulate_value(gates, marginal_output))
    np.testing.assert_allclose(
        await tools.simulate_value(gates, marginal_output, mode="mps"), expected, atol=1e-6
    )
    (counts,) = await tools.simulate_value(
        gates, {**marginal_output, "kind": "counts"}, mode="mps", shots=5000, seed=3
    )
    oracle.assert_counts_fit(counts, expected)
    for mode in ("mps", "tensor_network"):
        assert await simulate_expectation(tools, gates, terms, mode=mode) == pytest.approx(
            await simulate_expectation(tools, gates, terms), abs=1e-5
        )
    output = {"kind": "amplitudes", "bitstrings": ["".join("01"[wire == 3] for wire in all_wires)]}
    np.testing.assert_allclose(
        await tools.simulate_value(gates, output, mode="mps"),
        await tools.simulate_value(gates, output),
        atol=1e-6,
    )


async def test_channels_simulate_from_qir_serialized_ir_and_parameter_only_ir(tools):
    gates = parse_gates(
        "x 0; depolarizing(0.15) 0; h 1; x 1; x 1; amplitude_damping(0.3) 1; cx 1 0"
    )
    rho = DensityMatrix.from_label("1+")
    rho = rho.evolve(
        Kraus(
            [
                math.sqrt(probability) * Pauli(label).to_matrix()
                for label, probability in zip("IXYZ", (0.85, 0.05, 0.05, 0.05), strict=True)
            ]
        ),
        [1],
    )
    rho = rho.evolve(
        Kraus([np.diag([1, math.sqrt(0.7)]), np.array([[0, math.sqrt(0.3)], [0, 0]])]), [0]
    )
    expected = rho.evolve(oracle.to_qiskit(parse_gates("cx 0 1"))).probabilities()
    for circuit in (
        gates,
        (await tools("serialize_circuit", gates))["ir_json"],
        make_ir(2, gates),
    ):
        np.testing.assert_allclose(await tools.simulate_value(circuit), expected, atol=1e-6)
    assert await tools.simulate_value(gates[:2]) == pytest.approx([0.1, 0.9])
    message = await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", gates, options={"mode": "statevector"}
    )
    assert "density_matrix" in message


async def test_values_bind_symbols_for_single_run(tools):
    circuit = [
        make_gate("rx", [0], make_expression("mul", 2, make_symbol("a.b"))),
        make_gate("rx", [0], make_expression("mul", 2, 0.25)),
    ]
    reply = await tools("simulate_circuit", circuit, values={"a.b": 0.1}, options=DOUBLE_PRECISION)
    assert reply["outputs"][0]["value"][1] == pytest.approx(math.sin(0.35) ** 2)
    message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", circuit)
    assert "a.b" in message
    message = await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", circuit, values={"a.b": 1, "c": 2}
    )
    assert "'c'" in message


async def test_batch_size_option_repeats_values_but_ir_metadata_does_not(tools):
    assert await tools.simulate_value(parse_gates("x 0"), batch_size=2) == [[0, 1], [0, 1]]
    assert await tools.simulate_value(
        make_ir(1, parse_gates("x 0"), metadata={"batch_size": 2})
    ) == [0, 1]


async def test_json_text_and_json_values_are_interchangeable(tools):
    values = {"circuit": BELL, "outputs": [{"kind": "counts"}], "options": {"shots": 9, "seed": 1}}
    as_text = {key: json.dumps(value) for key, value in values.items()}
    assert await tools("simulate_circuit", **values) == await tools("simulate_circuit", **as_text)


@pytest.mark.parametrize("tool", ["simulate_circuit", "plan_execution"])
@pytest.mark.parametrize(
    "code, expected_text, arguments",
    [
        (INVALID_INPUT, "qubits", {"outputs": [{"kind": "probabilities", "qubits": [0]}]}),
        (INVALID_INPUT, "pauli", {"outputs": [{"kind": "counts", "pauli": "XX"}]}),
        (
            UNSUPPORTED_FORMAT,
            "wires",
            {"outputs": [{"kind": "expectation", "pauli": "XX", "wires": [0]}]},
        ),
        (INVALID_INPUT, "repeats", {"outputs": [{"kind": "counts", "wires": [0, 0]}]}),
        (INVALID_INPUT, "name", {"outputs": [{"kind": "counts", "name": 3}]}),
        (
            INVALID_INPUT,
            "name",
            {"outputs": [{"kind": "counts", "name": "a"}, {"kind": "bloch", "name": "a"}]},
        ),
        (UNSUPPORTED_FORMAT, "probabilities", {"outputs": [{"kind": "probability"}]}),
        (INVALID_INPUT, "bitstring", {"outputs": [{"kind": "amplitudes", "bitstrings": ["0"]}]}),
        (INVALID_INPUT, "backend", {"options": {"backend": "foo"}}),
        (UNSUPPORTED_FORMAT, "shots", {"options": {"shot": 5}}),
        (INVALID_INPUT, "shots", {"options": {"shots": True}}),
        (INVALID_INPUT, "exact", {"options": {"shots": 5}, "outputs": [{"kind": "bloch"}]}),
        (LIMIT_EXCEEDED, "KETLAB_MAX_SHOTS", {"options": {"shots": 10**12}}),
    ],
)
async def test_invalid_request_error_names_argument(tools, tool, code, expected_text, arguments):
    message = await tools.call_expecting_error(code, tool, BELL, **arguments)
    assert expected_text in message


async def test_memory_limit_is_checked_before_allocation(tools):
    def build_hadamard_layer(wire_count):
        return parse_gates("; ".join(f"h {wire}" for wire in range(wire_count)))

    statevector_options = {"mode": "statevector"}

    message = await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", BELL, options={"memory_limit_bytes": 1}
    )
    assert "memory_limit_bytes" in message
    message = await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", build_hadamard_layer(50), options=statevector_options
    )
    assert "8 PiB" in message
    await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", build_hadamard_layer(500), options=statevector_options
    )
    ry_layer = parse_gates("; ".join(f"ry(1) {wire}" for wire in range(24)))
    await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", ry_layer, options={"mode": "density_matrix"}
    )
    await tools.call_expecting_error(
        LIMIT_EXCEEDED,
        "simulate_circuit",
        build_hadamard_layer(40),
        options=statevector_options | {"backend": "pytorch"},
    )
    await tools.call_expecting_error(
        LIMIT_EXCEEDED, "simulate_circuit", build_hadamard_layer(20), outputs=[{"kind": "unitary"}]
    )


async def test_plan_labels_optimized_summary_and_sizes_mps_by_bond_dimension(tools):
    reply = await tools("plan_execution", parse_gates("h 0; h 0; cx 0 1"))
    assert (reply["summary"]["depth"], reply["source"]["depth"]) == (1, 3)
    assert "optimized" in reply["note"]
    assert json.loads(reply["plan_json"])["identity"] == reply["plan"]["identity"]
    ghz = parse_gates("h 0; " + "; ".join(f"cx {k} {k + 1}" for k in range(15)))
    assert (await tools("plan_execution", ghz, options={"mode": "mps"}))["summary"][
        "state_bytes"
    ] < 4096
    await tools.call_expecting_error(
        INVALID_INPUT, "plan_execution", BELL, options={"target": "expectation"}
    )


async def test_plan_reports_executed_method_and_whether_it_fits(tools):
    for circuit, options in [
        (BELL, {}),
        (BELL, {"backend": "pytorch"}),
        (parse_gates("bit_flip(0.1) 0"), {}),
    ]:
        estimate = (await tools("plan_execution", circuit, options=options))["estimate"]
        execution = (await tools("simulate_circuit", circuit, options=options))["execution"]
        assert all(
            estimate[key] == execution[key] for key in ("mode", "backend", "precision", "reason")
        )
        assert estimate["fits"]
    for wire_count in (45, 100, 2000):
        program = QASM2 + f"qreg q[{wire_count}]; creg c[{wire_count}]; h q; measure q -> c;"
        reply = await tools("plan_execution", program, options={"mode": "statevector"})
        assert not reply["estimate"]["fits"]


async def test_plan_accepts_outputs_that_only_sdk_supports(tools):
    observable = {"name": "energy", "wires": [0, 1], "coefficient": 1.0}
    for ir_fields in (
        {"observables": [observable]},
        {"measurements": [{"kind": "state", "wires": [0]}]},
    ):
        reply = await tools("plan_execution", make_ir(2, BELL, **ir_fields))
        simulation_reply = await tools.call_unchecked(
            "simulate_circuit", make_ir(2, BELL, **ir_fields)
        )
        error = simulation_reply["error"]
        assert reply["plan_json"] and not reply["estimate"]["fits"]
        assert reply["estimate"]["reason"] == error["message"]


async def test_counts_on_70_wires_distinguish_outcomes_by_last_bit(tools):
    program = QASM3 + "qubit[70] q; ry(1) q[1]; x q[33]; ry(2) q[69];"
    outputs = [{"kind": "counts"}, {"kind": "counts", "wires": [1, 69]}]
    all_wires_row, two_wire_row = (await tools("simulate_circuit", program, outputs=outputs))[
        "outputs"
    ]
    assert {
        bits[1] + bits[69]: count for bits, count in all_wires_row["value"][0].items()
    } == two_wire_row["value"][0]
    assert {bits[33] for bits in all_wires_row["value"][0]} == {"1"}
