"""The outcome of a submission, and the state of a task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ketlab.job_protocol import UNKNOWN

PROCESSING = "processing"
COMPLETED = "completed"
FAILED = "failed"
_UNKNOWN_ADVICE = (
    "Look for its name in the Tianyan console. If the console shows no task, submit with a new "
    "request_id."
)
_FORMAT_1_ADVICE = "Look for its name in the Tianyan console before you repeat it."


def update_stored_advice(message: str) -> str:
    """Replace the advice of journal format 1, which is to repeat a call that sends nothing."""
    return message.replace(_FORMAT_1_ADVICE, _UNKNOWN_ADVICE)


@dataclass(frozen=True)
class SubmissionOutcome:
    """The outcome of one POST."""

    status: str
    query_ids: tuple[str, ...] = ()
    error_code: str | None = None
    message: str | None = None
    retryable: bool = False  # certainly no task was created, and the same request may succeed
    quotation: str = ""  # Tianyan's own text, which may quote the circuit and so is never journaled

    @property
    def reply_message(self) -> str:
        """`message`, followed by `quotation` in the call that sent the POST."""
        return f"{self.message}{self.quotation}"

    @classmethod
    def create_unknown(cls, cause: str, query_ids: Sequence[str] = ()) -> "SubmissionOutcome":
        """Return the outcome of a POST that may have created a task. `cause` is a sentence."""
        message = f"{cause} The task may exist, so it was not sent again. {_UNKNOWN_ADVICE}"
        return cls(UNKNOWN, tuple(query_ids), "SUBMISSION_OUTCOME_UNKNOWN", message)


class CloudTask(NamedTuple):
    """A task's status, with its unparsed result if it completed, or the reason if it failed."""

    status: str
    raw_result: Mapping[str, Any] = {}
    failure: str | None = None
