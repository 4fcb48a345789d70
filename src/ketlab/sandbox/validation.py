"""Validation of sandbox submissions. Messages use Tianyan's wording where it is known."""

import math
import re
from collections.abc import Sequence

from ketlab.circuit.device import Device
from ketlab.errors import KetlabError
from ketlab.formats.qasm.evaluate import ExpressionEvaluator
from ketlab.formats.qcis.job import NATIVE_MNEMONICS, PLATFORM_EXPANDED_MNEMONICS
from ketlab.formats.qcis.reader import QcisLine, read_arguments, split_lines
from ketlab.runtime.context import ExecutionContext
from ketlab.sandbox.backends import CHIP_CODE, SIMULATOR_QUBIT_COUNT, STABILIZER_CODE
from ketlab.sandbox.switches import Switches

# A blank line, or an upper-case mnemonic followed by qubits and decimal literals.
_STRICT_LINE_PATTERN = re.compile(r"\s*+(?:[A-Z0-9]++(?: ++Q[0-9]++)++(?: ++[-+]?[0-9.]++)*+)?\s*+")


class SandboxApiError(Exception):
    """An error in Tianyan's response envelope. The Chinese message defaults to the English one."""

    def __init__(
        self, english_message: str, chinese_message: str | None = None, code: int = 1
    ) -> None:
        self.english_message = english_message
        self.chinese_message = chinese_message or english_message
        self.code = code


def _is_clifford(mnemonic: str, parameters: Sequence[float]) -> bool:
    if mnemonic == "I":  # its parameter is a duration, not an angle
        return True
    # sin(2θ) = 0 exactly when θ is a multiple of π/2.
    return mnemonic not in ("T", "TD") and not any(
        abs(math.sin(2 * angle)) > 1e-9 for angle in parameters
    )


def _check_line(
    line: QcisLine,
    backend_code: str,
    chip: Device,
    switches: Switches,
    evaluator: ExpressionEvaluator,
) -> None:
    location = f"(row:{line.line_number})"
    supported_mnemonics = [*NATIVE_MNEMONICS, *PLATFORM_EXPANDED_MNEMONICS]
    if switches.simulators_take_cx and backend_code != CHIP_CODE:
        supported_mnemonics += ["CX", "SWAP", "CCX"]
    if line.mnemonic not in supported_mnemonics:
        raise SandboxApiError(f"{line.mnemonic[:20]} is not a supported instruction{location}")
    try:
        parameters = [value for _, value in read_arguments(line, evaluator)]
    except KetlabError:
        raise SandboxApiError(f"{line.mnemonic} gate has wrong operands{location}") from None
    numeric_parameters = [value for value in parameters if isinstance(value, float)]
    if len(numeric_parameters) < len(parameters):
        raise SandboxApiError(f"Parameters must be numbers{location}")
    if line.mnemonic == "I" and not any(numeric_parameters):
        raise SandboxApiError(f"I gate needs a positive integer duration{location}")
    if backend_code == STABILIZER_CODE and not _is_clifford(line.mnemonic, numeric_parameters):
        raise SandboxApiError(f"The stabilizer simulator supports only Clifford gates{location}")
    if backend_code == CHIP_CODE:
        for qubit in line.qubits:
            if qubit not in chip.gate_errors:
                raise SandboxApiError(f"Q{qubit} is not available{location}")
        if line.mnemonic == "CZ" and line.qubits[1] not in chip.get_neighbours(line.qubits[0]):
            raise SandboxApiError(f"The machine cannot execute the current circuit{location}")


def check_circuit(
    qcis: str, backend_code: str, chip: Device, switches: Switches, context: ExecutionContext
) -> list[int]:
    """Validate `qcis` for the backend, and return its measured qubits in measurement order."""
    if switches.strict_syntax:
        for line_number, line_text in enumerate(qcis.split("\n"), 1):
            if not _STRICT_LINE_PATTERN.fullmatch(line_text):
                raise SandboxApiError(f"The instruction cannot be parsed(row:{line_number})")
    evaluator = ExpressionEvaluator(version=2, context=context)
    measured_qubits: dict[int, None] = {}  # an ordered set
    used_qubits: set[int] = set()
    for line in split_lines(qcis, context):
        _check_line(line, backend_code, chip, switches, evaluator)
        if line.mnemonic != "B" and measured_qubits.keys() & line.qubits:
            raise SandboxApiError(f"A qubit cannot be used after M (row:{line.line_number})")
        used_qubits.update(line.qubits)
        if line.mnemonic == "M":
            measured_qubits |= dict.fromkeys(line.qubits)
    if not measured_qubits:
        raise SandboxApiError("The circuit has no M instruction")
    if backend_code != CHIP_CODE and len(used_qubits) > SIMULATOR_QUBIT_COUNT:
        raise SandboxApiError(
            f"The simulator supports at most {SIMULATOR_QUBIT_COUNT} qubits, got {len(used_qubits)}"
        )
    return list(measured_qubits)


def check_batch(
    circuits: Sequence[str],
    backend_code: str,
    chip: Device,
    switches: Switches,
    context: ExecutionContext,
) -> None:
    """Raise SandboxApiError if a circuit is invalid, or the switches reject the submission."""
    measurement_orders = {
        tuple(check_circuit(qcis, backend_code, chip, switches, context)) for qcis in circuits
    }
    # On hardware, all circuits of a batch must measure the same qubits in the same order.
    if backend_code == CHIP_CODE and len(measurement_orders) > 1:
        raise SandboxApiError("Illegal parameters", "参数非法")
    match switches.refuse_submissions:
        case "no_machine_time":
            raise SandboxApiError("剩余机时不足")
        case "too_wide":
            raise SandboxApiError("机时包最大比特数不支持本任务")
        case "calibrating":
            raise SandboxApiError("量子计算机校准中")
    if backend_code == CHIP_CODE and switches.chip_status:
        raise SandboxApiError("量子计算机维护中")  # "under maintenance"
