"""Convert ops to FlagQuantum's IR, and translate its exceptions to KetlabError."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ketlab.circuit.angles import Angle, Expression, Symbol, require_numeric
from ketlab.circuit.gates import GATES
from ketlab.circuit.model import Op
from ketlab.errors import InvalidInputError, KetlabError, LimitExceededError, SdkUnavailableError

_OUT_OF_MEMORY_MESSAGE = "The simulation ran out of memory. Use fewer wires."


def _classify_sdk_error(message: str) -> KetlabError:
    """Classify by `message`: torch and FlagQuantum use the same few classes for every failure."""
    is_gpu_error = re.search("CUDA|CUBLAS|cusolver", message)
    if re.search("out of memory|allocate memory|ALLOC_FAILED", message):
        if is_gpu_error:
            return LimitExceededError("The GPU ran out of memory. Use fewer wires.")
        return LimitExceededError(_OUT_OF_MEMORY_MESSAGE)
    if is_gpu_error:
        return SdkUnavailableError(
            f"The GPU failed: {message[:200].splitlines()[0]}. Omit options.device."
        )
    if "slicing" in message:
        return LimitExceededError(
            "The tensor network cannot be contracted within the memory limit. Use fewer gates, or "
            "mode 'auto'."
        )
    return InvalidInputError(f"FlagQuantum rejected the request: {message[:400]}")


@contextmanager
def translate_sdk_errors() -> Iterator[None]:
    """Re-raise the exceptions of FlagQuantum and torch as KetlabError subclasses."""
    try:
        yield
    except ImportError as error:
        raise SdkUnavailableError(
            f"FlagQuantum could not be loaded ({error.name} is missing or broken). Reinstall "
            "Ketlab."
        ) from None
    except MemoryError:
        raise LimitExceededError(_OUT_OF_MEMORY_MESSAGE) from None
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise _classify_sdk_error(str(error)) from None


def _convert_angle(angle: Angle, *, normalize: bool) -> Any:
    from flagquantum.core.parameters import Parameter, ParameterExpression

    if isinstance(angle, Symbol):
        return Parameter(angle.name)
    if isinstance(angle, Expression):
        operands = tuple(_convert_angle(operand, normalize=False) for operand in angle.args)
        return ParameterExpression(angle.operator, operands)
    radians = require_numeric(angle)
    # FlagQuantum rounds angles to the state's precision, so reduce large ones modulo 4π first.
    if normalize and abs(radians) > math.tau:
        return 2 * math.atan2(math.sin(radians / 2), math.cos(radians / 2))
    return radians


def to_flagquantum_ir(ops: Sequence[Op], n_wires: int, precision: str) -> Any:
    """Return a FlagQuantum CircuitIR of the gates and channels in `ops`."""
    import torch
    from flagquantum.core.ir import CircuitIR, Instruction

    dtype = getattr(torch, precision)

    def convert_op(op: Op) -> Any:
        if op.kraus is not None:
            operators = tuple(torch.tensor(operator, dtype=dtype) for operator in op.kraus)
            name = op.name if op.name in GATES and len(op.wires) == 1 else "channel"
            return Instruction(name, op.wires, matrix=operators, metadata={"is_channel": True})
        if op.matrix is not None:
            return Instruction("any", op.wires, matrix=torch.tensor(op.matrix, dtype=dtype))
        angles = (_convert_angle(angle, normalize=True) for angle in op.params)
        return Instruction(op.name, op.wires, dict(zip(GATES[op.name].params, angles, strict=True)))

    instructions = tuple(map(convert_op, ops))
    return CircuitIR(n_wires, instructions, dtype=precision, shape=(1, 1 << n_wires))
