"""The backends that the sandbox emulates: Tianyan's simulators, and one chip."""

import random
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from ketlab.formats.device.config import read_device_config
from ketlab.formats.device.names import parse_names
from ketlab.formats.qcis.job import NATIVE_MNEMONICS, PLATFORM_EXPANDED_MNEMONICS

CHIP_CODE = "tianyan176"
STABILIZER_CODE = "tianyan_s"
SINGLE_AMPLITUDE_CODE = "tianyan_sa"
# Maps a backend code to (id, label, label name).
_SIMULATORS = {
    "tianyan_sw": ("3", "3", "state vector"),
    STABILIZER_CODE: ("4", "4", "stabilizer"),
    "tianyan_tn": ("7", "7", "tensor network"),
    "tianyan_tnn": ("8", "7", "tensor network"),
    SINGLE_AMPLITUDE_CODE: ("9", "6", "single amplitude"),
    "tianyan_swn": ("10", "5", "noisy"),
}
SIMULATOR_QUBIT_COUNT = 36
MAX_SHOTS = 100_000
BACKEND_CODES = (CHIP_CODE, *_SIMULATORS)
_LATTICE_ROW_COUNT = 11
_LATTICE_COLUMN_COUNT = 6


def _build_calibration_table(values: Mapping[str, float], unit: str) -> dict[str, Any]:
    """Convert values keyed by qubit or coupler name to Tianyan's parallel lists."""
    return {"param_list": list(values.values()), "qubit_used": list(values), "unit": unit}


def build_ideal_readout_config(qubit_names: Sequence[str]) -> dict[str, Any]:
    """Return a chip configuration's `readout` section with every fidelity equal to 1."""
    table = _build_calibration_table(dict.fromkeys(qubit_names, 1.0), "")
    return {"readoutArray": {f"|{bit}> readout fidelity": table for bit in "01"}}


def _build_lattice_edges() -> list[tuple[int, int]]:
    """Return the edges of a staggered lattice: a qubit couples to up to two in the next row."""
    edges = []
    for row in range(_LATTICE_ROW_COUNT - 1):
        for column in range(_LATTICE_COLUMN_COUNT):
            qubit = row * _LATTICE_COLUMN_COUNT + column
            neighbour_columns = (column - 1, column) if row % 2 else (column, column + 1)
            for neighbour_column in neighbour_columns:
                if 0 <= neighbour_column < _LATTICE_COLUMN_COUNT:
                    edges.append((qubit, (row + 1) * _LATTICE_COLUMN_COUNT + neighbour_column))
    return edges


def build_synthetic_config() -> dict[str, Any]:
    """Return a chip configuration with tianyan176's lattice and a fixed, synthetic calibration."""
    couplers = {
        f"G{index}": [f"Q{high_qubit}", f"Q{low_qubit}"]
        for index, (low_qubit, high_qubit) in enumerate(_build_lattice_edges())
    }
    qubits = [f"Q{index}" for index in range(_LATTICE_ROW_COUNT * _LATTICE_COLUMN_COUNT)]
    disabled_qubit = "Q52"
    incident_couplers = [name for name, pair in couplers.items() if disabled_qubit in pair]
    disabled_couplers = list(dict.fromkeys(["G60", "G97", *incident_couplers]))
    disabled_names = {disabled_qubit, *disabled_couplers}
    rng = random.Random(176)

    def sample_table(
        names: Iterable[str], minimum: float, maximum: float, unit: str = ""
    ) -> dict[str, Any]:
        values = {
            name: round(rng.uniform(minimum, maximum), 4)
            for name in names
            if name not in disabled_names
        }
        return _build_calibration_table(values, unit)

    return {
        "calibrationTime": "2026-01-01 00:00:00",
        "disabledQubits": disabled_qubit,
        "disabledCouplers": ",".join(disabled_couplers),
        "overview": {
            "qubits": qubits,
            "couplers": list(couplers),
            "coupler_map": couplers,
            "qubits_length": len(qubits),
            "couplers_length": len(couplers),
            "T1": 30.0,
            "T2": 6.0,
        },
        "qubit": {
            "singleQubit": {"gate error": sample_table(qubits, 0.06, 0.25, "%")},
            "relatime": {
                "T1": sample_table(qubits, 20, 40, "us"),
                "T2": sample_table(qubits, 3, 9, "us"),
            },
        },
        "readout": {
            "readoutArray": {
                "|0> readout fidelity": sample_table(qubits, 0.97, 0.995),
                "|1> readout fidelity": sample_table(qubits, 0.92, 0.98),
            }
        },
        "twoQubitGate": {"czGate": {"gate error": sample_table(couplers, 0.6, 2.5, "%")}},
    }


def _describe_gate(mnemonic: str) -> dict[str, Any]:
    if mnemonic == "CZ":
        return {"qcis": mnemonic, "bitWidth": 2, "rule": '{"topology": true}'}
    return {"qcis": mnemonic, "bitWidth": 1, "rule": ""}


def _compute_mean_percentage(error_rates: Iterable[float | None]) -> float | None:
    known_rates = [rate for rate in error_rates if rate is not None]
    return round(100 * fmean(known_rates), 3) if known_rates else None


class SandboxBackends:
    """The emulated chip's configuration, and the backend list derived from it."""

    def __init__(self, config: Mapping[str, Any] | None) -> None:
        self.config = dict(config or build_synthetic_config())
        self.chip = read_device_config(self.config)
        self.qubit_names = parse_names(self.config["overview"]["qubits"], "overview.qubits")

    def list_backends(self, chip_status: int) -> list[dict[str, Any]]:
        """Return the detailed backend list, with Tianyan's field names."""
        chip = self.chip
        overview = self.config["overview"]
        common_fields = {
            "isToll": 1,
            "maxShots": MAX_SHOTS,
            "baseGate": list(map(_describe_gate, NATIVE_MNEMONICS)),
            "derivativeGate": list(map(_describe_gate, PLATFORM_EXPANDED_MNEMONICS)),
        }
        qubit_count = len(self.qubit_names)
        readout_errors = [1 - fmean(fidelities) for fidelities in chip.readout_fidelities.values()]
        chip_entry = {
            "id": "1764555284795101186",
            "code": CHIP_CODE,
            "name": "Sandbox chip",
            "nameEn": "Sandbox chip",
            "labels": "1",
            "labelName": "superconducting",
            "status": chip_status,
            "bitWidth": qubit_count,
            "qubitNum": qubit_count,
            "couplerNum": len(overview["coupler_map"]),
            "processorCn": "emulated",
            "processorEn": "emulated",
            "taskNum": 0,
            "readTime": chip.calibration_time,
            "disabledQubits": self.config.get("disabledQubits"),
            "disabledCouplers": self.config.get("disabledCouplers"),
            "tone": overview.get("T1"),
            "ttwo": overview.get("T2"),
            "oneqGateError": _compute_mean_percentage(chip.gate_errors.values()),
            "czError": _compute_mean_percentage(chip.cz_errors.values()),
            "readoutError": _compute_mean_percentage(readout_errors),
        }
        simulator_entries = [
            {
                "id": backend_id,
                "code": code,
                "name": f"Sandbox {label_name} simulator",
                "nameEn": f"Sandbox {label_name} simulator",
                "labels": label,
                "labelName": label_name,
                "status": 0,
                "bitWidth": SIMULATOR_QUBIT_COUNT,
            }
            for code, (backend_id, label, label_name) in _SIMULATORS.items()
        ]
        return [entry | common_fields for entry in (chip_entry, *simulator_entries)]
