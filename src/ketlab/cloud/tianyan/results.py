"""Parse the result of a Tianyan task."""

from collections.abc import Mapping
from typing import Any

from ketlab import validation
from ketlab.errors import InvalidInputError, KetlabError
from ketlab.estimator.job_result import JobResult
from ketlab.estimator.probabilities import parse_probabilities


def _decode_field(raw_result: Mapping[str, Any], key: str) -> object:
    return validation.decode_if_text(raw_result.get(key), key)


def _parse_shot_table(raw_table: object) -> tuple[list[int] | None, list[list[int]]]:
    """Return the measured qubits, which are the header of resultStatus, and its rows of shots."""
    if raw_table in (None, "", []):
        return None, []
    header, *rows = validation.require_list(raw_table, "resultStatus")
    qubits = list(validation.require_wire_list(header, "The header of resultStatus"))
    for row in rows:
        # Compared by repr, because True and 1.0 equal 1.
        if not isinstance(row, list) or len(row) != len(qubits) or set(map(repr, row)) - {"0", "1"}:
            raise InvalidInputError(
                f"Each shot in resultStatus must be a list of {len(qubits)} bits, each 0 or 1."
            )
    return qubits, rows


def parse_result(raw_result: Mapping[str, Any]) -> JobResult:
    """Parse an element of Tianyan's result list. Shots are kept if `probability` is invalid."""
    qubits, rows = _parse_shot_table(_decode_field(raw_result, "resultStatus"))
    try:
        raw_probabilities = _decode_field(raw_result, "probability")
        probabilities = parse_probabilities(raw_probabilities, len(qubits) if qubits else None)
    except KetlabError as error:
        if not rows:
            raise
        return JobResult(qubits, rows, None, probability_error=str(error))
    if probabilities is not None:
        return JobResult(qubits, rows, probabilities.by_outcome, probabilities.rounding_error)
    if not rows:
        raise InvalidInputError("The result has neither probabilities nor shots.")
    return JobResult(qubits, rows, None)
