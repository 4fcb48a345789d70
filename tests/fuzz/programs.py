"""Random OpenQASM and QCIS programs, most of them valid."""

from ketlab.formats.qasm.evaluate import FUNCTIONS
from ketlab.formats.qasm.gate_calls import load_builtin_gates
from tests.support.circuits import UNITARIES

_LITERALS = ("0", "1", "2", "3", "0.5", "pi", "π", "1e-9", ".25", "2.", "1e3")
_EXTREMES = ("1e308", "1e-320", "1e154", "9" * 25, "0x10", "tau", "true")
_OPERATORS = "+ + - - * * / / ** % == < && |".split()  # noqa: SIM905
_NAMES = ("a", "b", "θ", "q", "c", "_x", "m0", "h", "pi2", "im", "Q1", "e", "sin", "U", "名")
_QCIS_GATES = [
    *((gate.name.upper(), gate.arity, len(gate.params)) for gate in UNITARIES),
    *((name, 1, 0) for name in ("X2P", "X2M", "Y2P", "Y2M", "M", "M", "M", "B")),
    *(("XY", 1, 1), ("XY2P", 1, 1), ("XY2M", 1, 1), ("RXY", 1, 2), ("RZX", 2, 1)),
    *(("FSIM", 2, 2), ("CCZ", 3, 0), ("M", 2, 0), ("B", 3, 0)),
]


def draw_expression(rng, names=(), depth=2):
    selector = rng.random()
    if depth == 0 or selector < 0.5:
        return rng.choice(_EXTREMES if selector < 0.02 else [*_LITERALS, *names, *names])
    left, right = (draw_expression(rng, names, depth - 1) for _ in range(2))
    if selector < 0.6:
        return f"-{left}"
    if selector < 0.65:
        return f"{rng.choice(list(FUNCTIONS))}({left})"
    return f"({left}{rng.choice(_OPERATORS if selector < 0.75 else '+-*')}{right})"


class _QasmGenerator:
    """Generates one OpenQASM program, tracking its declarations for use in later statements."""

    def __init__(self, rng):
        self.rng = rng
        self.is_qasm3 = rng.random() < 0.7
        self.gate_signatures = {
            name: (len(gate.params), len(gate.qubits))
            for name, gate in load_builtin_gates().items()
        }
        self.defined_gates, self.numeric_names, self.qubits, self.bits = [], [], [], []
        self.quantum_registers, self.classical_registers = [], []
        self.unused_names = rng.sample(_NAMES, len(_NAMES))

    def allocate_name(self):
        return self.unused_names.pop() if self.unused_names else f"n{self.rng.randrange(10**6)}"

    def declare_register(self, kind, registers, members):
        name, size = self.allocate_name(), self.rng.randint(1, 3)
        registers.append(name)
        if self.is_qasm3 and size == 1 and self.rng.random() < 0.5:
            members.append(name)
            return f"{kind} {name};"
        members += [f"{name}[{k}]" for k in range(size)]
        qasm2_keyword = {"qubit": "qreg", "bit": "creg"}[kind]
        return f"{kind}[{size}] {name};" if self.is_qasm3 else f"{qasm2_keyword} {name}[{size}];"

    def draw_operand(self):
        selectors = ("", "", "[0:0]", "[:]", "[-1]", "[{0}]", "[:-1:]") if self.is_qasm3 else ("",)
        return self.rng.choice(self.quantum_registers) + self.rng.choice(selectors)

    def draw_gate_call(self, qubits, numeric_names):
        rng = self.rng
        candidates = [
            name for name, (_, arity) in self.gate_signatures.items() if arity <= len(qubits)
        ]
        name = rng.choice(
            [*candidates, *(name for name in self.defined_gates * 20 if name in candidates)]
        )
        (angle_count, arity), prefix = self.gate_signatures[name], ""
        while self.is_qasm3 and rng.random() < 0.25:
            if arity < len(qubits) and rng.random() < 0.5:
                count = rng.randint(1, len(qubits) - arity)
                prefix += f"{rng.choice(('ctrl', 'negctrl'))}({count}) @ "
                arity += count
            else:
                prefix += rng.choice(
                    ("inv @ ", f"pow({draw_expression(rng, numeric_names, 1)}) @ ")
                )
        arguments = ", ".join(draw_expression(rng, numeric_names) for _ in range(angle_count))
        operands = ", ".join(rng.sample(qubits, arity))
        argument_list = f"({arguments})" if angle_count else ""
        return f"{prefix}{name}{argument_list} {operands};"

    def define_gate(self):
        rng, name = self.rng, self.allocate_name()
        angles, qubits = ["s", "t"][: rng.randint(0, 2)], ["x", "y", "z"][: rng.randint(1, 3)]
        body = " ".join(
            self.draw_gate_call(qubits, angles + self.numeric_names)
            for _ in range(rng.randrange(4))
        )
        self.gate_signatures[name] = len(angles), len(qubits)
        self.defined_gates.append(name)
        return f"gate {name}({', '.join(angles)}) {', '.join(qubits)} {{ {body} }}"

    def declare_number(self):
        rng, name = self.rng, self.allocate_name()
        kind = rng.choice(("float", "float[64]", "angle", "int", "uint[8]"))
        value = draw_expression(rng, self.numeric_names)
        self.numeric_names.append(name)
        return rng.choice((f"input {kind} {name};", f"const {kind} {name} = {value};"))

    def draw_condition(self, depth=2):
        rng, register = self.rng, self.rng.choice(self.classical_registers)
        if not self.is_qasm3:
            return f"{register} == {rng.randrange(5)}"
        if depth and rng.random() < 0.4:
            operator = rng.choice(("&&", "||", "^", "==", "!="))
            negation = rng.choice(("", "!"))
            left, right = self.draw_condition(depth - 1), self.draw_condition(0)
            return f"{negation}({left}) {operator} ({right})"
        relation = f"{rng.choice(('==', '!=', '<', '>=', '>'))} {rng.randint(-1, 5)}"
        selection = f"{register}[{{0, {rng.choice((0, -1))}}}]"
        return rng.choice(
            (rng.choice(self.bits), f"{register} {relation}", f"{selection} {relation}")
        )

    def draw_block(self, depth):
        if not self.is_qasm3:
            return self.draw_statement(0)
        return (
            "{ "
            + "\n".join(self.draw_statement(depth) for _ in range(self.rng.randrange(3)))
            + " }"
        )

    def draw_loop(self, depth):
        loop_range = self.rng.choice(("[0:1]", "[2:-1:0]", "{0, 2}", "[1:0]", "{0.5, pi}", "[0:9]"))
        self.numeric_names.append("k")
        body = self.draw_block(depth)
        self.numeric_names.pop()
        return f"for int k in {loop_range} {body}"

    def draw_statement(self, depth):
        rng, qubit, bit = self.rng, self.rng.choice(self.qubits), self.rng.choice(self.bits)
        match rng.randrange(32 if self.is_qasm3 else 22):
            case 0 | 1:
                return f"measure {qubit} -> {bit};"
            case 2:
                return (
                    f"{rng.choice(('reset', 'barrier', 'h', 'sx', 'rz(1)'))} {self.draw_operand()};"
                )
            case 3 if depth:
                else_branch = (
                    f" else {self.draw_block(0)}" if self.is_qasm3 and rng.random() < 0.4 else ""
                )
                return f"if ({self.draw_condition()}) {self.draw_block(depth - 1)}{else_branch}"
            case 22 if depth:
                return self.draw_loop(depth - 1)
            case 23:
                return rng.choice((f"{bit} = measure {qubit};", f"measure {self.draw_operand()};"))
            case 24:
                return f"delay[{rng.choice(('30ns', '1.5us', '0ns', '7dt', '1e30s'))}] {qubit};"
            case 25:
                pragma = rng.choice(("noise bit_flip(0.1)", "unitary([[0, -1im], [1im, 0]])"))
                return f"\n#pragma braket {pragma} {qubit}\n"
            case 26:
                alias = self.allocate_name()
                return f"box {{ let {alias} = {self.draw_operand()}; t {alias}; }}"
        return self.draw_gate_call(self.qubits, self.numeric_names)

    def generate_lines(self):
        rng = self.rng
        yield f"OPENQASM {'3.0' if self.is_qasm3 else '2.0'};"
        yield f'include "{"stdgates" if self.is_qasm3 else "qelib1"}.inc"; // gates'
        for _ in range(rng.randint(1, 2)):
            yield self.declare_register("qubit", self.quantum_registers, self.qubits)
            yield self.declare_register("bit", self.classical_registers, self.bits)
        yield from (self.declare_number() for _ in range(rng.randrange(3) * self.is_qasm3))
        yield from (self.define_gate() for _ in range(rng.randrange(3)))
        yield from (self.draw_statement(2) for _ in range(rng.randint(1, 7)))


def generate_qasm(rng):
    separator = rng.choice(("\n", "\n", " ", "\r\n"))
    return separator.join(_QasmGenerator(rng).generate_lines()).replace("// gates ", "")


def generate_qcis(rng):
    qubits = [f"Q{k}" for k in rng.sample(range(rng.choice((4, 4, 66))), 4)]
    symbols, lines = rng.choice(((), (), ("t", "θ"))), []
    for _ in range(rng.randint(1, 9)):
        name, arity, angle_count = rng.choice(_QCIS_GATES)
        words = [
            name,
            *rng.sample(qubits, arity),
            *(draw_expression(rng, symbols) for _ in range(angle_count)),
        ]
        duration = rng.choice(("0", "7", "60", "1e17"))
        if name == "I":
            words.append(duration)
        line = rng.choice((" ", " ", "\t", ", ")).join(words)
        lines.append(rng.choice((line, line, line, line.lower(), f"{line} # a", f"/* b */ {line}")))
    return rng.choice(("\n", "\n", "\r\n")).join(lines)
