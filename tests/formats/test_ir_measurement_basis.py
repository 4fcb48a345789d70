"""The basis and postselection of an ir measurement are either applied or explicitly rejected."""

import json

import numpy as np
import pytest
from qiskit import qasm3

from ketlab.server.app import ServerOptions
from tests.support import oracle
from tests.support.circuits import make_ir, parse_gates
from tests.support.client import INVALID_INPUT, UNSUPPORTED_FORMAT

GATES = parse_gates(
    "ry(0.9) 0; rx(2.1) 1; cx 0 2; rz(0.6) 2; ry(0.5) 2; cz 1 2; rx(-0.7) 0; cx 1 0"
)
AXES = {"x": [2], "y": [0], "z": [1]}
WIRES = [2, 0, 1]
SHOTS = 20_000
SUBMISSION = {"computer_code": "tianyan_sw", "name": "test", "shots": 1000}
DEVICE = {"edges": [[3, 4], [4, 5], [5, 6]]}


def build_request(kind="counts_ps", wires=WIRES, **metadata):
    return {"kind": kind, "wires": wires, "shots": SHOTS, "metadata": metadata}


def build_circuit(*requests, **fields):
    return make_ir(3, GATES, measurements=list(requests or [build_request(**AXES)]), **fields)


def compute_probabilities(axes=AXES, wires=WIRES):
    circuit = oracle.to_qiskit(GATES)
    for wire in axes.get("y", ()):
        circuit.sdg(wire)
    for wire in (*axes.get("x", ()), *axes.get("y", ())):
        circuit.h(wire)
    return oracle.compute_marginal(oracle.compute_state(circuit), wires)


def compute_exported_probabilities(text):
    circuit = (qasm3.loads if "OPENQASM 3" in text else oracle.load_qasm2)(text)
    measures = (item for item in circuit.data if item.name == "measure")
    wire_by_bit = {
        circuit.find_bit(item.clbits[0]).index: circuit.find_bit(item.qubits[0]).index
        for item in measures
    }
    return oracle.compute_marginal(
        oracle.compute_state(circuit), [wire_by_bit[bit] for bit in sorted(wire_by_bit)]
    )


@pytest.mark.parametrize("kind", ["counts_ps", "sample_ps", "expectation_ps"])
@pytest.mark.parametrize("version", [2, 3])
async def test_openqasm_measures_in_requested_basis(tools, kind, version):
    circuit = build_circuit(build_request(kind, **AXES))
    reply = await tools("emit_openqasm", circuit, version=version)
    assert reply["measured_wires"] == WIRES
    np.testing.assert_allclose(
        compute_exported_probabilities(reply["text"]), compute_probabilities(), atol=1e-9
    )


async def test_result_wires_keep_their_basis(tools):
    circuit = build_circuit(build_request(**AXES), build_request("counts", [2]))
    reply = await tools("emit_openqasm", circuit, result_wires=[1, 0])
    expected = compute_probabilities(wires=[1, 0])
    np.testing.assert_allclose(compute_exported_probabilities(reply["text"]), expected, atol=1e-9)


async def test_qcis_measures_in_requested_basis(tools):
    requests = build_request(wires=[2], x=[2]), build_request(wires=[0, 1], y=[0], z=[1])
    reply = await tools("emit_qcis", build_circuit(*requests), measure=True)
    (counts,) = await tools.simulate_value(reply["text"], shots=SHOTS, seed=1)
    oracle.assert_counts_fit(counts, compute_probabilities())


async def test_submission_measures_in_requested_basis(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        reply = await tools("submit_quantum_experiment", build_circuit(), **SUBMISSION)
        result = await tools(
            "get_quantum_experiment_result", query_id=reply["query_id"], wait_seconds=30
        )
    assert any("Y0 X2" in warning for warning in reply["warnings"])
    oracle.assert_counts_fit(result["counts"], compute_probabilities())


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([build_request("counts", postselect={"1": 1})], "postselect"),
        ([build_request(**AXES), build_request("expectation_z", [2])], "wire 2 in the X basis"),
        ([build_request("counts", x=[0])], "counts_ps"),
        ([build_request("vn_entropy")], "vn_entropy"),
    ],
    ids=["postselect", "two bases", "axes on a Z kind", "state request"],
)
async def test_unsupported_measurement_request_is_rejected(server, requests, expected):
    circuit = build_circuit(*requests)
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        submitted = await tools.call_unchecked("submit_quantum_experiment", circuit, **SUBMISSION)
        messages = [
            submitted["error"]["message"],
            await tools.call_expecting_error(UNSUPPORTED_FORMAT, "emit_openqasm", circuit),
            await tools.call_expecting_error(
                UNSUPPORTED_FORMAT, "emit_qcis", circuit, measure=True
            ),
            await tools.call_expecting_error(
                UNSUPPORTED_FORMAT, "compile_for_device", circuit, device=DEVICE, measure=True
            ),
        ]
    assert all(expected in message for message in messages), messages


async def test_axes_must_cover_requested_wires(tools):
    circuit = build_circuit(build_request(x=[2], y=[0]))
    message = await tools.call_expecting_error(INVALID_INPUT, "emit_openqasm", circuit)
    assert "exactly the wires [2, 0, 1]" in message


async def test_routing_moves_postselection_with_its_wire(tools):
    circuit = build_circuit(build_request("counts", [0], postselect={"1": 1, "2": 0}))
    reply = await tools("route_circuit", circuit, strategy="best", n_qubits=7, **DEVICE)
    serialized = await tools("serialize_circuit", reply["circuit_id"])
    (request,) = json.loads(serialized["ir_json"])["measurements"]
    layout = reply["final_layout"]
    assert request["metadata"]["postselect"] == {str(layout[1]): 1, str(layout[2]): 0}


@pytest.mark.parametrize("mode", ["auto", "mps", "density_matrix"])
async def test_each_request_is_simulated_in_its_own_basis(tools, mode):
    other_axes = {"x": [0, 1], "y": [2]}
    circuit = build_circuit(
        build_request(**AXES),
        build_request("counts"),
        build_request(**other_axes),
        build_request(wires=[1]),
    )
    reply = await tools("simulate_circuit", circuit, options={"seed": 3, "mode": mode})
    rows = reply["outputs"]
    assert [row["kind"] for row in rows] == ["counts_ps", "counts", "counts_ps", "counts_ps"]
    assert [row.get("pauli") for row in rows] == ["Y0 Z1 X2", None, "X0 X1 Y2", "Z1"]
    for row, axes in zip(rows, (AXES, {}, other_axes, {}), strict=True):
        oracle.assert_counts_fit(row["value"][0], compute_probabilities(axes, row["wires"]))
    assert (await tools("plan_execution", circuit))["estimate"]["fits"]


async def test_samples_of_eigenstates_have_bit_0_for_plus_1(tools):
    request = {**build_request("sample_ps", [3, 0, 1, 2], x=[0, 1], y=[2, 3]), "shots": 4}
    circuit = make_ir(4, parse_gates("h 0; x 1; h 1; h 2; s 2; h 3; sdg 3"), measurements=[request])
    (row,) = (await tools("simulate_circuit", circuit, image=True))["outputs"]
    assert (row["kind"], row["value"]) == ("sample_ps", [[1, 0, 1, 0]] * 4)


async def test_readout_error_applies_after_basis_change(tools):
    circuit = make_ir(1, parse_gates("h 0"), measurements=[build_request(wires=[0], x=[0])])
    reply = await tools("simulate_circuit", circuit, noise={"readout": 0.2}, options={"seed": 1})
    oracle.assert_counts_fit(reply["outputs"][0]["value"][0], np.array([0.8, 0.2]))


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("optimize_circuit", {}),
        ("route_circuit", {"strategy": "best", "topology": "heavy_hex", "n_qubits": 12}),
        ("route_circuit", {}),
        ("compile_for_device", {"device": DEVICE}),
        ("compile_for_device", {"device": DEVICE, "measure": True}),
    ],
)
async def test_transformed_circuit_keeps_basis(tools, tool, arguments):
    source = build_circuit()
    circuit_id = (await tools(tool, source, **arguments))["circuit_id"]
    exported = (await tools("emit_qcis", circuit_id, measure=True))["text"]
    for circuit, options in ((circuit_id, {}), (exported, {"shots": SHOTS})):
        (counts,) = await tools.simulate_value(circuit, seed=2, **options)
        oracle.assert_counts_fit(counts, compute_probabilities())
    z_basis_circuit = build_circuit(build_request("counts"))
    for other, expected in ((source, "equivalent"), (z_basis_circuit, "different")):
        for first, second in ((other, circuit_id), (circuit_id, other)):
            assert (await tools("check_equivalence", first, other=second))["verdict"] == expected


async def test_basis_measurement_is_rejected_after_compiler_drops_final_phase(tools):
    compiled = await tools("compile_for_device", "RY Q0 1\nRZ Q0 2\nM Q0", device=DEVICE)
    circuit = json.loads((await tools("serialize_circuit", compiled["circuit_id"]))["ir_json"])
    qubits = compiled["measured_qubits"]
    circuit["measurements"] = [build_request(wires=qubits, x=qubits)]
    message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", circuit)
    assert f"X{qubits[0]}" in message


async def test_basis_change_never_alters_observable(tools):
    arguments = {"device": DEVICE, "observable": "Z2"}
    message = await tools.call_expecting_error(
        UNSUPPORTED_FORMAT, "compile_for_device", build_circuit(), measure=True, **arguments
    )
    assert "[2]" in message
    await tools("compile_for_device", build_circuit(), measure=False, **arguments)


async def test_measure_instructions_do_not_override_basis(tools):
    circuit = make_ir(1, parse_gates("h 0"), measurements=[build_request(wires=[0], x=[0])])
    circuit["instructions"].append(
        {"opcode": "measure", "wires": [0], "metadata": {"is_dynamic": True}}
    )
    for tool in ("emit_openqasm", "emit_qcis"):
        message = await tools.call_expecting_error(UNSUPPORTED_FORMAT, tool, circuit)
        assert "X or Y basis" in message
    compiled = await tools("compile_for_device", circuit, device=DEVICE)
    assert compiled["verification"]["verdict"] == "equivalent"


async def test_postselection_is_never_ignored(tools):
    request = build_request("counts", [0], postselect={"1": 1})
    circuit = make_ir(2, parse_gates("ry(a) 0; cx 0 1"), measurements=[request])
    for tool, arguments in {
        "simulate_circuit": {"values": {"a": 1}},
        "plan_execution": {},
        "compile_for_device": {"device": DEVICE},
        "train_parameters": {"hamiltonian": "Z0"},
    }.items():
        message = await tools.call_expecting_error(UNSUPPORTED_FORMAT, tool, circuit, **arguments)
        assert "postselect={'1': 1}" in message
    assert "postselect" in (await tools("draw_circuit", circuit))["warnings"][0]


async def test_equivalence_check_compares_bases(tools):
    source = build_circuit()
    z_basis_circuit = build_circuit(build_request("counts"))
    two_bases = build_circuit(build_request(**AXES), build_request("counts"))
    postselected = build_circuit(build_request("counts", postselect={"1": 1}))
    exported = (await tools("emit_openqasm", source))["text"]
    for circuit, other, expected in (
        (source, exported, "equivalent"),
        (exported, source, "equivalent"),
        (two_bases, two_bases, "equivalent"),
        (postselected, postselected, "equivalent"),
        (source, z_basis_circuit, "different"),
        (source, (await tools("emit_openqasm", z_basis_circuit))["text"], "different"),
        (source, build_circuit(build_request(x=[0], y=[2], z=[1])), "different"),
        (source, two_bases, "undecided"),
        (z_basis_circuit, postselected, "undecided"),
    ):
        assert (await tools("check_equivalence", circuit, other=other))["verdict"] == expected
    reply = await tools("check_equivalence", source, other=GATES)
    assert reply["verdict"] == "equivalent" and "not compared" in reply["warnings"][0]


@pytest.mark.parametrize("diagram_format", ["text", "svg"])
async def test_diagram_labels_measurement_bases(tools, diagram_format):
    circuit = build_circuit(build_request(**AXES), build_request("counts", [2]))
    diagram = (await tools("draw_circuit", circuit, format=diagram_format))["diagram"]
    assert all(label in diagram for label in ("M[Y]", "M[Z]", "M[X|Z]"))
