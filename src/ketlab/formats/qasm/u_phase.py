"""Infer the global phase of `U` from a program's own definitions of the standard gates.

Qiskit, and the first drafts of OpenQASM 3, define U(θ, φ, λ) as u3. The specification multiplies
it by exp(iθ/2), and its stdgates.inc compensates with `gphase`. A control makes the difference
observable.
"""

import cmath
from collections.abc import Mapping
from functools import cache

from ketlab.circuit.angles import require_numeric
from ketlab.circuit.conditions import ignore_steps
from ketlab.circuit.gates import GATES
from ketlab.circuit.model import Op
from ketlab.circuit.rewrite import GLOBAL_PHASE
from ketlab.errors import InvalidInputError, UnsupportedError
from ketlab.formats.qasm.evaluate import CONSTANTS, Scope
from ketlab.formats.qasm.gate_calls import (
    GateDefinition,
    GateExpander,
    define_gate,
    load_builtin_gates,
)
from ketlab.formats.qasm.lexer import TokenStream
from ketlab.formats.qasm.statements import CallStatement, GateDeclaration, parse_statement

# The gates of stdgates.inc that need a U with θ ≠ 0. The conventions agree on the others.
_STANDARD_GATES = frozenset("x y h sx rx ry cx CX cy ch crx cry cu u2 u3 swap ccx cswap".split())  # noqa: SIM905
_PROBE_ANGLES = (0.7, 1.9, -0.4, 1.1)
_MAX_PROBE_OPS = 64
_MATRIX_TOLERANCE = 1e-6


@cache
def get_specification_u() -> GateDefinition:
    """Return `U` as the OpenQASM 3 specification defines it."""
    text = "gate U(theta, phi, lambda) a { u3(theta, phi, lambda) a; gphase(theta / 2); }"
    (declaration,) = parse_statement(TokenStream(text, version=3, charge_steps=ignore_steps))
    assert isinstance(declaration, GateDeclaration)
    return define_gate(declaration, load_builtin_gates(), CONSTANTS)


def _is_standard_gate(gate: GateDefinition, expander: GateExpander) -> bool:
    """Return True if `gate` equals the built-in gate of its name, global phase included."""
    from ketlab.circuit import matrices

    builtin_gate = load_builtin_gates()[gate.name]
    if len(gate.params) != len(builtin_gate.params) or len(gate.qubits) != len(builtin_gate.qubits):
        return False
    angles = _PROBE_ANGLES[: len(gate.params)]
    wires = tuple(range(len(gate.qubits)))
    try:
        gate_ops = expander.expand_gate(gate, angles, wires)
    except (InvalidInputError, UnsupportedError):  # reported if the program calls the gate
        return False
    if len(gate_ops) > _MAX_PROBE_OPS or any(op.is_symbolic for op in gate_ops):
        return False

    def compute_matrix(ops: list[Op]) -> matrices.Matrix:
        phase = sum(require_numeric(op.params[0]) for op in ops if op.name == GLOBAL_PHASE)
        table_ops = [op for op in ops if op.name in GATES]
        return matrices.compute_unitary(table_ops, wires) * cmath.rect(1, phase)

    actual = compute_matrix(gate_ops)
    expected = compute_matrix(expander.expand_gate(builtin_gate, angles, wires))
    # stdgates.inc gives u2 and u3 the determinant 1, and Qiskit does not.
    phases = (0.0, -sum(angles[-2:]) / 2) if gate.name in ("u2", "u3") else (0.0,)
    return any(
        abs(actual - expected * cmath.rect(1, phase)).max() < _MATRIX_TOLERANCE for phase in phases
    )


def infer_u(
    declaration: GateDeclaration,
    known_gates: Mapping[str, GateDefinition],
    scope: Scope,
    expander: GateExpander,
) -> GateDefinition | None:
    """Return the `U` under which `declaration` is the standard gate of its name, if only one is."""
    calls_u = any(
        isinstance(call, CallStatement) and call.name == "U" for call in declaration.body or ()
    )
    if declaration.name not in _STANDARD_GATES or not calls_u:
        return None
    matches = []
    for candidate in (load_builtin_gates()["U"], get_specification_u()):
        gate = define_gate(declaration, {**known_gates, "U": candidate}, scope)
        if gate.op_count <= _MAX_PROBE_OPS and _is_standard_gate(gate, expander):
            matches.append(candidate)
    return matches[0] if len(matches) == 1 else None
