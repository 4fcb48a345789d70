"""The Tianyan client. Reads are retried; a submission is never sent more than once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from ketlab.circuit.device import Device
from ketlab.cloud.models import COMPLETED, FAILED, PROCESSING, CloudTask, SubmissionOutcome
from ketlab.cloud.tianyan.auth import Account
from ketlab.cloud.tianyan.backends import SINGLE_AMPLITUDE_CODE, Backend, parse_backends
from ketlab.cloud.tianyan.messages import (
    RUN_FAILURE_PHRASES,
    TIMEOUT_PHRASES,
    UNAVAILABLE_PHRASES,
    UpstreamMessage,
)
from ketlab.cloud.tianyan.transport import NoResponseError, UpstreamResponse
from ketlab.errors import CloudError, KetlabError
from ketlab.formats.device.config import read_device_config
from ketlab.formats.device.tables import TableSpec
from ketlab.job_protocol import QUERY_ID, REJECTED, SUBMITTED

_BACKENDS_PATH = "/qccp-quantum/experiments/quantum/computer/by/user"
_TOPOLOGY_PATH = "/qccp-quantum/experiments/quantum/computer/config"
_TOPOLOGY_KEYS = "qubits,couplers,coupler_map,disabled_qubits,disabled_couplers"
_EXPERIMENT_PATH = "/qccp-quantum/sdk/experiment"
# A submission that times out is an unknown outcome, so its timeout is longer than that of a read.
_SUBMIT_TIMEOUT_FACTOR = 4
_MIN_SUBMIT_TIMEOUT_SECONDS = 60  # the timeout of the official clients
_MAX_TOKEN_ATTEMPTS = 2  # an expired token gets one new login


class TransientError(CloudError):
    """A read that failed on every attempt, and may succeed after `retry_after` seconds."""

    def __init__(self, code: str, message: str, retry_after: int) -> None:
        super().__init__(code, message, retryable=True)
        self.retry_after = retry_after


def _should_retry_configuration(response: UpstreamResponse) -> bool:
    """Return True for any rejection too, because the fallback topology has no calibration."""
    is_rejected = response.code not in (0, None) and not response.is_token_rejected
    return response.is_transient or is_rejected


def _build_invalid_response_error(description: str) -> CloudError:
    return CloudError("UPSTREAM_INVALID_RESPONSE", f"Tianyan returned an invalid {description}.")


def _build_unknown_outcome(cause: str, message: UpstreamMessage) -> SubmissionOutcome:
    outcome = SubmissionOutcome.create_unknown(message.append_explanation_to(cause))
    return replace(outcome, quotation=message.quotation)


def _parse_query_id(value: object) -> str | None:
    """Return the id as text. It may be an integer above 2^53, so it never becomes a float."""
    text = str(value).strip() if type(value) in (str, int) else ""
    return text if QUERY_ID.fullmatch(text) else None


def _build_auth_headers(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}", "basicToken": token}


class TianyanClient:
    """Tianyan's API, called with one account."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self.transport = account.transport

    async def _send_read_request(
        self,
        method: str,
        path: str,
        *,
        needs_token: bool,
        error_code: str | None = None,
        **request_options: Any,
    ) -> UpstreamResponse:
        """Return a non-transient response. `error_code` overrides the code for getting none."""

        async def send_request(**auth_options: Any) -> UpstreamResponse:
            async with self.account.read_semaphore:
                return await self.transport.send_with_retry(
                    method, path, **auth_options, **request_options
                )

        try:
            if needs_token:
                for _ in range(_MAX_TOKEN_ATTEMPTS):
                    token = await self.account.get_token()
                    response = await send_request(headers=_build_auth_headers(token))
                    if not response.is_token_rejected:
                        break
                    self.account.invalidate_token(token)
            else:
                response = await send_request()
        except NoResponseError as error:
            default_code = "UPSTREAM_TIMEOUT" if error.timed_out else "UPSTREAM_UNAVAILABLE"
            cause = "did not respond in time" if error.timed_out else "could not be reached"
            raise CloudError(
                error_code or default_code, f"Tianyan {cause}. Try again.", retryable=True
            ) from None
        if response.is_transient:
            cause = f"Tianyan is unavailable ({response.summary}). Try again."
            message = self._format_error(response, cause)
            raise TransientError(
                error_code or "UPSTREAM_UNAVAILABLE", message, response.retry_after
            )
        if needs_token and response.is_token_rejected:
            cause = "Tianyan refused a token that it had just issued. Check the key's permissions."
            raise CloudError("SDK_AUTH_FAILED", self._format_error(response, cause))
        return response

    def _format_error(self, response: UpstreamResponse, cause: str) -> str:
        return self.account.parse_message(response).append_to(cause)

    async def list_backends(self) -> list[Backend]:
        """Return every backend that Tianyan lists, running or not. Needs no key."""
        query = {"isToll": "", "labels": "", "apiCode": "byUser"}
        response = await self._send_read_request(
            "GET", _BACKENDS_PATH, needs_token=False, params=query
        )
        if response.status != 200 or response.code not in (200, 0, None):
            cause = f"Tianyan refused to list its backends (HTTP {response.status})."
            raise CloudError("UPSTREAM_REJECTED", self._format_error(response, cause))
        backends = None if response.code is None else parse_backends(response.data)
        if backends is None:
            raise _build_invalid_response_error("list of backends")
        return backends

    async def fetch_device(
        self,
        backend: Backend,
        add_warning: Callable[[str], None],
        required_tables: Collection[TableSpec],
    ) -> Device | None:
        """Return the configuration of `backend`, or else its topology, or else None."""
        path = f"{_EXPERIMENT_PATH}/download/config/{quote(backend.code, safe='')}"
        response = await self._send_read_request(
            "GET", path, needs_token=True, should_retry=_should_retry_configuration
        )
        has_configuration = response.status == 200 and response.code in (0, None)
        document = response.data if has_configuration else await self._fetch_topology(backend)
        label = f"Tianyan's configuration of {backend.code}"
        redact_secrets = self.account.redact_secrets
        try:
            if document is None and not has_configuration:
                backend.parse_disabled_qubits()  # the only check left, so it must be valid
                return None
            device = read_device_config(
                document,
                warn=lambda message: add_warning(f"{label}: {redact_secrets(message)}"),
                required_tables=required_tables,
            )
        except KetlabError as error:
            message = f"{label} is invalid. {redact_secrets(str(error))}"
            raise CloudError("UPSTREAM_INVALID_RESPONSE", message) from None
        return replace(device, backend=backend.code) if has_configuration else device

    async def _fetch_topology(self, backend: Backend) -> dict[str, Any] | None:
        """Return the public topology as a configuration with no calibration."""
        query = {"quantumComputerId": backend.id, "type": "overview", "label": _TOPOLOGY_KEYS}
        try:
            response = await self._send_read_request(
                "GET", _TOPOLOGY_PATH, needs_token=False, params=query
            )
        except CloudError:
            return None
        overview = response.data
        if isinstance(overview, dict) and overview.get("qubits") and overview.get("coupler_map"):
            return {"overview": overview}
        return None

    async def query_task(self, query_id: str) -> CloudTask:
        """Return one task's state. Ids are not batched: one failed task fails the whole query."""
        response = await self._send_read_request(
            "POST",
            f"{_EXPERIMENT_PATH}/result/find",
            needs_token=True,
            error_code="EXPERIMENT_QUERY_UNAVAILABLE",
            json={"query_ids": [query_id]},
        )
        if response.status != 200 or response.code not in (0, None):
            message = self.account.parse_message(response)
            if message.contains_any(RUN_FAILURE_PHRASES):
                return CloudTask(FAILED, failure=message.text)
            cause = (
                f"Tianyan refused the query (HTTP {response.status}). Check the query_id and the "
                "account."
            )
            raise CloudError("EXPERIMENT_QUERY_REJECTED", message.append_to(cause))
        if response.code != 0 or not isinstance(response.data, dict):
            raise _build_invalid_response_error("result")
        match response.data.get("experimentResultModelList"):
            case [] | None:
                return CloudTask(PROCESSING)
            case [dict() as raw_result]:
                if _parse_query_id(raw_result.get("experimentTaskId")) != query_id:
                    raise CloudError(
                        "UPSTREAM_INVALID_RESPONSE", "Tianyan returned the result of another task."
                    )
                return CloudTask(COMPLETED, raw_result)
        raise _build_invalid_response_error("result")

    async def submit_circuits(
        self,
        token: str,
        backend_code: str,
        circuits: Sequence[str],
        shots: int,
        task_name: str,
        lab_name: str | None,
    ) -> SubmissionOutcome:
        """Send the QCIS `circuits` in one POST, with no retry, and return its outcome."""
        body: dict[str, Any] = {
            "circuit": list(circuits),
            "language": "qcis",
            "computerCode": backend_code,
            "shots": shots,
            "name": task_name,
            "lab_id": "",
            "priority": 0,
            "is_verify": True,
        }
        if lab_name is not None:
            body["lab_name"] = lab_name
        if backend_code == SINGLE_AMPLITUDE_CODE:
            body["quantumState"] = 0
        timeout_seconds = max(
            _MIN_SUBMIT_TIMEOUT_SECONDS, _SUBMIT_TIMEOUT_FACTOR * self.transport.timeout_seconds
        )
        path = f"{_EXPERIMENT_PATH}/submit"
        try:
            response = await self.transport.send_once(
                "POST", path, timeout_seconds, json=body, headers=_build_auth_headers(token)
            )
        except NoResponseError as error:
            if not error.maybe_sent:
                message = "Tianyan could not be reached, so no task was created. Try again."
                return SubmissionOutcome(
                    REJECTED, (), "UPSTREAM_UNAVAILABLE", message, retryable=True
                )
            if error.timed_out:
                return SubmissionOutcome.create_unknown("Tianyan did not respond in time.")
            return SubmissionOutcome.create_unknown("The connection was lost.")
        if response.is_token_rejected:
            self.account.invalidate_token(token)
        return self._classify_submission_response(response, len(circuits))

    def _classify_submission_response(
        self, response: UpstreamResponse, circuit_count: int
    ) -> SubmissionOutcome:
        """Return submitted or rejected only if `response` proves it, and otherwise unknown."""
        status = response.status
        code = response.code
        raw_ids = response.data.get("query_ids") if isinstance(response.data, dict) else None
        parsed_ids = list(map(_parse_query_id, raw_ids)) if isinstance(raw_ids, list) else []
        query_ids = tuple(filter(None, parsed_ids))
        is_http_success = 200 <= status < 300
        has_all_ids = len(set(query_ids)) == len(parsed_ids) == circuit_count
        if is_http_success and code == 0 and has_all_ids:
            return SubmissionOutcome(SUBMITTED, query_ids)
        message = self.account.parse_message(response)
        # A gateway may redirect or time out after it has forwarded the request.
        is_ambiguous = status >= 500 or status == 408 or 300 <= status < 400
        if is_ambiguous or (status in (401, 403) and code != 401):
            return SubmissionOutcome.create_unknown(f"Tianyan returned HTTP {status}.", query_ids)
        if query_ids or (is_http_success and code in (0, None)):
            cause = "Tianyan's response did not contain one query id for each circuit."
            return SubmissionOutcome.create_unknown(cause, query_ids)
        if code == 401:
            cause = "The access token had expired, so no task was created. Try again."
        elif message.contains_any(TIMEOUT_PHRASES):
            cause = "Tianyan reported an internal timeout or overload."
            return _build_unknown_outcome(cause, message)
        elif code == 408 or code in range(500, 600):  # Tianyan's rejections have code 1
            cause = f"Tianyan reported error code {code}."
            return _build_unknown_outcome(cause, message)
        else:
            status_suffix = "" if is_http_success else f" (HTTP {status})"
            cause = f"Tianyan refused the submission{status_suffix}, so no task was created."
        retryable = code in (401, 429) or status == 429 or message.contains_any(UNAVAILABLE_PHRASES)
        cause = message.append_explanation_to(cause)
        return SubmissionOutcome(
            REJECTED, (), "SUBMISSION_REJECTED", cause, retryable, message.quotation
        )
