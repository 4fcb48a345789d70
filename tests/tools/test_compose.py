"""Composition, partial binding and unmeasured export, against Qiskit with phases included."""

import json
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit import QuantumCircuit
from qiskit.circuit.library import QFTGate, UnitaryGate
from qiskit.quantum_info import SparsePauliOp
from scipy.linalg import block_diag, expm

from ketlab.circuit import synthesis
from ketlab.circuit.matrices import compute_unitary as compute_op_unitary
from tests.support.circuits import (
    draw_random_gates,
    make_expression,
    make_gate,
    make_ir,
    make_matrix_gate,
    make_symbol,
    parse_gates,
)
from tests.support.oracle import compute_state, compute_unitary, to_qiskit

INVALID, LIMIT = "INVALID_INPUT", "LIMIT_EXCEEDED"
QASM = 'OPENQASM 3.0; include "stdgates.inc"; '
assert_close = partial(assert_allclose, rtol=0, atol=1e-9)


@pytest.fixture
async def tools(server):
    """A new server for each test, since a server remembers which circuits lack a global phase."""
    async with server() as client:
        yield client


async def compose_parts(tools, *parts, **arguments):
    return (await tools("compose_circuit", parts=list(parts), **arguments))["circuit_id"]


async def get_unitary(tools, circuit, values=None):
    """Return Qiskit's unitary for the instructions of `circuit`."""
    ir = json.loads(
        await tools.get_full_field(await tools("serialize_circuit", circuit), "ir_json")
    )
    return compute_unitary(to_qiskit(ir["instructions"], ir["n_wires"], values))


def add_controls(unitary, control_count=1):
    return block_diag(np.eye(len(unitary) * (2**control_count - 1)), unitary)


def make_controlled_part(circuit, n_wires=2, **fields):
    return {"circuit": circuit, "wires": list(range(1, n_wires + 1)), "controls": [0], **fields}


async def build_trotter(tools, constant, time=0.7):
    """Return a circuit whose terms commute, so that it equals `compute_evolution`."""
    hamiltonian = f"{constant} + 0.4 Z0 - 0.9 Z0 X1"
    reply = await tools("build_circuit", template="trotter", hamiltonian=hamiltonian, time=time)
    return reply["circuit_id"]


def compute_evolution(constant, time=0.7):
    return expm(-1j * time * SparsePauliOp(["II", "ZI", "ZX"], [constant, 0.4, -0.9]).to_matrix())


@pytest.mark.parametrize("seed", range(12))
async def test_random_parts_match_qiskit(tools, seed):
    rng = np.random.default_rng(seed)
    expected, parts = QuantumCircuit(5), []
    for _ in range(3):
        width, control_count = int(rng.integers(1, 4)), int(rng.integers(3))
        gates = draw_random_gates(rng, width, 7, matrices=0.15)
        lines = rng.permutation(5)[: control_count + width].tolist()
        start, stop = int(rng.integers(3)), int(rng.choice([-1, 6, 8]))
        inverse, repeat = bool(rng.integers(2)), int(rng.integers(1, 3))
        source = (await tools("analyze_circuit", gates))["circuit_id"] if seed % 2 else gates
        parts.append(
            {"circuit": source, "controls": lines[:control_count], "wires": lines[control_count:]}
            | {"start": start, "stop": stop, "inverse": inverse, "repeat": repeat}
        )
        unitary = compute_unitary(to_qiskit(gates[start:stop], width))
        unitary = np.linalg.matrix_power(unitary, -repeat if inverse else repeat)
        expected.append(UnitaryGate(add_controls(unitary, control_count)), lines[::-1])
    composed = await compose_parts(tools, *parts, n_qubits=5)
    assert_close(await get_unitary(tools, composed), compute_unitary(expected))


async def test_phase_estimation_from_ids_takes_under_one_kilobyte(tools):
    evolution = await build_trotter(tools, -1.3)
    qft = (await tools("build_circuit", template="qft", n_qubits=4))["circuit_id"]
    parts = [
        {"circuit": "H Q0\nH Q1\nH Q2\nH Q3\nX Q4\nH Q5"},
        *(
            {"circuit": evolution, "wires": [4, 5], "controls": [wire], "repeat": 8 >> wire}
            for wire in range(4)
        ),
        {"circuit": qft, "inverse": True},
    ]
    assert len(json.dumps({"parts": parts})) < 1000
    expected = QuantumCircuit(6)
    expected.x(4)
    expected.h([0, 1, 2, 3, 5])
    for wire in range(4):
        power = compute_evolution(-1.3, 0.7 * (8 >> wire))
        expected.append(UnitaryGate(add_controls(power)), [5, 4, wire])
    expected.append(QFTGate(4).inverse(), [3, 2, 1, 0])
    composed = await compose_parts(tools, *parts)
    pairs = await tools.simulate_value(composed, {"kind": "amplitudes"}, precision="complex128")
    assert_close(np.array(pairs) @ [1, 1j], compute_state(expected))


async def test_trotter_circuits_that_differ_in_the_constant_keep_their_phases(tools):
    ids = {constant: await build_trotter(tools, constant) for constant in (1.1, 0, -2.3)}
    replies = [await tools("analyze_circuit", circuit) for circuit in ids.values()]
    assert len({reply["circuit"]["content_hash"] for reply in replies}) == 1
    for constant, circuit in ids.items():
        exported = (await tools("emit_openqasm", circuit, measure=False))["text"]
        for source in (circuit, await compose_parts(tools, {"circuit": circuit}), exported):
            part = make_controlled_part(source, inverse=True, repeat=2)
            actual = await get_unitary(tools, await compose_parts(tools, part))
            assert_close(actual, add_controls(compute_evolution(constant, -1.4)))


async def test_symbolic_time_keeps_its_phase_through_every_binding(tools):
    circuit, values = await build_trotter(tools, 1.1, "t"), {"t": 0.7}
    bound = (await tools("bind_parameters", circuit, values=values))["circuit_id"]
    for source, fields in ((circuit, {}), (circuit, {"values": values}), (bound, {})):
        part = {"circuit": source, "wires": [2, 3], "controls": [0, 1], **fields}
        actual = await get_unitary(tools, await compose_parts(tools, part), values)
        assert_close(actual, add_controls(compute_evolution(1.1), 2))


async def test_top_level_gphase_becomes_a_relative_phase(tools):
    part = make_controlled_part(QASM + "qubit[1] q; gphase(0.4); x q[0];", 1)
    actual = await get_unitary(tools, await compose_parts(tools, part))
    assert_close(actual, add_controls(np.exp(0.4j) * np.array([[0, 1], [1, 0]])))


async def test_controls_are_refused_wherever_a_phase_was_dropped(tools):
    source = parse_gates("x 0; z 0; x 0; z 0; ry(a) 1; cx 1 0")
    optimized = await tools("optimize_circuit", source)
    circuit, trotter = optimized["circuit_id"], await build_trotter(tools, 1.1)
    resent = await tools("analyze_circuit", optimized["ir_json"])
    assert resent["circuit_id"] == circuit
    bound = await tools("bind_parameters", optimized["ir_json"], values={"a": 0.3})
    trained = await tools("train_parameters", circuit, hamiltonian="Z0")
    for inexact in (
        circuit,
        optimized["ir_json"],
        bound["circuit_id"],
        trained["circuit_id"],
        (await tools("route_circuit", "CX Q1 Q0", topology="line"))["circuit_id"],
        await compose_parts(tools, {"circuit": "H Q0"}, {"circuit": circuit}),
        await compose_parts(tools, {"circuit": trotter, "stop": 1}),
        (await tools("serialize_circuit", trotter))["ir_json"],
        (await tools("emit_openqasm", circuit, measure=False))["text"],
        (await tools("emit_qcis", "H Q0\nT Q1"))["text"],
        (await tools("compile_for_device", "H Q0\nCX Q0 Q1", device={"edges": [[0, 1]]}))["qcis"],
        (await tools("build_circuit", template="qaoa", edges=[[0, 1]]))["circuit_id"],
    ):
        parts = [make_controlled_part(inexact)]
        message = await tools.call_expecting_error(INVALID, "compose_circuit", parts=parts)
        assert "global_phase" in message
    expected = add_controls(compute_unitary(to_qiskit(source, values={"a": 0.3})))
    for remedy in (make_controlled_part(source), make_controlled_part(circuit, global_phase=np.pi)):
        composed = await compose_parts(tools, remedy)
        assert_close(await get_unitary(tools, composed, {"a": 0.3}), expected)


async def test_dropped_phase_is_remembered_after_eviction(server):
    async with server(KETLAB_STORE_BYTES=20_000) as tools:
        optimized = await tools("optimize_circuit", parse_gates("x 0; z 0; x 0; z 0; h 1"))
        for angle in range(8):
            await tools("analyze_circuit", f"RX Q0 {angle}")
        await tools.call_expecting_error(INVALID, "analyze_circuit", optimized["circuit_id"])
        circuit = (await tools("analyze_circuit", optimized["ir_json"]))["circuit_id"]
        parts = [make_controlled_part(circuit)]
        message = await tools.call_expecting_error(INVALID, "compose_circuit", parts=parts)
        assert "global_phase" in message


async def test_routed_and_compiled_circuits_are_refused_with_their_source(tools):
    source = (await tools("analyze_circuit", "H Q0\nCX Q0 Q2\nT Q1"))["circuit_id"]
    routed = await tools("route_circuit", source, topology="line", n_qubits=4, strategy="best")
    compiled = await tools("compile_for_device", source, device={"edges": [[0, 1], [1, 2]]})
    for reply in (routed, compiled):
        parts = [{"circuit": reply["circuit_id"]}]
        assert source in await tools.call_expecting_error(INVALID, "compose_circuit", parts=parts)


def draw_states(rng, n_wires):
    dense = rng.normal(size=2**n_wires) + 1j * rng.normal(size=2**n_wires)
    basis = -1j * np.eye(2**n_wires)[1]
    return [state / np.linalg.norm(state) for state in (dense, basis, basis + 1e-7 * dense)]


@pytest.mark.parametrize("n_wires", [1, 2, 3, 7])
async def test_state_is_prepared_with_its_phase(tools, rng, n_wires):
    for state in draw_states(rng, n_wires):
        composed = await compose_parts(tools, {"state": [[z.real, z.imag] for z in state.tolist()]})
        pairs = await tools.simulate_value(composed, {"kind": "amplitudes"}, precision="complex128")
        assert_close(np.array(pairs) @ [1, 1j], state)


def test_inexact_qiskit_state_is_replaced(monkeypatch, rng):
    monkeypatch.setattr(synthesis, "_prepare_with_qiskit", lambda state, wires: [])
    for state in draw_states(rng, 4):
        assert_close(compute_op_unitary(synthesis.synthesize_state(state), range(4))[:, 0], state)


async def test_state_on_used_wires_warns(tools):
    reply = await tools("compose_circuit", parts=[{"circuit": "H Q0"}, {"state": [0.6, 0.8]}])
    assert "parts[1]" in reply["warnings"][0]


async def test_parts_share_classical_registers_by_name(tools):
    first = QASM + "qubit[1] q; bit[1] a; x q[0]; a[0] = measure q[0]; reset q[0];"
    second = QASM + "qubit[2] q; bit[2] b; bit[2] a; if (a[0]) x q[1]; b = measure q;"
    for convert_to_ir in (False, True):
        sources = [
            (await tools("serialize_circuit", text))["ir_json"] if convert_to_ir else text
            for text in (first, second)
        ]
        parts = [{"circuit": sources[0], "wires": [1]}, {"circuit": sources[1], "wires": [1, 0]}]
        composed = await compose_parts(tools, *parts)
        for circuit in (composed, (await tools("serialize_circuit", composed))["ir_json"]):
            assert await tools.simulate_value(circuit, shots=9) == [{"1001": 9}]
    reply = await tools("compose_circuit", parts=[{"circuit": first}, {"circuit": first}])
    assert "overwrites" in reply["warnings"][0]


async def test_noise_channel_is_placed_and_repeated(tools):
    part = {"circuit": parse_gates("bit_flip(0.1) 0"), "wires": [1], "repeat": 2}
    output = {"kind": "expectation", "pauli": "Z1"}
    actual = await tools.simulate_value(await compose_parts(tools, part), output)
    assert_allclose(actual, 0.64, atol=1e-6)


OBSERVABLE = {"name": "z", "wires": [0], "coefficient": 1.0}
CONDITIONAL = QASM + "qubit[1] q; bit c; c = measure q[0]; if (c) x q[0];"
LARGE_MATRIX = [make_matrix_gate(np.eye(16), range(4))]


@pytest.mark.parametrize(
    ("part", "code", "expected"),
    [
        ({}, INVALID, "exactly one"),
        ({"circuit": 5}, INVALID, "must be text"),
        ({"circuit": "H Q0", "state": [1, 0]}, INVALID, "exactly one"),
        ({"circuit": "H Q0", "control": [1]}, INVALID, "controls"),
        ({"circuit": "H Q0\nM Q0", "inverse": True}, INVALID, "a measure"),
        (make_controlled_part(parse_gates("h 0; reset 1")), INVALID, "a reset"),
        (make_controlled_part(parse_gates("bit_flip(0.1) 1")), INVALID, "bit_flip"),
        ({"circuit": CONDITIONAL, "start": 1, "inverse": True}, INVALID, "a condition"),
        ({"circuit": make_ir(1, observables=[OBSERVABLE])}, INVALID, "observables"),
        (
            {"circuit": make_ir(1, measurements=[{"kind": "counts", "wires": [0], "shots": 5}])},
            INVALID,
            "measurements would",
        ),
        ({"circuit": "H Q0", "controls": [0]}, INVALID, "both contain [0]"),
        ({"circuit": "H Q1", "wires": [2, 2]}, INVALID, "repeats"),
        ({"circuit": "H Q1", "wires": [2]}, INVALID, "wire count is 2"),
        ({"circuit": "H Q0", "stop": 2}, INVALID, "stop=2"),
        ({"circuit": "H Q0", "repeat": 0}, INVALID, "repeat"),
        ({"circuit": "RX Q0 a", "values": {"b": 1}}, INVALID, "not a symbol"),
        ({"state": [1, 1]}, INVALID, "norm"),
        ({"state": [1, 0, 0]}, INVALID, "power of 2"),
        ({"state": [1, 0], "start": 0}, INVALID, "start"),
        ({"state": [1] + [0] * 8191}, LIMIT, "13 wires"),
        ({"circuit": "H Q0", "wires": [10**12]}, LIMIT, "Wires"),
        ({"circuit": "H Q0", "repeat": 10**15}, LIMIT, "repeat"),
        (make_controlled_part("H Q1", repeat=90_000), LIMIT, "gate count"),
        ({"circuit": LARGE_MATRIX, "repeat": 90_000}, LIMIT, "Lower repeat"),
    ],
)
async def test_invalid_part_is_refused_by_name(tools, part, code, expected):
    message = await tools.call_expecting_error(code, "compose_circuit", parts=[part])
    assert "parts[0]" in message and expected in message


async def test_partial_binding_keeps_the_other_symbols(tools):
    product = make_expression("mul", make_symbol("a"), make_symbol("b"))
    gates = [make_gate("crx", [1, 0], product), *parse_gates("ry(a) 1; rz(b) 0")]
    await tools.call_expecting_error(INVALID, "bind_parameters", gates, values={"a": 0.3})
    bound = await tools("bind_parameters", gates, values={"a": 0.3}, partial=True)
    composed = await tools("compose_circuit", parts=[{"circuit": gates, "values": {"a": 0.3}}])
    assert bound["is_parameterized"] and composed["parameter_names"] == ["b"]
    expected = compute_unitary(to_qiskit(gates, values={"a": 0.3, "b": 1.9}))
    for reply in (bound, composed):
        assert_close(await get_unitary(tools, reply["circuit_id"], {"b": 1.9}), expected)


@pytest.mark.parametrize("version", [2, 3])
async def test_export_can_leave_out_the_added_measurements(tools, version):
    export = partial(tools, "emit_openqasm", version=version, measure=False)
    reply = await export("H Q0\nCX Q0 Q1")
    assert "measure" not in reply["text"] and reply["measured_wires"] == []
    assert (await export("H Q0\nM Q1"))["measured_wires"] == [1]
    await tools.call_expecting_error(
        INVALID, "emit_openqasm", "H Q0", measure=False, result_wires=[0]
    )
