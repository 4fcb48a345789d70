"""Parse the calibration tables of a chip configuration into fractions."""

from statistics import median
from typing import Any, NamedTuple

from ketlab import validation
from ketlab.errors import InvalidInputError, format_value
from ketlab.formats.device.names import normalize_name, to_ascii_width

_PERCENT = 0.01
_SCALE_BY_UNIT = {
    **dict.fromkeys(("%", "percent", "percentage", "pct"), _PERCENT),
    **dict.fromkeys(("", "1", "fraction", "ratio"), 1.0),
    **dict.fromkeys(("\N{PER MILLE SIGN}", "permille"), 1e-3),
    "ppm": 1e-6,
}


class TableSpec(NamedTuple):
    """The location of a calibration table in a chip configuration, and how to interpret it."""

    path: tuple[str, ...]
    name_prefix: str
    default_unit: str  # Tianyan's unit, used if the table has no `unit`
    # Under the empty unit, a median this large could equally be a percentage.
    ambiguous_median: float = float("inf")

    @property
    def label(self) -> str:
        """The dotted path, for error messages."""
        return ".".join(self.path)


GATE_ERROR_TABLE = TableSpec(("qubit", "singleQubit", "gate error"), "Q", "%", 0.05)
CZ_ERROR_TABLE = TableSpec(("twoQubitGate", "czGate", "gate error"), "G", "%", 0.2)
READOUT_TABLES = tuple(
    TableSpec(("readout", "readoutArray", f"|{bit}> readout fidelity"), "Q", "") for bit in "01"
)
ALL_TABLES = (GATE_ERROR_TABLE, CZ_ERROR_TABLE, *READOUT_TABLES)


def _parse_unit(raw_unit: object, spec: TableSpec) -> str:
    if raw_unit is None:
        return spec.default_unit
    unit = to_ascii_width(str(raw_unit)).strip().lower()
    if unit not in _SCALE_BY_UNIT:
        raise InvalidInputError(
            f"{spec.label} has the unknown unit {format_value(raw_unit)}. Valid units: "
            f"{', '.join(map(repr, _SCALE_BY_UNIT))}."
        )
    return unit


def _check_unit_is_plausible(numbers: list[float], unit: str, spec: TableSpec) -> None:
    """Reject a suspect `unit`: the table could be wrong 100-fold with every value in range."""
    if not numbers:
        return
    if unit == "" and median(numbers) >= spec.ambiguous_median:
        raise InvalidInputError(
            f"{spec.label} has unit='' and a median of {median(numbers):g}, which could be a "
            "percentage or a fraction. Set unit to '%' or 'fraction'."
        )
    if spec in READOUT_TABLES and _SCALE_BY_UNIT[unit] < 1 and 0 < max(numbers) <= 1:
        raise InvalidInputError(
            f"{spec.label} has unit={unit!r} but no value above 1. If the values are fractions, "
            "set unit to 'fraction'."
        )


def parse_table(config: dict[str, Any], spec: TableSpec) -> dict[str, float]:
    """Return fractions by normalized name, or {} if the table is absent.

    A table omits disabled qubits and couplers.
    """
    label = spec.label
    table = config
    for key in spec.path:
        if table.get(key) is None:
            return {}
        table = validation.require_object(table[key], label)
    names = validation.require_list(table.get("qubit_used"), f"{label}.qubit_used")
    raw_numbers = validation.require_list(table.get("param_list"), f"{label}.param_list")
    if len(names) != len(raw_numbers):
        raise InvalidInputError(f"{label} has {len(names)} names but {len(raw_numbers)} values.")
    unit = _parse_unit(table.get("unit"), spec)
    scale = _SCALE_BY_UNIT[unit]
    numbers: dict[str, float] = {}
    for raw_name, raw_number in zip(names, raw_numbers, strict=True):
        name = normalize_name(raw_name, f"{label}.qubit_used")
        if raw_number in (None, ""):
            continue
        number = validation.require_number(
            validation.parse_numeric_string(raw_number), f"{label} for {format_value(name)}"
        )
        if not 0 <= number * scale <= 1:
            raise InvalidInputError(
                f"{label} for {format_value(name)} must be from 0 to {1 / scale:g} "
                f"with unit={unit!r}, got {number:g}."
            )
        if numbers.setdefault(name, number) != number:
            raise InvalidInputError(
                f"{label} lists {format_value(name)} twice, with different values."
            )
    _check_unit_is_plausible(list(numbers.values()), unit, spec)
    return {name: number * scale for name, number in numbers.items()}
