"""Fetch the device that a hardware submission is checked against, before anything is sent."""

from collections.abc import Callable
from typing import Any

from ketlab.circuit.device import Device
from ketlab.cloud.tianyan.backends import Backend
from ketlab.cloud.tianyan.client import TianyanClient
from ketlab.errors import format_value
from ketlab.estimator.statistics import get_correctable_fidelities
from ketlab.formats.device.tables import READOUT_TABLES


def _find_uncorrectable_qubits(plan: dict[str, Any], device: Device | None) -> list[int]:
    measured_qubits = {qubit for job in plan["jobs"] for qubit in job["qubits"]}
    readout = device.readout_fidelities if device else {}
    return sorted(
        qubit for qubit in measured_qubits if get_correctable_fidelities([qubit], readout) is None
    )


async def fetch_submission_device(
    client: TianyanClient,
    backend: Backend,
    plan: dict[str, Any] | None,
    add_warning: Callable[[str], None],
) -> Device | None:
    """Return the device of `backend`, and warn about missing calibration.

    `plan` is the manifest of an estimate, whose standard error depends on the readout tables.
    """
    device = await client.fetch_device(backend, add_warning, READOUT_TABLES if plan else ())
    if device is None:
        add_warning(
            "Tianyan returned no chip configuration, so qubits and couplers were not checked."
        )
    if plan and (qubits := _find_uncorrectable_qubits(plan, device)):
        add_warning(
            f"Tianyan returned no usable readout fidelities for qubits {format_value(qubits)}, so "
            "the result may have a raw_standard_error but no standard_error."
        )
    return device
