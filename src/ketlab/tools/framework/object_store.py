"""A bounded in-memory store of each caller's circuits, devices and omitted results."""

import hashlib
import secrets
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

from ketlab.circuit.device import Device
from ketlab.circuit.model import Circuit
from ketlab.compiler.provenance import compute_circuit_id
from ketlab.errors import InvalidInputError, format_value
from ketlab.formats.ir.writer import compute_content_hash, write_ir

T = TypeVar("T")
RESULTS_URI = "ketlab://results/"
DEVICE_PREFIX = "device:"
_ENTRY_OVERHEAD_BYTES = 2000
# A circuit's memory is estimated from the length of its canonical ir and its instruction count.
_BYTES_PER_CHARACTER = 3
_BYTES_PER_OP = 100
_BYTES_PER_DEVICE_ELEMENT = 400  # a qubit or a coupler
_DEVICE_CAPACITY_BYTES = 1 << 24
_MAX_PHASE_RECORDS = 1 << 17


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()


class _PerOwnerLruCache(Generic[T]):
    """Byte-bounded LRU cache per owner.

    When `capacity_bytes` is exceeded, evict from the owner with the largest total.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._total_bytes = 0.0
        self._caches: dict[str, LRUCache[str, tuple[T, int]]] = {}  # (value, bytes) entries
        self._lock = threading.Lock()

    def put_value(self, owner: str, key: str, value: T, size_bytes: int) -> bool:
        """Insert `value`, and return True if it is still cached after eviction."""
        entry_bytes = size_bytes + _ENTRY_OVERHEAD_BYTES
        if entry_bytes > self._capacity_bytes:
            return False
        with self._lock:
            if (cache := self._caches.get(owner)) is None:
                cache = LRUCache(self._capacity_bytes, lambda entry: entry[1])
                self._caches[owner] = cache
            self._total_bytes -= cache.currsize
            cache[key] = value, entry_bytes
            self._total_bytes += cache.currsize
            while self._total_bytes > self._capacity_bytes:
                self._evict_entry()
            return key in cache

    def _evict_entry(self) -> None:
        largest_owner = max(self._caches, key=lambda owner: self._caches[owner].currsize)
        _, (_, entry_bytes) = self._caches[largest_owner].popitem()
        self._total_bytes -= entry_bytes
        if not self._caches[largest_owner]:
            del self._caches[largest_owner]

    def has_owner(self, owner: str) -> bool:
        """Return True if any value is cached for `owner`."""
        return owner in self._caches

    def get_value(self, owner: str, key: str) -> T | None:
        """Return the cached value, or None, and mark it as recently used."""
        with self._lock:
            entry = self._caches[owner].get(key) if owner in self._caches else None
        return None if entry is None else entry[0]


class ObjectStore:
    """Objects by owner and id. Circuits and results each get half of `capacity_bytes`."""

    def __init__(self, capacity_bytes: int) -> None:
        self._circuits = _PerOwnerLruCache[Circuit](capacity_bytes // 2)
        self._results = _PerOwnerLruCache[Callable[[], bytes]](capacity_bytes // 2)
        self._devices = _PerOwnerLruCache[Device](_DEVICE_CAPACITY_BYTES)
        # The hashes of the ir and exported texts that lack a circuit's global phase. The value is
        # True if the phase was dropped, not recorded. They outlive the eviction of the circuits.
        self._phase_records = _PerOwnerLruCache[bool](_MAX_PHASE_RECORDS * _ENTRY_OVERHEAD_BYTES)
        self._phase_lock = threading.Lock()

    def store_circuit(self, owner: str, circuit: Circuit) -> str | None:
        """Store `circuit` and return its id, or None if it is too large."""
        circuit_id = compute_circuit_id(circuit)
        text_bytes = _BYTES_PER_CHARACTER * len(write_ir(circuit))
        size_bytes = text_bytes + _BYTES_PER_OP * len(circuit.ops)
        content_hash = compute_content_hash(circuit)
        with self._phase_lock:
            was_dropped = bool(self._phase_records.get_value(owner, content_hash))
            if circuit.omitted_phase != 0:
                is_dropped = was_dropped or circuit.omitted_phase is None
                self._phase_records.put_value(owner, content_hash, is_dropped, 0)
            elif was_dropped:  # the same id was already returned for a circuit of unknown phase
                circuit = circuit.with_unknown_phase()
            is_stored = self._circuits.put_value(owner, circuit_id, circuit, size_bytes)
        return circuit_id if is_stored else None

    def record_inexact_export(self, owner: str, text: str) -> None:
        """Record that the exported `text` lacks the global phase of its source."""
        self._phase_records.put_value(owner, _hash_text(text), True, 0)

    def is_phase_omitted(self, owner: str, circuit: Circuit, text: str | None) -> bool:
        """Return True if `circuit`, or its source `text`, equals an output that lacks its phase."""
        if not self._phase_records.has_owner(owner):
            return False
        keys = [compute_content_hash(circuit)]
        if text is not None:
            keys.append(_hash_text(text))
        return any(self._phase_records.get_value(owner, key) is not None for key in keys)

    def has_circuit(self, owner: str, circuit_id: str | None) -> bool:
        """Return True if `circuit_id` is still stored for `owner`."""
        return circuit_id is not None and self._circuits.get_value(owner, circuit_id) is not None

    def get_circuit(self, owner: str, circuit_id: str) -> Circuit:
        """Return a stored circuit, or raise InvalidInputError."""
        if (circuit := self._circuits.get_value(owner, circuit_id)) is None:
            raise InvalidInputError(
                f"The circuit id {format_value(circuit_id)} has expired or is unknown. Ids last "
                "until the server restarts or evicts them. Send the circuit itself to get a new id."
            )
        return circuit

    def store_device(self, owner: str, device: Device) -> str | None:
        """Store `device` and return its id, or None if it is too large."""
        device_id = DEVICE_PREFIX + device.compute_content_hash()[:20]
        size_bytes = _BYTES_PER_DEVICE_ELEMENT * (len(device.gate_errors) + len(device.cz_errors))
        is_stored = self._devices.put_value(owner, device_id, device, size_bytes)
        return device_id if is_stored else None

    def get_device(self, owner: str, device_id: str) -> Device:
        """Return a stored device, or raise InvalidInputError."""
        if (device := self._devices.get_value(owner, device_id)) is None:
            raise InvalidInputError(
                f"The device id {format_value(device_id)} has expired or is unknown. Call "
                "get_quantum_backend with include_calibration true for a new one."
            )
        return device

    def store_result(self, owner: str, render: Callable[[], bytes], size_bytes: int) -> str | None:
        """Store a function that renders JSON, and return its resource URI, or None if too large.

        `size_bytes` is the memory that `render` retains.
        """
        result_id = secrets.token_hex(10)
        is_stored = self._results.put_value(owner, result_id, render, size_bytes)
        return RESULTS_URI + result_id if is_stored else None

    def get_result(self, owner: str, result_id: str, *, cache_rendered: bool = False) -> bytes:
        """Return a stored result as JSON, or raise InvalidInputError.

        With `cache_rendered`, store the JSON itself, for a caller that reads it in parts.
        """
        if (render := self._results.get_value(owner, result_id)) is None:
            raise InvalidInputError(
                f"The result {format_value(result_id)} has expired or is unknown. If it came from "
                "a submission, do not submit again: list_quantum_submissions has the ids and "
                "manifest. Any other call can be repeated."
            )
        text = render()
        if cache_rendered:
            self._results.put_value(owner, result_id, lambda: text, len(text))
        return text
