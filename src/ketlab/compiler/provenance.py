"""The sources of a compiled or routed circuit, and the layout of each source's wires.

Provenance is stored in the circuit's metadata. It is therefore part of the circuit id, and survives
serialization, optimization and parameter binding.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

from ketlab import validation
from ketlab.circuit.model import MEASURE, Circuit
from ketlab.compiler.layouts import Layout
from ketlab.errors import InvalidInputError, format_value
from ketlab.formats.ir.tagged_values import encode_value
from ketlab.formats.ir.writer import build_ir_metadata, compute_content_hash
from ketlab.formats.loader import ID_PREFIX

PROVENANCE_KEY = "ketlab_provenance"
# The ir keys of a SourceLayout, in the order of its fields.
_SOURCE_KEYS = ("circuit_id", "structure_hash", "initial_layout", "final_layout")
_MAX_SOURCE_COUNT = 8  # a longer chain keeps its original source and the most recent ones
_HASH_LENGTH = 20


class SourceLayout(NamedTuple):
    """A source circuit and its layouts. Entry k of a layout is the qubit of the source's wire k."""

    circuit_id: str
    structure_hash: str
    initial_layout: tuple[int | None, ...]
    final_layout: tuple[int | None, ...]

    @property
    def qubit_by_wire(self) -> dict[int, int]:
        """The final qubit of each source wire that has one."""
        return {wire: qubit for wire, qubit in enumerate(self.final_layout) if qubit is not None}


def compute_circuit_id(circuit: Circuit) -> str:
    """Return the id of `circuit`, a prefix followed by its truncated content hash.

    A recorded phase is hashed in, since circuits that differ only in it differ under a control.
    """
    digest = compute_content_hash(circuit)
    if circuit.omitted_phase not in (0, None):
        phase_text = json.dumps(encode_value(circuit.omitted_phase), sort_keys=True)
        digest = hashlib.sha256((digest + phase_text).encode()).hexdigest()
    return ID_PREFIX + digest[:_HASH_LENGTH]


def compute_structure_hash(circuit: Circuit) -> str:
    """Hash the gate names and wires only, so that binding or measuring does not change it."""
    gates = [(op.name, op.wires) for op in circuit.ops if op.name != MEASURE]
    return hashlib.sha256(repr(gates).encode()).hexdigest()[:_HASH_LENGTH]


def _read_layout(value: object, label: str, qubit_count: int) -> tuple[int | None, ...]:
    layout = tuple(value if isinstance(value, tuple) else validation.require_list(value, label))
    if qubits := [qubit for qubit in layout if qubit is not None]:
        validation.require_wire_list(qubits, label, qubit_count)
    return layout


def _read_source(value: object, label: str, qubit_count: int) -> SourceLayout:
    entry = validation.require_object(value, label)
    validation.reject_unknown_keys(entry, label, _SOURCE_KEYS)
    circuit_id, structure_hash = (
        validation.require_string(entry.get(key), f"{label}.{key}")
        for key in ("circuit_id", "structure_hash")
    )
    initial_layout, final_layout = (
        _read_layout(entry.get(key), f"{label}.{key}", qubit_count)
        for key in ("initial_layout", "final_layout")
    )
    if [qubit is None for qubit in initial_layout] != [qubit is None for qubit in final_layout]:
        raise InvalidInputError(
            f"{label}: initial_layout={format_value(list(initial_layout))} and final_layout="
            f"{format_value(list(final_layout))} must have the same length, with null at the same "
            "indices."
        )
    return SourceLayout(circuit_id, structure_hash, initial_layout, final_layout)


def get_sources(circuit: Circuit) -> tuple[SourceLayout, ...]:
    """Return the sources, original first and direct last; empty for an uncompiled circuit."""
    entries: Any = (circuit.metadata or {}).get(PROVENANCE_KEY, [])
    label = f"metadata.{PROVENANCE_KEY}"
    if len(validation.require_list(entries, label)) > _MAX_SOURCE_COUNT:
        raise InvalidInputError(
            f"{label} has {len(entries)} entries; the limit is {_MAX_SOURCE_COUNT}."
        )
    return tuple(
        _read_source(entry, f"{label}[{index}]", circuit.n_wires)
        for index, entry in enumerate(entries)
    )


def get_original_source(circuit: Circuit) -> SourceLayout | None:
    """Return the source whose wires are the logical ones, or None for an uncompiled circuit."""
    return next(iter(get_sources(circuit)), None)


def _compose_layouts(earlier: SourceLayout, later: SourceLayout) -> SourceLayout:
    """Return `earlier` with its qubits mapped through the layouts of `later`."""
    initial_layout: list[int | None] = []
    final_layout: list[int | None] = []
    for start, end in zip(earlier.initial_layout, earlier.final_layout, strict=True):
        start = None if start is None else later.initial_layout[start]
        end = None if end is None else later.final_layout[end]
        initial_layout.append(None if end is None else start)
        final_layout.append(None if start is None else end)
    return earlier._replace(initial_layout=tuple(initial_layout), final_layout=tuple(final_layout))


def record_source(
    result: Circuit, source: Circuit, initial_layout: Layout, final_layout: Layout
) -> Circuit:
    """Return `result` with `source`, and the sources of `source`, in its provenance."""
    direct_source = SourceLayout(
        compute_circuit_id(source),
        compute_structure_hash(source),
        tuple(initial_layout),
        tuple(final_layout),
    )
    sources = [_compose_layouts(earlier, direct_source) for earlier in get_sources(source)]
    sources.append(direct_source)
    if len(sources) > _MAX_SOURCE_COUNT:
        del sources[1]
    entries = [dict(zip(_SOURCE_KEYS, source_layout, strict=True)) for source_layout in sources]
    metadata = {**build_ir_metadata(result), PROVENANCE_KEY: entries}
    return replace(result, metadata=metadata, omitted_phase=None)
