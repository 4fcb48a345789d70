"""The fields of each gate agree with each other, with Qiskit and with the SDK."""

import json

import numpy as np
import pytest
from scipy.stats import unitary_group

from ketlab.circuit import rewrite
from ketlab.circuit.gates import GATES, create_op
from ketlab.circuit.matrices import compute_unitary, get_op_matrix
from ketlab.circuit.model import Op
from ketlab.circuit.synthesis import synthesize_unitary
from ketlab.compiler.passes.single_qubit_synthesis import FIXED_ROTATION_ANGLES
from tests.support import oracle
from tests.support.circuits import (
    UNITARIES,
    draw_random_gates,
    make_expression,
    make_gate,
    make_ir,
    make_matrix_gate,
    make_symbol,
)

parametrize_unitary_gates = pytest.mark.parametrize("gate", UNITARIES, ids=lambda gate: gate.name)
WIRES = [0, 1, 2]


def create_random_op(gate, rng):
    return Op(gate.name, (2, 0, 1)[: gate.arity], tuple(rng.uniform(-3, 3, len(gate.params))))


@parametrize_unitary_gates
def test_matrix_and_decomposition_match_qiskit(gate, rng):
    op = create_random_op(gate, rng)
    expected = oracle.compute_unitary(
        oracle.to_qiskit([make_gate(gate.name, op.wires, *op.params)], 3)
    )
    np.testing.assert_allclose(compute_unitary([op], WIRES), expected, atol=1e-12)
    np.testing.assert_allclose(
        compute_unitary(rewrite.decompose_once(op) or [op], WIRES), expected, atol=1e-12
    )


@parametrize_unitary_gates
def test_inverse_period_axes_and_symmetry_hold(gate, rng):
    op = create_random_op(gate, rng)
    matrix = compute_unitary([op], WIRES)
    np.testing.assert_allclose(
        compute_unitary([op, rewrite.invert_op(op)], WIRES), np.eye(8), atol=1e-12
    )
    if gate.period:
        oracle.assert_same_up_to_phase(
            compute_unitary([op._replace(params=(gate.period,))], WIRES), np.eye(8)
        )
    for wire, axis in zip(op.wires, gate.axes, strict=False):
        pauli = compute_unitary([create_op(axis.replace(".", "i"), wire)], WIRES)
        np.testing.assert_allclose(pauli @ matrix, matrix @ pauli, atol=1e-12)
    if gate.symmetric_wires:
        wires = list(op.wires)
        wires[gate.symmetric_wires] = wires[gate.symmetric_wires][::-1]
        np.testing.assert_allclose(
            compute_unitary([op._replace(wires=tuple(wires))], WIRES), matrix, atol=1e-12
        )
    if gate.name in FIXED_ROTATION_ANGLES:
        oracle.assert_same_up_to_phase(
            get_op_matrix(create_op("r" + gate.axes, 0, angle=FIXED_ROTATION_ANGLES[gate.name])),
            get_op_matrix(op),
        )


@parametrize_unitary_gates
@pytest.mark.parametrize("control_count", [1, 2, 3])
def test_controlled_gate_preserves_phase(gate, control_count, rng):
    op = create_random_op(gate, rng)
    controls = list(range(3, 3 + control_count))
    expected = np.eye(8 << control_count, dtype=complex)
    expected[-8:, -8:] = compute_unitary([op], WIRES)
    ops = list(rewrite.control_op(op, controls))
    np.testing.assert_allclose(compute_unitary(ops, controls + WIRES), expected, atol=1e-12)


@pytest.mark.parametrize("wire_count", [1, 2, 3, 4])
def test_synthesis_is_exact_for_generic_and_degenerate_matrices(wire_count, rng):
    size = 2**wire_count
    wires = rng.permutation(wire_count).tolist()
    permutation = np.eye(size)[rng.permutation(size)]
    phases = np.diag(1j ** rng.integers(4, size=size))
    for matrix in (
        unitary_group.rvs(size, random_state=rng),
        np.eye(size),
        permutation,
        phases,
        -permutation,
    ):
        ops = synthesize_unitary(matrix.astype(complex), wires)
        np.testing.assert_allclose(compute_unitary(ops, wires), matrix, atol=1e-8)


async def test_gate_table_matches_sdk(tools):
    from flagquantum.core import operator_manifest

    reply = await tools("describe_gate_set")
    assert (reply["n_gates"], reply["n_names"]) == (35, 45)
    sdk_records = {record["opcode"]: record for record in operator_manifest()}
    assert [record["opcode"] for record in reply["gates"]] == sorted(sdk_records)
    for record in reply["gates"]:
        expected = json.loads(json.dumps(sdk_records[record["opcode"]]))
        assert all(record[key] == expected[key] for key in record if key != "meaning"), record


async def test_gate_list_canonical_json_matches_sdk(tools, rng):
    import flagquantum as fq

    for gates in (draw_random_gates(rng, 4, 60) for _ in range(5)):
        sdk_ir = fq.Circuit.from_qir(gates).to_ir()
        reply = await tools("serialize_circuit", gates)
        assert await tools.get_full_field(reply, "ir_json") == sdk_ir.to_json()
        assert reply["content_hash"] == sdk_ir.content_hash


@pytest.mark.parametrize("name", [name for name, gate in GATES.items() if gate.kraus])
async def test_noise_channels_interoperate_with_sdk(tools, name):
    import flagquantum as fq
    from flagquantum.core.ir import CircuitIR

    gates = [make_gate("ry", [0], 2.0), make_gate(name, [0], 0.2), make_gate("ry", [0], 0.5)]
    ketlab_ir = CircuitIR.from_json((await tools("serialize_circuit", gates))["ir_json"])
    expected = fq.run(ketlab_ir, outputs=fq.probabilities()).measurements[0].value[0].tolist()
    sdk_json = fq.Circuit.from_qir(gates).to_ir().to_json()
    assert await tools.simulate_value(sdk_json) == pytest.approx(expected, abs=1e-6)
    assert (await tools("deserialize_circuit", ir_json=sdk_json))["round_trip_stable"]


async def test_ir_canonical_json_matches_sdk(tools):
    from flagquantum.core.ir import CircuitIR
    from flagquantum.dynamic import DynamicCircuit

    tensor = {"$tensor": {"dtype": "float32", "shape": [1], "data": [0.1]}}
    instructions = [
        {
            "opcode": " RX ",
            "wires": [0],
            "params": {"theta": tensor, "spare": [1, {"$complex": [0, 1]}]},
        },
        {
            "opcode": "p",
            "wires": [1],
            "params": {"theta": make_expression("mul", 2, 0.25)},
            "metadata": {"é": 1},
        },
        {
            "opcode": "rz",
            "wires": [1],
            "params": {"theta": make_expression("neg", make_symbol("θ"))},
        },
        {"opcode": "Mine", "wires": [1], "matrix": [0, 1.0, 1, 0]},
        {"opcode": "any", "wires": [0], "matrix": make_matrix_gate(np.diag([1, 1j]), [0])["gate"]},
        {"opcode": "bit_flip", "wires": [0], "params": {"probability": 0.1}},
        {"opcode": "leak", "wires": [0, 1], "metadata": {"is_channel": True}},
    ]
    observables = [{"name": "ZZ", "wires": [1, 0], "coefficient": 2}]
    dynamic = (
        DynamicCircuit(2).measure(0, classical_bit=1).conditional("x", 1, classical_bit=1).reset(0)
    )
    literal_ir = make_ir(
        2, instructions=instructions, observables=observables, dtype="torch.complex128", version=1.0
    )
    for document in (literal_ir, json.loads(dynamic.to_ir().to_json())):
        reply = await tools("deserialize_circuit", ir_json=document)
        assert reply["ir_json"] == CircuitIR.from_dict(document).to_json()
