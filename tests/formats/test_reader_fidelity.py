"""The text readers either keep each statement or reject it with an error that names it."""

import re
from pathlib import Path

import numpy as np
import pytest
import qiskit
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit.library import CXGate, UGate, get_standard_gate_name_mapping
from qiskit.quantum_info import Operator

from ketlab.server.app import ServerOptions
from tests.support.circuits import QASM2, QASM3
from tests.support.client import INVALID_INPUT

SPECIFICATION_GATES = (Path(qiskit.__file__).parent / "qasm/libs/stdgates.inc").read_text("utf-8")
SUBMISSION = {"computer_code": "tianyan_sw", "name": "test", "shots": 10, "dry_run": True}


async def list_ops(tools, program):
    return [(op["opcode"], *op["wires"]) for op in await tools.get_instructions(program)]


async def count_optimized_gates(tools, program):
    optimized = await tools("optimize_circuit", program)
    counts = (await tools("analyze_circuit", optimized["circuit_id"]))["analysis"]["gate_counts"]
    return {name: count for name, count in counts.items() if name != "barrier"}


def get_controlled_matrix(gate):
    matrix = Operator(gate).reverse_qargs().data
    return np.kron(np.diag([1, 0]), np.eye(len(matrix))) + np.kron(np.diag([0, 1]), matrix)


@pytest.mark.parametrize(
    "program",
    [
        r"OPENQASM 3.0; qubit[2] q; h q[0]; // entangle\ncx q[0], q[1];",
        r"OPENQASM 3.0; qubit q; // first\r\n// second\\nx q",
        r"// title\nOPENQASM 3.0;\nqubit q;\nx q;",
        r"OPENQASM 3.0; qubit q; #pragma braket verbatim\nbox { x q; }",
        QASM3 + "qubit q;\n" + r"h q; // flip\n\tx q; // done" + "\nh q;",
        QASM2 + "qreg q[1];\n" + r"// rotate\nu3(1, 2, 3) q[0];",
        r"H Q0\nCX Q0 Q1",
        r"H Q0 # entangle\nCX Q0 Q1",
        "H Q0\n" + r"M Q0 // also\nM Q1",
    ],
)
async def test_escaped_newline_is_rejected(tools, program):
    message = await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", program)
    assert "escaped newline" in message
    await tools("analyze_circuit", re.sub(r"\\+[nrt]", "\n", program) + ";")


@pytest.mark.parametrize(
    "lines",
    [
        (r"// four steps\nfor int i in [0:3]", "{ rx(pi/4) q[0]; }"),
        (r"// four steps\nfor int i in [0:3]", "rx(pi/4) q[0];"),
        (r"c[0] = measure q[0]; // correct\nif (c[0])", " x q[1];"),
        (r"if (c[0]) x q[0]; // otherwise\nelse", "x q[1];"),
        (r"x q[0]; // flip\n/* and */ x q[1];",),
        (r"x q[0]; // flip\nif (true) {x q[1];} else {}",),
        (r"// disabled\n/*", "x q[0];", "// */"),
        (r"// undo\ninv @", "s q[0];"),
        (r"// store\nc[1] =", "measure q[0];"),
        (r"// flip\nx q[0]", "// end", ";"),
        (r"rx(0.1 // offset\n+ 0.2", ") q[0];"),
        (r"rx( // double\n2 *", "pi) q[0];"),
        (r"// \nu(1, 2, 3) q[0]; if (true) {}",),
        (r"// idle\ni q[0]", ";"),
        (r"// frequency\nu3(1, 2, 3) q[0]; /* end */",),
    ],
)
async def test_escaped_newline_before_partial_statement_is_rejected(tools, lines):
    program = "\n".join((f"{QASM3}qubit[2] q; bit[2] c;", *lines))
    message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", program)
    assert message.startswith("Line 4: The escaped newline")
    await tools("simulate_circuit", program.replace("\\n", "\n"))


async def test_escaped_newline_before_assignment_is_rejected(tools):
    program = f"{QASM3}qubit[2] q; int k = 0;\n// next qubit\\nk = 1;\nx q[k];"
    message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", program)
    assert "'k = 1;' would be ignored" in message


@pytest.mark.parametrize(
    "comment",
    [
        r"// \nu_{01} = 5 GHz; \nu(t) \notin [0, 1], \norm{x} \ne 0;",
        r'// rows end with "\n" (see the\nnotes), if any',
        r"// \nu = 0.3; \nabla E \neq 0",
        r"// C:\new\run",
        r"// \ket{\nu}",
        r"/* a\nx q; */",
        "// /*",
    ],
)
async def test_comment_may_contain_backslash(tools, comment):
    for program in (f"{QASM3}qubit q; {comment}\nh q;", f"{comment}\nH Q0"):
        assert await list_ops(tools, program) == [("h", 0)]


async def test_comment_that_hides_statements_is_rejected_on_submission(server):
    cases = {
        r"H Q0; M Q0 // also\nM Q1": "escaped newline",
        "H Q0\nM Q0 // also\u2028M Q1": "U+2028",
        "H Q0\nM Q0 /* also\nM Q1": "never closes",
    }
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        for program, expected in cases.items():
            message = await tools.call_expecting_error(INVALID_INPUT, "simulate_circuit", program)
            assert expected in message
            reply = await tools.call_unchecked("submit_quantum_experiment", program, **SUBMISSION)
            assert expected in reply["error"]["message"]


async def test_delay_without_operands_applies_to_all_qubits(tools):
    program = QASM3 + "qubit[2] a; qubit b; x b; delay[40ns]; x b;"
    assert await list_ops(tools, program) == [("x", 2), ("i", 0), ("i", 1), ("i", 2), ("x", 2)]
    assert (await tools("emit_qcis", program))["text"].count(" 80\n") == 3


async def test_statements_without_operands_cover_later_hardware_qubits(tools):
    program = QASM3 + "x $1; delay[8ns]; barrier; // $9\nx $4;"
    expected = [("x", 1), ("i", 1), ("i", 4), ("barrier", *range(5)), ("x", 4)]
    assert await list_ops(tools, program) == expected


async def test_barrier_without_operands_in_gate_covers_gate_arguments(tools):
    program = QASM3 + "gate g a, b { x a; barrier; x a; } qubit[3] q; g q[2], q[0];"
    assert await list_ops(tools, program) == [("x", 2), ("barrier", 2, 0), ("x", 2)]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("x q[2:0];", "[2:-1:0]"),
        ("x q[0:-1:2];", "[0:1:2]"),
        ("barrier q[2:0];", "empty"),
        ("measure q[2:0];", "empty"),
        ("let r = q[1:0];", "empty"),
        ("if (c[2:0] == 0) x q;", "empty"),
        ("x q[{}];", "empty"),
        ("reset;", "reset needs a qubit"),
        ("ctrl @ delay[4ns] q[0], q[1];", "takes only qubits"),
        ("delay[4ns](2) q;", "takes only qubits"),
        ("gate g a, b { ctrl @ barrier a, b; }", "takes only qubits"),
    ],
)
async def test_statement_that_would_be_dropped_is_rejected(tools, statement, expected):
    program = f"{QASM3}qubit[3] q; bit[3] c;\n{statement}"
    message = await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", program)
    assert message.startswith("Line 4: ") and expected in message


async def test_reversed_slice_and_empty_loop_are_valid(tools):
    program = QASM3 + "qubit[3] q; x q[2:-1:0]; for int k in [2:0] { h q[k]; }"
    assert await list_ops(tools, program) == [("x", 2), ("x", 1), ("x", 0)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x q[0]; box { x q[0]; }", {"x": 2}),
        ("box[80ns] { x q[0]; } x q[0];", {"x": 2}),
        ("h q[1]; box { x q[0]; x q[0]; y q[0]; } h q[1];", {"y": 1}),
        ("x q[0]; box[200ns] { } x q[0];", {"x": 2}),
        ("x q[0]; box[200ns] { h q[1]; } x q[0];", {"x": 2, "h": 1}),
        ("x q[0];\n#pragma braket verbatim\nbox { h q[1]; } x q[0];", {"x": 2, "h": 1}),
        ("x q[0];\n#pragma braket verbatim\nbox { } x q[0];", {"x": 2}),
        ("x q[0]; { x q[0]; } h q[1];", {"h": 1}),
        ("#pragma braket verbatim\nbox { x q[0]; x q[0]; } x q[0];", {"x": 3}),
        ("#pragma braket verbatim\nbox { for int k in [1:2] cz q[0], q[1]; }", {"cz": 2}),
        ("#pragma braket verbatim\nbox { h q[1]; } box { x q[0]; x q[0]; }", {"h": 1}),
    ],
)
async def test_gates_do_not_cancel_across_box(tools, body, expected):
    assert await count_optimized_gates(tools, f"{QASM3}qubit[2] q;\n{body}") == expected


async def test_timed_box_covers_all_hardware_qubits(tools):
    program = QASM3 + "x $1; box[200ns] { } x $1; h $4;"
    expected = [("x", 1), ("barrier", 1, 4), ("barrier", 1, 4), ("x", 1), ("h", 4)]
    assert await list_ops(tools, program) == expected


async def test_verbatim_box_survives_compilation_and_export(tools):
    program = QASM3 + "#pragma braket verbatim\nbox { cz $0, $1; cz $0, $1; } cz $0, $1;"
    exported = (await tools("emit_openqasm", program))["text"]
    assert (await count_optimized_gates(tools, exported))["cz"] == 3
    compiled = await tools("compile_for_device", program, device={"edges": [[0, 1]]})
    assert compiled["two_qubit_gates"] == 3


async def test_conditional_box_may_end_by_measuring_into_condition_bit(tools):
    program = QASM3 + "qubit q; bit c; x q; c = measure q; if (c) box { x q; c = measure q; }"
    assert await tools.simulate_value(program, shots=8) == [{"0": 8}]


async def test_reader_accepts_inlined_specification_stdgates(tools):
    program = f"OPENQASM 3.0;\n{SPECIFICATION_GATES}\nqubit[2] q;"
    program += "h q[0]; cx q[0], q[1]; cx q[0], q[1]; h q[0];"
    reply = await tools("simulate_circuit", program)
    assert reply["outputs"][0]["value"] == pytest.approx([1, 0, 0, 0], abs=1e-6)
    assert any("specification" in warning for warning in reply["warnings"])
    assert await list_ops(tools, f"{SPECIFICATION_GATES} qubit[2] q; x q[1];") == [("u3", 1)]


@pytest.mark.parametrize("name", re.findall(r"^gate (\w+)", SPECIFICATION_GATES, re.MULTILINE))
async def test_inlined_stdgate_keeps_phase_when_controlled(tools, name):
    qiskit_name = {"CX": "cx", "phase": "p", "cphase": "cp"}.get(name, name)
    template = get_standard_gate_name_mapping()[qiskit_name]
    angles = [2.3, -0.6, 1.3, 0.2][: len(template.params)]
    expected = get_controlled_matrix(template.base_class(*angles))
    if name in ("u2", "u3"):
        expected[2:] *= np.exp(-0.5j * sum(angles[-2:]))
    operands = ", ".join(f"${wire}" for wire in range(template.num_qubits + 1))
    call = f"ctrl @ {name}({', '.join(map(str, angles))}) {operands};"
    actual = await tools.simulate_unitary(f"OPENQASM 3.0;\n{SPECIFICATION_GATES}\n{call}")
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("definitions", "phase"),
    [
        ("", 0),
        ('include "stdgates.inc"; gate flip a { U(pi, 0, pi) a; gphase(-pi/2); }', 0),
        ("gate x a { U(pi, 0, pi) a; } gate cx a, b { ctrl @ x a, b; }", 0),
        ("gate rz(t) a { gphase(-t/2); U(0, 0, t) a; }", 0),
        ("gate x a { U(pi, 0, pi) a; gphase(-pi/2); }", 0.45),
        ("gate ry(t) a { U(t, 0, 0) a; gphase(-t/2); }", 0.45),
    ],
)
async def test_u_gate_phase_convention_follows_program_definitions(tools, definitions, phase):
    call = "ctrl @ U(0.9, 0.2, -1.4) $0, $1;"
    expected = get_controlled_matrix(UGate(0.9, 0.2, -1.4))
    expected[2:] *= np.exp(1j * phase)
    for body in (definitions + call, call + definitions):
        np.testing.assert_allclose(
            await tools.simulate_unitary(f"OPENQASM 3; {body}"), expected, atol=1e-9
        )


async def test_qiskit_export_without_includes_keeps_qiskit_phase(tools):
    circuit = QuantumCircuit(2)
    circuit.cx(0, 1)
    actual = await tools.simulate_unitary(qasm3.dumps(circuit, includes=()))
    np.testing.assert_allclose(actual, Operator(CXGate()).reverse_qargs().data, atol=1e-9)


async def test_rxy_input_adds_argument_order_warning(server):
    program = "rxy Q0 0.3 1.1"
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        replies = [
            await tools("simulate_circuit", program),
            await tools("check_equivalence", "H Q0", other=program),
            await tools("submit_quantum_experiment", program + "\nM Q0", **SUBMISSION),
        ]
        assert "warnings" not in await tools("analyze_circuit", "RX Q0 0.3 // not RXY")
    for reply in replies:
        assert sum("RXY qubit axis angle" in warning for warning in reply["warnings"]) == 1
