"""The OpenQASM 2 and 3 reader, compared with Qiskit and Braket's gate definitions."""

import math

import numpy as np
import pytest
from qiskit import QuantumCircuit, qasm2, qasm3
from qiskit.circuit import Parameter
from qiskit.circuit.library import MCXGate, get_standard_gate_name_mapping
from qiskit.circuit.random import random_circuit
from scipy.linalg import expm

from tests.support import oracle
from tests.support.circuits import QASM2, QASM3, TELEPORT
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED, UNSUPPORTED_FORMAT

STANDARD_GATES = {
    {"rcccx": "rc3x", "c3sx": "c3sqrtx"}.get(name, name): gate
    for name, gate in get_standard_gate_name_mapping().items()
    if name not in ("measure", "reset", "delay", "global_phase")
}
X = np.array([[0, 1], [1, 0]])
Y = np.array([[0, -1j], [1j, 0]])
Z = np.diag([1, -1])


def build_xy_plane_pauli(angle):
    return math.cos(angle) * X + math.sin(angle) * Y


async def list_ops(tools, program):
    return [
        (instruction["opcode"], *instruction["wires"], *instruction["params"].values())
        for instruction in await tools.get_instructions(program)
    ]


@pytest.mark.parametrize("name", STANDARD_GATES)
async def test_qiskit_gates_are_predefined_with_exact_phase(tools, rng, name):
    angles = rng.uniform(-3, 3, len(STANDARD_GATES[name].params)).tolist()
    gate = STANDARD_GATES[name].base_class(*angles)
    wires = rng.permutation(gate.num_qubits).tolist()
    expected = QuantumCircuit(len(wires))
    expected.append(gate, wires)
    call = f"{name}({','.join(map(repr, angles))}) {','.join(f'q[{wire}]' for wire in wires)};"
    np.testing.assert_allclose(
        await tools.simulate_unitary(QASM2 + f"qreg q[{len(wires)}]; {call}"),
        oracle.compute_unitary(expected),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    "call, matrix",
    [
        ("v", expm(-0.25j * np.pi * X) * np.exp(0.25j * np.pi)),
        ("si", np.diag([1, -1j])),
        ("phaseshift(0.3)", np.diag([1, np.exp(0.3j)])),
        ("gpi(0.3)", build_xy_plane_pauli(0.3)),
        ("gpi2(0.3)", expm(-0.25j * np.pi * build_xy_plane_pauli(0.3))),
        ("prx(0.5, 0.3)", expm(-0.25j * build_xy_plane_pauli(0.3))),
        ("cphaseshift00(0.3)", np.diag([np.exp(0.3j), 1, 1, 1])),
        ("cphaseshift01(0.3)", np.diag([1, np.exp(0.3j), 1, 1])),
        ("cphaseshift10(0.3)", np.diag([1, 1, np.exp(0.3j), 1])),
        ("xy(0.3)", expm(0.075j * (np.kron(X, X) + np.kron(Y, Y)))),
        ("zz(0.3)", expm(-0.15j * np.kron(Z, Z))),
        ("pswap(0.3)", np.diag([1, np.exp(0.3j), np.exp(0.3j), 1])[[0, 2, 1, 3]]),
        (
            "ms(0.1, 0.7, 0.4)",
            expm(-0.2j * np.kron(build_xy_plane_pauli(0.1), build_xy_plane_pauli(0.7))),
        ),
        (
            "#pragma braket unitary([[0, -1.0im], [0.6 + 0.8im, 0]])",
            np.array([[0, -1j], [0.6 + 0.8j, 0]]),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_braket_gates_have_expected_unitary(tools, call, matrix):
    operands = "$0" if len(matrix) == 2 else "$0, $1"
    np.testing.assert_allclose(
        await tools.simulate_unitary(f"OPENQASM 3.0;\n{call} {operands};"), matrix, atol=1e-12
    )


async def test_braket_program_simulates(tools):
    program = """OPENQASM 3.0;
        input float alpha;
        bit[2] b;
        qubit[3] q;
        #pragma braket verbatim
        box{
        x q[0];
        cnot q[0], q[1];
        }
        ccnot q[0], q[1], q[2];
        rx(alpha) q[0];
        #pragma braket noise bit_flip(1.0) q[1]
        b[0] = measure q[2];
        b[1] = measure q[1];
        #pragma braket result probability all"""
    reply = await tools("simulate_circuit", program, values={"alpha": 0.2})
    assert reply["outputs"][0]["value"] == [{"10": 1024}]
    assert any("result pragmas" in warning for warning in reply["warnings"])


@pytest.mark.parametrize("dumps", [qasm2.dumps, qasm3.dumps], ids=["qasm2", "qasm3"])
async def test_reader_accepts_qiskit_exports(tools, dumps):
    wide_circuit = QuantumCircuit(6)
    wide_circuit.append(MCXGate(5), [4, 0, 2, 1, 5, 3])
    wide_circuit.unitary(expm(1j * np.kron(X, Y + Z)), [3, 1])
    for circuit in (
        wide_circuit,
        *(random_circuit(4, 6, max_operands=4, measure=True, seed=seed) for seed in range(20)),
    ):
        oracle.assert_same_up_to_phase(
            await tools.simulate_unitary(dumps(circuit)), oracle.compute_unitary(circuit)
        )


async def test_reader_accepts_qiskit_parameters_and_control_flow(tools):
    circuit = QuantumCircuit(2, 2)
    circuit.rx(2 * Parameter("θ") + Parameter("b") / 4, 0)
    circuit.measure(0, 0)
    with circuit.if_test((circuit.clbits[0], 1)) as else_branch:
        circuit.x(1)
    with else_branch:
        circuit.h(1)
    with circuit.for_loop(range(2)):
        circuit.z(0)
    instructions = await tools.get_instructions(qasm3.dumps(circuit))
    assert [
        (instruction["opcode"], instruction["metadata"].get("conditions"))
        for instruction in instructions[2:]
    ] == [
        ("x", [[0, 1]]),
        ("h", [[0, 0]]),
        ("z", None),
        ("z", None),
    ]
    assert (await tools("inspect_parameters", qasm3.dumps(circuit)))["parameter_names"] == [
        "b",
        "θ",
    ]


@pytest.mark.parametrize(
    "call",
    [
        "ctrl @ h q[2], q[0];",
        "negctrl @ ctrl @ U(1, 2, 3) q[3], q[0], q[1];",
        "ctrl(4) @ x q[4], q[0], q[3], q[1], q[2];",
        "inv @ mine(0.4) q[1], q[0];",
        "ctrl @ mine(0.4) q[2], q[1], q[0];",
        "pow(3) @ mine(0.4) q[1], q[0];",
        "pow(-2) @ ctrl @ inv @ s q[1], q[3];",
        "pow(0.5) @ x q[1];",
        "ctrl @ pow(0.5) @ swap q[0], q[1], q[2];",
        "ctrl(2) @ gphase(0.7) q[1], q[2];",
        "gphase(0.3);",
        "pow(0.25) @ rz(1) q[0];",
        "ctrl(3) @ ry(1) q[0], q[1], q[4], q[2];",
    ],
)
async def test_gate_modifiers_match_qiskit(tools, call):
    program = (
        QASM3 + "gate mine(t) a, b { gphase(t); sx a; crz(t * 2) a, b; }\nqubit[5] q;\n" + call
    )
    np.testing.assert_allclose(
        await tools.simulate_unitary(program),
        oracle.compute_unitary(qasm3.loads(program)),
        atol=1e-9,
    )


async def test_multi_controlled_gate_decomposition_is_compact(tools):
    controls = ", ".join(f"q[{k}]" for k in range(14))
    program = QASM3 + f"qubit[15] q; h q[0:1]; x q[2:13]; ctrl(14) @ x {controls}, q[14];"
    assert (await tools("analyze_circuit", program))["circuit"]["n_instructions"] < 1000
    actual = await tools.simulate_value(program, {"kind": "probabilities", "wires": [0, 1, 14]})
    assert actual == pytest.approx([0.25, 0, 0.25, 0, 0.25, 0, 0, 0.25], abs=1e-5)


@pytest.mark.parametrize(
    "program, expected",
    [
        (
            QASM2 + "qreg a[2]; qreg B[2]; cx a, B; cz a[0], B;",
            [("cx", 0, 2), ("cx", 1, 3), ("cz", 0, 2), ("cz", 0, 3)],
        ),
        (
            QASM2 + "qreg a[1]; rx(25e-2) a[0]; rx(5.e-2) a[0]; rx(.2) a;",
            [("rx", 0, 0.25), ("rx", 0, 0.05), ("rx", 0, 0.2)],
        ),
        (
            QASM2 + "qreg a[1]; rx(-2^2) a; rx(2^-1*3) a; rx(2^3^2) a;",
            [("rx", 0, -4), ("rx", 0, 1.5), ("rx", 0, 512)],
        ),
        (
            QASM2 + "qreg a[1]; rx(1-2-3) a; rx(8/4/2) a; rx(sqrt(4)*ln(1)) a;",
            [("rx", 0, -4), ("rx", 0, 1), ("rx", 0, 0)],
        ),
        (
            QASM2 + "qreg q[2]; rx(pi) q[0]; rx(pi) q[1]; u2(0,pi) q[0];",
            [("rx", 0, math.pi), ("rx", 1, math.pi), ("u2", 0, math.pi, 0)],
        ),
        (QASM2 + "gate sx a { z a; } qreg q[1]; sx q[0]; /* x q; */ // x q;", [("z", 0)]),
        (
            QASM2 + "qreg q[1]; sx q[0]; gate sx a { sx a; h a; } sx q[0];",
            [("sx", 0), ("sx", 0), ("h", 0)],
        ),
        (QASM2 + "gate g(pi2,q) a { rx(pi2-q) a; } qreg q[1]; g(3,1) q;", [("rx", 0, 2)]),
        (QASM3 + "const int n = 5; qubit[n] q; x q[n/2]; x q[-1];", [("x", 2), ("x", 4)]),
        (QASM3 + "qubit[3] q; for int i in [0:1] cx q[i], q[i+1];", [("cx", 0, 1), ("cx", 1, 2)]),
        (
            QASM3 + "qubit[3] q; for uint i in [2:-2:0] { p(8/2**i) q[i]; }",
            [("phase", 2, 2), ("phase", 0, 8)],
        ),
        (
            QASM3 + "qubit[4] q; for i in {3, 1} { if (i > 2) x q[i]; else y q[i]; }",
            [("x", 3), ("y", 1)],
        ),
        (
            QASM3 + "qubit[4] q; let top = q[2:]; x top; y q[{1, 0}];",
            [("x", 2), ("x", 3), ("y", 1), ("y", 0)],
        ),
        (
            QASM3 + "qubit a; qubit b; const float w = arccos(1) + π; cp(w) b, a;",
            [("cphase", 1, 0, math.pi)],
        ),
        ("OPENQASM 3; cx $3, $1; barrier;", [("cx", 3, 1), ("barrier", 0, 1, 2, 3)]),
        ("qreg q[2]; h q[1];", [("h", 1)]),
    ],
)
async def test_reader_accepts_common_syntax_variants(tools, program, expected):
    assert await list_ops(tools, program) == expected


async def test_integer_division_is_real_valued_with_warning(tools):
    program = QASM3 + "qubit q; rz(1/2) q;"
    assert await list_ops(tools, program) == [("rz", 0, 0.5)]
    assert "1/2" in (await tools("analyze_circuit", program))["warnings"][0]


@pytest.mark.parametrize(
    "condition, predicate",
    [
        ("c == 5", lambda c: c == 5),
        ("c != 5", lambda c: c != 5),
        ("c < 3", lambda c: c < 3),
        ("6 <= c", lambda c: c >= 6),
        ("c > 4", lambda c: c > 4),
        ("c", lambda c: c != 0),
        ("!c[1]", lambda c: not c & 2),
        ("c[2] == 1", lambda c: c & 4),
        ('c == "110"', lambda c: c == 6),
        ("c[0] && !c[2]", lambda c: c & 5 == 1),
        ("c[0] || c[1] == false", lambda c: c & 3 != 2),
        ("c[0] ^ c[1]", lambda c: c & 3 in (1, 2)),
        ("c[0] == c[2]", lambda c: c & 5 in (0, 5)),
        ("int[2](c[1:2]) == 2", lambda c: c >> 1 == 2),
        ("c == 9", lambda c: False),
    ],
)
async def test_if_and_else_conditions_partition_register_values(tools, condition, predicate):
    instructions = await tools.get_instructions(
        QASM3 + f"qubit q; bit[3] c; if ({condition}) x q; else y q;"
    )
    for value in range(8):
        executed_opcodes = [
            entry["opcode"]
            for entry in instructions
            for clause in entry["metadata"].get(
                "condition_clauses", [entry["metadata"].get("conditions", [])]
            )
            if all(value >> bit & 1 == state for bit, state in clause)
        ]
        assert executed_opcodes == ["x" if predicate(value) else "y"]


@pytest.mark.parametrize(
    "reformat_text",
    [
        "\ufeff{}".format,
        "```qasm\n{}\n```\n".format,
        "\n\n// title\n{}".format,
        "\ufeff~~~\n{}\n~~~".format,
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("\n", " // note\r"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "\xa0"),
    ],
)
@pytest.mark.parametrize(
    "program", [TELEPORT, "H Q1\nRZ Q1 pi/2\nCZ Q1 Q7\nM Q7"], ids=["qasm", "qcis"]
)
async def test_reader_ignores_bom_code_fences_and_whitespace(tools, program, reformat_text):
    assert await tools("analyze_circuit", reformat_text(program)) == await tools(
        "analyze_circuit", program
    )


@pytest.mark.parametrize(
    "code, statement, expected_text",
    [
        (INVALID_INPUT, "hh q[0];", "'h'"),
        (INVALID_INPUT, "H q[0];", "'h'"),
        (INVALID_INPUT, "cx q[0];", "2 wires"),
        (INVALID_INPUT, "cx q[0], q[0];", "twice"),
        (INVALID_INPUT, "x q[2];", "outside"),
        (INVALID_INPUT, "x r[0];", "'r'"),
        (INVALID_INPUT, "x c[0];", "not a qubit"),
        (INVALID_INPUT, "rx q[0];", "1 angle"),
        (INVALID_INPUT, "x(1) q[0];", "0 angles"),
        (INVALID_INPUT, "rx(t) q[0];", "'t'"),
        (INVALID_INPUT, "rx(1/0) q[0];", "finite"),
        (INVALID_INPUT, "rx(1e999) q[0];", "finite"),
        (INVALID_INPUT, "rx(2pi) q[0];", "'pi'"),
        (INVALID_INPUT, "rx(9**9**9**9) q[0];", "finite"),
        (INVALID_INPUT, "rx(2^2) q[0];", "**"),
        (INVALID_INPUT, "x q[0]\n\n", "';'"),
        (INVALID_INPUT, "x q[0.5];", "constant integer"),
        (INVALID_INPUT, "measure q -> c[0];", "as many"),
        (INVALID_INPUT, "measure q -> d;", "'d'"),
        (INVALID_INPUT, "qubit q;", "already"),
        (INVALID_INPUT, "qubit[0] r;", "at least"),
        (INVALID_INPUT, "gate g a { g a; }", "'g'"),
        (INVALID_INPUT, "gate g a { x q[0]; } g q[1];", "argument"),
        (INVALID_INPUT, "/* open", "never closes"),
        (INVALID_INPUT, "for i in [0:0:3] x q;", "step"),
        (INVALID_INPUT, "opaque o a; o q[0];", "'o'"),
        (UNSUPPORTED_FORMAT, 'include "/etc/passwd";', "never read"),
        (UNSUPPORTED_FORMAT, "while (c[0]) x q;", "while"),
        (UNSUPPORTED_FORMAT, "def f() {}", "def"),
        (UNSUPPORTED_FORMAT, "input float t; rx(sin(t)) q;", "Symbols"),
        (UNSUPPORTED_FORMAT, "input float t; rx(1/t) q;", "Symbols"),
        (UNSUPPORTED_FORMAT, "c[0] = 1;", "measurement"),
        (UNSUPPORTED_FORMAT, "if (c[0]) { c[0] = measure q[0]; x q[1]; }", "tests"),
        (UNSUPPORTED_FORMAT, "#pragma braket noise kraus([]) q[0]", "channels"),
        (LIMIT_EXCEEDED, "qubit[1000000000] r;", "MAX_QUBITS"),
        (LIMIT_EXCEEDED, "bit[1000000000] r;", "classical"),
        (LIMIT_EXCEEDED, "for i in [0:10000000000] {}", "steps"),
        (LIMIT_EXCEEDED, "rx(" + "(" * 20_000, "deep"),
        (LIMIT_EXCEEDED, "pow(1e12) @ h q[0];", "MAX_GATES"),
        (
            LIMIT_EXCEEDED,
            "gate g0 a {} "
            + "".join(f"gate g{k + 1} a {{g{k} a; g{k} a;}}" for k in range(40))
            + "g40 q;",
            "MAX_GATES",
        ),
        (
            LIMIT_EXCEEDED,
            "input float t; gate g0(t) a {rx(t) a;} "
            + "".join(f"gate g{k + 1}(t) a {{g{k}(t+t) a;}}" for k in range(40))
            + "g40(t) q;",
            "nodes",
        ),
    ],
    ids=lambda value: value[:30],
)
async def test_error_reports_line_number_and_cause(tools, code, statement, expected_text):
    message = await tools.call_expecting_error(
        code,
        "analyze_circuit",
        QASM3 + "qubit[2] q; bit[2] c;\nh q[0];\n" + statement + "\nh q[1];",
    )
    assert message.startswith("Line 5: ") and expected_text in message


async def test_long_sum_does_not_exceed_nesting_limit(tools):
    assert await list_ops(tools, QASM2 + f"qreg q[1]; rx({'+'.join(['1'] * 50_000)}) q;") == [
        ("rx", 0, 50_000)
    ]


async def test_reader_accepts_powers_and_long_sums_of_symbols(tools):
    symbols = [Parameter(f"v{k}") for k in range(300)]
    values = {symbol.name: 0.003 * k for k, symbol in enumerate(symbols)}
    declarations = "".join(f"input float {name};" for name in values)
    sum_expression = "2*v1" + "".join(f" {'+--'[k % 3]} v{k}" for k in range(300))
    program = (
        f"{QASM3}{declarations} qubit q; ry({sum_expression}) q; box[100dt] {{ ry(v200**3) q; }}"
    )
    reply = await tools("simulate_circuit", program, values=values)
    angle = 0.006 + sum((1, -1, -1)[k % 3] * 0.003 * k for k in range(300)) + 0.6**3
    assert reply["outputs"][0]["value"][1] == pytest.approx(math.sin(angle / 2) ** 2, abs=1e-6)


@pytest.mark.parametrize("name", ["input", "end", "switch", "box", "angle", "for", "pragma", "tau"])
async def test_version_2_accepts_version_3_keywords_as_identifiers(tools, name):
    as_gate = f"qreg q[2]; gate {name} a, b {{ x b; }} {name} q[0], q[1];"
    as_register = f"qreg {name}[2]; x {name}[1];"
    for program in (as_gate, as_register):
        reply = await tools("simulate_circuit", QASM2 + program)
        assert reply["outputs"][0]["value"] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    "program",
    [
        "bit[150] c; if (c != 0) { pow(1500) @ x q; }",
        "input float a; gate g(t) x { rz(t**8) x; h x; } gate f(t) x { g(t**16) x; }"
        "pow(20000) @ f(a) q;",
        f"ctrl(0x{'f' * 4000}) @ x q;",
    ],
    ids=["conditions", "expressions", "controls"],
)
async def test_short_program_with_huge_expansion_is_rejected(tools, program):
    await tools.call_expecting_error(
        LIMIT_EXCEEDED, "analyze_circuit", f"{QASM3}qubit q; {program}"
    )


SIMPLE_STATEMENTS = """
    h q[0]; rx(0.5) q[1]; rx(-2e-7) q[0]; rx(pi/3) q[1]; rx(pi/3) q[0]; rx(2 * t) q[2];
    u3(0.1, pi/2, 3) q[2]; rx(pow(2, 3)) q[0]; cu(1, 2, 3, t) q[2], q[0]; ch q[1],q[0];
    // rx(0.1) q[0]; is not run
    rx(0.25 // ) q[0];
    ) q[1]; u2(1 // , 2
    , 3) q[0]; /* rx(1) */ ry(2) q[1]; reset q[1]; barrier q[2], q[0]; barrier q[1], q[1];
    measure q[2] -> c[0]; c[1] = measure q[0]; h q[0]; g(0.2) q[1]; rx(inf) q[2]; x q; reset q;
    delay[1.5ns] q[0], q[2]; delay[3dt] q;
"""


async def test_top_level_statements_parse_same_as_in_block(tools):
    header = QASM3 + "input float t; const float inf = 0.7; qubit[3] q; bit[2] c;"
    header += "gate g(b) w { gphase(b); ry(b) w; }"
    top_level_ops = await list_ops(tools, header + SIMPLE_STATEMENTS * 2)
    block_instructions = await tools.get_instructions(header + "{" + SIMPLE_STATEMENTS * 2 + "}")
    assert block_instructions == await tools.get_instructions(header + SIMPLE_STATEMENTS * 2)
    assert top_level_ops[:3] == [("h", 0), ("rx", 1, 0.5), ("rx", 0, -2e-7)]
    assert (
        ("rx", 1, 0.25) in top_level_ops
        and ("u2", 0, 3, 1) in top_level_ops
        and ("rx", 2, 0.7) in top_level_ops
    )


@pytest.mark.parametrize(
    "invalid_statement",
    ["rx(1_0) q[0]", "rx(nan) q[0]", "rx(٣) q[0]", "rx(1, 2) q[0]", "rx(1) q[0], q[1]"],
)
async def test_repeated_gate_is_still_validated(tools, invalid_statement):
    program = f"{QASM3}qubit[2] q;\nrx(0.5) q[0]; rx(0.6) q[0];\n{invalid_statement};"
    message = await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", program)
    assert message.startswith("Line 5: ")


async def test_repeated_statement_uses_redefined_names(tools):
    statements = "rx(tau) q[0]; rx(tau) q[0]; h q[0];"
    program = (
        f"{QASM2}qreg q[1]; {statements} const float tau = 2; gate h a {{ x a; }} {statements}"
    )
    expected = [("rx", 0, math.tau)] * 2 + [("h", 0)] + [("rx", 0, 2)] * 2 + [("x", 0)]
    assert await list_ops(tools, program) == expected


async def test_loop_size_estimate_rejects_only_oversized_loops(tools):
    uniform_loop = "qubit[2] q; for int k in [1:150000] { x q[0]; x q[1]; }"
    error = (await tools.call_unchecked("analyze_circuit", circuit=QASM3 + uniform_loop))["error"]
    assert error["code"] == LIMIT_EXCEEDED and "300000" in error["message"].replace(",", "")
    triangular_loop = "qubit[480] q; for int a in [0:478] for int b in [a + 1:479] cz q[a], q[b];"
    reply = await tools("analyze_circuit", QASM3 + triangular_loop)
    assert reply["analysis"]["gate_counts"] == {"cz": 480 * 479 // 2}
    front_loaded_loop = (
        "qubit q; for int k in [1:999] if (k <= 8) for int j in [1:5000] rx(j * k * 0.1) q;"
    )
    assert (await tools("analyze_circuit", QASM3 + front_loaded_loop))["analysis"][
        "gate_counts"
    ] == {"rx": 40_000}
