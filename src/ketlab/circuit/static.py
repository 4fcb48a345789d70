"""Select the instructions that a simulator runs, and reject dynamic or channel circuits."""

from collections.abc import Sequence

from ketlab.circuit.gates import is_unitary
from ketlab.circuit.model import BARRIER, MEASURE, RESET, Circuit, Op
from ketlab.errors import InvalidInputError, UnsupportedError, format_value

_NON_UNITARY_OPCODES = (MEASURE, RESET)


def get_runnable_ops(circuit: Circuit) -> list[Op]:
    """Return the instructions without barriers, final measurements and initial resets."""
    if circuit.first_dynamic_index is None:
        ops = [op for op in circuit.ops if op.name not in (BARRIER, MEASURE, RESET)]
    else:
        skipped = circuit.final_measurement_indices | circuit.initial_reset_indices
        ops = [op for k, op in enumerate(circuit.ops) if op.name != BARRIER and k not in skipped]
    for op in ops:
        if op.extras is not None and not (
            op.kraus or is_unitary(op) or op.name in _NON_UNITARY_OPCODES
        ):
            raise InvalidInputError(
                f"{format_value(op.name)} on wire {op.wires[0]} cannot run without a matrix."
            )
    return ops


def reject_dynamic_circuit(circuit: Circuit, reason: str) -> None:
    """Raise UnsupportedError if `circuit` is dynamic. `reason` is a sentence of its message."""
    if (index := circuit.first_dynamic_index) is None:
        return
    op = circuit.ops[index]
    feature = {MEASURE: "a mid-circuit measurement", RESET: "a reset"}.get(op.name, "conditional")
    raise UnsupportedError(
        f"Instruction {index} ({format_value(op.name)} on wire {op.wires[0]}) is {feature}, which "
        f"makes the circuit dynamic. {reason} Move measurements to the end, and replace each "
        "condition with a controlled gate."
    )


def get_static_ops(circuit: Circuit) -> list[Op]:
    """Return the gates and channels, or raise UnsupportedError if `circuit` is dynamic."""
    reject_dynamic_circuit(
        circuit, "simulate_circuit_tool runs such circuits, but here they must be static."
    )
    return get_runnable_ops(circuit)


def reject_noise_channels(ops: Sequence[Op], purpose: str, advice: str) -> None:
    """Raise InvalidInputError for a noise channel. `purpose` and `advice` go in its message."""
    if channel := next((op for op in ops if op.kraus), None):
        raise InvalidInputError(
            f"{purpose} cannot take the noise channel {format_value(channel.name)}. {advice}"
        )
