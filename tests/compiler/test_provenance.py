"""A compiled or routed id passes its source and layout to every tool that accepts it."""

import json
import math
import re

import numpy as np
import pytest

from ketlab.server.app import ServerOptions
from tests.support import oracle
from tests.support.chips import CHIP, make_line_device
from tests.support.circuits import QASM3, draw_random_gates, parse_gates
from tests.support.client import DOUBLE_PRECISION, INVALID_INPUT
from tests.support.cloud.upstream import ESTIMATE

SOURCE_CIRCUIT = "RY Q0 2.5\nCX Q0 Q1"
ASYMMETRIC_CIRCUIT = "RY Q0 a\nRX Q1 0.4\nCX Q0 Q2\nCX Q1 Q2\nT Q2\nCX Q0 Q1\nRY Q2 0.3\nCX Q2 Q0"
BOUND_CIRCUIT = ASYMMETRIC_CIRCUIT.replace(" a", " 1.1")
MEASURED_CIRCUIT = "RY Q0 1.0\nRZ Q0 2.0\nM Q0"
OFFSET_CHIP = {"edges": [[4, 9], [9, 6], [6, 7]]}
ESTIMATE_ARGUMENTS = {"computer_code": "tianyan_sw", "name": "e", "shots": 100}


async def compile_circuit(tools, circuit, device=OFFSET_CHIP, **arguments):
    return await tools("compile_for_device", circuit, device=device, effort="low", **arguments)


async def get_fidelity(tools, circuit, other, **output_fields):
    (value,) = await tools.simulate_value(
        circuit, {"kind": "fidelity", "circuit": other, **output_fields}, **DOUBLE_PRECISION
    )
    return value


async def get_verdict(tools, circuit, other):
    return (await tools("check_equivalence", circuit, other=other))["verdict"]


async def get_expectation(tools, circuit, terms, **arguments):
    outputs = [{"kind": "expectation", "terms": terms}]
    reply = await tools("simulate_circuit", circuit, outputs=outputs, **arguments)
    return reply["expectations"][0]["value"]


async def assert_same_circuit(tools, circuit, other):
    for first, second in ((circuit, other), (other, circuit)):
        assert await get_verdict(tools, first, second) == "equivalent"
        assert await get_fidelity(tools, first, second) == pytest.approx(1)


def extract_remapped_observable(message):
    return re.search(r'remapped observable is "(.+)"\.$', message)[1]


@pytest.fixture(scope="module")
async def routed_reply(tools):
    """A route_circuit reply with the same width as its source and permuted wires."""
    reply = await tools("route_circuit", BOUND_CIRCUIT, strategy="best")
    assert reply["final_layout"] != [0, 1, 2] and reply["n_qubits"] == 3
    return reply


async def test_estimate_rejects_source_wires_and_suggests_remapped_observable(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        circuit_id = (await compile_circuit(tools, SOURCE_CIRCUIT, CHIP))["circuit_id"]
        for arguments in ({}, {"dry_run": False}, {"device": CHIP}):
            for observable in ("Z0 + Z1", "ZI + IZ"):
                reply = await tools.call_unchecked(
                    ESTIMATE, circuit_id, observable=observable, **ESTIMATE_ARGUMENTS, **arguments
                )
                remapped = extract_remapped_observable(reply["error"]["message"])
        assert (await tools("list_quantum_submissions"))["submissions"] == []
        arguments = {**ESTIMATE_ARGUMENTS, "shots": 1000, "dry_run": False}
        submission = await tools(ESTIMATE, circuit_id, observable=remapped, **arguments)
        assert submission["predicted_value"] == pytest.approx(2 * math.cos(2.5), abs=1e-5)
        result = await tools(
            "get_quantum_expectation_result", manifest=submission["estimate_id"], wait_seconds=30
        )
        assert result["results"][0]["value"] == pytest.approx(-1.602, abs=0.25)


async def test_batch_estimate_rejects_different_layouts(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        first, other = [
            await compile_circuit(tools, SOURCE_CIRCUIT, {"edges": [edge]})
            for edge in ([4, 9], [9, 12])
        ]
        tool = "batch_estimate_quantum_expectation"
        for observable in ("Z0", "Z4"):
            circuits = [first["circuit_id"], other["circuit_id"]]
            reply = await tools.call_unchecked(
                tool, circuits=circuits, observable=observable, **ESTIMATE_ARGUMENTS
            )
            assert "Pass their sources" in reply["error"]["message"]
        reply = await tools(
            tool, circuits=[first["circuit_id"]] * 2, observable="Z9", **ESTIMATE_ARGUMENTS
        )
        assert reply["predicted_values"] == pytest.approx([math.cos(2.5)] * 2, abs=1e-5)


@pytest.mark.parametrize("observable", ["Z0 - 0.5 X1 Y2 + 0.25", "ZII - 0.5 IXY + 0.25"])
async def test_local_tools_reject_source_wires_and_accept_remapped_observable(tools, observable):
    circuit_id = (await compile_circuit(tools, ASYMMETRIC_CIRCUIT))["circuit_id"]
    values, grid = {"a": 1.1}, {"a": [1.1]}
    outputs = [{"kind": "expectation", "terms": observable}]
    calls = {
        "simulate_circuit": {"outputs": outputs, "values": values},
        "plan_execution": {"outputs": outputs},
        "sweep_parameters": {"hamiltonian": observable, "grid": grid},
        "train_parameters": {"hamiltonian": observable},
        "compile_for_device": {"observable": observable, "device": make_line_device(4)},
    }
    (remapped,) = {
        extract_remapped_observable(
            await tools.call_expecting_error(INVALID_INPUT, tool, circuit_id, **arguments)
        )
        for tool, arguments in calls.items()
    }
    expected = pytest.approx(await get_expectation(tools, BOUND_CIRCUIT, observable), abs=1e-5)
    assert await get_expectation(tools, circuit_id, remapped, values=values) == expected
    sweep = await tools("sweep_parameters", circuit_id, hamiltonian=remapped, grid=grid)
    assert sweep["best"]["energy"] == expected
    trained = await tools(
        "train_parameters", circuit_id, hamiltonian=remapped, values=values, steps=1
    )
    assert trained["initial_loss"] == expected
    await assert_same_circuit(tools, sweep["circuit_id"], BOUND_CIRCUIT)


async def test_long_observable_error_includes_usable_source_id(tools):
    circuit_id = (await compile_circuit(tools, SOURCE_CIRCUIT))["circuit_id"]
    observable = " + ".join(["0.0123456789 Z0"] * 100)
    outputs = [{"kind": "expectation", "terms": observable}]
    message = await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", circuit_id, outputs=outputs
    )
    source_id = re.search(r"circuit:\w+", message)[0]
    value = await get_expectation(tools, source_id, observable)
    assert value == pytest.approx(1.23456789 * math.cos(2.5), abs=1e-5)


async def test_observable_inside_layout_stays_physical(tools, routed_reply):
    wire = next(wire for wire, qubit in enumerate(routed_reply["final_layout"]) if wire != qubit)
    outputs = [{"kind": "expectation", "pauli": f"Z{routed_reply['final_layout'][wire]}"}]
    reply = await tools("simulate_circuit", routed_reply["circuit_id"], outputs=outputs)
    expected = await get_expectation(tools, BOUND_CIRCUIT, f"Z{wire}")
    assert reply["expectations"][0]["value"] == pytest.approx(expected, abs=1e-5)
    assert "physical qubits" in reply["warnings"][0]
    default = await tools("simulate_circuit", routed_reply["circuit_id"])
    assert str(routed_reply["final_layout"]) in default["warnings"][0]


@pytest.mark.parametrize("kind", ["probabilities", "counts", "samples", "bloch", "entropy"])
async def test_output_wires_outside_layout_are_rejected(tools, kind):
    reply = await compile_circuit(tools, SOURCE_CIRCUIT)
    outputs = [{"kind": kind, "wires": [1]}]
    message = await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", reply["circuit_id"], outputs=outputs
    )
    qubits = reply["final_layout"][1:]
    assert f"use {qubits}" in message
    remapped = await tools.simulate_value(
        reply["circuit_id"], {"kind": kind, "wires": qubits}, seed=1
    )
    if kind not in ("counts", "samples"):
        np.testing.assert_allclose(
            remapped, await tools.simulate_value(SOURCE_CIRCUIT, outputs[0]), atol=1e-5
        )


async def test_export_rejects_result_wires_outside_layout(tools):
    reply = await compile_circuit(tools, SOURCE_CIRCUIT)
    for tool in ("emit_qcis", "emit_openqasm"):
        message = await tools.call_expecting_error(
            INVALID_INPUT, tool, reply["circuit_id"], result_wires=[0, 1]
        )
        assert f"use {reply['final_layout']}" in message
        await tools(tool, reply["circuit_id"], result_wires=reply["final_layout"])


async def test_compiled_id_matches_source_and_emitted_qcis(tools):
    reply = await compile_circuit(tools, SOURCE_CIRCUIT, CHIP)
    await assert_same_circuit(tools, SOURCE_CIRCUIT, reply["circuit_id"])
    await assert_same_circuit(tools, reply["qcis"], reply["circuit_id"])
    recompiled = await compile_circuit(tools, reply["qcis"])
    await assert_same_circuit(tools, recompiled["circuit_id"], reply["circuit_id"])
    other = "RY Q0 2.1\nCX Q0 Q1\nCZ Q0 Q1\nZ Q0"
    assert await get_verdict(tools, reply["circuit_id"], other) == "different"
    assert await get_fidelity(tools, reply["circuit_id"], other) == pytest.approx(
        math.cos(0.2) ** 2
    )


@pytest.mark.parametrize("seed", range(4))
async def test_every_pair_of_derived_ids_agrees(tools, seed):
    rng = np.random.default_rng(seed)
    source, other = (draw_random_gates(rng, 4, 20) + parse_gates("h 3") for _ in range(2))
    strategy = ("best", "sabre_layout")[seed % 2]
    routed_reply = await tools(
        "route_circuit", source, strategy=strategy, topology="ring", n_qubits=6
    )
    compiled = await compile_circuit(tools, routed_reply["circuit_id"], CHIP, seed=seed)
    optimized = await tools("optimize_circuit", compiled["circuit_id"])
    serialized = await tools("serialize_circuit", optimized["circuit_id"])
    ir_json = await tools.get_full_field(serialized, "ir_json")
    deserialized = await tools("deserialize_circuit", ir_json=ir_json)
    assert deserialized["circuit_id"] == optimized["circuit_id"]
    compared = await tools("compare_topologies", source, topologies=["line"], strategy="best")
    circuits = [
        source,
        routed_reply["circuit_id"],
        ir_json,
        compared["topologies"][0]["circuit_id"],
    ]
    for index, first in enumerate(circuits):
        for second in circuits[index + 1 :]:
            await assert_same_circuit(tools, first, second)
    states = [oracle.compute_state(oracle.to_qiskit(gates, 4)) for gates in (source, other)]
    expected = pytest.approx(abs(np.vdot(*states)) ** 2, abs=1e-5)
    other_id = (await compile_circuit(tools, other, make_line_device(5)))["circuit_id"]
    for first in circuits[1:]:
        assert await get_fidelity(tools, first, other_id) == expected
        assert await get_verdict(tools, other_id, first) == "different"
    assert await get_fidelity(tools, other, ir_json) == expected
    original = (await tools("analyze_circuit", ir_json))["original_source"]
    assert original == compiled["original_source"]
    assert original["final_layout"] == [
        compiled["final_layout"][q] for q in routed_reply["final_layout"]
    ]


async def test_wide_compiled_ids_are_compared_by_cancellation(tools):
    source = parse_gates(
        ";".join(f"ry({0.1 + k / 9}) {k}; cx {k} {(k + 2) % 19}" for k in range(19))
    )
    first, other = [
        (await compile_circuit(tools, source, CHIP, seed=seed))["circuit_id"] for seed in (0, 1)
    ]
    for pair in ((first, source), (first, other)):
        reply = await tools("check_equivalence", pair[0], other=pair[1])
        assert (reply["verdict"], reply["method"]) == ("equivalent", "cancellation")


async def test_binding_preserves_layout(tools):
    symbolic = await tools("route_circuit", ASYMMETRIC_CIRCUIT, strategy="best")
    assert await get_verdict(tools, symbolic["circuit_id"], ASYMMETRIC_CIRCUIT) == "equivalent"
    bound = await tools("bind_parameters", symbolic["circuit_id"], values={"a": 0.5})
    fidelity = await get_fidelity(tools, bound["circuit_id"], BOUND_CIRCUIT)
    assert fidelity == pytest.approx(math.cos(0.3) ** 2)


async def test_ambiguous_fidelity_requires_numbering(tools, routed_reply):
    circuit_id, other = routed_reply["circuit_id"], "RY Q0 0.9\nRX Q2 0.2"
    exported = (await tools("emit_qcis", circuit_id))["text"]
    await assert_same_circuit(tools, circuit_id, exported)
    await assert_same_circuit(tools, circuit_id, (await tools("emit_qcis", BOUND_CIRCUIT))["text"])
    outputs = [{"kind": "fidelity", "circuit": other}]
    assert "numbering" in await tools.call_expecting_error(
        INVALID_INPUT, "simulate_circuit", circuit_id, outputs=outputs
    )
    for numbering, equal_circuit in (("logical", BOUND_CIRCUIT), ("physical", exported)):
        expected = await get_fidelity(tools, equal_circuit, other)
        actual = await get_fidelity(tools, circuit_id, other, numbering=numbering)
        assert actual == pytest.approx(expected)


async def test_explicit_layouts_override_provenance(tools, routed_reply):
    reply = await tools(
        "check_equivalence",
        BOUND_CIRCUIT,
        other=routed_reply["circuit_id"],
        initial_layout=[0, 1, 2],
    )
    assert reply["verdict"] == "different"


async def test_noisy_fidelity_traces_out_ancillas(tools):
    path = {"edges": [[0, 2], [2, 1]], "n_qubits": 3}
    reply = await tools("route_circuit", SOURCE_CIRCUIT, strategy="persistent_layout", **path)
    noise = {"depolarizing_2q": 0.1}
    paulis = {"II": 1, "ZZ": 1, "ZI": math.cos(2.5), "IZ": math.cos(2.5)}
    paulis |= {"XX": math.sin(2.5), "YY": -math.sin(2.5)}
    projector = [
        {"pauli": f"{pauli}I", "coefficient": value / 4} for pauli, value in paulis.items()
    ]
    outputs = [
        {"kind": "fidelity", "circuit": SOURCE_CIRCUIT},
        {"kind": "expectation", "terms": projector},
    ]
    simulation = await tools("simulate_circuit", reply["circuit_id"], outputs=outputs, noise=noise)
    assert simulation["outputs"][0]["wires"] == [0, 1]
    assert simulation["outputs"][0]["value"][0] == pytest.approx(
        simulation["expectations"][0]["value"], abs=1e-5
    )
    assert simulation["outputs"][0]["value"][0] < 0.9


@pytest.mark.parametrize("mode", ["statevector", "stabilizer", "mps", "density_matrix"])
async def test_fidelity_simulates_gates_that_restore_an_ancilla(tools, mode):
    routed_reply = await tools("route_circuit", "H Q0\nS Q0", n_qubits=2)
    document = json.loads((await tools("serialize_circuit", routed_reply["circuit_id"]))["ir_json"])
    # The ancilla returns to |0⟩ only through its last gate, which commutes with Z0.
    document["instructions"] += await tools.get_instructions("H Q1\nCX Q0 Q1\nH Q1")
    for first, second in ((document, "H Q0\nS Q0"), ("H Q0\nS Q0", document)):
        output = {"kind": "fidelity", "circuit": second}
        assert await tools.simulate_value(first, output, mode=mode) == [pytest.approx(1, abs=1e-5)]


async def test_dynamic_routed_id_equals_itself_and_relabelled_source(tools):
    program = QASM3 + (
        "qubit[3] q; bit m; h q[0]; cx q[0], q[2]; m = measure q[0]; if (m) cx q[0], q[1];"
    )
    circuit_id = (await tools("route_circuit", program, strategy="best"))["circuit_id"]
    assert await get_verdict(tools, circuit_id, circuit_id) == "equivalent"
    assert await get_verdict(tools, circuit_id, program) == "equivalent"


async def test_sources_with_equal_compiled_gates_get_distinct_ids(tools):
    first, other = [await compile_circuit(tools, text) for text in ("X Q0", "X Q0\nH Q0\nH Q0")]
    assert first["qcis"] == other["qcis"] and first["circuit_id"] != other["circuit_id"]
    uncompiled = await tools("analyze_circuit", "X Q0")
    assert first["original_source"]["circuit_id"] == uncompiled["circuit_id"]
    assert "original_source" not in uncompiled


async def test_derivation_chain_preserves_original_source(tools):
    circuit = BOUND_CIRCUIT
    for width in range(4, 14):
        circuit = (await tools("route_circuit", circuit, n_qubits=width))["circuit_id"]
    await assert_same_circuit(tools, circuit, BOUND_CIRCUIT)


async def test_compile_with_measure_keeps_original_bit_order(tools):
    source = "X Q0\nCX Q0 Q2\nX Q0\nI Q1"
    for reply in (
        await tools("route_circuit", source, strategy="best", n_qubits=5),
        await compile_circuit(tools, source),
    ):
        measured = await compile_circuit(tools, reply["circuit_id"], measure=True)
        assert await tools.simulate_value(measured["circuit_id"]) == [{"001": 1024}]


@pytest.mark.parametrize(
    "entry",
    [{"final_layout": [0, 99]}, {"final_layout": [4, 4]}, {"initial_layout": [4]}, {"extra": 1}],
)
async def test_malformed_provenance_is_rejected(tools, entry):
    reply = await compile_circuit(tools, SOURCE_CIRCUIT)
    document = json.loads((await tools("serialize_circuit", reply["circuit_id"]))["ir_json"])
    document["metadata"]["ketlab_provenance"][0] |= entry
    message = await tools.call_expecting_error(
        INVALID_INPUT, "check_equivalence", document, other=SOURCE_CIRCUIT
    )
    assert "metadata.ketlab_provenance[0]" in message


async def test_simulate_rejects_outputs_on_discarded_state(tools):
    reply = await compile_circuit(tools, "H Q1\n" + MEASURED_CIRCUIT)
    circuit_id, (measured, unmeasured) = reply["circuit_id"], reply["final_layout"]
    derived = [
        (await tools(tool, circuit_id))["circuit_id"]
        for tool in ("optimize_circuit", "serialize_circuit")
    ]
    for output in (
        {"kind": "expectation", "pauli": "X0"},
        {"kind": "expectation", "pauli": f"X{measured}"},
        {"kind": "expectation", "pauli": f"Z{unmeasured}"},
        {"kind": "bloch", "wires": [measured]},
        {"kind": "entropy", "wires": [measured]},
        {"kind": "probabilities", "wires": [unmeasured]},
        {"kind": "counts"},
        {"kind": "amplitudes"},
        {"kind": "unitary"},
        {"kind": "fidelity", "circuit": MEASURED_CIRCUIT},
    ):
        for circuit in (circuit_id, *derived):
            message = await tools.call_expecting_error(
                INVALID_INPUT, "simulate_circuit", circuit, outputs=[output]
            )
            assert "keep only the results" in message
    for circuit, output in (
        (MEASURED_CIRCUIT, {"kind": "fidelity", "circuit": circuit_id}),
        (reply["verification"]["reduced_circuit_id"], {"kind": "expectation", "pauli": "X0"}),
    ):
        message = await tools.call_expecting_error(
            INVALID_INPUT, "simulate_circuit", circuit, outputs=[output]
        )
        assert "keep only the results" in message
    assert "keep only" in await tools.call_expecting_error(
        INVALID_INPUT, "emit_qcis", circuit_id, measure=False
    )
    value = await get_expectation(tools, circuit_id, f"Z{measured}")
    assert value == pytest.approx(math.cos(1), abs=1e-5)
    probabilities = await tools.simulate_value(
        circuit_id, {"kind": "probabilities", "wires": [measured]}
    )
    assert probabilities == pytest.approx([math.cos(0.5) ** 2, math.sin(0.5) ** 2], abs=1e-5)


async def test_compile_with_observable_keeps_state_of_measured_circuit(tools):
    reply = await compile_circuit(tools, MEASURED_CIRCUIT, observable="X0")
    value = await get_expectation(tools, reply["circuit_id"], reply["observable"])
    assert value == pytest.approx(math.sin(1) * math.cos(2), abs=1e-5)
    await assert_same_circuit(tools, reply["circuit_id"], MEASURED_CIRCUIT)


@pytest.mark.parametrize("source", [MEASURED_CIRCUIT, MEASURED_CIRCUIT.removesuffix("\nM Q0")])
async def test_reduced_id_has_same_measurements_as_source(tools, source):
    circuit_id = (await compile_circuit(tools, source, measure=True))["circuit_id"]
    for first, second in ((source, circuit_id), (circuit_id, source)):
        assert (await tools("check_equivalence", first, other=second))["same_measurements"] is True
    changed = source.replace("1.0", "1.2")
    reply = await tools("check_equivalence", changed, other=circuit_id)
    assert reply["same_measurements"] is False


async def test_training_ranks_only_measured_qubits_of_reduced_id(tools):
    reply = await compile_circuit(tools, "RY Q0 a\nX Q1\nM Q0", make_line_device(2))
    qubit = reply["final_layout"][0]
    trained = await tools(
        "train_parameters", reply["circuit_id"], hamiltonian=f"Z{qubit}", optimizer="lbfgs"
    )
    assert (trained["bitstring_wires"], trained["best_bitstring"]["bitstring"]) == ([qubit], "1")
