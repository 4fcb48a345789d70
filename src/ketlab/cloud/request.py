"""The circuits and options that one tool call submits."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ketlab.circuit.device import Device
from ketlab.cloud.tianyan.backends import canonicalize_backend_code
from ketlab.cloud.tianyan.validation import check_batch
from ketlab.errors import translate_error_code
from ketlab.formats.qcis.job import JobText


class PostPayload(NamedTuple):
    """The circuits of one POST, each with a label for error messages, and the shots per circuit."""

    circuits: Sequence[tuple[str, JobText]]
    shots: int

    @property
    def texts(self) -> list[str]:
        """The QCIS of each circuit."""
        return [circuit.text for _, circuit in self.circuits]


@dataclass(frozen=True)
class SubmissionRequest:
    """A call's submission: one POST for an experiment, or one for each job of an estimate."""

    computer_code: str
    posts: Sequence[PostPayload]
    name: str
    lab_name: str | None
    allow_hardware: bool
    argument_error_code: str  # the tool's error code for an invalid argument
    plan: dict[str, Any] | None = None  # an estimate's manifest before submission
    device: Device | None = None  # the device that the circuits were compiled for
    # The same arguments with grouping "none", the default of some entries of journal format 1.
    ungrouped: "SubmissionRequest | None" = None

    @property
    def circuit_count(self) -> int:
        """The number of circuits in all POSTs."""
        return sum(len(post.circuits) for post in self.posts)

    @property
    def shots(self) -> int | list[int]:
        """The shots per circuit, or a list with a count for each POST if they differ."""
        shots_by_post = [post.shots for post in self.posts]
        return shots_by_post if len(set(shots_by_post)) > 1 else max(shots_by_post, default=0)

    @property
    def total_shots(self) -> int:
        """The shots of all circuits together."""
        return sum(len(post.circuits) * post.shots for post in self.posts)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what is submitted. The journal stores it, so its input must not change."""
        backend_code = canonicalize_backend_code(self.computer_code)
        texts = [post.texts for post in self.posts]
        hash_input = [backend_code, texts, self.shots, self.name, self.lab_name, self.plan]
        return hashlib.sha256(json.dumps(hash_input).encode()).hexdigest()

    @property
    def variants(self) -> "dict[str, SubmissionRequest]":
        """The requests that a journal entry of these arguments may record, by fingerprint."""
        return {request.fingerprint: request for request in (self, self.ungrouped) if request}

    def check_batches(self) -> None:
        """Raise CloudError if a POST is not a valid hardware batch."""
        with translate_error_code(self.argument_error_code):
            for post in self.posts:
                check_batch([circuit for _, circuit in post.circuits])
