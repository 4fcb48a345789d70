"""The gate table, which readers, writers, the engine and the compiler all use."""

import cmath
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from ketlab.circuit.angles import Angle
from ketlab.circuit.model import Op
from ketlab.errors import InvalidInputError, format_count, format_value, suggest_names

Matrix2x2: TypeAlias = tuple[complex, complex, complex, complex]
"""A 2 x 2 matrix, row by row."""

PI = math.pi
_SQRT_HALF = math.sqrt(0.5)
_PULSE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Gate:
    """One row of the gate table: a gate or a noise channel."""

    name: str
    arity: int
    description: str
    params: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    # One-wire gates have a matrix; the rest are defined by `decompose`.
    build_matrix: Callable[..., Matrix2x2] | None = None
    # Takes the wires, then the angles. Exact, global phase included; ends in cx and one-wire gates.
    decompose: Callable[..., list[Op]] | None = None
    kraus: Callable[[float], list[Matrix2x2]] | None = None
    # The name of its inverse. A rotation, which has a period, is inverted by negating its angle.
    inverse: str | None = None
    period: float | None = None
    # For each wire, the Pauli that the gate commutes with there, or "." for none.
    axes: str = "..."
    # The wires that can be permuted without changing the gate.
    symmetric_wires: slice | None = None
    # The same gate under one more control.
    controlled_gate: str | None = None


def create_op(name: str, *wires: int, angle: Angle | None = None) -> Op:
    """Create an instruction with at most one angle."""
    return Op(name, wires, () if angle is None else (angle,))


def _define_constant(a: complex, b: complex, c: complex, d: complex) -> Callable[[], Matrix2x2]:
    return lambda: (a, b, c, d)


def _build_u3(theta: float, phi: float, lbd: float) -> Matrix2x2:
    cosine, sine = math.cos(theta / 2), math.sin(theta / 2)
    after, before = cmath.rect(1, phi), cmath.rect(1, lbd)
    return cosine, -before * sine, after * sine, after * before * cosine


def _build_rx(theta: float) -> Matrix2x2:
    diagonal = math.cos(theta / 2)
    off_diagonal = -1j * math.sin(theta / 2)
    return diagonal, off_diagonal, off_diagonal, diagonal


def _build_ry(theta: float) -> Matrix2x2:
    cosine, sine = math.cos(theta / 2), math.sin(theta / 2)
    return cosine, -sine, sine, cosine


def _build_rz(theta: float) -> Matrix2x2:
    phase = cmath.rect(1, theta / 2)
    return phase.conjugate(), 0, 0, phase


def _build_phase(theta: float) -> Matrix2x2:
    return 1, 0, 0, cmath.rect(1, theta)


def _conjugate_last_wire(before: str, gate: Op, after: str) -> list[Op]:
    """Return `gate` between the one-wire gates `before` and `after` on its last wire."""
    return [Op(before, gate.wires[-1:]), gate, Op(after, gate.wires[-1:])]


def _conjugate_by_cx(control: int, target: int, gate: Op) -> list[Op]:
    cx = Op("cx", (control, target))
    return [cx, gate, cx]


def _decompose_u3(wire: int, theta: Angle, phi: Angle, lbd: Angle) -> list[Op]:
    return [
        create_op("phase", wire, angle=lbd),
        create_op("ry", wire, angle=theta),
        create_op("phase", wire, angle=phi),
    ]


def _decompose_controlled_rotation(name: str, control: int, target: int, theta: Angle) -> list[Op]:
    return [
        create_op(name, target, angle=theta * 0.5),
        *_conjugate_by_cx(control, target, create_op(name, target, angle=theta * -0.5)),
    ]


def _decompose_cphase(control: int, target: int, theta: Angle) -> list[Op]:
    return [
        create_op("phase", control, angle=theta * 0.5),
        create_op("crz", control, target, angle=theta),
    ]


def _decompose_rxx(a: int, b: int, theta: Angle) -> list[Op]:
    basis_change = [create_op("h", a), create_op("h", b)]
    return [*basis_change, create_op("rzz", a, b, angle=theta), *basis_change]


def _decompose_ryy(a: int, b: int, theta: Angle) -> list[Op]:
    to_z_basis = [create_op("rx", wire, angle=PI / 2) for wire in (a, b)]
    from_z_basis = [create_op("rx", wire, angle=-PI / 2) for wire in (a, b)]
    return [*to_z_basis, create_op("rzz", a, b, angle=theta), *from_z_basis]


def _decompose_ccx(a: int, b: int, target: int) -> list[Op]:
    return [
        create_op("h", target),
        create_op("cx", b, target),
        create_op("tdg", target),
        create_op("cx", a, target),
        create_op("t", target),
        create_op("cx", b, target),
        create_op("tdg", target),
        create_op("cx", a, target),
        create_op("t", b),
        create_op("t", target),
        create_op("h", target),
        create_op("cx", a, b),
        create_op("t", a),
        create_op("tdg", b),
        create_op("cx", a, b),
    ]


def _build_pauli_kraus(letters: str, probability: float) -> list[Matrix2x2]:
    weights = [1 - probability] + [probability / len(letters)] * len(letters)
    return [
        scale_2x2(get_gate_matrix(name), math.sqrt(weight))
        for name, weight in zip("i" + letters, weights, strict=True)
    ]


def _build_damping_kraus(gamma: float) -> list[Matrix2x2]:
    return [(1, 0, 0, math.sqrt(1 - gamma)), (0, math.sqrt(gamma), 0, 0)]


_THETA = ("theta",)
_PROBABILITY = ("probability",)
_ALL_WIRES = slice(None)
_T_PHASE = complex(_SQRT_HALF, _SQRT_HALF)

# fmt: off
_TABLE = (
    Gate("i", 1, "identity", aliases=("id",), inverse="i",
         build_matrix=_define_constant(1, 0, 0, 1)),
    Gate("x", 1, "Pauli X", inverse="x", axes="x", controlled_gate="cx",
         build_matrix=_define_constant(0, 1, 1, 0)),
    Gate("y", 1, "Pauli Y", inverse="y", axes="y", controlled_gate="cy",
         build_matrix=_define_constant(0, -1j, 1j, 0)),
    Gate("z", 1, "Pauli Z", inverse="z", axes="z", controlled_gate="cz",
         build_matrix=_define_constant(1, 0, 0, -1)),
    Gate("h", 1, "Hadamard", aliases=("hadamard",), inverse="h",
         build_matrix=_define_constant(_SQRT_HALF, _SQRT_HALF, _SQRT_HALF, -_SQRT_HALF)),
    Gate("s", 1, "diag(1, i)", inverse="sdg", axes="z",
         build_matrix=_define_constant(1, 0, 0, 1j)),
    Gate("sdg", 1, "diag(1, -i)", aliases=("sd",), inverse="s", axes="z",
         build_matrix=_define_constant(1, 0, 0, -1j)),
    Gate("t", 1, "diag(1, exp(iπ/4))", inverse="tdg", axes="z",
         build_matrix=_define_constant(1, 0, 0, _T_PHASE)),
    Gate("tdg", 1, "diag(1, exp(-iπ/4))", aliases=("td",), inverse="t", axes="z",
         build_matrix=_define_constant(1, 0, 0, _T_PHASE.conjugate())),
    Gate("sx", 1, "square root of X", inverse="sxdg", axes="x",
         build_matrix=_define_constant(.5 + .5j, .5 - .5j, .5 - .5j, .5 + .5j),
         decompose=lambda a: _conjugate_last_wire("h", Op("s", (a,)), "h")),
    Gate("sxdg", 1, "inverse of sx", inverse="sx", axes="x",
         build_matrix=_define_constant(.5 - .5j, .5 + .5j, .5 + .5j, .5 - .5j),
         decompose=lambda a: _conjugate_last_wire("h", Op("sdg", (a,)), "h")),
    Gate("rx", 1, "exp(-iθX/2)", _THETA, period=2 * PI, axes="x", controlled_gate="crx",
         build_matrix=_build_rx,
         decompose=lambda a, theta: _conjugate_last_wire("s", Op("ry", (a,), (theta,)), "sdg")),
    Gate("ry", 1, "exp(-iθY/2)", _THETA, period=2 * PI, axes="y", controlled_gate="cry",
         build_matrix=_build_ry),
    Gate("rz", 1, "exp(-iθZ/2)", _THETA, period=2 * PI, axes="z", controlled_gate="crz",
         build_matrix=_build_rz),
    Gate("phase", 1, "diag(1, exp(iθ))", _THETA, aliases=("p",), period=2 * PI, axes="z",
         controlled_gate="cphase", build_matrix=_build_phase),
    Gate("u1", 1, "the same matrix as phase", _THETA, period=2 * PI, axes="z",
         controlled_gate="cphase", build_matrix=_build_phase,
         decompose=lambda a, theta: [Op("phase", (a,), (theta,))]),
    Gate("u2", 1, "u3(π/2, φ, λ)", ("phi", "lbd"), build_matrix=partial(_build_u3, PI / 2),
         decompose=lambda a, phi, lbd: [Op("u3", (a,), (PI / 2, phi, lbd))]),
    Gate("u3", 1, "phase(φ) · ry(θ) · phase(λ)", ("theta", "phi", "lbd"), aliases=("u",),
         build_matrix=_build_u3, decompose=_decompose_u3),
    Gate("cx", 2, "X on the second wire if the first is 1", aliases=("cnot",), inverse="cx",
         axes="zx", controlled_gate="ccx"),
    Gate("cy", 2, "controlled Y", inverse="cy", axes="zy",
         decompose=lambda a, b: _conjugate_last_wire("sdg", Op("cx", (a, b)), "s")),
    Gate("cz", 2, "controlled Z", inverse="cz", axes="zz", symmetric_wires=_ALL_WIRES,
         decompose=lambda a, b: _conjugate_last_wire("h", Op("cx", (a, b)), "h")),
    Gate("swap", 2, "exchange two wires", inverse="swap", symmetric_wires=_ALL_WIRES,
         controlled_gate="cswap", decompose=lambda a, b: _conjugate_by_cx(a, b, Op("cx", (b, a)))),
    Gate("crx", 2, "controlled rx", _THETA, period=4 * PI, axes="zx",
         decompose=lambda a, b, theta: _conjugate_last_wire("h", Op("crz", (a, b), (theta,)), "h")),
    Gate("cry", 2, "controlled ry", _THETA, period=4 * PI, axes="zy",
         decompose=partial(_decompose_controlled_rotation, "ry")),
    Gate("crz", 2, "controlled rz", _THETA, period=4 * PI, axes="zz",
         decompose=partial(_decompose_controlled_rotation, "rz")),
    Gate("cphase", 2, "diag(1, 1, 1, exp(iθ))", _THETA, period=2 * PI, axes="zz",
         symmetric_wires=_ALL_WIRES, decompose=_decompose_cphase),
    Gate("rxx", 2, "exp(-iθ X⊗X/2)", _THETA, period=2 * PI, axes="xx", symmetric_wires=_ALL_WIRES,
         decompose=_decompose_rxx),
    Gate("ryy", 2, "exp(-iθ Y⊗Y/2)", _THETA, period=2 * PI, axes="yy", symmetric_wires=_ALL_WIRES,
         decompose=_decompose_ryy),
    Gate("rzz", 2, "exp(-iθ Z⊗Z/2)", _THETA, period=2 * PI, axes="zz", symmetric_wires=_ALL_WIRES,
         decompose=lambda a, b, theta: _conjugate_by_cx(a, b, Op("rz", (b,), (theta,)))),
    Gate("ccx", 3, "X on the third wire if the first two are 1", aliases=("ccnot", "toffoli"),
         inverse="ccx", axes="zzx", symmetric_wires=slice(0, 2), decompose=_decompose_ccx),
    Gate("cswap", 3, "exchange the last two wires if the first is 1", aliases=("fredkin",),
         inverse="cswap", axes="z..", symmetric_wires=slice(1, 3),
         decompose=lambda control, a, b: _conjugate_by_cx(b, a, Op("ccx", (control, a, b)))),
    Gate("bit_flip", 1, "X with this probability", _PROBABILITY,
         kraus=partial(_build_pauli_kraus, "x")),
    Gate("phase_flip", 1, "Z with this probability", _PROBABILITY,
         kraus=partial(_build_pauli_kraus, "z")),
    Gate("depolarizing", 1, "X, Y or Z, each with a third of this probability", _PROBABILITY,
         kraus=partial(_build_pauli_kraus, "xyz")),
    Gate("amplitude_damping", 1, "decay from 1 to 0 with probability gamma", ("gamma",),
         kraus=_build_damping_kraus),
)
# fmt: on

GATES = {gate.name: gate for gate in _TABLE}
GATES_BY_ALIAS = {name: gate for gate in _TABLE for name in (gate.name, *gate.aliases)}
# Each controlled gate, and the gate that its first wire controls.
BASE_GATE_NAMES = {
    gate.controlled_gate: gate.name for gate in reversed(_TABLE) if gate.controlled_gate
}


def find_gate(name: str) -> Gate:
    """Return the gate with this name or alias, or raise InvalidInputError."""
    if name not in GATES_BY_ALIAS:
        raise InvalidInputError(
            f"{format_value(name)} is not a gate.{suggest_names(name, GATES_BY_ALIAS)} "
            "describe_gate_set_tool lists them all."
        )
    return GATES_BY_ALIAS[name]


def check_arity(name: str, arity: int, wire_count: int) -> None:
    """Raise InvalidInputError unless the gate `name` was given `arity` wires."""
    if wire_count != arity:
        raise InvalidInputError(
            f"{name} acts on {format_count(arity, 'wire')} but got {wire_count}."
        )


def get_gate_matrix(name: str, *angles: float) -> Matrix2x2:
    """Return the matrix of a one-wire gate."""
    build = GATES[name].build_matrix
    assert build is not None
    return build(*angles)


def scale_2x2(matrix: Matrix2x2, factor: complex) -> Matrix2x2:
    """Return `factor · matrix`."""
    a, b, c, d = matrix
    return a * factor, b * factor, c * factor, d * factor


def multiply_2x2(later: Matrix2x2, earlier: Matrix2x2) -> Matrix2x2:
    """Return `later · earlier`."""
    a, b, c, d = later
    e, f, g, h = earlier
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def compute_euler_angles(matrix: Matrix2x2) -> tuple[float, float, float, float]:
    """Return (α, after, θ, before), with θ in [0, π].

    matrix = exp(iα) · rz(after) · ry(θ) · rz(before).
    """
    a, b, c, d = matrix
    alpha = cmath.phase(a * d - b * c) / 2
    phase_correction = cmath.rect(1, -alpha)
    total, difference = cmath.phase(d * phase_correction), cmath.phase(c * phase_correction)
    return alpha, total + difference, 2 * math.atan2(abs(c), abs(d)), total - difference


def convert_to_u3(matrix: Matrix2x2, wire: int) -> tuple[Op, float]:
    """Return a u3 gate and the global phase α in radians, where `matrix` = exp(iα) · u3."""
    alpha, phi, theta, lam = compute_euler_angles(matrix)
    return Op("u3", (wire,), (theta, phi, lam)), alpha - (phi + lam) / 2


def count_pulses(matrix: Matrix2x2) -> int:
    """Return the number of π/2 pulses that a chip executes for a one-wire gate.

    A Z rotation is virtual and takes none. X and Y take two, as the chip has no π pulse.
    """
    off_diagonal = abs(matrix[1])
    if off_diagonal < _PULSE_TOLERANCE:
        return 0
    return 1 if abs(off_diagonal - _SQRT_HALF) < _PULSE_TOLERANCE else 2


def is_unitary(op: Op) -> bool:
    """Return True for a unitary gate of the table or a gate with an explicit matrix."""
    return op.kraus is None and (op.name in GATES or op.matrix is not None)
