"""Build the QCIS of a cloud job. QCIS input keeps its instructions; other formats are converted."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from ketlab.circuit.angles import Angle, Symbolic
from ketlab.circuit.model import MEASURE, RESET, Circuit, Op
from ketlab.circuit.static import reject_dynamic_circuit
from ketlab.errors import (
    InvalidInputError,
    KetlabError,
    error_context,
    format_value,
)
from ketlab.formats.export import (
    get_measured_wires,
    has_measure_ops,
    reject_symbols,
    with_measurements,
)
from ketlab.formats.measurement_requests import reject_postselection, warn_basis_change
from ketlab.formats.qasm.evaluate import ExpressionEvaluator
from ketlab.formats.qasm.lexer import NUMBER_LITERAL
from ketlab.formats.qcis.reader import (
    QcisLine,
    build_circuit,
    build_line_ops,
    read_arguments,
    split_lines,
)
from ketlab.formats.qcis.writer import format_fixed_point, write_native_ops, write_qcis
from ketlab.runtime.context import ExecutionContext

NATIVE_MNEMONICS = ("X2P", "X2M", "Y2P", "Y2M", "XY2P", "XY2M", "RZ", "CZ", "I", "B", "M")
# Tianyan itself expands these into native instructions.
PLATFORM_EXPANDED_MNEMONICS = ("X", "Y", "Z", "H", "S", "SD", "T", "TD", "RX", "RY", "RXY")
_PLATFORM_MNEMONICS = (*NATIVE_MNEMONICS, *PLATFORM_EXPANDED_MNEMONICS)


@dataclass(frozen=True)
class JobText:
    """A job's QCIS. Line numbers refer to the converted text if `is_converted`, else the input."""

    lines: tuple[QcisLine, ...]
    is_converted: bool

    @classmethod
    def join_parts(cls, parts: Sequence["JobText"], context: ExecutionContext) -> "JobText":
        """Concatenate `parts`, within max_cloud_chars."""
        text = "\n".join(part.text for part in parts if part.lines)
        context.check_limit("max_cloud_chars", len(text), "Characters of QCIS in a job")
        lines = tuple(chain.from_iterable(part.lines for part in parts))
        job = cls(lines, any(part.is_converted for part in parts))
        # Fill the cached property, so that a preparation shared by many jobs is formatted once.
        vars(job)["text"] = text
        return job

    @cached_property
    def text(self) -> str:
        """The text to submit."""
        return "\n".join(map(str, self.lines))

    @property
    def measured_qubits(self) -> list[int]:
        """The qubits of the M lines, in order."""
        return [qubit for line in self.lines if line.mnemonic == "M" for qubit in line.qubits]

    @property
    def qubits(self) -> set[int]:
        """The qubits that any line uses."""
        return {qubit for line in self.lines for qubit in line.qubits}

    def describe_line(self, line: QcisLine) -> str:
        """Return the number and text of `line`, for the start of an error message."""
        quoted_line = format_value(str(line))
        if not line.line_number:
            return f"The added line {quoted_line}"
        origin = " of the converted QCIS" if self.is_converted else ""
        return f"Line {line.line_number}{origin} ({quoted_line})"


def _format_argument(line: QcisLine, source_text: str, value: Angle) -> str:
    """Return `value` as a decimal literal. If `source_text` is one, it is kept unchanged."""
    if isinstance(value, Symbolic):
        raise InvalidInputError(
            f"{format_value(source_text)} contains a symbol. Bind it with bind_parameters_tool."
        )
    if line.mnemonic == "I":
        return str(int(value))
    is_decimal = NUMBER_LITERAL.fullmatch(source_text) and "e" not in source_text.lower()
    return source_text if is_decimal else format_fixed_point(value)


def _is_opaque_line(line: QcisLine) -> bool:
    """Return True if only Tianyan can validate `line`."""
    # The signature of Tianyan's FSIM is not known, so any other angle count is passed through.
    return not line.is_known or (line.mnemonic == "FSIM" and len(line.arguments) != 2)


def _normalize_opaque_line(line: QcisLine) -> QcisLine:
    """Return `line` with its qubit and coupler names in upper case."""
    if not str(line).isprintable():
        raise InvalidInputError("The instruction contains a control character. Remove it.")
    arguments = tuple(token.upper() if token[1:].isdigit() else token for token in line.arguments)
    return line._replace(arguments=arguments)


class _QcisSource:
    """A caller's QCIS, parsed once for both the text to submit and the equivalent circuit."""

    def __init__(self, text: str, context: ExecutionContext) -> None:
        self._text = text
        self._context = context
        self._parsed_lines: list[tuple[QcisLine, list[Angle]]] = []
        self._has_opaque_lines = False

    def normalize_lines(self, *, lower: bool) -> Iterator[QcisLine]:
        """Yield the lines with their formulas evaluated.

        With `lower`, opaque lines are errors, and gates that Tianyan lacks are decomposed.
        """
        evaluator = ExpressionEvaluator(version=2, context=self._context)
        for line in split_lines(self._text, self._context):
            with error_context(f"Line {line.line_number}"):
                if _is_opaque_line(line) and not lower:
                    self._has_opaque_lines = True
                    yield _normalize_opaque_line(line)
                    continue
                arguments = read_arguments(line, evaluator)
                angles = [value for _, value in arguments]
                self._parsed_lines.append((line, angles))
                literals = tuple(_format_argument(line, *argument) for argument in arguments)
                if not lower or line.mnemonic in _PLATFORM_MNEMONICS:
                    yield line._replace(arguments=literals)
                else:
                    parts = build_native_job(build_line_ops(line, angles), self._context).lines
                    yield from (part._replace(line_number=line.line_number) for part in parts)

    def to_circuit(self) -> Circuit | None:
        """Return the circuit of the lines read so far; None if any is opaque or exceeds a limit."""
        with suppress(KetlabError):
            if not self._has_opaque_lines:
                return build_circuit(self._parsed_lines, self._context)
        return None


def _collect_within_limit(
    lines: Iterator[QcisLine], context: ExecutionContext
) -> tuple[QcisLine, ...]:
    collected_lines = []
    char_count = -1  # the last line has no newline
    for line in lines:
        collected_lines.append(line)
        char_count += len(str(line)) + 1
        context.check_limit("max_cloud_chars", char_count, "Characters of QCIS so far")
    return tuple(collected_lines)


def _is_zero_delay(line: QcisLine) -> bool:
    return line.mnemonic == "I" and line.arguments in ((), ("0",))


def _build_converted_job(text: str, context: ExecutionContext) -> JobText:
    return JobText(_collect_within_limit(split_lines(text, context), context), is_converted=True)


def build_native_job(ops: Sequence[Op], context: ExecutionContext) -> JobText:
    """Return `ops` as a job in native instructions."""
    return _build_converted_job(write_native_ops(ops, context), context)


def _convert_circuit(circuit: Circuit, context: ExecutionContext) -> JobText:
    measured = with_measurements(circuit, None) if circuit.measurements else circuit
    warn_basis_change(circuit, measured, context)
    wires = get_measured_wires(measured)
    if None in wires:
        pairs = zip(measured.bit_labels, wires, strict=True)
        measured_labels = [label for label, wire in pairs if wire is not None]
        context.add_warning(
            "Unmeasured bits are omitted from a cloud result, which will contain only "
            f"{format_value(measured_labels)}."
        )
    return _build_converted_job(write_qcis(measured, context), context)


def _validate_experiment_job(job: JobText) -> None:
    measured_qubits: set[int] = set()
    for line in job.lines:
        if _is_zero_delay(line):
            raise InvalidInputError(
                f"{job.describe_line(line)}: Tianyan needs a duration, as in: I Q0 60"
            )
        if line.mnemonic != "B" and (reused_qubits := measured_qubits.intersection(line.qubits)):
            raise InvalidInputError(
                f"{job.describe_line(line)}: Q{min(reused_qubits)} is already measured, and "
                "Tianyan allows no instruction after that. Measure each qubit once, last."
            )
        if line.mnemonic == "M":
            measured_qubits.update(line.qubits)
    if not measured_qubits:
        raise InvalidInputError(
            "The circuit measures nothing, so it would return nothing. Add `M Q0` lines or measure "
            "statements; emit_qcis_tool with measure true adds them for every wire."
        )


def build_experiment_job(
    source: str | Circuit, context: ExecutionContext
) -> tuple[JobText, Circuit | None]:
    """Return the job that runs `source`, and its circuit if it has one.

    The job is validated against the rules that every backend shares.
    """
    circuit: Circuit | None
    if isinstance(source, Circuit):
        job = _convert_circuit(source, context)
        circuit = source
    else:
        qcis = _QcisSource(source, context)
        lines = _collect_within_limit(qcis.normalize_lines(lower=False), context)
        job = JobText(lines, is_converted=False)
        circuit = qcis.to_circuit()
    _validate_experiment_job(job)
    return job, circuit


def extract_state_preparation(circuit: Circuit, context: ExecutionContext) -> Circuit:
    """Return the static `circuit` without its initial resets and final measurements."""
    reject_symbols(circuit, "QCIS")
    reject_postselection(circuit)
    reject_dynamic_circuit(circuit, "A state preparation must be static.")
    if has_measure_ops(circuit) or circuit.measurements or circuit.observables:
        context.add_warning("The circuit's own measurements and observables were ignored.")
    ops = (op for op in circuit.ops if op.name not in (MEASURE, RESET))
    return Circuit(circuit.n_wires, tuple(ops))


def build_preparation_job(
    source: str | Circuit, context: ExecutionContext
) -> tuple[JobText, Circuit | None]:
    """Return the job that prepares the state of `source`, and its circuit if it has one.

    The job uses the qubits that `source` names, and has no measurements.
    """
    if isinstance(source, Circuit):
        return build_native_job(extract_state_preparation(source, context).ops, context), source
    qcis = _QcisSource(source, context)
    lines = (line for line in qcis.normalize_lines(lower=True) if not _is_zero_delay(line))
    job = JobText(_collect_within_limit(lines, context), is_converted=False)
    for line in job.lines:
        if line.mnemonic == "M":
            raise InvalidInputError(
                f"{job.describe_line(line)}: a preparation cannot measure. Remove the line; the "
                "observable determines the measurements."
            )
    return job, qcis.to_circuit()
