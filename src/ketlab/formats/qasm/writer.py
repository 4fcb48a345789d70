"""Write OpenQASM that strict parsers accept."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, pairwise, product
from typing import NamedTuple

from ketlab.circuit.angles import Angle, format_infix
from ketlab.circuit.conditions import ALWAYS, Clause, get_condition_bits
from ketlab.circuit.delays import get_duration
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op, Register
from ketlab.errors import UnsupportedError
from ketlab.formats.export import decompose_for_export, join_within_limit, reject_symbols
from ketlab.formats.qasm.evaluate import CONSTANTS, FUNCTIONS
from ketlab.runtime.context import ExecutionContext

_UNCHANGED_NAMES = "x y z h s sdg t tdg rx ry rz cx cy cz crz ccx"
_COMMON_NAMES = {name: name for name in (*_UNCHANGED_NAMES.split(), RESET, BARRIER)} | {"i": "id"}
# Version 2 uses only the original qelib1.inc. Any gate that is missing here is decomposed.
_GATE_NAMES_BY_VERSION = {
    2: _COMMON_NAMES | {"phase": "u1", "u1": "u1", "u2": "u2", "u3": "u3", "cphase": "cu1"},
    3: _COMMON_NAMES
    | {name: name for name in ("sx", "swap", "cswap", "crx", "cry")}
    | {"phase": "p", "u1": "p", "u3": "U", "cphase": "cp", "sxdg": "pow(-1) @ sx"},
}
# Keywords of the language, and gates that the standard includes declare.
_RESERVED_NAMES = """
q OPENQASM include qreg creg gate opaque measure reset barrier if else for in while switch case
default break continue end return def defcal defcalgrammar cal extern box let const input output
readonly mutable qubit bit complex array void duration stretch delay durationof ctrl negctrl inv
pragma im real imag sizeof popcount rotl rotr nop gphase U CX p u u0 u1 u2 u3 phase sx sxdg swap
cswap ch cp cphase crx cry cu cu1 cu3 csx rxx rzz rccx rc3x c3x c3sqrtx c4x
"""
_MAX_UNTESTED_BITS = 6  # version 2 needs one `if` for each value of a register's untested bits
_MAX_NESTED_IFS = 48  # leaves part of the reader's nesting limit for angles
_MAX_INTEGER_BITS = 14_000  # Python converts no longer integer to or from decimal


class QasmProgram(NamedTuple):
    """OpenQASM text, and the identifiers that replace invalid or reserved names."""

    text: str
    renamed: dict[str, str]  # by the original name of the symbol or register


class _IdentifierAllocator:
    """Maps each name to a valid, unused identifier, so that a name cannot inject code."""

    def __init__(self, version: int) -> None:
        self.renamed: dict[str, str] = {}
        self._valid_start = re.compile("[a-z]" if version == 2 else r"[^\W\d]")
        self._invalid_character = re.compile(
            r"[^A-Za-z0-9_]" if version == 2 else r"[^A-Za-z0-9_α-ωΑ-ΡΣ-Ω]"
        )
        self._used = {*_RESERVED_NAMES.split(), *CONSTANTS, *FUNCTIONS, *_COMMON_NAMES.values()}

    def allocate_identifier(self, name: str) -> str:
        stem = self._invalid_character.sub("_", name)
        if not self._valid_start.match(stem):
            stem = "v" + stem
        identifier = stem
        suffix = len(self.renamed)
        while identifier in self._used:
            identifier = f"{stem}_{suffix}"
            suffix += 1
        self._used.add(identifier)
        if identifier != name:
            self.renamed[name] = identifier
        return identifier


def _split_registers_for_version_2(circuit: Circuit) -> list[Register]:
    """Split registers at the ends of each condition's bits: version 2 tests whole registers."""
    register_bounds = [0, *accumulate(register.size or 1 for register in circuit.registers)]
    tested_bit_sets = map(get_condition_bits, {op.condition for op in circuit.ops})
    spans = {(min(bits), max(bits) + 1) for bits in tested_bit_sets if bits}
    candidate_bounds = {*register_bounds, *chain.from_iterable(spans)}
    interior_bits = {bit for start, stop in spans for bit in range(start + 1, stop)}
    bounds = sorted(candidate_bounds - interior_bits)
    if bounds == register_bounds:
        return [Register(name, size or 1) for name, size in circuit.registers]
    return [
        Register(f"c{index}", stop - start) for index, (start, stop) in enumerate(pairwise(bounds))
    ]


class _QasmWriter:
    """Formats the declarations and statements of one circuit."""

    def __init__(self, circuit: Circuit, version: int) -> None:
        self.version = version
        self.gate_names = _GATE_NAMES_BY_VERSION[version]
        self.identifiers = _IdentifierAllocator(version)
        allocate_identifier = self.identifiers.allocate_identifier
        registers = circuit.registers if version == 3 else _split_registers_for_version_2(circuit)
        self.registers = [Register(allocate_identifier(name), size) for name, size in registers]
        self.symbols = {name: allocate_identifier(name) for name in circuit.symbols if version == 3}
        self.bit_labels = [label for register in self.registers for label in register.labels]
        self.qubit_labels = [f"q[{wire}]" for wire in range(circuit.n_wires)]
        # For each bit, its register and the indices of all of that register's bits.
        self.register_by_bit: list[tuple[Register, range]] = []
        for register in self.registers:
            first_bit = len(self.register_by_bit)
            bits = range(first_bit, first_bit + (register.size or 1))
            self.register_by_bit += [(register, bits)] * len(bits)

    def format_header(self) -> Iterator[str]:
        if self.version == 2:
            yield f'OPENQASM 2.0;\ninclude "qelib1.inc";\nqreg q[{len(self.qubit_labels)}];'
            yield from (f"creg {name}[{size}];" for name, size in self.registers)
            return
        yield 'OPENQASM 3.0;\ninclude "stdgates.inc";'
        yield from (f"input float[64] {name};" for name in self.symbols.values())
        yield f"qubit[{len(self.qubit_labels)}] q;"
        for name, size in self.registers:
            yield f"bit {name};" if size is None else f"bit[{size}] {name};"

    def _format_number(self, value: float) -> str:
        digits = repr(float(value))
        # A real literal in version 2 requires a decimal point.
        return digits.replace("e", ".0e") if self.version == 2 and "." not in digits else digits

    def _format_angle(self, angle: Angle) -> str:
        if isinstance(angle, float):
            return self._format_number(angle)
        return format_infix(angle, self._format_number, self.symbols.__getitem__)

    def _format_statement(self, op: Op) -> str:
        qubits = ", ".join([self.qubit_labels[wire] for wire in op.wires])
        if op.bit is not None:
            bit_label = self.bit_labels[op.bit]
            if self.version == 2:
                return f"measure {qubits} -> {bit_label};"
            return f"{bit_label} = measure {qubits};"
        if self.version == 3 and op.extras and (duration := get_duration(op)):
            return f"delay[{duration}] {qubits};"
        angles = f"({', '.join(map(self._format_angle, op.params))})" if op.params else ""
        return f"{self.gate_names[op.name]}{angles} {qubits};"

    def _format_nested_ifs(self, clause: Clause, statement: str) -> str:
        """Nest one `if` per bit, as Qiskit reads no &&. Past _MAX_NESTED_IFS, bits share one."""
        literals = [f"{'' if state else '!'}{self.bit_labels[bit]}" for bit, state in clause]
        group_size = math.ceil(len(literals) / _MAX_NESTED_IFS)
        headers = [
            f"if ({' && '.join(literals[start : start + group_size])}) {{ "
            for start in range(0, len(literals), group_size)
        ]
        return "".join(headers) + statement + " }" * len(headers)

    def _format_conditional(self, clause: Clause, statement: str) -> Iterator[str]:
        register, bits = self.register_by_bit[clause[0][0]]
        state_by_bit = dict(clause)
        untested_offsets = [bit - bits.start for bit in bits if bit not in state_by_bit]
        value = sum(state << (bit - bits.start) for bit, state in clause if bit in bits)
        is_whole_register = not untested_offsets and len(clause) <= len(bits) and register.size
        if self.version == 3 and not is_whole_register:
            yield self._format_nested_ifs(clause, statement)
        elif value.bit_length() > _MAX_INTEGER_BITS:
            raise UnsupportedError(
                f"A condition's value is too long to write: over {_MAX_INTEGER_BITS:,} bits."
            )
        elif self.version == 3:
            yield f"if ({register.name} == {value}) {{ {statement} }}"
        elif len(untested_offsets) > _MAX_UNTESTED_BITS:
            raise UnsupportedError(
                "OpenQASM 2 can test only whole registers. Export version 3 instead."
            )
        else:
            for untested_values in product(*((0, 1 << offset) for offset in untested_offsets)):
                yield f"if ({register.name} == {value + sum(untested_values)}) {statement}"

    def format_body(self, ops: Iterable[Op]) -> Iterator[str]:
        for op in ops:
            statement = self._format_statement(op)
            if op.condition == ALWAYS or op.name == BARRIER:
                yield statement
                continue
            lines = [
                line
                for clause in op.condition
                for line in self._format_conditional(clause, statement)
            ]
            if len(lines) > 1 and op.bit is not None:
                tested_bits = get_condition_bits(op.condition)
                tested_registers = {self.register_by_bit[bit][0] for bit in tested_bits}
                if op.bit in tested_bits or (
                    self.version == 2 and self.register_by_bit[op.bit][0] in tested_registers
                ):
                    raise UnsupportedError(
                        "A measurement writes to bits that its own condition tests."
                    )
            yield from lines


def write_qasm(
    circuit: Circuit, version: int, context: ExecutionContext, *, whole_register: bool
) -> QasmProgram:
    """Return `circuit` in OpenQASM `version` 2 or 3.

    Set `whole_register` if the circuit ends by measuring each wire k into bit k.
    """
    format_name = f"OpenQASM {version}"
    if version == 2:
        reject_symbols(circuit, format_name)
        if any(get_duration(op) for op in circuit.ops if op.extras):
            context.add_warning(
                "OpenQASM 2 has no delays, so each became `id`. Version 3 keeps the durations."
            )
    writer = _QasmWriter(circuit, version)
    ops = circuit.ops
    footer = []
    if whole_register and version == 3:
        ops = ops[: -circuit.n_wires]
        footer = [f"{writer.registers[0].name} = measure q;"]
    supported_ops = decompose_for_export(
        ops, format_name, lambda op: op.name in writer.gate_names or op.name == MEASURE, context
    )
    lines = chain(writer.format_header(), writer.format_body(supported_ops), footer)
    return QasmProgram(join_within_limit(lines, format_name, context), writer.identifiers.renamed)
