"""Replies are independent of the input format and stay within the size limit."""

import json

import pytest

from tests.support.circuits import QASM2, QASM3, draw_random_gates, draw_random_terms, parse_gates

ARGUMENTS_BY_TOOL = {
    "analyze_circuit": {},
    "describe_layers": {},
    "serialize_circuit": {},
    "inspect_parameters": {},
    "optimize_circuit": {},
    "route_circuit": {},
    "compare_topologies": {},
    "emit_openqasm": {},
    "draw_circuit": {},
    "plan_execution": {},
    "bind_parameters": {"values": {"a": 1}},
    "simulate_circuit": {"values": {"a": 1}},
    "train_parameters": {"hamiltonian": "X0", "steps": 2},
}


def get_reply_bytes(reply):
    return len(json.dumps(reply, separators=(",", ":"), ensure_ascii=False).encode())


@pytest.mark.parametrize("tool", [*ARGUMENTS_BY_TOOL, "emit_qcis"])
async def test_all_input_formats_give_same_reply(server, tmp_path, tool):
    angle = "0.5" if tool == "emit_qcis" else "a"
    gates = parse_gates(f"ry({angle}) 0; cz 0 2")
    arguments = ARGUMENTS_BY_TOOL.get(tool, {})
    program = QASM3 + f"input float a; qubit[3] q; ry({angle}) q[0]; cz q[0], q[2];"
    (tmp_path / "c.qasm3").write_text(program)
    async with server([tmp_path]) as tools:
        serialized = await tools("serialize_circuit", gates)
        json_replies = [
            await tools(tool, circuit, **arguments)
            for circuit in (gates, json.dumps(gates), serialized["ir_json"])
        ]
        other_replies = [
            await tools(tool, circuit, **arguments)
            for circuit in (
                program,
                f"RY Q0 {angle}\nCZ Q0 Q2",
                serialized["circuit_id"],
                "file:c.qasm3",
            )
        ]
    assert all(reply == json_replies[0] for reply in json_replies)
    assert json_replies[0]["circuit_id"].startswith("circuit:")
    if tool in ("optimize_circuit", "route_circuit", "bind_parameters"):
        del json_replies[0]["ir_json"]
    assert all(reply == json_replies[0] for reply in other_replies)


async def test_large_counts_return_top_outcomes_and_resource(tools):
    reply = await tools(
        "simulate_circuit",
        QASM2 + "qreg q[14]; creg c[14]; h q; measure q -> c;",
        options={"shots": 8000},
    )
    row = reply["outputs"][0]
    (counts,) = await tools.read_omitted_field(reply, "outputs[0].value")
    assert get_reply_bytes(reply) < 4000 and "value" not in row
    assert (row["distinct"], sum(counts.values())) == (len(counts), 8000)
    assert list(row["top"].items()) == list(counts.items())[: len(row["top"])]
    assert row["top_probability"] == sum(row["top"].values()) / 8000


async def test_large_probability_vector_returns_top_entries(tools):
    def build_ry_layer(wire_count):
        return parse_gates(
            "; ".join(f"ry({0.2 + 0.01 * wire}) {wire}" for wire in range(wire_count)) + "; x 0"
        )

    assert len(await tools.simulate_value(build_ry_layer(9))) == 512
    reply = await tools("simulate_circuit", build_ry_layer(17))
    row = reply["outputs"][0]
    probabilities = await tools.read_omitted_field(reply, "outputs[0].value")
    assert list(row["top"].values()) == sorted(probabilities, reverse=True)[: len(row["top"])]
    assert all(
        probabilities[int(bits, 2)] == probability for bits, probability in row["top"].items()
    )
    reply = await tools("simulate_circuit", build_ry_layer(23))
    assert list(reply["outputs"][0]["top"])[:2] == ["1" + "0" * 22, "1" + "0" * 21 + "1"]
    assert reply["omitted"][0]["resource"] is None


@pytest.mark.parametrize("max_reply_bytes", [2000, 9000, 48_000])
async def test_replies_fit_size_limit_and_omitted_fields_are_recoverable(
    server, rng, max_reply_bytes
):
    gates = draw_random_gates(rng, 12, 900) + parse_gates("ry(a) 0")
    outputs = [{"kind": "probabilities", "wires": list(range(k))} for k in range(1, 13)] * 2
    outputs += [
        {"kind": "samples"},
        {"kind": "amplitudes"},
        {"kind": "expectation", "terms": draw_random_terms(rng, 12, 500)},
    ]
    calls = [(tool, gates, arguments) for tool, arguments in ARGUMENTS_BY_TOOL.items()]
    calls += [
        ("simulate_circuit", gates[:-1], {"outputs": outputs, "options": {"seed": 1}}),
        ("simulate_circuit", QASM2 + "qreg q[4096]; creg c[4096]; x q; measure q -> c;", {}),
        ("describe_topology", None, {"n_qubits": 4096}),
        ("describe_gate_set", None, {}),
    ]
    async with (
        server(KETLAB_MAX_REPLY_BYTES=10**9) as high_limit_client,
        server(KETLAB_MAX_REPLY_BYTES=max_reply_bytes) as tools,
    ):
        for tool, circuit, arguments in calls:
            reply = await tools(tool, circuit, **arguments)
            full_reply = await high_limit_client(tool, circuit, **arguments)
            assert get_reply_bytes(reply) <= max_reply_bytes and reply["status"] == "success"
            omitted_fields = {entry["field"] for entry in reply.get("omitted", ())}
            for key in full_reply:
                if key in omitted_fields and key != "outputs":
                    assert (
                        key not in reply
                        and await tools.read_omitted_field(reply, key) == full_reply[key]
                    )
                elif not any(field.startswith((key, "omitted")) for field in omitted_fields):
                    assert reply[key] == full_reply[key]


async def test_large_circuit_is_not_rejected_for_output_size(tools):
    reply = await tools("serialize_circuit", parse_gates("h 0") * 4000)
    assert (
        await tools("deserialize_circuit", ir_json=await tools.read_omitted_field(reply, "ir_json"))
    )["round_trip_stable"]
    assert (await tools("route_circuit", parse_gates("cx 0 9; h 0") * 80))["swap_count"] == 1280


async def test_large_result_is_readable_in_parts(tools):
    reply = await tools("simulate_circuit", QASM3 + "qubit[16] q; ry(1) q;")
    uri = reply["omitted"][0]["resource"]
    read_resource = tools.client.read_resource
    full_text = (await read_resource(uri))[0].text
    parts = [(await read_resource(f"{uri}/{k}"))[0].text for k in range(8)]
    assert "".join(parts) == full_text and parts[1] and not parts[-1]


async def test_oversized_term_rows_are_serialized_on_demand(tools):
    terms = [{"pauli": ("ZI", "IZ", "XZ")[k % 3], "coefficient": k} for k in range(900)]
    outputs = [{"kind": "expectation", "terms": terms}]
    reply = await tools("simulate_circuit", "X Q1", outputs=outputs)
    rows = await tools.read_omitted_field(reply, "outputs")
    assert [(row["pauli"], row["value"], row["coefficient"]) for row in rows] == [
        (*(("Z0", [1]), ("Z1", [-1]), ("X0 Z1", [0]))[k % 3], k) for k in range(900)
    ]
    assert reply["expectations"][0]["value"] == -300
