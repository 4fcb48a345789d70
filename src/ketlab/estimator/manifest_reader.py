"""Parse a manifest of either version, and reject one that no estimate could have produced."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ketlab import validation
from ketlab.circuit.pauli import Pauli, Term, format_pauli, get_pauli_wires
from ketlab.errors import InvalidInputError, error_context, format_value
from ketlab.estimator.grouping import group_terms
from ketlab.estimator.jobs import (
    MAX_CIRCUITS,
    QUBIT_WISE,
    UNFOLDED_FACTORS,
    UNGROUPED,
    ZNE_FOLD_FACTORS,
    MeasurementJob,
    normalize_observable,
)
from ketlab.estimator.manifest import (
    JobSubmissionStatus,
    Manifest,
    serialize_job,
    serialize_observable,
)
from ketlab.estimator.statistics import Fidelities, is_correctable
from ketlab.formats.hamiltonian.reader import read_hamiltonian, read_pauli
from ketlab.job_protocol import NOT_SUBMITTED, QUERY_ID, REJECTED, SUBMITTED, UNKNOWN
from ketlab.runtime.context import ExecutionContext
from ketlab.settings import MAX_MANIFEST_JOBS

_ERROR_CODE = re.compile(r"[A-Z_]{1,64}")
_VERSION_1_KEYS = ("version", "circuit_count", "observable", "jobs")
_KEYS_BY_VERSION = {1: _VERSION_1_KEYS, 2: (*_VERSION_1_KEYS, "grouping", "simulator", "readout")}
_MAX_SHOTS = 1 << 53  # exactly representable as a float


def _build_modification_error(cause: str) -> InvalidInputError:
    return InvalidInputError(f"{cause} Pass the manifest unmodified, or its estimate_id.")


def _is_full_match(pattern: re.Pattern[str], value: object) -> bool:
    return isinstance(value, str) and pattern.fullmatch(value) is not None


def _parse_submission_status(fields: Mapping[str, Any]) -> JobSubmissionStatus:
    status = validation.require_choice(
        fields.get("status"), "status", (SUBMITTED, REJECTED, UNKNOWN, NOT_SUBMITTED)
    )
    for key, pattern, is_required in (
        ("query_id", QUERY_ID, status == SUBMITTED),
        ("error_code", _ERROR_CODE, status in (REJECTED, UNKNOWN)),
    ):
        value = fields.get(key)
        is_valid = _is_full_match(pattern, value) if is_required else value is None
        if not is_valid:
            expected = f"a string matching {pattern.pattern}" if is_required else "null"
            raise InvalidInputError(
                f"The {key} of a {status} job must be {expected}, got {format_value(value)}."
            )
    return JobSubmissionStatus(status, fields.get("query_id"), fields.get("error_code"))


def _parse_job(fields: Mapping[str, Any], version: int) -> MeasurementJob:
    circuit_index = validation.require_integer(fields.get("circuit_index"), "circuit_index")
    basis = read_pauli(fields.get("pauli"), 0, allow_any_wire=True)
    qubits = validation.require_wire_list(fields.get("qubits"), "qubits")
    job = MeasurementJob(circuit_index, basis, qubits)
    if version > 1:
        fold = validation.require_integer(fields.get("fold"), "fold", 1)
        shots = validation.require_integer(fields.get("shots"), "shots", 1)
        job = job._replace(fold=fold, shots=shots)
        has_valid_qubits = len(qubits) == len(basis)
    else:
        has_valid_qubits = list(qubits) == get_pauli_wires(basis)
    valid_keys = (*serialize_job(job, version), *JobSubmissionStatus().to_json())
    validation.reject_unknown_keys(fields, "A job", valid_keys)
    if not has_valid_qubits or fields["pauli"] != format_pauli(basis) or job.shots > _MAX_SHOTS:
        raise _build_modification_error("The job's pauli, qubits or shots were changed.")
    return job


def _rebuild_groups(
    observable: Sequence[Term],
    jobs: Sequence[MeasurementJob],
    grouping: str,
    context: ExecutionContext,
) -> dict[Pauli, list[Term]]:
    bases = list(dict.fromkeys(job.basis for job in jobs))
    groups = group_terms(observable, grouping, context, bases)
    if [basis for basis, _ in groups] != bases:
        raise _build_modification_error("The manifest's jobs do not measure its observable.")
    return dict(groups)


def _check_jobs(manifest: Manifest) -> None:
    """Require every basis at every fold for every circuit, in order, and one layout per circuit."""
    jobs = manifest.jobs
    folds = ZNE_FOLD_FACTORS if any(job.fold > 1 for job in jobs) else UNFOLDED_FACTORS
    expected_settings = [
        (circuit_index, basis, fold)
        for circuit_index in range(manifest.circuit_count)
        for basis in manifest.groups
        for fold in folds
    ]
    settings = [job.setting for job in jobs]
    if manifest.version > 1:  # consecutive copies of a job are valid
        settings = [setting for setting, _ in groupby(settings)]
    if settings != expected_settings:
        raise _build_modification_error("The manifest's observable or jobs were changed.")
    for _, circuit_jobs in groupby(jobs, key=lambda job: job.circuit_index):
        layout = {
            (wire, qubit)
            for job in circuit_jobs
            for wire, qubit in zip(get_pauli_wires(job.basis), job.qubits, strict=True)
        }
        wires = {wire for wire, _ in layout}
        qubits = {qubit for _, qubit in layout}
        if not len(layout) == len(wires) == len(qubits):
            raise _build_modification_error(
                "The manifest's jobs disagree on which qubit holds a wire."
            )
    query_ids = [status.query_id for status in manifest.submission_statuses if status.query_id]
    if len(set(query_ids)) < len(query_ids):
        raise _build_modification_error("Two of the manifest's jobs have the same query_id.")


def _parse_readout(raw_readout: object, jobs: Sequence[MeasurementJob]) -> dict[int, Fidelities]:
    measured_qubits = {str(qubit) for job in jobs for qubit in job.qubits}
    readout = {}
    for qubit, raw_pair in validation.require_object(raw_readout, "readout").items():
        label = f"readout[{format_value(qubit)}]"
        if qubit not in measured_qubits:
            raise _build_modification_error(f"{label} is for a qubit that no job measures.")
        pair = [
            validation.require_number(fidelity, label)
            for fidelity in validation.require_list(raw_pair, label)
        ]
        if len(pair) != 2 or max(pair) > 1 or not is_correctable((pair[0], pair[1])):
            raise _build_modification_error(
                f"{label} must be a pair of usable fidelities, got {format_value(pair)}."
            )
        readout[int(qubit)] = pair[0], pair[1]
    return readout


def read_manifest(document: object, context: ExecutionContext) -> Manifest:
    """Parse and validate `document`, a manifest as a JSON object or as JSON text."""
    if isinstance(document, str):
        document = validation.decode_json(document, "The manifest")
    fields = validation.require_object(document, "The manifest")
    version = validation.require_integer(fields.get("version"), "version")
    if version not in _KEYS_BY_VERSION:
        raise InvalidInputError(
            f"The manifest's version must be 1 or 2, got {format_value(version)}."
        )
    validation.reject_unknown_keys(fields, "A manifest", _KEYS_BY_VERSION[version])
    circuit_count = validation.require_integer(fields.get("circuit_count"), "circuit_count", 1)
    raw_terms = validation.require_list(fields.get("observable"), "observable")
    raw_jobs = validation.require_list(fields.get("jobs"), "jobs")
    if circuit_count > MAX_CIRCUITS or len(raw_jobs) > MAX_MANIFEST_JOBS:
        raise InvalidInputError(
            f"A manifest has at most {MAX_CIRCUITS} circuits and {MAX_MANIFEST_JOBS} jobs, got "
            f"{format_value(circuit_count)} and {len(raw_jobs)}."
        )
    observable = normalize_observable(
        read_hamiltonian(raw_terms, "observable", 0, context, allow_any_wire=True)
    )
    if raw_terms != serialize_observable(observable):
        raise _build_modification_error("The manifest's observable was changed.")
    jobs = []
    statuses = []
    for index, raw_job in enumerate(context.iterate_with_checks(raw_jobs)):
        with error_context(f"jobs[{index}]"):
            job_fields = validation.require_object(raw_job, "A job")
            jobs.append(_parse_job(job_fields, version))
            statuses.append(_parse_submission_status(job_fields))
    grouping = UNGROUPED
    is_simulator = False
    readout = {}
    if version > 1:
        grouping = validation.require_choice(
            fields.get("grouping"), "grouping", (QUBIT_WISE, UNGROUPED)
        )
        is_simulator = validation.require_boolean(fields.get("simulator"), "simulator")
        readout = _parse_readout(fields.get("readout"), jobs)
    if is_simulator and readout:
        raise _build_modification_error("readout must be empty when simulator is true.")
    groups = _rebuild_groups(observable, jobs, grouping, context)
    manifest = Manifest(
        version, observable, circuit_count, grouping, groups, jobs, statuses, is_simulator, readout
    )
    _check_jobs(manifest)
    return manifest
