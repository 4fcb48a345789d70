"""Tools that list and describe Tianyan's backends."""

from collections.abc import Iterable
from datetime import UTC, datetime
from statistics import median
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, StrictBool, StringConstraints

from ketlab.circuit.device import Device
from ketlab.cloud.tianyan.backends import HARDWARE, Backend, resolve_backend
from ketlab.errors import CloudError, translate_error_code
from ketlab.formats.device.config import require_calibration
from ketlab.formats.device.tables import ALL_TABLES
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.tool import define_cloud_tool

_NO_CALIBRATION_CODE = "CALIBRATION_UNAVAILABLE"
_MAX_BEST_ENTRIES = 8  # in best_qubits, and in best_couplers

BackendName = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=128),
    Field(description="A backend's code or id, such as tianyan_sw or tianyan176."),
]


class BackendIdentity(TypedDict):
    """The fields of a backend in the replies of both tools."""

    id: str
    code: str
    name: str | None
    name_en: str | None
    resource_type: str | None
    subtype: str
    operational_status: str
    available: bool
    is_paid: bool | None
    raw_status: int
    raw_label: str


class BackendSummary(BackendIdentity):
    """One backend in the reply of list_available_quantum_backends."""

    qubit_count: int | None
    running_task_count: int | None
    max_qubit_count: int | None


class BackendListResponse(TypedDict):
    """The reply of list_available_quantum_backends."""

    fetched_at: str
    backend_type_filter: str
    total: int
    backends: list[BackendSummary]


class CalibrationSummary(TypedDict):
    """A device's median errors and its best qubits and couplers. Errors are fractions."""

    calibration_time: str | None
    working_qubits: int
    working_couplers: int
    median_errors: dict[str, float | None]
    best_qubits: list[dict[str, Any]]
    best_couplers: list[dict[str, Any]]


class BackendResponse(BackendIdentity):
    """The reply of get_quantum_backend."""

    fetched_at: str
    specifications: dict[str, Any]


class CalibratedBackendResponse(BackendResponse):
    """The reply of get_quantum_backend with include_calibration."""

    device_id: str | None
    calibration: CalibrationSummary


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _describe_identity(backend: Backend) -> BackendIdentity:
    return {
        "id": backend.id,
        "code": backend.code,
        "name": backend.get_string("name"),
        "name_en": backend.get_string("nameEn"),
        "resource_type": backend.resource_type,
        "subtype": backend.subtype,
        "operational_status": backend.operational_status,
        "available": backend.operational_status == "running",
        "is_paid": backend.is_paid,
        "raw_status": backend.status,
        "raw_label": backend.label,
    }


def _summarize_backend(backend: Backend) -> BackendSummary:
    is_hardware = backend.resource_type == HARDWARE
    return {
        **_describe_identity(backend),
        "qubit_count": backend.get_integer("qubitNum") if is_hardware else None,
        "running_task_count": backend.get_integer("taskNum") if is_hardware else None,
        "max_qubit_count": None if is_hardware else backend.get_integer("bitWidth"),
    }


def _describe_specifications(backend: Backend) -> dict[str, Any]:
    if backend.resource_type != HARDWARE:
        return {
            "simulation_type": backend.subtype,
            "max_qubit_count": backend.get_integer("bitWidth"),
        }
    return {
        "processor_name": backend.get_string("processorCn"),
        "processor_name_en": backend.get_string("processorEn"),
        "qubit_count": backend.get_integer("qubitNum"),
        "bit_width": backend.get_integer("bitWidth"),
        "coupler_count": backend.get_integer("couplerNum"),
        "readout_count": backend.get_integer("readOutNum"),
        "running_task_count": backend.get_integer("taskNum"),
        "calibration_time": backend.get_string("readTime"),
        "disabled_qubits": backend.get_names("disabledQubits"),
        "disabled_couplers": backend.get_names("disabledCouplers"),
        "coherence_time_us": {"t1": backend.get_number("tone"), "t2": backend.get_number("ttwo")},
        "error_rates_percent": {
            "readout": backend.get_number("readoutError"),
            "single_qubit_gate": backend.get_number("oneqGateError"),
            "two_qubit_gate": backend.get_number("czError"),
            "fsim": backend.get_number("fsimError"),
        },
    }


def _compute_median_error(errors: Iterable[float | None]) -> float | None:
    known_errors = [error for error in errors if error is not None]
    return round(median(known_errors), 6) if known_errors else None


def _summarize_calibration(device: Device) -> CalibrationSummary:
    """Return the summary, with qubits ranked by the sum of their gate and readout errors."""
    readout_errors = device.readout_errors
    ranked_qubits = sorted(
        (gate_error + readout_error, qubit, gate_error, readout_error)
        for qubit, gate_error in device.gate_errors.items()
        if gate_error is not None and (readout_error := readout_errors[qubit]) is not None
    )
    ranked_couplers = sorted(
        (cz_error, pair) for pair, cz_error in device.cz_errors.items() if cz_error is not None
    )
    return {
        "calibration_time": device.calibration_time,
        "working_qubits": len(device.gate_errors),
        "working_couplers": len(device.cz_errors),
        "median_errors": {
            "gate": _compute_median_error(device.gate_errors.values()),
            "cz": _compute_median_error(device.cz_errors.values()),
            "readout": _compute_median_error(readout_errors.values()),
        },
        "best_qubits": [
            {
                "qubit": qubit,
                "gate_error": round(gate_error, 6),
                "readout_error": round(readout_error, 6),
            }
            for _, qubit, gate_error, readout_error in ranked_qubits[:_MAX_BEST_ENTRIES]
        ],
        "best_couplers": [
            {"qubits": list(pair), "cz_error": round(cz_error, 6)}
            for cz_error, pair in ranked_couplers[:_MAX_BEST_ENTRIES]
        ],
    }


async def _fetch_calibrated_device(call: ToolCall, backend: Backend) -> Device:
    if backend.resource_type != HARDWARE:
        raise CloudError(
            _NO_CALIBRATION_CODE,
            f"{backend.code} is a simulator, so it has no calibration and needs no compilation. "
            "Omit include_calibration.",
        )
    device = await call.cloud.client.fetch_device(backend, call.context.add_warning, ALL_TABLES)
    if device is None:
        raise CloudError(
            _NO_CALIBRATION_CODE, f"Tianyan returned no calibration for {backend.code}."
        )
    with translate_error_code(_NO_CALIBRATION_CODE):
        return require_calibration(device, f"Tianyan's configuration of {backend.code}")


@define_cloud_tool("List Tianyan's backends")
async def list_available_quantum_backends(
    call: ToolCall,
    backend_type: Annotated[
        Literal["all", "quantum_computer", "simulator"],
        Field(description="Kind of backend to list."),
    ] = "all",
) -> BackendListResponse:
    """List the Tianyan quantum computers and simulators that are running now. Needs no key. Even
    those that are not paid use up the account's machine time."""
    running_backends = [
        backend
        for backend in await call.cloud.client.list_backends()
        if backend.resource_type
        and backend.operational_status == "running"
        and backend_type in ("all", backend.resource_type)
    ]
    return {
        "fetched_at": _format_current_time(),
        "backend_type_filter": backend_type,
        "total": len(running_backends),
        "backends": list(map(_summarize_backend, running_backends)),
    }


@define_cloud_tool("Describe a Tianyan backend")
async def get_quantum_backend(
    call: ToolCall,
    identifier: BackendName,
    include_calibration: Annotated[
        StrictBool,
        Field(
            description="Add a chip's best qubits and couplers, and the device_id to compile, "
            "estimate or simulate its noise with. Needs a key."
        ),
    ] = False,
) -> BackendResponse:
    """Give one Tianyan backend's status, size, gates, error rates and disabled parts, whether or
    not it is running. The basic reply needs no key."""
    backend = resolve_backend(identifier, await call.cloud.client.list_backends())
    reply: BackendResponse = {
        "fetched_at": _format_current_time(),
        **_describe_identity(backend),
        "specifications": _describe_specifications(backend) | {"supported_gates": backend.gates},
    }
    if not include_calibration:
        return reply
    device = await _fetch_calibrated_device(call, backend)
    calibrated_reply: CalibratedBackendResponse = {
        **reply,
        "device_id": call.services.store.store_device(call.owner, device),
        "calibration": _summarize_calibration(device),
    }
    return calibrated_reply
