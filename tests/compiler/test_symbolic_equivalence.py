"""Every term of every symbolic angle is exercised, or the verdict is undecided."""

import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Operator

from ketlab.circuit.gates import GATES
from ketlab.compiler import pipeline
from ketlab.compiler.equivalence.angle_sampling import PERIOD_IN_PI
from tests.support.chips import make_line_device
from tests.support.circuits import make_gate

# Its expansion exceeds the limit on polynomial terms.
LARGE_PRODUCT = "*".join(f"(a{index}+b{index})" for index in range(14))


async def check_equivalence(tools, circuit, other):
    reply = await tools("check_equivalence", circuit, other=other)
    assert (reply["verdict"] == "different") == ("witness" in reply)
    return reply


def build_operator(program, values):
    """Return Qiskit's operator for RX, RY, RZ and CZ lines, with Python evaluating the angles."""
    circuit = QuantumCircuit(2)
    for name, wire, argument in (text.split() for text in program.splitlines()):
        if name == "CZ":
            circuit.cz(0, 1)
        else:
            angle = eval(argument, {"pi": math.pi}, values)
            getattr(circuit, name.lower())(angle, int(wire[1:]))
    return Operator(circuit)


async def assert_different(tools, circuit, other):
    reply = await check_equivalence(tools, circuit, other)
    assert reply["verdict"] == "different", (circuit, other)
    operators = [build_operator(text, reply["witness"]["values"]) for text in (circuit, other)]
    assert not operators[0].equiv(operators[1], rtol=0, atol=1e-6), (circuit, other)


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("RZ Q0 99*t\nRX Q1 {}", "t*t*t", "2*t*t*t"),
        ("RZ Q0 2*pi*5e9*t\nRX Q1 {}", "g*t", "g*t/2"),
        ("RZ Q0 1e20*t\nRX Q1 {}", "t", "2*t"),
        ("RZ Q0 1e15*t\nRZ Q0 1e15*g\nRX Q1 {}", "g*t", "-g*t"),
        ("RZ Q0 1e200*t\nRX Q1 {}", "1e100*t*t*g", "3e100*t*t*g"),
        ("RZ Q0 {}", "1e-150*t", "2e-150*t"),
        ("RZ Q0 {}", "5e9*t+2*t", "5e9*t+3*t"),
        ("RZ Q0 {}", "5.00000001e9*t", "5e9*t"),
        ("RZ Q0 {}", "(1e9*t+1)*(1e-9*g+1)", "(1e9*t+1)*(2e-9*g+1)"),
        ("RZ Q0 {}", "1e6*t-1e6*t+1e-3*t", "1e6*t-1e6*t"),
        ("RZ Q0 {}", "4*pi*t", "8*pi*t"),
        ("RZ Q0 1e8*a\nRZ Q0 1e8*b\n{}", "RX Q1 a\nRY Q1 b", "RY Q1 b\nRX Q1 a"),
    ],
)
async def test_difference_in_any_term_has_witness(tools, template, first, second):
    await assert_different(tools, template.format(first), template.format(second))


@pytest.mark.parametrize(
    ("circuit", "other"),
    [
        ("RZ Q0 (a+b)*(a-b)", "RZ Q0 a*a\nRZ Q0 -b*b"),
        ("RZ Q0 1e20*t\nRZ Q0 t", "RZ Q0 t+1e20*t"),
        ("RZ Q0 1e7*t\nRZ Q0 t", "RZ Q0 10000001*t"),
        ("RZ Q0 0.1*t\nRZ Q0 0.2*t\nRX Q1 1e-18*t", "RZ Q0 0.3*t\nRX Q1 1e-18*t"),
        ("RZ Q0 3.1415926536*t", "RZ Q0 pi*t"),
        ("RZ Q0 0*t", "I Q0"),
        (f"RZ Q0 {LARGE_PRODUCT}\nRZ Q0 t", f"RZ Q0 t+{LARGE_PRODUCT}"),
    ],
)
async def test_equal_polynomials_are_equivalent(tools, circuit, other):
    assert (await check_equivalence(tools, circuit, other))["verdict"] == "equivalent"


@pytest.mark.parametrize(
    ("circuit", "other"),
    [
        ("RZ Q0 1e20*t+t", "RZ Q0 1e20*t+2*t"),
        ("RZ Q0 1e20+t", "RZ Q0 1e20+2*t"),
        ("RZ Q0 1e300*t*t\nRX Q1 1e-300*t", "RZ Q0 1e300*t*t\nRX Q1 2e-300*t"),
        (f"RZ Q0 {LARGE_PRODUCT}", f"RZ Q0 2*({LARGE_PRODUCT})"),
    ],
)
async def test_difference_without_witness_is_undecided(tools, circuit, other):
    reply = await check_equivalence(tools, circuit, other)
    assert reply["verdict"] == "undecided" and "no symbol values" in reply["reason"]


async def test_same_measurements_holds_for_every_term(tools):
    template = "RZ Q0 1e12*t\nRX Q1 {}\nRZ Q1 {}\nM Q0 Q1"
    circuit = template.format("t*t", "t")
    reply = await check_equivalence(tools, circuit, template.format("t*t", "1e12*t"))
    assert reply["same_measurements"] is True
    reply = await check_equivalence(tools, circuit, template.format("2*t*t", "1e12*t"))
    assert reply["verdict"] == "different" and not reply.get("same_measurements")


def draw_rotations(random, max_exponent):
    """Return (instruction, terms) pairs; a term is a coefficient and a monomial."""
    return [
        (
            f"R{random.choice('XYZ')} Q{random.randrange(2)}",
            [
                (
                    random.uniform(1, 10) * 10.0 ** random.randint(-max_exponent, max_exponent),
                    "*".join(random.choices("tgw", k=random.randint(1, 4))),
                )
                for _ in range(random.randint(1, 2))
            ],
        )
        for _ in range(5)
    ]


def format_program(rotations, *, split_terms=False):
    lines = []
    for instruction, terms in rotations:
        texts = [f"{coefficient!r}*{monomial}" for coefficient, monomial in terms]
        angles = texts if split_terms else ["+".join(texts)]
        lines += [*(f"{instruction} {angle}" for angle in angles), "CZ Q0 Q1"]
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(24))
async def test_random_polynomial_angles_are_compared_at_random_scales(tools, seed):
    random = Random(seed)
    max_exponent = (0, 2, 10, 40)[seed % 4]
    rotations = draw_rotations(random, max_exponent)
    circuit = format_program(rotations)
    rewritten = format_program(rotations, split_terms=True)
    assert (await check_equivalence(tools, circuit, rewritten))["verdict"] == "equivalent"
    for _, terms in rotations:
        for index, (coefficient, monomial) in enumerate(terms):
            terms[index] = coefficient * random.choice((-1, 0.5, 1.01, 2)), monomial
            changed = format_program(rotations)
            terms[index] = coefficient, monomial
            if max_exponent <= 2:
                await assert_different(tools, circuit, changed)
            else:
                reply = await check_equivalence(tools, circuit, changed)
                assert reply["verdict"] != "equivalent", (circuit, changed)


@pytest.mark.parametrize("seed", range(8))
async def test_compiled_polynomial_angles_are_verified(tools, seed):
    circuit = format_program(draw_rotations(Random(seed), (2, 20)[seed % 2]), split_terms=True)
    reply = await tools("compile_for_device", circuit, effort="low", device=make_line_device(2))
    assert reply["verification"]["verdict"] == "equivalent"


@pytest.mark.parametrize(
    "circuit", ["RZ Q0 99*t\nRX Q1 t*t*t", "RZ Q0 2*pi*5e9*t\nRX Q1 g*t", "RZ Q0 1e8*t\nRX Q1 t"]
)
async def test_verification_rejects_miscompiled_angle(tools, monkeypatch, circuit):
    def verify_with_doubled_angles(expected, compiled, routed, context):
        ops = [
            op._replace(params=(2 * op.params[0],))
            if op.is_symbolic and op.wires == (routed.final_layout[1],)
            else op
            for op in compiled.ops
        ]
        return original_verify(expected, replace(compiled, ops=tuple(ops)), routed, context)

    original_verify = pipeline._verify_compiled_circuit
    monkeypatch.setattr(pipeline, "_verify_compiled_circuit", verify_with_doubled_angles)
    message = await tools.call_expecting_error(
        "INTERNAL_ERROR", "compile_for_device", circuit, device=make_line_device(2)
    )
    assert "failed the equivalence check" in message


@pytest.mark.parametrize(
    "name", [name for name, gate in GATES.items() if gate.params and not gate.kraus]
)
async def test_every_gate_is_periodic_in_reduction_period(tools, name):
    wires = range(GATES[name].arity)
    angles = np.array([0.3, 0.7, 1.1, 1.9])[: len(GATES[name].params)]
    for shift in np.eye(len(angles)) * PERIOD_IN_PI * math.pi:
        circuit, other = ([make_gate(name, wires, *values)] for values in (angles, angles + shift))
        assert (await check_equivalence(tools, circuit, other))["verdict"] == "equivalent"


async def test_wide_symbolic_circuit_is_verified_by_cancellation(tools):
    program = "\n".join(
        f"RZ Q{wire} 2*pi*5.1e9*t\nRZ Q{wire} 0.3*t+0.1\nRZ Q{wire} 1.7e9*t\n"
        f"RX Q{wire} g{layer}*t\nCZ Q{wire} Q{wire + 1}"
        for layer in range(6)
        for wire in range(39)
    )
    reply = await tools("compile_for_device", program, effort="low", device=make_line_device(40))
    assert reply["verification"]["verdict"] == "equivalent"
    assert reply["verification"]["method"] == "cancellation"
