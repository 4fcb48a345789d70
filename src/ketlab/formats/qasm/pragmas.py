"""Read Braket's pragmas. The `unitary` and `noise` pragmas are operations."""

import re
from collections.abc import Callable

from ketlab import validation
from ketlab.circuit import gates
from ketlab.circuit.conditions import StepCharger
from ketlab.circuit.model import Op
from ketlab.errors import InvalidInputError, UnsupportedError, format_value
from ketlab.formats.ir import tagged_values
from ketlab.formats.ir.instructions import create_channel_op
from ketlab.runtime.context import ExecutionContext

_NOISE_PRAGMA = re.compile(r"braket\s+noise\s+(\w+)\s*\(([^()]*)\)(.*)")
_UNITARY_PRAGMA = re.compile(r"braket\s+unitary\s*\(\s*\[([^()]*)\]\s*\)(.*)")
_MATRIX_ROW = re.compile(r"\[([^\[\]]*)\]")


def _parse_tagged_complex(text: str) -> dict[str, list[float]]:
    """Convert a literal such as `0.5 - 0.5im` to the ir's `$complex` form."""
    try:
        value = complex(text.replace(" ", "").replace("im", "j"))
    except ValueError:
        raise InvalidInputError(
            f"{format_value(text.strip())} is not a number such as 0.5 - 0.5im."
        ) from None
    return {"$complex": [value.real, value.imag]}


def read_pragma(
    text: str,
    parse_wires: Callable[[str], list[int]],
    charge_steps: StepCharger,
    context: ExecutionContext,
) -> list[Op]:
    """Return the ops of the pragma `text`, and warn if it is ignored.

    `parse_wires` converts the text of an operand list to wires.
    """
    if match := _UNITARY_PRAGMA.fullmatch(text):
        matrix_text, operands = match.groups()
        wires = validation.require_wire_list(parse_wires(operands), "The unitary")
        charge_steps(3 * (matrix_text.count(",") + matrix_text.count("[")))
        rows = [
            list(map(_parse_tagged_complex, row.split(",")))
            for row in _MATRIX_ROW.findall(matrix_text)
        ]
        (matrix,) = tagged_values.read_operators(
            rows, "The unitary", len(wires), charge_steps, is_channel=False
        )
        return [Op("any", wires, matrix=matrix)]
    if match := _NOISE_PRAGMA.fullmatch(text):
        channel_name, strength_text, operands = match.groups()
        gate = gates.GATES.get(channel_name)
        if gate and gate.kraus:
            charge_steps(16)
            strength, imaginary = _parse_tagged_complex(strength_text)["$complex"]
            # -1 is out of range, so a complex strength gets the same error.
            channel_op = create_channel_op(gate, (), -1 if imaginary else strength)
            return [channel_op._replace(wires=(wire,)) for wire in parse_wires(operands)]
    keywords = text.split()[:2]
    if keywords in (["braket", "noise"], ["braket", "unitary"]):
        channel_names = ", ".join(name for name, gate in gates.GATES.items() if gate.kraus)
        raise UnsupportedError(
            f"The pragma {format_value(text)} is not supported. Valid channels: {channel_names}."
        )
    if keywords == ["braket", "result"]:
        context.add_warning(
            "Braket result pragmas were ignored. Request those results in `outputs`."
        )
    else:
        context.add_warning("Pragmas that define no gate were ignored.")
    return []
