"""Parse Tianyan's list of backends, and resolve a caller's backend name against it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ketlab.errors import CloudError, KetlabError, format_value, suggest_names
from ketlab.formats.device.names import parse_names, parse_qubits
from ketlab.validation import parse_numeric_string

HARDWARE = "quantum_computer"
SIMULATOR = "simulator"
SINGLE_AMPLITUDE_CODE = "tianyan_sa"
SINGLE_AMPLITUDE_LABEL = "6"
_HARDWARE_LABEL = "1"
_SUBTYPES_BY_LABEL = {
    _HARDWARE_LABEL: "superconducting",
    "3": "state_vector",
    "4": "stabilizer",
    "5": "noisy",
    SINGLE_AMPLITUDE_LABEL: "single_amplitude",
    "7": "tensor_network",
}
_STATUS_NAMES = dict(enumerate(("running", "calibrating", "maintenance", "offline", "upgrading")))
_HYPHENATED_CODES = ("tianyan287", "tianyan294")
_DOCUMENTED_CODES = re.compile(r"tianyan(176|176-2|24|504|287|294|_(sw|swn|s|sa|tn|tnn))")
_UNSUPPORTED_CODES = re.compile(r"tianyan-?(p\d|ion)")


def _normalize_name(name: str) -> str:
    return re.sub(r"^tianyan-", "tianyan", name.strip().lower())


def canonicalize_backend_code(name: str) -> str:
    """Return Tianyan's likely spelling of `name`, offline. The live list is authoritative."""
    normalized_name = _normalize_name(name)
    if normalized_name in _HYPHENATED_CODES:
        return normalized_name.replace("tianyan", "tianyan-")
    if re.fullmatch(r"tianyan(_\w+|176|176-2|24|504)", normalized_name):
        return normalized_name
    return name.strip()


def infer_resource_type(name: str) -> str | None:
    """Return the resource type that the code `name` implies, or None for an id or another name."""
    normalized_name = _normalize_name(name)
    if _UNSUPPORTED_CODES.match(normalized_name):
        raise CloudError(
            "UNSUPPORTED_BACKEND",
            f"{format_value(name)} is a photonic or ion-trap machine. Choose a backend from "
            "list_available_quantum_backends.",
        )
    if normalized_name.startswith("tianyan_"):
        return SIMULATOR
    return HARDWARE if re.match(r"tianyan\d", normalized_name) else None


def is_documented(name: str) -> bool:
    """Return True if `name` is a backend code that Tianyan documents."""
    return _DOCUMENTED_CODES.fullmatch(_normalize_name(name)) is not None


@dataclass(frozen=True)
class Backend:
    """An entry of Tianyan's list. Any of `raw_fields` may be absent, null or a numeric string."""

    id: str
    code: str
    label: str
    status: int
    raw_fields: Mapping[str, Any]

    @property
    def resource_type(self) -> str | None:
        """HARDWARE, SIMULATOR, or None for an unsupported type of machine."""
        if self.label == _HARDWARE_LABEL:
            return HARDWARE
        return SIMULATOR if self.label in _SUBTYPES_BY_LABEL else None

    @property
    def operational_status(self) -> str:
        """The name of `status`, such as "running"."""
        return _STATUS_NAMES.get(self.status, "unknown")

    @property
    def subtype(self) -> str:
        """The qubit technology or the simulation method."""
        return self.get_string("labelName") or _SUBTYPES_BY_LABEL[self.label]

    @property
    def is_paid(self) -> bool | None:
        """Whether Tianyan charges for the backend, or None if that is not listed."""
        return {1: False, 2: True}.get(self.get_integer("isToll") or 0)

    @property
    def gates(self) -> list[str]:
        """The sorted QCIS mnemonics of the native and derived gates."""
        mnemonics = set()
        for key in ("baseGate", "derivativeGate"):
            entries = self.raw_fields.get(key)
            if not isinstance(entries, list):
                continue
            for entry in entries:
                if isinstance(entry, dict) and isinstance(entry.get("qcis"), str):
                    mnemonics.add(entry["qcis"].strip())
        return sorted(mnemonic for mnemonic in mnemonics if mnemonic and mnemonic.isprintable())

    def get_string(self, key: str) -> str | None:
        """Return the field `key` if it is a non-blank string, with lone surrogates replaced."""
        value = self.raw_fields.get(key)
        if not isinstance(value, str):
            return None
        return value.encode(errors="replace").decode().strip() or None

    def get_number(self, key: str) -> float | None:
        """Return the field `key` if it is a finite number."""
        value = parse_numeric_string(self.raw_fields.get(key))
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
            return float(value)
        return None

    def get_integer(self, key: str) -> int | None:
        """Return the field `key` if it is a whole number."""
        value = self.get_number(key)
        return int(value) if value is not None and value == math.floor(value) else None

    def get_names(self, key: str) -> list[str]:
        """Return the names in the field `key`, for display. An invalid list is quoted whole."""
        raw_names = self.raw_fields.get(key)
        try:
            names = parse_names(raw_names, key)
        except KetlabError:  # an empty list would wrongly report that nothing is disabled
            return [format_value(raw_names)]
        return [name if name.isprintable() else format_value(name) for name in names]

    def parse_disabled_qubits(self) -> set[int]:
        """Return the disabled qubits. Raise KetlabError if the field is invalid."""
        return parse_qubits(self.raw_fields.get("disabledQubits"), "disabledQubits")


def _parse_identifier(value: object) -> str | None:
    text = str(value).strip() if type(value) in (str, int) else ""
    return text if text and text.isprintable() else None


def _parse_backend(entry: object) -> Backend | None:
    if not isinstance(entry, dict):
        return None
    backend_id = _parse_identifier(entry.get("id"))
    code = _parse_identifier(entry.get("code"))
    label = _parse_identifier(entry.get("labels"))
    status = parse_numeric_string(entry.get("status"))
    if backend_id and code and label and type(status) is int:
        return Backend(backend_id, code, label, status, entry)
    return None


def parse_backends(entries: object) -> list[Backend] | None:
    """Return the valid `entries`, or None if that is not a list or has only invalid entries."""
    if not isinstance(entries, list):
        return None
    backends = [backend for entry in entries if (backend := _parse_backend(entry))]
    return backends if backends or not entries else None


def resolve_backend(identifier: str, backends: Sequence[Backend]) -> Backend:
    """Match `identifier` by id, then by code ignoring case, then also ignoring its hyphen."""
    name = identifier.strip()
    normalized_name = _normalize_name(name)
    matches = [backend for backend in backends if backend.id == name]
    matches += [backend for backend in backends if backend.code.lower() == name.lower()]
    matches += [backend for backend in backends if _normalize_name(backend.code) == normalized_name]
    if not matches:
        supported_codes = [backend.code for backend in backends if backend.resource_type]
        raise CloudError(
            "RESOURCE_NOT_FOUND",
            f"Tianyan lists no backend {format_value(name)}.{suggest_names(name, supported_codes)} "
            "list_available_quantum_backends shows those that are running.",
        )
    if matches[0].resource_type is None:
        raise CloudError(
            "RESOURCE_TYPE_UNSUPPORTED",
            f"{format_value(matches[0].code)} is neither a superconducting computer nor a "
            "simulator. Choose another backend.",
        )
    return matches[0]
