"""The manifest: everything needed to compute an estimate later. It holds no credential.

Version 1 has one job for each term, on the term's own qubits. Version 2 names each job's basis and
does not list its terms: a term belongs to the first basis that it is compatible with.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ketlab.circuit.pauli import Pauli, Term, format_pauli
from ketlab.estimator.jobs import MeasurementJob
from ketlab.estimator.statistics import Fidelities, get_correctable_fidelities
from ketlab.job_protocol import NOT_SUBMITTED


class JobSubmissionStatus(NamedTuple):
    """The outcome of one job's submission."""

    status: str = NOT_SUBMITTED
    query_id: str | None = None
    error_code: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the submission fields of a job in a manifest."""
        return {"status": self.status, "query_id": self.query_id, "error_code": self.error_code}


def serialize_job(job: MeasurementJob, version: int) -> dict[str, Any]:
    """Return the measurement fields of `job` in a manifest of `version`."""
    fields = {
        "circuit_index": job.circuit_index,
        "pauli": format_pauli(job.basis),
        "qubits": list(job.qubits),
    }
    return fields if version == 1 else fields | {"fold": job.fold, "shots": job.shots}


def serialize_observable(observable: Sequence[Term]) -> list[dict[str, Any]]:
    """Return `observable` as a list of JSON terms."""
    return [
        {"pauli": format_pauli(pauli), "coefficient": coefficient}
        for pauli, coefficient in observable
    ]


@dataclass(frozen=True)
class Manifest:
    """An estimate's observable and jobs, with one submission status for each job."""

    version: int
    observable: Sequence[Term]
    circuit_count: int
    grouping: str
    groups: Mapping[Pauli, Sequence[Term]]  # keyed by measurement basis
    jobs: Sequence[MeasurementJob]
    submission_statuses: Sequence[JobSubmissionStatus]
    # Properties of the backend at the time of submission.
    simulator: bool = False
    readout: Mapping[int, Fidelities] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON before submission; `complete_manifest` sets the backend's properties."""
        document: dict[str, Any] = {
            "version": self.version,
            "circuit_count": self.circuit_count,
            "observable": serialize_observable(self.observable),
        }
        if self.version > 1:
            document |= {"grouping": self.grouping, "simulator": False, "readout": {}}
        document["jobs"] = [
            serialize_job(job, self.version) | status.to_json()
            for job, status in zip(self.jobs, self.submission_statuses, strict=True)
        ]
        return document


def select_readout_fidelities(
    document: dict[str, Any], device_fidelities: Mapping[int, Fidelities]
) -> dict[str, list[float]]:
    """Return the correctable fidelities of the qubits that the manifest `document` measures."""
    qubits = sorted({qubit for job in document["jobs"] for qubit in job["qubits"]})
    return {
        str(qubit): list(device_fidelities[qubit])
        for qubit in qubits
        if get_correctable_fidelities([qubit], device_fidelities)
    }


def complete_manifest(
    document: dict[str, Any],
    statuses: Sequence[JobSubmissionStatus],
    is_simulator: bool,
    readout: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the manifest `document` with its jobs' `statuses` and the backend's properties."""
    jobs = [job | status.to_json() for job, status in zip(document["jobs"], statuses, strict=True)]
    if document["version"] > 1:
        document = document | {"simulator": is_simulator, "readout": readout}
    return document | {"jobs": jobs}
