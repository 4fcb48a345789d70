"""The QCIS reader and writer, compared with cqlib."""

import math

import numpy as np
import pytest
from cqlib.ir import qcis
from qiskit.quantum_info import Operator

from tests.support import oracle
from tests.support.circuits import (
    QASM2,
    TELEPORT,
    UNITARIES,
    draw_random_gates,
    make_gate,
    make_ir,
    parse_gates,
)
from tests.support.client import INVALID_INPUT, LIMIT_EXCEEDED, UNSUPPORTED_FORMAT

NATIVE_OPCODES = {"X2P", "X2M", "Y2P", "Y2M", "RZ", "CZ", "I"}


def compute_cqlib_unitary(text, wire_count):
    preamble = "".join(f"RZ Q{wire} 0\n" for wire in range(wire_count))
    return Operator(np.array(qcis.loads(preamble + text).to_matrix())).reverse_qargs().data


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"{name} Q1"
            for name in ("X", "Y", "Z", "H", "S", "SD", "T", "TD", "X2P", "X2M", "Y2P", "Y2M")
        ),
        *(f"{name} Q2 -0.7" for name in ("RX", "RY", "RZ", "PHASE", "XY", "XY2P", "XY2M")),
        *(f"{name} Q2 Q0" for name in ("CZ", "CX", "CY", "SWAP")),
        *(f"{name} Q2 Q0 pi/3" for name in ("CRX", "CRY", "CRZ", "RXX", "RYY", "RZZ", "RZX")),
        "CCX Q2 Q0 Q1",
        "U Q0 1 2 3",
        "FSIM Q0 Q2 0.4 0.9",
        "I Q1 100",
    ],
)
async def test_instruction_unitary_matches_cqlib(tools, line):
    np.testing.assert_allclose(
        await tools.simulate_unitary(f"RZ Q2 0\n{line}"), compute_cqlib_unitary(line, 3), atol=1e-12
    )


async def test_rxy_takes_axis_before_angle(tools):
    np.testing.assert_allclose(
        await tools.simulate_unitary("RXY Q0 pi/2 0.3"),
        await tools.simulate_unitary("RY Q0 0.3"),
        atol=1e-12,
    )


async def test_reader_accepts_common_syntax_variants(tools):
    variant = (
        "# title\nh q07 // note\n\n rz Q7 PI / 2 /* a\nb */\nCZ Q7, Q1; u q1 1 + 2 -0.5 ( "
        "2 * 2 )\nm q7 q1"
    )
    canonical = f"H Q7\nRZ Q7 {math.pi / 2}\nCZ Q7 Q1\nU Q1 3 -0.5 4\nM Q7\nM Q1"
    assert await tools("serialize_circuit", variant) == await tools("serialize_circuit", canonical)
    assert (await tools("inspect_parameters", "RX Q0 2*e\nRY Q0 {theta}"))["parameter_names"] == [
        "e",
        "theta",
    ]


@pytest.mark.parametrize(
    "code, line",
    [
        (INVALID_INPUT, "HH Q0"),
        (INVALID_INPUT, "H Q1 Q2"),
        (INVALID_INPUT, "CZ Q1 Q1"),
        (INVALID_INPUT, "H 0"),
        (INVALID_INPUT, "RZ Q0"),
        (INVALID_INPUT, "RZ Q0 0.5 -0.2"),
        (INVALID_INPUT, "RZ Q0 0,5"),
        (INVALID_INPUT, "RZ Q0 nan"),
        (INVALID_INPUT, "RZ Q0 1e999"),
        (INVALID_INPUT, "RZ Q0 1/0"),
        (INVALID_INPUT, "I Q0 1.5"),
        (INVALID_INPUT, "M Q0 1"),
        (UNSUPPORTED_FORMAT, "PLS Q0 1 2"),
        (LIMIT_EXCEEDED, "RZ Q0 " + "(" * 20_000),
    ],
    ids=lambda value: value[:20],
)
async def test_invalid_line_error_reports_line_number(tools, code, line):
    message = await tools.call_expecting_error(code, "analyze_circuit", f"H Q0\n\n{line}\nM Q0")
    assert message.startswith("Line 3: ")


async def test_exports_are_native_and_equivalent_in_cqlib(tools, rng):
    single_gate_circuits = [
        [make_gate(spec.name, (2, 0, 1)[: spec.arity], *rng.uniform(-9, 9, len(spec.params)))]
        for spec in UNITARIES
    ]
    for gates in (
        *single_gate_circuits,
        *(draw_random_gates(rng, 3, 20, matrices=0.2) for _ in range(5)),
    ):
        text = (await tools("emit_qcis", gates))["text"]
        assert {line.split()[0] for line in text.splitlines()} <= NATIVE_OPCODES
        oracle.assert_same_up_to_phase(
            compute_cqlib_unitary(text, 3), oracle.compute_unitary(oracle.to_qiskit(gates, 3))
        )


async def test_writer_reduces_angles_and_keeps_full_fixed_point_precision(tools):
    text = (
        await tools(
            "emit_qcis", parse_gates("z 0; rz(7) 0; rz(2e-7) 0; rz(0.123456789012) 0; i 0; cx 0 1")
        )
    )["text"]
    assert float(text.splitlines().pop(1).split()[2]) == pytest.approx(7 - 2 * math.pi, abs=1e-14)
    assert text.splitlines()[:1] + text.splitlines()[2:] == [
        f"RZ Q0 {math.pi!r}",
        "RZ Q0 0.0000002",
        "RZ Q0 0.123456789012",
        "I Q0 60",
        "Y2M Q1",
        "CZ Q0 Q1",
        "Y2P Q1",
    ]


async def test_native_program_round_trips_with_delays(tools):
    text = "X2P Q3\nY2M Q1\nI Q1 250\nB Q1 Q3\nCZ Q3 Q1\nRZ Q1 -0.25\nM Q3\nM Q1"
    circuit_id = (await tools("optimize_circuit", text))["circuit_id"]
    assert (await tools("emit_qcis", circuit_id))["text"] == text


async def test_measurements_are_optional_and_in_bit_order(tools):
    async def emit_lines(circuit, **arguments):
        return (await tools("emit_qcis", circuit, **arguments))["text"].splitlines()

    program = QASM2 + "qreg q[3]; creg c[2]; measure q[0] -> c[1]; sx q[2]; measure q[2] -> c[0];"
    assert await emit_lines(program) == ["X2P Q2", "M Q2", "M Q0"]
    assert (
        await emit_lines(program, measure=False)
        == await emit_lines(parse_gates("sx 2"))
        == ["X2P Q2"]
    )
    assert await emit_lines(program, result_wires=[1]) == ["X2P Q2", "M Q1"]
    assert await emit_lines(parse_gates("sx 1"), measure=True) == ["X2P Q1", "M Q0", "M Q1"]
    assert await emit_lines(
        make_ir(2, measurements=[{"kind": "counts", "wires": [1]}]), measure=True
    ) == ["M Q1"]


@pytest.mark.parametrize(
    "circuit",
    [
        TELEPORT,
        QASM2 + "qreg q[1]; h q; reset q;",
        parse_gates("rx(a) 0"),
        parse_gates("bit_flip(0.1) 0"),
    ],
)
async def test_writer_rejects_unsupported_operations(tools, circuit):
    await tools.call_expecting_error(UNSUPPORTED_FORMAT, "emit_qcis", circuit)
