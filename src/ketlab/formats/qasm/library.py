"""Gates that programs use without defining them, beyond those of the gate table.

They cover Qiskit's extended qelib1.inc, stdgates.inc and Braket, with each one's global phase.
"""

from ketlab.circuit.gates import GATES_BY_ALIAS, Gate

KNOWN_INCLUDES = ("qelib1.inc", "stdgates.inc")

_EXTRA_ALIASES = {
    "U": "u3",
    "CX": "cx",
    "cp": "cphase",
    "cu1": "cphase",
    "si": "sdg",
    "ti": "tdg",
    "v": "sx",
    "vi": "sxdg",
    "phaseshift": "phase",
    "cphaseshift": "cphase",
    "xx": "rxx",
    "yy": "ryy",
    "zz": "rzz",
}
TABLE_GATES: dict[str, Gate] = {
    **{name: gate for name, gate in GATES_BY_ALIAS.items() if not gate.kraus},
    **{name: GATES_BY_ALIAS[table_name] for name, table_name in _EXTRA_ALIASES.items()},
}

BUILTIN_GATE_SOURCE = """
gate u0(t) a { id a; }
gate r(t, axis) a { U(t, axis - pi/2, pi/2 - axis) a; }
gate prx(t, axis) a { r(t, axis) a; }
gate gpi(axis) a { x a; rz(2*axis) a; }
gate gpi2(axis) a { r(pi/2, axis) a; }
gate ch a, b { ry(pi/4) b; cx a, b; ry(-pi/4) b; }
gate cs a, b { cp(pi/2) a, b; }
gate csdg a, b { cp(-pi/2) a, b; }
gate csx a, b { h b; cs a, b; h b; }
gate cv a, b { csx a, b; }
gate cu3(t, phi, lambda) a, b { cp(lambda) a, b; cry(t) a, b; cp(phi) a, b; }
gate cu(t, phi, lambda, g) a, b { p(g) a; cu3(t, phi, lambda) a, b; }
gate cphaseshift10(t) a, b { p(t) a; cp(-t) a, b; }
gate cphaseshift01(t) a, b { cphaseshift10(t) b, a; }
gate cphaseshift00(t) a, b { x b; cphaseshift01(t) a, b; x b; }
gate dcx a, b { cx a, b; cx b, a; }
gate rzx(t) a, b { h b; rzz(t) a, b; h b; }
gate xy(t) a, b { rxx(-t/2) a, b; ryy(-t/2) a, b; }
gate iswap a, b { xy(pi) a, b; }
gate pswap(t) a, b { cx a, b; p(t) b; cx b, a; cx a, b; }
gate ecr a, b { rzx(pi/2) a, b; x a; }
gate xx_plus_yy(t, beta) a, b { rz(beta) a; xy(-t) a, b; rz(-beta) a; }
gate xx_minus_yy(t, beta) a, b { rz(-beta) b; rxx(t/2) a, b; ryy(-t/2) a, b; rz(beta) b; }
gate ms(f, g, t) a, b { rz(-f) a; rz(-g) b; rxx(t) a, b; rz(f) a; rz(g) b; }
gate ccz a, b, c { h c; ccx a, b, c; h c; }
gate rccx a, b, c { cz a, c; ccx a, b, c; cs a, b; }
gate rc3x a, b, c, d { ctrl(2) @ rz(-pi) a, b, d; ctrl(3) @ rx(-pi) a, b, c, d; }
gate c3x a, b, c, d { ctrl(3) @ x a, b, c, d; }
gate c3sqrtx a, b, c, d { h d; ctrl(3) @ p(pi/2) a, b, c, d; h d; }
gate c4x a, b, c, d, e { ctrl(4) @ x a, b, c, d, e; }
"""
