"""Timed delays: identity gates that store their duration in their metadata."""

import re
from decimal import Decimal

from ketlab.circuit.model import IrExtras, Op

MAX_TICKS = 1e18
_DURATION_KEY = "duration"
DURATION_PATTERN = re.compile(
    r"((?:[0-9]{1,20}\.?|\.[0-9])[0-9]{0,20}(?:[eE][-+]?[0-9]{1,2})?)(dt|[nuµm]?s)"
)
_TICKS_PER_UNIT = {"ns": 2, "us": 2000, "µs": 2000, "ms": 2_000_000, "s": 2_000_000_000}


def create_delay(wire: int, duration: str) -> Op:
    """Create a delay. `duration` is written as in OpenQASM 3: 30ns, 160dt."""
    return Op("i", (wire,), extras=IrExtras({}, None, {_DURATION_KEY: duration}))


def get_duration(op: Op) -> str | None:
    """Return the duration of a delay, or None for any other instruction."""
    duration = op.extras.metadata.get(_DURATION_KEY) if op.extras and op.name == "i" else None
    return duration if isinstance(duration, str) and DURATION_PATTERN.fullmatch(duration) else None


def from_ticks(ticks: int) -> str:
    """Convert QCIS ticks of 0.5 ns to a duration."""
    fraction = ".5" if ticks % 2 else ""
    return f"{ticks // 2}{fraction}ns"


def to_ticks(duration: str) -> int | None:
    """Convert `duration` to QCIS ticks. Return None for a fraction of a tick, or for `dt` units."""
    amount, unit = DURATION_PATTERN.findall(duration)[0]
    if unit not in _TICKS_PER_UNIT:
        return None
    ticks = Decimal(amount) * _TICKS_PER_UNIT[unit]
    return int(ticks) if ticks == int(ticks) and float(ticks) < MAX_TICKS else None
