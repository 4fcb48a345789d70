"""A device's coupling graph and calibration."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

K = TypeVar("K")


def fill_missing_errors(errors: Mapping[K, float | None]) -> dict[K, float]:
    """Replace each missing error with the largest known one."""
    worst = max((error for error in errors.values() if error is not None), default=0.0)
    return {component: worst if error is None else error for component, error in errors.items()}


def compute_error_costs(errors: Mapping[K, float | None]) -> dict[K, float]:
    """Return -ln(1 - error) for each qubit or coupler, so that costs add along a circuit."""
    return {
        component: -math.log(max(1 - error, 1e-9))
        for component, error in fill_missing_errors(errors).items()
    }


@dataclass(frozen=True)
class Device:
    """A calibrated chip. Errors are fractions, and None where the calibration has no value."""

    gate_errors: Mapping[int, float | None]  # by working qubit
    cz_errors: Mapping[tuple[int, int], float | None]  # by working (low, high) pair
    # (P(0|0), P(1|1)) by qubit
    readout_fidelities: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    disabled_qubits: frozenset[int] = frozenset()
    calibration_time: str | None = None
    disabled_couplers: frozenset[tuple[int, int]] = frozenset()
    backend: str | None = None  # the backend's code, if the configuration came from Tianyan

    @classmethod
    def from_edges(cls, edges: Iterable[tuple[int, int]], qubits: Iterable[int] = ()) -> "Device":
        """Create an uncalibrated device from its couplers and any further `qubits`."""
        couplers = dict.fromkeys((min(edge), max(edge)) for edge in edges)
        coupled = (qubit for edge in couplers for qubit in edge)
        return cls(dict.fromkeys(sorted({*qubits, *coupled})), couplers)

    def compute_content_hash(self) -> str:
        """Return the SHA-256 hash behind a device id. The labels are hash input, not names."""
        text = (
            f"Device(gate_errors={self.gate_errors!r}, cz_errors={self.cz_errors!r}, "
            f"readout={self.readout_fidelities!r}, disabled={self.disabled_qubits!r}, "
            f"calibration_time={self.calibration_time!r}, "
            f"dead_couplers={self.disabled_couplers!r}, backend={self.backend!r})"
        )
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def readout_errors(self) -> dict[int, float | None]:
        """The mean readout error of each working qubit."""
        means = {
            qubit: 1 - (zero + one) / 2 for qubit, (zero, one) in self.readout_fidelities.items()
        }
        return {qubit: means.get(qubit) for qubit in self.gate_errors}

    @property
    def missing_tables(self) -> list[str]:
        """The calibration tables that have no value for any working qubit or coupler."""
        tables: dict[str, Iterable[float | None]] = {
            "one-qubit gate errors": self.gate_errors.values(),
            "CZ errors": self.cz_errors.values(),
            "readout fidelities": self.readout_errors.values(),
        }
        return [name for name, errors in tables.items() if set(errors) == {None}]

    def get_neighbours(self, qubit: int) -> list[int]:
        """Return the qubits that share a working coupler with `qubit`."""
        return sorted(a + b - qubit for a, b in self.cz_errors if qubit in (a, b))
