"""Read and encode the values inside ir and qir: angles, coefficients and matrices.

A tagged value is a JSON object whose only key is one of `_TAGS`. In every function, `label` is the
name of the value in error messages.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ketlab import validation
from ketlab.circuit import angles
from ketlab.circuit.angles import Angle, Expression, Symbol
from ketlab.circuit.conditions import StepCharger
from ketlab.errors import InvalidInputError, LimitExceededError, format_value

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ketlab.circuit.matrices import Matrix

_TAGS = ("$parameter", "$expression", "$complex", "$tensor")
_MAX_JSON_DEPTH = 100
_MAX_ARRAY_DEPTH = 8
_UNITARITY_TOLERANCE = 1e-4  # accepts 0.7071 for 1/√2
_DTYPE_ALIASES = {
    "half": "float16", "float": "float32", "double": "float64", "cfloat": "complex64",
    "cdouble": "complex128", "short": "int16", "int": "int32", "long": "int64",
}  # fmt: skip
_DTYPES = (*_DTYPE_ALIASES, *_DTYPE_ALIASES.values(), "int8", "uint8")


def _split_tag(value: object, label: str) -> tuple[str, Any] | None:
    """Return (tag, payload), or None if `value` is not tagged."""
    if isinstance(value, dict):
        for tag in _TAGS:
            if tag in value:
                validation.reject_unknown_keys(value, label, (tag,))
                return tag, value[tag]
    return None


def _read_complex(parts: object, label: str) -> complex:
    if not isinstance(parts, list) or len(parts) != 2:
        raise InvalidInputError(
            f"$complex in {label} must be [real, imaginary], got {format_value(parts)}."
        )
    return complex(
        validation.require_number(parts[0], label), validation.require_number(parts[1], label)
    )


def _read_nested_numbers(value: object, label: str, depth: int = 0) -> Any:
    """Return nested lists of numbers, with the tagged values decoded."""
    if isinstance(value, list) and depth < _MAX_ARRAY_DEPTH:
        return [_read_nested_numbers(item, label, depth + 1) for item in value]
    match _split_tag(value, label):
        case ("$complex", parts):
            return _read_complex(parts, label)
        case ("$tensor", tensor) if depth < 2:
            return _read_tensor(tensor, label).tolist()
    return float(validation.require_number(value, f"Each entry of {label}"))


def _read_array(value: object, label: str, depth: int = 0) -> Matrix:
    import numpy as np

    try:
        return np.array(_read_nested_numbers(value, label, depth), np.complex128)
    except ValueError:
        raise InvalidInputError(f"The rows of {label} differ in length.") from None


def _read_tensor(tensor: object, label: str) -> NDArray[Any]:
    import numpy as np

    label = f"$tensor in {label}"
    fields = validation.require_object(tensor, label)
    validation.reject_unknown_keys(fields, label, ("dtype", "shape", "data"))
    dtype_name = validation.require_choice(fields.get("dtype"), f"The dtype of {label}", _DTYPES)
    dtype = np.dtype(_DTYPE_ALIASES.get(dtype_name, dtype_name))
    shape = validation.require_list(fields.get("shape"), f"The shape of {label}")
    data = _read_array(fields.get("data"), label, depth=2)  # at this depth, tensors cannot nest
    with np.errstate(all="ignore"):
        cast_data = (data if dtype.kind == "c" else data.real).astype(dtype)
        is_representable = (abs(cast_data - data) <= 1e-7 + 1e-3 * abs(data)).all()
    if not is_representable:
        raise InvalidInputError(f"The data of {label} does not fit its dtype, {dtype_name}.")
    try:
        return cast_data.reshape(
            [validation.require_integer(size, f"Each size of {label}", -1) for size in shape]
        )
    except (ValueError, OverflowError):
        raise InvalidInputError(
            f"{label} has {data.size} numbers, but shape {format_value(shape)}."
        ) from None


def _read_expression(payload: object, label: str, depth: int) -> Expression:
    fields = validation.require_object(payload, f"The $expression in {label}")
    validation.reject_unknown_keys(fields, "$expression", ("op", "args"))
    operator = validation.require_choice(
        fields.get("op"), f"The op of the $expression in {label}", angles.OPERATORS
    )
    args = validation.require_list(fields.get("args"), f"The args of the $expression in {label}")
    expected_count = 1 if operator == "neg" else 2
    if len(args) != expected_count:
        raise InvalidInputError(
            f"{operator} in {label} takes {expected_count} args, got {len(args)}."
        )
    if depth == angles.MAX_DEPTH:
        raise InvalidInputError(f"{label} nests expressions over {depth} deep. Simplify it.")
    return Expression(operator, tuple(_read_angle_node(arg, label, depth + 1) for arg in args))


def _read_angle_node(value: object, label: str, depth: int) -> Angle:
    match _split_tag(value, label):
        case ("$parameter", name):
            return Symbol(validation.require_string(name, f"The $parameter in {label}"))
        case ("$expression", payload):
            return _read_expression(payload, label, depth)
        case ("$tensor", tensor) if (data := _read_tensor(tensor, label)).size == 1:
            return validation.require_number(data.item(), label)
    if isinstance(value, str | dict):
        raise InvalidInputError(
            f"{label} must be a real number, got {format_value(value)}. Write radians as a "
            'number, and a symbol as {"$parameter": "name"}.'
        )
    return validation.require_number(value, label)


def read_angle(value: object, label: str) -> Angle:
    """Return `value` as an angle. An expression with no symbol is evaluated."""
    if type(value) is float:
        return validation.require_number(value, label)
    angle = angles.require_valid_angle(_read_angle_node(value, label, 0))
    if isinstance(angle, Expression) and next(angles.iterate_symbols(angle), None) is None:
        return angles.evaluate_angle(angle, {})
    return angle


def read_coefficient(value: object, label: str) -> Angle | complex:
    """Return `value` as a real, complex or symbolic coefficient."""
    match _split_tag(value, label):
        case ("$complex", parts):
            return _read_complex(parts, label)
    return read_angle(value, label)


def read_operators(
    value: object, label: str, n_wires: int, charge_steps: StepCharger, *, is_channel: bool
) -> tuple[Matrix, ...]:
    """Return one unitary on `n_wires` wires, or the Kraus operators if `is_channel`."""
    import numpy as np

    from ketlab.circuit.matrices import MAX_MATRIX_WIRES, project_to_unitary

    if n_wires > MAX_MATRIX_WIRES:
        raise LimitExceededError(
            f"A matrix may act on at most {MAX_MATRIX_WIRES} wires, got {n_wires}."
        )
    charge_steps(60 + 7 * 4**n_wires)
    dimension = 1 << n_wires
    data = _read_array(value, label)
    if data.shape == (dimension, dimension, 2) and not is_channel:  # [real, imaginary] pairs
        data = data[..., 0] + 1j * data[..., 1]
    if data.shape[-2:] != (dimension, dimension) and data.shape != (dimension * dimension,):
        raise InvalidInputError(
            f"{label} must have {dimension} rows of {dimension} numbers for {n_wires} wire(s), "
            f"but its shape is {list(data.shape)}."
        )
    operators = data.reshape(-1, dimension, dimension)
    with np.errstate(all="ignore"):
        gram_matrix = (operators.conj().transpose(0, 2, 1) @ operators).sum(axis=0)
        deviation = np.abs(gram_matrix - np.eye(dimension)).max()
    if not deviation <= _UNITARITY_TOLERANCE or (len(operators) > 1 and not is_channel):
        problem = "does not preserve probability" if is_channel else "is not unitary"
        raise InvalidInputError(
            f"{label} {problem}: M†M differs from the identity by {deviation:.2g}. "
            "Check the entries, and write them to at least six digits."
        )
    return tuple(operators) if is_channel else (project_to_unitary(operators[0]),)


def encode_value(value: Any) -> Any:
    """Return the JSON form of an angle, a complex number, or nested lists of them."""
    if isinstance(value, Symbol):
        return {"$parameter": value.name}
    if isinstance(value, Expression):
        return {"$expression": {"op": value.operator, "args": encode_value(value.args)}}
    if isinstance(value, complex):
        return {"$complex": [value.real, value.imag]}
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    return value


def encode_tensor(array: NDArray[Any]) -> dict[str, Any]:
    """Return `array` as a `$tensor`."""
    data = encode_value(array.tolist())
    return {"$tensor": {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}}


def normalize_value(value: Any, label: str, depth: int = 0) -> Any:
    """Return the JSON `value` in the form that the canonical text uses."""
    if depth > _MAX_JSON_DEPTH:
        raise LimitExceededError(f"{label} is nested more than {_MAX_JSON_DEPTH} deep. Flatten it.")
    match _split_tag(value, label):
        case ("$complex", parts):
            return encode_value(_read_complex(parts, label))
        case ("$tensor", tensor):
            return encode_tensor(_read_tensor(tensor, label))
    if isinstance(value, dict):
        return {key: normalize_value(item, label, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [normalize_value(item, label, depth + 1) for item in value]
    if isinstance(value, float):
        return validation.require_number(value, f"A number in {label}")
    return value


def read_metadata(metadata: Mapping[str, Any], label: str) -> Any:
    """Return normalized `metadata`. It cannot be a tagged value, which admits no further key."""
    if tags := metadata.keys() & _TAGS:
        raise InvalidInputError(f"{label} cannot itself be a {min(tags)}. Put that under a key.")
    return normalize_value(metadata, label)
