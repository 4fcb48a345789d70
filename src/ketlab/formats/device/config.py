"""Read a device: a Tianyan chip configuration, or a list of edges."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ketlab import validation
from ketlab.circuit.device import Device
from ketlab.circuit.topology import require_wire_pair
from ketlab.errors import InvalidInputError, KetlabError, format_value
from ketlab.formats.device.names import is_numbered_name, normalize_name, parse_names, parse_qubits
from ketlab.formats.device.tables import ALL_TABLES, TableSpec, parse_table
from ketlab.formats.files import AllowedDirectories
from ketlab.formats.loader import resolve_source_text
from ketlab.runtime.context import ExecutionContext

_DEVICE_KEY = re.compile(r'"coupler_map"|"edges"\s*+:\s*+\[\s*+\[')
_ACCEPTED_FORMATS = (
    "the device_id that get_quantum_backend returns with include_calibration true, a Tianyan chip "
    'configuration, its "file:<path>", or {"edges": [[0, 1], ...]}'
)


def _parse_couplers(overview: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Return each coupler's (low, high) qubit pair, by normalized name."""
    coupler_map = validation.require_object(overview.get("coupler_map"), "overview.coupler_map")
    couplers: dict[str, tuple[int, int]] = {}
    for raw_name, raw_qubits in coupler_map.items():
        name = normalize_name(raw_name, "overview.coupler_map")
        label = f"The coupler {format_value(raw_name)}"
        pair = sorted(parse_qubits(raw_qubits, label))
        if len(pair) != 2:
            raise InvalidInputError(
                f"{label} must join two qubits, got {format_value(raw_qubits)}."
            )
        if name in couplers:
            raise InvalidInputError(f"overview.coupler_map lists {format_value(name)} twice.")
        couplers[name] = (pair[0], pair[1])
    return couplers


class _ChipConfigReader:
    """Reads the lists and tables that refer to a chip's qubits and couplers by name."""

    def __init__(
        self,
        config: dict[str, Any],
        qubits: Iterable[int],
        couplers: Iterable[str],
        warn: Callable[[str], None] | None,
    ) -> None:
        self._config = config
        self._warn = warn
        coupler_names = parse_names(config["overview"].get("couplers"), "overview.couplers")
        self._names_by_prefix = {
            "Q": {f"Q{qubit}" for qubit in qubits},
            "G": {*couplers, *coupler_names},
        }

    def _check_names(self, names: Iterable[str], prefix: str, label: str) -> None:
        unknown_names = [name for name in names if name not in self._names_by_prefix[prefix]]
        kind = "qubit" if prefix == "Q" else "coupler"
        for name in unknown_names:
            if not is_numbered_name(name, prefix):
                raise InvalidInputError(
                    f'{label} must contain {kind} names such as "{prefix}7", '
                    f"got {format_value(name)}."
                )
        if unknown_names:
            message = (
                f"{label} names {kind}s that are not in overview: {format_value(unknown_names)}."
            )
            if self._warn is None:
                raise InvalidInputError(message)
            self._warn(message)

    def read_disabled_names(self, key: str, prefix: str) -> set[str]:
        """Return the names under every variant of `key`, at the top level and in overview.

        For example, the public topology has overview.disabled_qubits for disabledQubits.
        """
        plural_key = key.lower()
        disabled_names = set()
        for section in (self._config, self._config["overview"]):
            for raw_key, raw_names in section.items():
                if re.sub(r"[\s_-]", "", raw_key).lower() in (plural_key, plural_key[:-1]):
                    names = parse_names(raw_names, raw_key)
                    self._check_names(names, prefix, raw_key)
                    disabled_names.update(names)
        return disabled_names

    def read_table(self, spec: TableSpec, *, is_required: bool) -> dict[str, float]:
        """Return the table's fractions by name. An invalid optional table may only warn."""
        try:
            table = parse_table(self._config, spec)
            self._check_names(table, spec.name_prefix, f"{spec.label}.qubit_used")
        except KetlabError as error:
            if is_required or self._warn is None:
                raise
            self._warn(f"{error} This call does not need that table.")
            return {}
        return table


def read_device_config(
    document: object,
    *,
    warn: Callable[[str], None] | None = None,
    required_tables: Collection[TableSpec] = ALL_TABLES,
) -> Device:
    """Return the device of a chip configuration. Reject any invalid name, unit or value.

    A caller cannot edit a live configuration, so `warn` receives the two errors that cannot change
    a result: a well-formed name that is not on the chip, and an invalid table that is not among
    `required_tables`.
    """
    if isinstance(document, str):
        document = validation.decode_json(document, "The chip configuration")
    config = validation.require_object(document, "A chip configuration")
    overview = validation.require_object(
        config.get("overview"), "The chip configuration's overview"
    )
    all_qubits = parse_qubits(overview.get("qubits"), "overview.qubits")
    couplers = _parse_couplers(overview)
    # A qubit may be missing from overview.qubits and still be an endpoint of a coupler.
    reader = _ChipConfigReader(config, all_qubits.union(*couplers.values()), couplers, warn)
    disabled_qubits = {int(name[1:]) for name in reader.read_disabled_names("disabledQubits", "Q")}
    disabled_couplers = reader.read_disabled_names("disabledCouplers", "G")
    working_qubits = all_qubits - disabled_qubits
    if not working_qubits:
        raise InvalidInputError("The chip configuration has no working qubit in overview.qubits.")
    gate_table, cz_table, readout_0_table, readout_1_table = (
        reader.read_table(spec, is_required=spec in required_tables) for spec in ALL_TABLES
    )
    gate_errors = {}
    readout_fidelities = {}
    for qubit in sorted(working_qubits):
        name = f"Q{qubit}"
        gate_errors[qubit] = gate_table.get(name)
        if name in readout_0_table and name in readout_1_table:
            readout_fidelities[qubit] = (readout_0_table[name], readout_1_table[name])
    cz_errors = {}
    disabled_pairs = set()
    for name, pair in couplers.items():
        if name not in disabled_couplers and working_qubits.issuperset(pair):
            cz_errors[pair] = cz_table.get(name)
        else:
            disabled_pairs.add(pair)
    calibration_time = config.get("calibrationTime")
    return Device(
        gate_errors,
        cz_errors,
        readout_fidelities,
        frozenset(disabled_qubits),
        calibration_time if isinstance(calibration_time, str) else None,
        frozenset(disabled_pairs - cz_errors.keys()),
    )


def require_calibration(device: Device, label: str) -> Device:
    """Return `device` if it has every calibration table. The error message starts with `label`."""
    if missing_tables := device.missing_tables:
        raise InvalidInputError(
            f"{label} is missing its calibration: it has no {' and no '.join(missing_tables)}. "
            'To compile without one, pass the device as {"edges": [[0, 1], ...]}.'
        )
    return device


def _read_edges(document: dict[str, Any], context: ExecutionContext) -> Device:
    validation.reject_unknown_keys(document, "A device of edges", ("edges",))
    raw_edges = document["edges"]
    if isinstance(raw_edges, str):
        raw_edges = validation.decode_json(raw_edges, "edges")
    raw_edges = validation.require_list(raw_edges, "edges")
    edges = []
    for index, raw_edge in enumerate(context.iterate_with_checks(raw_edges)):
        endpoints = validation.require_wire_list(raw_edge, f"edges[{index}]")
        edges.append(require_wire_pair(endpoints, f"edges[{index}]", max(endpoints) + 1))
    if not edges:
        raise InvalidInputError("edges is empty. Pass pairs of qubits, such as [[0, 1], [1, 2]].")
    return Device.from_edges(edges)


def _load_json_value(
    document: object, context: ExecutionContext, file_name: str | None = None
) -> Device:
    if not isinstance(document, dict) or not document.keys() & {"edges", "overview"}:
        raise InvalidInputError(
            f"{format_value(file_name or document)} is not a device. Send {_ACCEPTED_FORMATS}."
        )
    if "overview" in document:
        device = require_calibration(read_device_config(document), "The chip configuration")
    else:
        device = _read_edges(document, context)
    context.check_limit("max_qubits", max(device.gate_errors) + 1, "Qubits of the device")
    return device


def load_device_config(
    source: object, directories: AllowedDirectories, context: ExecutionContext
) -> Device:
    """Load a device from a JSON value, its text, or a `file:` reference."""
    if not isinstance(source, str):
        return _load_json_value(source, context)
    text, file_name = resolve_source_text(source, "device", directories, context)
    # Never quote a file that is clearly not a device: other configuration files contain secrets.
    if file_name is not None and not _DEVICE_KEY.search(text):
        raise InvalidInputError(
            f"{format_value(file_name)} contains neither a chip configuration nor edges."
        )
    is_json = text.lstrip().startswith("{") or _DEVICE_KEY.search(text)
    document = validation.decode_json(text, "The device") if is_json else text
    return _load_json_value(document, context, file_name)
