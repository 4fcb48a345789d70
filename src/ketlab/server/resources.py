"""MCP resources: reference data, and the fields that were too large for their replies."""

import json
import logging
from importlib.metadata import metadata, version
from typing import Any

from fastmcp import FastMCP
from fastmcp.exceptions import ValidationError

from ketlab import __version__
from ketlab.circuit.angles import Symbol
from ketlab.circuit.gates import create_op
from ketlab.circuit.model import Circuit
from ketlab.errors import KetlabError
from ketlab.formats.ir.reader import read_ir
from ketlab.formats.ir.writer import IR_KIND, IR_VERSION, compute_content_hash, write_ir
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.framework.context import ServerServices
from ketlab.tools.framework.object_store import RESULTS_URI
from ketlab.tools.local.inspection import describe_gates

_JSON_MIME_TYPE = "application/json"
_RESULT_PART_CHARS = 150_000  # stays under 1 MiB even if every character is escaped
_IR_NOTES = [
    "kind, version, n_wires and dtype are required; the other five keys have defaults.",
    "An instruction has opcode, wires and params; a gate list has name, index and parameters.",
    'An angle is a number in radians, {"$parameter": name}, or {"$expression": {"op", "args"}} '
    "with op add, sub, mul or neg.",
    "A custom gate has a unitary `matrix`, whose most significant bit is its first wire.",
    'measure has metadata {"is_dynamic": true, "classical_bit": k}; reset and barrier have '
    '{"is_dynamic": true}; a condition is metadata {"conditions": [[bit, value], ...]}.',
    "content_hash is the SHA-256 of canonical_json: sorted keys, no spaces, ASCII only, and all "
    "defaults included.",
]


def _create_client_error(message: str) -> ValidationError:
    """Return an invalid-request error. ResourceError is reported and logged as a server error."""
    return ValidationError(message, log_level=logging.DEBUG)


def _describe_ir_format(context: ExecutionContext) -> dict[str, Any]:
    bell_circuit = Circuit(2, (create_op("h", 0), create_op("cx", 0, 1)))
    parameterized_circuit = Circuit(1, (create_op("ry", 0, angle=Symbol("theta")),))
    bell_json = write_ir(bell_circuit)
    bell_document = json.loads(bell_json)
    input_fields = {
        "observables": [{"name": "ZZ", "wires": [0, 1]}],
        "measurements": [{"kind": "counts", "wires": [0, 1], "shots": 1024}],
    }
    canonical_document = json.loads(write_ir(read_ir(bell_document | input_fields, context)))
    canonical_fields = {key: canonical_document[key] for key in input_fields}
    return {
        "kind": IR_KIND,
        "ir_version": IR_VERSION,
        "example": bell_document,
        "parameter_example": json.loads(write_ir(parameterized_circuit)),
        "observable_example": {"sent": input_fields, "canonical": canonical_fields},
        "canonical_json": bell_json,
        "content_hash": compute_content_hash(bell_circuit),
        "notes": _IR_NOTES,
    }


def add_resources(app: FastMCP, services: ServerServices) -> None:
    """Register the resources on `app`. Each handler's docstring is its published description."""

    @app.resource("flagquantum://version", name="version", mime_type=_JSON_MIME_TYPE)
    def get_versions() -> str:
        """Versions of this server, the FlagQuantum SDK and its IR."""
        return json.dumps(
            {
                "server": "ketlab",
                "server_version": __version__,
                "flagquantum_version": version("flagquantum"),
                "ir_version": IR_VERSION,
                "python_requires": metadata("ketlab")["Requires-Python"],
            }
        )

    @app.resource("flagquantum://gate-set", name="gate-set", mime_type=_JSON_MIME_TYPE)
    def get_gate_set() -> str:
        """Every gate, with its aliases, wires and parameters."""
        return json.dumps(
            {
                "status": "success",
                **describe_gates(None),
                "flagquantum_version": version("flagquantum"),
            }
        )

    @app.resource("flagquantum://ir-schema", name="ir-schema", mime_type=_JSON_MIME_TYPE)
    def get_ir_schema() -> str:
        """Examples of the ir format, with notes on its keys."""
        context = ExecutionContext.create_standalone(services.settings)
        return json.dumps(_describe_ir_format(context))

    def load_result_json(result_id: str, *, cache_rendered: bool = False) -> str:
        try:
            owner = services.get_caller().owner
            json_bytes = services.store.get_result(owner, result_id, cache_rendered=cache_rendered)
        except KetlabError as error:
            raise _create_client_error(str(error)) from None
        return json_bytes.decode()

    @app.resource(RESULTS_URI + "{id}", name="results", mime_type=_JSON_MIME_TYPE)
    def get_result(id: str) -> str:
        """A field that was too large for its reply, as listed in that reply's `omitted`."""
        return load_result_json(id)

    @app.resource(RESULTS_URI + "{id}/{part}", name="result_parts", mime_type="text/plain")
    def get_result_part(id: str, part: int) -> str:
        """A result's JSON in parts 0, 1, …, for clients with a size limit. The last is empty."""
        if part < 0:
            raise _create_client_error("part must not be negative; parts are numbered from 0.")
        offset = part * _RESULT_PART_CHARS
        return load_result_json(id, cache_rendered=True)[offset : offset + _RESULT_PART_CHARS]
