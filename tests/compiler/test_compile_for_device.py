import json
import math
import re

import numpy as np
import pytest
from qiskit import QuantumCircuit, qasm2
from qiskit.quantum_info import Statevector, random_unitary

from ketlab.server.app import ServerOptions
from tests.support import oracle
from tests.support.chips import (
    CHIP,
    assert_valid,
    make_lattice_config,
    make_line_device,
    parse_qcis_instructions,
)
from tests.support.circuits import (
    QASM2,
    QASM3,
    TELEPORT,
    draw_random_gates,
    draw_random_terms,
    make_gate,
    make_ir,
    make_symbol,
    parse_gates,
)
from tests.support.client import (
    INVALID_INPUT,
    LIMIT_EXCEEDED,
    SHARED,
    UNSUPPORTED_FORMAT,
    needs_shared,
)
from tests.support.cloud.upstream import ESTIMATE

LOW_EFFORT = {"effort": "low"}
_PULSE_ROTATIONS = {"X2P": ("rx", 1), "X2M": ("rx", -1), "Y2P": ("ry", 1), "Y2M": ("ry", -1)}


async def compile_circuit(tools, circuit, device=CHIP, **arguments):
    return await tools("compile_for_device", circuit, device=device, **LOW_EFFORT | arguments)


def parse_qcis_to_qiskit(qcis, *layouts):
    """Parse `qcis` without Ketlab. Return a Qiskit circuit and its qubit-to-wire map."""
    used_qubits = {q for _, qubits in parse_qcis_instructions(qcis) for q in qubits}.union(*layouts)
    qubit_to_wire = {qubit: k for k, qubit in enumerate(sorted(used_qubits))}
    circuit = QuantumCircuit(len(qubit_to_wire))
    for text, (mnemonic, qubits) in zip(
        qcis.splitlines(), parse_qcis_instructions(qcis), strict=True
    ):
        wires = [qubit_to_wire[qubit] for qubit in qubits]
        if mnemonic in _PULSE_ROTATIONS:
            gate_name, sign = _PULSE_ROTATIONS[mnemonic]
            getattr(circuit, gate_name)(sign * math.pi / 2, wires)
        elif mnemonic == "RZ":
            circuit.rz(float(text.split()[-1]), wires)
        elif mnemonic == "CZ":
            circuit.cz(*wires)
    return circuit, qubit_to_wire


def evolve_random_input_state(source, reply, rng):
    """Apply the source and the compiled circuit to the same random product state.

    Return both states, in the final layout, and the qubit-to-wire map.
    """
    circuit, qubit_to_wire = parse_qcis_to_qiskit(
        reply["qcis"], reply["initial_layout"], reply["final_layout"]
    )
    preparation, expected = QuantumCircuit(len(qubit_to_wire)), QuantumCircuit(source.num_qubits)
    for k, qubit in enumerate(reply["initial_layout"]):
        gate = random_unitary(2, seed=rng)
        preparation.append(gate, [qubit_to_wire[qubit]])
        expected.append(gate, [k])
    expected.compose(oracle.remove_measurements(source), inplace=True)
    final_wires = [qubit_to_wire[qubit] for qubit in reply["final_layout"]]
    remapped = QuantumCircuit(len(qubit_to_wire)).compose(expected, final_wires)
    return Statevector(remapped), Statevector(preparation.compose(circuit)), qubit_to_wire


@pytest.mark.parametrize("seed", range(12))
async def test_compile_preserves_unitary(tools, seed):
    rng = np.random.default_rng(seed)
    wire_count = 2 + seed % 5
    gates = draw_random_gates(rng, wire_count, 40, matrices=0.05)
    config = make_lattice_config(3, 3, rng, disabled_fraction=0.03)
    reply = await compile_circuit(tools, gates, config, seed=seed)
    assert_valid(reply, reply["qcis"], config)
    expected, actual, _ = evolve_random_input_state(oracle.to_qiskit(gates, wire_count), reply, rng)
    oracle.assert_same_up_to_phase(actual.data, expected.data)
    verification = reply["verification"]
    assert (verification["verdict"], verification["against"]) == ("equivalent", "source")


@pytest.mark.parametrize("seed", range(16))
async def test_compile_preserves_measurement_distribution_for_any_input_state(tools, seed):
    rng = np.random.default_rng(seed)
    suffix_gate_names = (
        "ccx",
        "ccx",
        "cx",
        "x",
        "cswap",
        "swap",
        "t",
        "cz",
        "cphase",
        "cy",
        "crx",
        "rzz",
    )
    gates = draw_random_gates(rng, 5, 10) + draw_random_gates(rng, 5, 8, suffix_gate_names)
    source = oracle.to_qiskit(gates + gates[:-5:-1], 5)
    measured_wires = rng.permutation(5)[: 2 + seed % 4].tolist()
    text = qasm2.dumps(source) + f"\ncreg c[{len(measured_wires)}];"
    text += "".join(
        f"measure q[{w}] -> c[{k}];" for k, w in reversed(list(enumerate(measured_wires)))
    )
    config = make_lattice_config(3, 3, rng, disabled_fraction=0)
    reply = await compile_circuit(tools, text, config)
    assert_valid(reply, reply["qcis"], config)
    qubits = [q[0] for mnemonic, q in parse_qcis_instructions(reply["qcis"]) if mnemonic == "M"]
    assert qubits == reply["measured_qubits"] == [reply["final_layout"][w] for w in measured_wires]
    expected, actual, qubit_to_wire = evolve_random_input_state(source, reply, rng)
    wires = [qubit_to_wire[qubit] for qubit in qubits]
    np.testing.assert_allclose(
        actual.probabilities(wires), expected.probabilities(wires), atol=1e-9
    )
    layouts = {key: reply[key] for key in ("initial_layout", "final_layout")}
    reduced_id = reply["verification"]["reduced_circuit_id"]
    reduced_check = await tools("check_equivalence", reduced_id, other=reply["qcis"], **layouts)
    assert reduced_check["verdict"] == reply["verification"]["verdict"] == "equivalent"
    source_check = await tools("check_equivalence", text, other=reply["circuit_id"], **layouts)
    assert source_check["verdict"] == "equivalent" or source_check["same_measurements"]


async def test_gates_not_affecting_measurements_are_dropped_unless_observable_is_given(tools):
    text = QASM2 + "qreg q[3]; creg c[1]; h q[0]; h q[2]; cx q[1],q[2]; cz q[0],q[1]; t q[0];"
    measured = text + "barrier q; measure q[0] -> c[0];"
    reply = await compile_circuit(tools, measured)
    mnemonics = [name for name, _ in parse_qcis_instructions(reply["qcis"]) if name != "B"]
    assert mnemonics[-2:] in (["Y2M", "M"], ["Y2P", "M"])
    assert reply["two_qubit_gates"] == 0
    for observable in ("X0 + 0.5 Y0", "1.5"):
        with_observable = await compile_circuit(tools, measured, observable=observable)
        assert (with_observable["two_qubit_gates"], with_observable["verification"]["against"]) == (
            2,
            "source",
        )


async def test_compile_does_not_assume_zero_initial_state(tools):
    reply = await compile_circuit(tools, "X Q0\nCX Q0 Q1\nCX Q2 Q1\nM Q0 Q1 Q2")
    assert reply["two_qubit_gates"] == 2


async def test_observable_is_remapped_to_final_layout(tools, rng):
    reply = await compile_circuit(
        tools, parse_gates("x 0; i 1"), {"edges": [[9, 4]]}, observable="Z0 + 0.5 Z1"
    )
    a, b = reply["final_layout"]
    assert reply["observable"] == [
        {"pauli": f"Z{a}", "coefficient": 1},
        {"pauli": f"Z{b}", "coefficient": 0.5},
    ]
    gates, terms = draw_random_gates(rng, 5, 40), draw_random_terms(rng, 5, 12)
    reply = await compile_circuit(tools, gates, observable=terms)
    output = {"kind": "expectation", "terms": reply["observable"]}
    simulation = await tools("simulate_circuit", reply["circuit_id"], outputs=[output])
    expected = oracle.compute_energy(oracle.compute_state(oracle.to_qiskit(gates, 5)), terms)
    assert simulation["expectations"][0]["value"] == pytest.approx(expected, abs=1e-4)


async def test_ir_measurements_and_observables_are_remapped(tools):
    measurement = {"kind": "expectation_ps", "wires": [0, 2], "metadata": {"x": [2], "z": [0]}}
    source = make_ir(3, parse_gates("x 0; ry(0.7) 2; cz 0 2"), measurements=[measurement])
    source["observables"] = [{"name": "X", "wires": [2]}]
    for reply in (
        await compile_circuit(tools, source),
        await tools("route_circuit", source, strategy="best", topology="heavy_hex", n_qubits=12),
    ):
        rows = (await tools("simulate_circuit", reply["circuit_id"]))["outputs"]
        assert [row["value"][0] for row in rows] == pytest.approx([0.644218, -0.644218], abs=1e-5)


async def test_compile_preserves_symbols(tools, rng):
    text = "h 0; rzz(a) 0 2; crx(b) 2 1; ry(a) 3; rxx(c) 3 0; u3(a,0.2,b) 1; cphase(c) 1 3; x 2"
    gates = parse_gates(text + "; rz(b) 2; ryy(b) 1 0; cry(a) 3 2")
    values = {"a": 0.3, "b": -1.1, "c": 2}
    reply = await compile_circuit(tools, gates, make_line_device(4))
    assert (reply["parameter_names"], reply["verification"]["verdict"]) == ([*"abc"], "equivalent")
    phase_only = await compile_circuit(tools, "H Q0\nRZ Q0 a\nM Q0")
    for representation in ("circuit_id", "qcis"):
        bound = await tools("bind_parameters", reply[representation], values=values)
        bound_reply = reply | {"qcis": (await tools("emit_qcis", bound["circuit_id"]))["text"]}
        expected, actual, _ = evolve_random_input_state(
            oracle.to_qiskit(gates, 4, values), bound_reply, rng
        )
        oracle.assert_same_up_to_phase(actual.data, expected.data)
        await tools("bind_parameters", phase_only[representation], values={"a": 1})


@pytest.mark.parametrize("name", ["θ[0]", "a b", "pi", "Q1", "inf"])
async def test_qcis_is_null_when_symbol_name_cannot_round_trip(tools, name):
    reply = await compile_circuit(
        tools, [make_gate("ry", [0], make_symbol(name))], make_line_device(2)
    )
    assert (reply["qcis"], reply["parameter_names"]) == (None, [name])
    assert "qcis is null" in reply["warnings"][0]


async def test_symbol_with_large_coefficient_is_verified(tools):
    text = "H Q0\nH Q1\nRZZ Q0 Q1 5.1e12*t\nCZ Q1 Q2\nCZ Q0 Q2\nRZZ Q0 Q1 3.3e12*t+0.3"
    reply = await compile_circuit(tools, text, make_line_device(4))
    assert reply["verification"]["verdict"] == "equivalent"


async def test_reduced_circuit_rejects_observable_on_discarded_state(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        reply = await compile_circuit(tools, "H Q0\nRZ Q0 a\nH Q1\nM Q0", make_line_device(2))
        bound = (await tools("bind_parameters", reply["circuit_id"], values={"a": 1}))["circuit_id"]
        measured_qubit, unmeasured_qubit = reply["final_layout"]
        estimate = {"computer_code": "tianyan_sw", "name": "e", "shots": 10}
        for tool, arguments in (
            (ESTIMATE, estimate),
            ("compile_for_device", {"device": make_line_device(2)}),
        ):
            await tools(tool, bound, observable=f"2 + Z{measured_qubit}", **arguments)
            for discarded_observable in (f"X{measured_qubit}", f"Z{unmeasured_qubit}"):
                error_reply = await tools.call_unchecked(
                    tool, bound, observable=discarded_observable, **arguments
                )
                assert "keep only the results" in error_reply["error"]["message"]
        for tool, arguments in (
            ("train_parameters", {}),
            ("sweep_parameters", {"grid": {"a": [1]}}),
        ):
            await tools(tool, reply["circuit_id"], hamiltonian=f"Z{measured_qubit}", **arguments)
            message = await tools.call_expecting_error(
                INVALID_INPUT,
                tool,
                reply["circuit_id"],
                hamiltonian=f"X{measured_qubit}",
                **arguments,
            )
            assert "keep only the results" in message


@pytest.mark.parametrize("limit", [100, 400, 700])
async def test_result_over_gate_limit_is_rejected_before_emission(server, rng, limit):
    gates = draw_random_gates(rng, 10, 90, ("rxx", "ryy"))
    async with server(FLAGQUANTUM_MCP_MAX_GATES=limit) as tools:
        message = await tools.call_expecting_error(
            LIMIT_EXCEEDED, "compile_for_device", gates, device=make_line_device(10), **LOW_EFFORT
        )
    assert "Minimum gate count" in message


async def test_verification_timeout_keeps_compiled_circuit(tools, monkeypatch):
    def exceed_deadline(*arguments):
        context = arguments[4]
        context.start_time -= context.remaining_seconds + 0.01
        context.check_deadline()

    monkeypatch.setattr("ketlab.compiler.pipeline.check_equivalence", exceed_deadline)
    reply = await compile_circuit(tools, "CZ Q0 Q1", make_line_device(2))
    assert (reply["two_qubit_gates"], reply["verification"]["verdict"]) == (1, "undecided")


async def test_routing_handles_coupler_errors_of_0_and_100_percent(tools, rng):
    config = make_lattice_config(1, 40, rng, disabled_fraction=0)
    config["qubit"]["singleQubit"]["gate error"]["param_list"] = [0] * 40
    config["twoQubitGate"]["czGate"]["gate error"]["param_list"] = [0] * 8 + [100] * 23 + [0] * 8
    reply = await compile_circuit(tools, draw_random_gates(rng, 40, 100, ("cx",)), config)
    assert reply["verification"]["verdict"] == "equivalent"
    instructions = parse_qcis_instructions(await tools.get_full_field(reply, "qcis"))
    pairs = [qubits for name, qubits in instructions if name == "CZ"]
    assert {abs(a - b) for a, b in pairs} == {1}


@pytest.mark.parametrize(
    ("text", "cz_count", "pulse_count"),
    [
        ("rz(0.3) 0; t 0", 0, 0),
        ("h 0; t 0", 0, 1),
        ("u3(0.3,0.4,0.5) 0; rx(0.2) 0", 0, 2),
        ("x 0; cz 0 1; h 0", 1, 1),
        ("h 0; cz 0 1; y 0", 1, 1),
        ("cx 0 1; swap 0 1", 1, 2),
        ("cx 0 1; cx 0 2; cx 0 1", 1, 2),
        ("rzz(0.00001) 0 1", 2, 4),
    ],
)
async def test_compile_minimizes_cz_and_pulse_counts(tools, text, cz_count, pulse_count):
    reply = await compile_circuit(tools, parse_gates(text), make_line_device(3))
    assert (reply["two_qubit_gates"], reply["pulses"]) == (cz_count, pulse_count)
    assert reply["estimated_success"] is None


async def test_compile_preserves_barriers_and_delays(tools):
    echo = "X Q0\nI Q0 200\nX Q0\nB Q0 Q1\nCZ Q0 Q1\nB Q0 Q1 Q5\nCZ Q0 Q1\nH Q1\nM Q1 Q0"
    reply = await compile_circuit(tools, echo)
    a, b = reply["initial_layout"][:2]
    mnemonics = [
        m for m, qubits in parse_qcis_instructions(reply["qcis"]) if a in qubits and m != "RZ"
    ]
    assert re.sub("[XY]2[PM]", "p", "".join(mnemonics)) == "ppIppBCZBCZM"
    assert f"I Q{a} 200" in reply["qcis"] and reply["measured_qubits"] == [b, a]


async def test_layout_selects_lowest_error_qubits(tools, rng):
    config = make_lattice_config(4, 4, rng, disabled_fraction=0)
    config["twoQubitGate"]["czGate"]["gate error"]["param_list"][7] = 0.01  # Q9 to Q10
    for table in config["readout"]["readoutArray"].values():
        table["param_list"][9:11] = [0.9999] * 2
    reply = await compile_circuit(tools, parse_gates("h 0; cx 0 1"), config, measure=True)
    assert sorted(reply["measured_qubits"]) == [9, 10]


async def test_seeded_result_is_independent_of_thread_count(server, tools, rng):
    gates = draw_random_gates(rng, 8, 60)
    first = await compile_circuit(tools, gates, seed=5)
    async with server(KETLAB_THREADS=1) as single_thread_client:
        assert await compile_circuit(single_thread_client, gates, seed=5) == first
    timed_out = await compile_circuit(tools, gates, effort="high", max_seconds=0.01)
    assert "routing search timed out" in timed_out["warnings"][0]
    assert timed_out["verification"]["verdict"] == "equivalent"


async def test_wide_circuits_on_504_qubits_are_verified(tools, rng):
    config = make_lattice_config(21, 24, rng)
    ghz = parse_gates("h 0;" + ";".join(f"cx {k // 2} {k + 1}" for k in range(150)))
    for gates in (ghz, draw_random_gates(rng, 60, 300)):
        for measure in (True, False):
            reply = await compile_circuit(tools, gates, config, measure=measure)
            assert_valid(reply, await tools.get_full_field(reply, "qcis"), config)
            assert reply["verification"]["verdict"] == "equivalent"
            assert (reply["verification"]["method"] == "stabilizer") == (gates is ghz)


async def test_wide_qft_with_tiny_angles_is_verified(tools):
    def build_qft(error):
        gate_texts = (
            f"h {k}" if j == k else f"cphase({math.pi / 2 ** (j - k) + error * (j == 30)}) {j} {k}"
            for k in range(40)
            for j in range(k, 40)
        )
        return parse_gates(";".join(gate_texts))

    reply = await compile_circuit(tools, build_qft(0))
    assert reply["verification"]["verdict"] == "equivalent"
    layouts = {key: reply[key] for key in ("initial_layout", "final_layout")}
    perturbed = await tools(
        "check_equivalence", build_qft(1e-3), other=reply["circuit_id"], **layouts
    )
    assert perturbed["verdict"] != "equivalent"


async def test_compile_and_describe_topology_return_images(tools):
    for tool, arguments in (
        ("compile_for_device_tool", {"circuit": "CX Q0 Q1", "device": CHIP, **LOW_EFFORT}),
        ("describe_topology_tool", {"n_qubits": 27, "topology": "heavy_hex"}),
    ):
        result = await tools.client.call_tool(tool, {**arguments, "image": True})
        assert [part.type for part in result.content] == ["text", "image"]


async def test_idle_wires_need_no_physical_qubit(tools):
    reply = await compile_circuit(tools, "H Q42\nCX Q42 Q48\nM Q48 Q42", make_line_device(3))
    assert [q is not None for q in reply["final_layout"]].count(True) == 3
    assert (await tools.simulate_value(reply["circuit_id"]))[0].keys() == {"00", "11"}


async def test_interacting_wires_are_assigned_to_large_enough_components(tools):
    disconnected_device = {"edges": [[0, 1], [5, 6], [6, 7]]}
    reply = await compile_circuit(
        tools, parse_gates("h 0; cx 0 1; cx 1 2; cx 2 0; h 3; cx 3 4"), disconnected_device
    )
    assert sorted(reply["initial_layout"][:3]) == [5, 6, 7]
    exact_size_device = {
        "edges": [[k, k + 1] for k in range(9) if k != 5]
    }  # best-fit packing fails
    reply = await compile_circuit(
        tools, parse_gates("cx 0 1; cx 1 2; cx 3 4; cx 4 5; cx 6 7; cx 8 9"), exact_size_device
    )
    assert sorted(reply["initial_layout"][:6]) == [*range(6)]
    chain = parse_gates("cx 0 1; cx 1 2; cx 2 3")
    assert "disconnected" in await tools.call_expecting_error(
        INVALID_INPUT, "compile_for_device", chain, device=disconnected_device
    )


@pytest.mark.parametrize(
    ("code", "circuit", "device", "expected_text"),
    [
        (
            INVALID_INPUT,
            parse_gates("h 0; h 1; cx 2 3"),
            make_line_device(3),
            "uses 4 wires, but the device has only 3",
        ),
        (
            INVALID_INPUT,
            "H Q0",
            {**CHIP, "twoQubitGate": None},
            "missing its calibration: it has no CZ",
        ),
        (INVALID_INPUT, "H Q0", {"overview": CHIP["overview"]}, "missing its calibration"),
        (INVALID_INPUT, "H Q0", "tianyan176", "include_calibration"),
        (INVALID_INPUT, "H Q0", "device:0123", "expired"),
        (INVALID_INPUT, "H Q0", {"edges": []}, "empty"),
        (INVALID_INPUT, "H Q0", {"edges": [[1, 1]]}, "edges[0]"),
        (INVALID_INPUT, "H Q0", {"edges": [[0, 1, 2]]}, "edges[0]"),
        (INVALID_INPUT, "H Q0", {**make_line_device(2), "errors": [1]}, "'errors'"),
        (LIMIT_EXCEEDED, "H Q0", {"edges": [[0, 10**12]]}, "Qubits of the device"),
        (UNSUPPORTED_FORMAT, TELEPORT, CHIP, "dynamic"),
        # Rejected before the layout search, which would report that the device is too small.
        (
            UNSUPPORTED_FORMAT,
            QASM3 + "qubit[3] q; x q; delay[8dt] q[1];",
            make_line_device(2),
            "8dt",
        ),
        (UNSUPPORTED_FORMAT, parse_gates("h 0; bit_flip(0.1) 0"), CHIP, "noise channel"),
        (
            UNSUPPORTED_FORMAT,
            QASM3 + "qubit q; bit[2] c; c[0] = measure q; c[1] = measure q;",
            CHIP,
            "once",
        ),
    ],
)
async def test_compile_rejects_invalid_circuit_or_device(
    tools, code, circuit, device, expected_text
):
    assert expected_text in await tools.call_expecting_error(
        code, "compile_for_device", circuit, device=device
    )


async def test_device_is_read_from_file_or_text(server, tmp_path):
    (tmp_path / "chip.json").write_text(json.dumps(CHIP, indent=1), encoding="utf-8-sig")
    (tmp_path / "keys.json").write_text('{"key": "hunter2"}')
    async with server([tmp_path]) as tools:
        representations = (CHIP, "file:chip.json", f"```json\n{json.dumps(CHIP)}\n```")
        assert (
            len(
                {
                    (await compile_circuit(tools, "H Q0\nM Q0", representation))["qcis"]
                    for representation in representations
                }
            )
            == 1
        )
        message = await tools.call_expecting_error(
            INVALID_INPUT, "compile_for_device", "H Q0", device="file:keys.json"
        )
        assert "hunter2" not in message


async def test_circuit_compiled_for_backend_calibration_returns_counts(server):
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        backend = await tools(
            "get_quantum_backend", identifier="tianyan176", include_calibration=True
        )
        errors = [entry["cz_error"] for entry in backend["calibration"]["best_couplers"]]
        error_percentages = CHIP["twoQubitGate"]["czGate"]["gate error"]["param_list"]
        assert errors == pytest.approx([percent / 100 for percent in sorted(error_percentages)[:8]])
        reply = await compile_circuit(
            tools, parse_gates("x 0; cx 0 2; i 3"), backend["device_id"], measure=True
        )
        job = await tools(
            "submit_quantum_experiment", reply["circuit_id"], computer_code="tianyan176",
            name="compiled", shots=200, allow_hardware=True,
        )  # fmt: skip
        result = await tools(
            "get_quantum_experiment_result", query_id=job["query_id"], wait_seconds=30
        )
        assert next(iter(result["counts"])) == "1010"
        await tools.call_expecting_error(
            "CALIBRATION_UNAVAILABLE", "get_quantum_backend", identifier="tianyan_sw",
            include_calibration=True,
        )  # fmt: skip


@needs_shared
@pytest.mark.parametrize("name", ["adder_n10", "hhl_n7", "ising_n10", "pea_n5", "sat_n7", "dnn_n8"])
async def test_benchmark_programs_preserve_distribution_on_real_device(tools, name):
    config = json.loads(next((SHARED / "data/tianyan").glob("config_*.json")).read_text())
    source = oracle.load_qasm2((SHARED / f"data/qasmbench/{name}.qasm").read_text())
    source.remove_final_measurements()
    reply = await compile_circuit(tools, qasm2.dumps(source), config, measure=True)
    assert_valid(reply, reply["qcis"], config)
    circuit, qubit_to_wire = parse_qcis_to_qiskit(reply["qcis"])
    actual = Statevector(circuit).probabilities(
        [qubit_to_wire[q] for q in reply["measured_qubits"]]
    )
    np.testing.assert_allclose(actual, Statevector(source).probabilities(), atol=1e-6)
