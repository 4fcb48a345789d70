"""Oversized calls. Each case is a tool name and a function that builds its arguments."""

import json

from tests.support.circuits import QASM3, make_gate, make_ir, make_symbol, parse_gates
from tests.support.cloud.upstream import ESTIMATE, READ_ESTIMATE

HUGE = 10**30
BELL = "H Q0\nCX Q0 Q1"
PARAMETERIZED_CIRCUIT = "RY Q0 a\nRY Q1 b"
TWO_QUBIT_DEVICE = {"edges": [[0, 1]]}
JOB = {"computer_code": "tianyan_sw", "name": "n", "circuit": BELL + "\nM Q0 Q1", "dry_run": True}


def make_nested_text(depth, inner="0", opening="[", closing="]"):
    return opening * depth + inner + closing * depth


def make_doubling_definitions(base_body, count=60):
    definitions = (f"gate g{k + 1}(t) a {{ g{k}(t) a; g{k}(t) a; }}" for k in range(count))
    return f"gate g0(t) a {{ {base_body} }} {' '.join(definitions)} g{count}(1) q[0];"


def make_entangling_gates(n_wires):
    return [make_gate("ry", [k], 0.3) for k in range(n_wires)] + [
        make_gate("crx", [k, k + 1], 0.4) for k in range(n_wires - 1)
    ]


def format_chain_hamiltonian(n_wires):
    return " + ".join(f"X{k} X{k + 1} + Z{k}" for k in range(n_wires - 1))


def repeat_to_size(piece, size=4_000_000):
    """Repeat `piece`, replacing # with a counter, to just under the input size limit."""
    count = size // len(piece.replace("#", "100000"))
    return "".join(piece.replace("#", str(k)) for k in range(1, count))


def _make_loop_factory(body, iteration_count=200_000):
    return lambda: f"qubit[8] r; for int k in [1:{iteration_count}] {{ {body} }} ?"


def _make_invalid_json_list(entry):
    """Return a long JSON list whose last entry is invalid."""
    return f"[{repeat_to_size(json.dumps(entry, separators=(',', ':')) + ',')}0]"


def _make_program_case(body):
    return _make_circuit_case(lambda: f"{QASM3}qubit[2] q; bit[64] c; input float a;\n{body()}")


def _make_circuit_case(source):
    return "analyze_circuit", lambda: {"circuit": source()}


def _make_hamiltonian_case(text):
    return "solve_hamiltonian", lambda: {"hamiltonian": text()}


def _make_call_case(tool, **arguments):
    return tool, lambda: arguments


def _make_device_case(source):
    return "compile_for_device", lambda: {"circuit": BELL, "device": source()}


def _make_disjunction_circuit(n_bits, count):
    metadata = {"condition_clauses": [[[bit, 1]] for bit in range(n_bits)]}
    return make_ir(1, instructions=[{"opcode": "x", "wires": [0], "metadata": metadata}] * count)


def _format_single_gate(**fields):
    return json.dumps([{"name": "any", "index": [0], **fields}])


_PROGRAMS = {
    "nested brackets": lambda: f"rx({make_nested_text(10**5, '1', '(', ')')}) q[0];",
    "nested signs": lambda: f"rx({'-' * 10**5}1) q[0];",
    "nested blocks": lambda: make_nested_text(10**5, "", "{", "}"),
    "nested ifs": lambda: "if (c[0]) " * 10**5 + "x q[0];",
    "nested indices": lambda: f"x {make_nested_text(10**5, '0', 'q[', ']')};",
    "nested definitions": lambda: make_doubling_definitions("x a;", 1000),
    "a huge register": lambda: f"qubit[{HUGE}] r;",
    "a huge classical register": lambda: f"bit[{HUGE}] r;",
    "many registers": lambda: "".join(f"bit b{k};" for k in range(70_000)),
    "a huge integer": lambda: f"x q[{'9' * 10**6}];",
    "a huge hexadecimal integer": lambda: f"x q[0x{'f' * 10**6}];",
    "a huge bit string": lambda: f'qubit["{"1" * 10**6}"] r;',
    "definitions that double": lambda: make_doubling_definitions("x a;"),
    "empty definitions that double": lambda: make_doubling_definitions(""),
    "powers that double": lambda: "pow(2) @ " * 100 + "x q[0];",
    "a huge power": lambda: f"pow({HUGE}) @ x q[0];",
    "a huge count of controls": lambda: f"ctrl({HUGE}) @ x q[0], q[1];",
    "thousands of controls": lambda: (
        f"qubit[4000] r; ctrl(4000) @ h {', '.join(f'r[{k}]' for k in range(4000))}, q[0];"
    ),
    "an unbounded loop": lambda: f"for int k in [0:{HUGE}] {{ x q[0]; }}",
    "an unbounded empty loop": lambda: f"for int k in [0:{HUGE}] {{ }}",
    "a while loop": lambda: "while (true) { }",
    "nested empty loops": lambda: "for int k in [0:1] " * 60 + "{ }",
    "a loop past the gate limit": lambda: "for int k in [0:300000] { x q[0]; }",
    "a loop of idle declarations": lambda: (
        "for int j in [0:2000] for int k in [0:2000] { let b = k; }"
    ),
    "a loop of barriers": lambda: "qubit[4000] r; for int k in [0:100000] { barrier r; }",
    "a loop of roots": lambda: "for int k in [0:100000] { pow(0.3) @ cx q[0], q[1]; }",
    "a root of a long power": lambda: "pow(0.3) @ pow(60000) @ ch q[0], q[1];",
    "a loop of pragmas": lambda: (
        "for int k in [0:999999] {\n#pragma braket unitary([[0,1],[1,0]]) q[0]\n}"
    ),
    "a power tower": lambda: "rx(9**9**9**9) q[0];",
    "a tower of symbols": lambda: "rx((((a**30)**30)**30)**30) q[0];",
    "integers that square": lambda: (
        "const int n0 = 99;" + "".join(f"const int n{k + 1} = n{k} * n{k};" for k in range(99))
    ),
    "symbols that double": lambda: (
        "let b0 = a;" + "".join(f"let b{k + 1} = b{k} + b{k};" for k in range(99))
    ),
    "a condition that doubles": lambda: f"if ({' ^ '.join(f'c[{k}]' for k in range(64))}) x q[0];",
    "too many gates": lambda: "x q[0];" * 200_001,
    "a long broadcast": lambda: "qubit[4000] r;" + "h r;" * 1000,
    "an oversized sum": lambda: f"rx({'a+' * 2_000_000}a) q[0];",
    "an oversized list of operands": lambda: f"x {'q,' * 2_000_000}q;",
    "an oversized block": lambda: "{" + "x q;" * 1_000_000,
    "too many pragmas": lambda: "pragma a\n" * 400_000,
    "a loop of long conditions": lambda: (
        f"for int k in [0:999999] {{ let b = {' || '.join(f'c[{k}]' for k in range(64))}; }}"
    ),
    "a loop of negations": lambda: "let f = c != 0; for int k in [0:999999] { let b = !f; }",
    "a delay of every wire, many times": lambda: f"qubit[4000] r; delay[1ns] {'r,' * 590}r;",
    "noise on every wire, many times": lambda: (
        f"qubit[4000] r;\n#pragma braket noise bit_flip(0.1) {'r,' * 590}r"
    ),
    "empty blocks": lambda: "{}" * 2_000_000,
    "empty statements": lambda: ";" * 4_000_000 + "?",
    "comments that never close": lambda: "/* " * 10**6,
    "a loop of defined gates": _make_loop_factory("cu(k, 2, 3, 4) q[0], q[1];", 65_536),
    "a loop of broadcast definitions": _make_loop_factory("iswap r[0:3], r[4:7];"),
    "a loop of deep definitions": lambda: (
        "gate g0 b { x b; }"
        + "".join(f"gate g{k + 1} b {{ g{k} b; }}" for k in range(60))
        + _make_loop_factory("g60 q[0];")()
    ),
    "a loop of empty definitions": lambda: "gate e b { }" + _make_loop_factory("e q; e q; e q;")(),
    "a loop of sums": _make_loop_factory(f"rx({'k+' * 15}k) q[0];"),
    "a loop of signs": _make_loop_factory(f"rx({'-' * 20}k) q[0];"),
    "a loop of sums of symbols": _make_loop_factory(f"let b = {'a+' * 15}a;"),
    "a loop of powers of symbols": _make_loop_factory("let b = a**30;"),
    "a loop of blocks": _make_loop_factory("{{{{{}}}}}"),
    "a loop of ifs": _make_loop_factory("if (c[0]) x q[0];"),
    "arithmetic on huge integers": lambda: f"rx(0x{'f' * 2 * 10**6} % 0x{'e' * 10**6}) q[0];",
    "a huge expression in every gate": lambda: (
        "let b0 = a;"
        + "".join(f"let b{k + 1} = b{k} + b{k};" for k in range(11))
        + "rx(b11) q[0];" * 190_000
    ),
    "an error after many formulas": lambda: repeat_to_size("rx(pi/#) q[0];") + "?",
    "an error after many symbolic angles": lambda: repeat_to_size("rx(a*#) q[0];") + "?",
    "an error after many defined gates": lambda: repeat_to_size("cu(#,2,3,4) q[0],q[1];") + "?",
    "an error after many modifiers": lambda: repeat_to_size("inv @ s q[0];") + "?",
    "an error after many measurements": lambda: repeat_to_size("c[0] = measure q[0];") + "?",
    "an error after many broadcasts": lambda: repeat_to_size(f"barrier {'q,' * 1000}q;") + "?",
    "an error after many unitaries": lambda: (
        repeat_to_size("\npragma braket unitary([[0,1],[1,0]]) q[0]") + "\n?"
    ),
    "an oversized block of sums": lambda: "{" + repeat_to_size(f"rx({'1+' * 1000}1) q[0];"),
}
_CIRCUITS = {
    "too much text": lambda: "H Q0\n" * 10**6,
    "too many QCIS lines": lambda: "H Q0\n" * 200_001,
    "a huge QCIS qubit": lambda: "H Q999999999999",
    "an oversized QCIS line": lambda: "B" + " Q1" * 10**6,
    "an oversized QCIS sum": lambda: f"RX Q0 {'a+' * 2_000_000}a",
    "nested QCIS brackets": lambda: f"RX Q0 {make_nested_text(10**5, '1', '(', ')')}",
    "an error after many QCIS formulas": lambda: repeat_to_size("RXY Q0 a*# b\n") + "?",
    "an error after many QCIS sums": lambda: repeat_to_size(f"RX Q0 {'1+' * 1000}#\n") + "?",
    "too many names like pragmas": lambda: f"OPENQASM 2.0; barrier {repeat_to_size('pragma,')}?",
    "an error after many matrices": lambda: _make_invalid_json_list(
        {"name": "any", "index": 0, "gate": [0, 1, 1, 0]}
    ),
    "an error after many wide matrices": lambda: _make_invalid_json_list(
        {"name": "any", "index": [*range(8)], "gate": [int(k % 257 == 0) for k in range(256**2)]}
    ),
    "nested JSON": lambda: make_nested_text(10**6),
    "a huge JSON integer": lambda: f'[{{"name": "x", "index": [{"9" * 10**5}]}}]',
    "a huge wire": lambda: [make_gate("x", [HUGE])],
    "a huge ir width": lambda: make_ir(HUGE),
    "nested metadata": lambda: make_ir(1, metadata={"a": json.loads(make_nested_text(150))}),
    "a huge tensor shape": lambda: _format_single_gate(
        gate={"$tensor": {"dtype": "float", "shape": [10**9, 10**9], "data": 1}}
    ),
    "a huge matrix": lambda: _format_single_gate(gate=[0] * 10**6),
    "a matrix on many wires": lambda: _format_single_gate(gate=[[1]], index=[*range(40)]),
    "an oversized condition": lambda: _make_disjunction_circuit(60_000, 1),
    "many long conditions": lambda: _make_disjunction_circuit(30, 10_000),
}
_HAMILTONIANS = {
    "too many terms": lambda: "Z0 + " * 500_000 + "Z0",
    "brackets that double": lambda: " * ".join(f"(X{k} + Z{k})" for k in range(99)),
    "nested Hamiltonian brackets": lambda: make_nested_text(10**5, "Z0", "(", ")"),
    "an oversized product": lambda: " * ".join(f"(Z{k})" for k in range(300_000)),
    "a wide sum times a long product": lambda: (
        f"({' + '.join(['Z0'] * 9000)})" + " * 1" * 500_000 + " * Z0"
    ),
    "too many signs": lambda: repeat_to_size("-") + "?",
    "an oversized coefficient": lambda: repeat_to_size("1*") + "?",
    "too many bracketed numbers": lambda: repeat_to_size(make_nested_text(30, "1", "(", ")")) + "?",
    "too many sums of numbers": lambda: repeat_to_size(f"({'1+' * 9000}1)+") + "?",
    "too many identities": lambda: repeat_to_size("I()") + "?",
    "an error after many long terms": lambda: (
        repeat_to_size(f"0.1 {''.join(f'Z{k}' for k in range(120))} + ") + "?"
    ),
    "an oversized label": lambda: "XZ" * 2_000_000,
    "a huge Hamiltonian wire": lambda: "Z999999999",
    "a huge SparsePauliOp": lambda: (
        "SparsePauliOp.from_sparse_list([('Z', [0], 1)], num_qubits=999999999)"
    ),
    "a wide Hamiltonian": lambda: format_chain_hamiltonian(40),
    "a wide diagonal Hamiltonian": lambda: " + ".join(f"Z{k} Z{k + 1}" for k in range(99)),
}
_DEVICES = {
    "a huge device qubit": lambda: {"edges": [[0, HUGE]]},
    "a nested device": lambda: '{"edges": ' + make_nested_text(10**6) + "}",
    "too many edges": lambda: json.dumps({"edges": [[k, k + 1] for k in range(200_000)]}),
    "a huge chip": lambda: {
        "overview": {"qubits": [f"Q{k}" for k in range(200_000)], "coupler_map": {}}
    },
}
_ESTIMATE = JOB | {"circuit": BELL, "observable": "Z0 Z1"}
_SWEEP = {"circuit": PARAMETERIZED_CIRCUIT, "hamiltonian": "Z0"}
_AXIS = {"start": 0, "stop": 1, "points": 10**4}
_WIDE = [*make_entangling_gates(40), make_gate("ry", [0], make_symbol("a"))]

OVERSIZED = {
    **{name: _make_program_case(body) for name, body in _PROGRAMS.items()},
    **{name: _make_circuit_case(source) for name, source in _CIRCUITS.items()},
    **{name: _make_hamiltonian_case(text) for name, text in _HAMILTONIANS.items()},
    **{name: _make_device_case(source) for name, source in _DEVICES.items()},
    "huge shots": _make_call_case("simulate_circuit", circuit=BELL, options={"shots": HUGE}),
    "a huge batch": _make_call_case("simulate_circuit", circuit=BELL, options={"batch_size": HUGE}),
    "a wide state": _make_call_case(
        "simulate_circuit", circuit=make_entangling_gates(40), options={"mode": "statevector"}
    ),
    "a wide unitary": _make_call_case(
        "simulate_circuit", circuit=make_entangling_gates(20), outputs=[{"kind": "unitary"}]
    ),
    "many outputs that expand to terms": _make_call_case(
        "simulate_circuit",
        circuit=make_entangling_gates(13),
        outputs=[{"kind": "expectation", "terms": "".join(f"(X{k} + Z{k})" for k in range(13))}]
        * 10**4,
    ),
    "many outputs that expand to gates": _make_call_case(
        "simulate_circuit",
        circuit=BELL,
        outputs=[{"kind": "fidelity", "circuit": "qubit q; pow(19000) @ h q;"}] * 10**4,
    ),
    "many bad values": (
        "simulate_circuit",
        lambda: {
            "circuit": PARAMETERIZED_CIRCUIT,
            "values": dict.fromkeys(map(str, range(300_000)), "x"),
        },
    ),
    "a huge indent": _make_call_case("serialize_circuit", circuit=BELL, indent=HUGE),
    "a wide indent": _make_call_case(
        "serialize_circuit", circuit="CX Q0 Q1\n" * 20_000, indent=256
    ),
    "huge decimals": _make_call_case("draw_circuit", circuit=BELL, decimals=HUGE),
    "a huge topology": _make_call_case("describe_topology", n_qubits=HUGE),
    "a huge grid": _make_call_case("route_circuit", circuit=BELL, rows=HUGE, cols=HUGE),
    "too many pairs": _make_call_case("describe_topology", n_qubits=2, pairs=[[0, 1]] * 10**4),
    "too many topologies": _make_call_case(
        "compare_topologies", circuit=BELL, topologies=["line"] * 10**4
    ),
    "a route past the gate limit": _make_call_case(
        "route_circuit", circuit=parse_gates("cx 0 4095; h 0") * 1000, optimize_first=False
    ),
    "a huge ghz": _make_call_case("build_circuit", template="ghz", n_qubits=HUGE),
    "a wide qft": _make_call_case("build_circuit", template="qft", n_qubits=4096),
    "a wide uccsd": _make_call_case(
        "build_circuit", template="uccsd", n_qubits=4096, n_electrons=2048
    ),
    "huge layers": _make_call_case(
        "build_circuit", template="hardware_efficient", n_qubits=2, layers=HUGE
    ),
    "huge qaoa layers": _make_call_case(
        "build_circuit", template="qaoa", edges=[[0, 1]], layers=HUGE
    ),
    "huge trotter steps": _make_call_case(
        "build_circuit", template="trotter", hamiltonian="X0 + Z0", time=1, layers=HUGE
    ),
    "a huge axis": _make_call_case(
        "sweep_parameters", **_SWEEP, grid={"a": _AXIS | {"points": HUGE}, "b": [0]}
    ),
    "a huge sweep": _make_call_case("sweep_parameters", **_SWEEP, grid={"a": _AXIS, "b": _AXIS}),
    "a wide sweep": _make_call_case(
        "sweep_parameters", circuit=_WIDE, hamiltonian=format_chain_hamiltonian(40), grid={"a": [0]}
    ),
    "a wide training": _make_call_case(
        "train_parameters", circuit=_WIDE, hamiltonian=format_chain_hamiltonian(40)
    ),
    "huge restarts": _make_call_case("train_parameters", **_SWEEP, restarts=HUGE),
    "huge levels": _make_call_case(
        "solve_hamiltonian", hamiltonian=format_chain_hamiltonian(14), levels=HUGE
    ),
    "a huge solving width": _make_call_case("solve_hamiltonian", hamiltonian="Z0", n_qubits=HUGE),
    "a huge layout entry": _make_call_case(
        "check_equivalence", circuit=BELL, other=BELL, initial_layout=[0, HUGE]
    ),
    "a long layout": _make_call_case(
        "check_equivalence", circuit=BELL, other=BELL, final_layout=[*range(10**5)]
    ),
    "a circuit wider than its device": _make_call_case(
        "compile_for_device", circuit=make_entangling_gates(4096), device=TWO_QUBIT_DEVICE
    ),
    "a huge observable wire": _make_call_case(
        "compile_for_device", circuit=BELL, device=TWO_QUBIT_DEVICE, observable="Z999999999"
    ),
    "huge cloud shots": _make_call_case("submit_quantum_experiment", **JOB, shots=HUGE),
    "a long cloud circuit": _make_call_case(
        "submit_quantum_experiment", **JOB | {"circuit": "H Q0\n" * 190_000 + "M Q0"}, shots=1
    ),
    "a huge cloud batch": _make_call_case(
        "submit_quantum_experiment_batch",
        computer_code="tianyan_sw",
        name="n",
        shots=1,
        circuits=[JOB["circuit"]] * 10**4,
    ),
    "a tiny precision": _make_call_case(ESTIMATE, **_ESTIMATE, precision=1e-300),
    "too many groups": _make_call_case(
        ESTIMATE,
        **_ESTIMATE
        | {
            "observable": " + ".join(
                " ".join(f"{'XYZ'[k // 3**w % 3]}{w}" for w in range(9)) for k in range(9999)
            )
        },
        shots=1,
    ),
    "a nested manifest": (
        READ_ESTIMATE,
        lambda: {"manifest": '{"a":' + make_nested_text(10**6) + "}"},
    ),
    "a huge manifest": _make_call_case(
        READ_ESTIMATE,
        manifest={"version": 1, "circuit_count": HUGE, "observable": [], "jobs": [{}] * 10**5},
    ),
}
