"""The sandbox's handlers for Tianyan's routes."""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Mapping
from typing import Any

from cachetools import FIFOCache

from ketlab.sandbox.backends import (
    BACKEND_CODES,
    CHIP_CODE,
    MAX_SHOTS,
    SandboxBackends,
    build_ideal_readout_config,
)
from ketlab.sandbox.switches import Switches
from ketlab.sandbox.tasks import SandboxTaskStore, TaskFailedError
from ketlab.sandbox.validation import SandboxApiError, check_batch, check_circuit

RequestFields = Mapping[str, Any]
ACCOUNT_FIELD = "sandbox account"  # added to a request's fields: the account that owns its token
_MAX_BATCH_SIZE = 50  # circuits in a submission, or ids in a query


def _replace_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JSON allows but SQLite cannot store."""
    return text.encode(errors="replace").decode()


def _require_string_list(fields: RequestFields, key: str) -> list[str]:
    values = fields.get(key)
    if not (
        isinstance(values, list)
        and 0 < len(values) <= _MAX_BATCH_SIZE
        and all(isinstance(value, str) for value in values)
    ):
        raise SandboxApiError(f"{key} must be an array of 1 to {_MAX_BATCH_SIZE} strings")
    return [_replace_surrogates(value) for value in values]


def _require_backend_code(fields: RequestFields) -> str:
    backend_code = fields.get("computerCode")
    if backend_code not in BACKEND_CODES:
        raise SandboxApiError("The quantum computer does not exist")
    return str(backend_code)


def _convert_scalar_to_text(value: object) -> object:
    """Return a scalar as a string, with None as "". Return a list unchanged."""
    if isinstance(value, list):
        return value
    return "" if value is None else str(value)


class SandboxService:
    """Each public method takes a request's fields, and returns the response's `data`."""

    def __init__(
        self, backends: SandboxBackends, task_store: SandboxTaskStore, switches: Switches
    ) -> None:
        self._backends = backends
        self._task_store = task_store
        self.switches = switches
        self.account_by_token: FIFOCache[str, str] = FIFOCache(4096)

    def log_in(self, fields: RequestFields) -> Any:
        """Issue an access token for any non-empty key. The account is the key's SHA-256 hash."""
        open_id = fields.get("openId")
        if self.switches.refuse_logins or fields.get("grant_type") != "openId" or not open_id:
            raise SandboxApiError("Login failed", "登录失败")
        if self.switches.login_voids_tokens:
            self.account_by_token.clear()
        token = f"sandbox-{secrets.token_urlsafe(24)}"
        self.account_by_token[token] = hashlib.sha256(open_id.encode()).hexdigest()
        data: dict[str, Any] = {"access_token": token}
        if self.switches.expires_in is not None:
            data["expires_in"] = self.switches.expires_in
        return data

    def list_backend_details(self, _: RequestFields) -> Any:
        """Return every backend with all its fields."""
        backends = self._backends.list_backends(self.switches.chip_status)
        if not self.switches.numbers_as_text:
            return backends
        return [
            {key: _convert_scalar_to_text(value) for key, value in backend.items()}
            for backend in backends
        ]

    def list_backend_summaries(self, _: RequestFields) -> Any:
        """Return every backend's id, billing flag, status, code and label."""
        return [
            {
                "id": backend["id"],
                "isToll": backend["isToll"],
                "status": backend["status"],
                "code": backend["code"],
                "label": backend["labels"],
            }
            for backend in self._backends.list_backends(self.switches.chip_status)
        ]

    def get_config(self, fields: RequestFields) -> Any:
        """Return the chip's configuration, including its calibration."""
        if fields.get("code") != CHIP_CODE:
            raise SandboxApiError("Only hardware has a configuration")
        config = self._backends.config
        # Otherwise the estimator would correct readout errors that do not occur.
        if not self.switches.readout_noise:
            config = config | {"readout": build_ideal_readout_config(self._backends.qubit_names)}
        return json.dumps(config) if self.switches.config_as_text else config

    def get_topology(self, _: RequestFields) -> Any:
        """Return the chip's qubits and couplers, and which of them are disabled."""
        config = self._backends.config
        overview = config["overview"]
        return {
            "qubits": overview.get("qubits"),
            "couplers": overview.get("couplers"),
            "coupler_map": overview.get("coupler_map"),
            "disabled_qubits": config.get("disabledQubits"),
            "disabled_couplers": config.get("disabledCouplers"),
        }

    def verify_circuit(self, fields: RequestFields) -> Any:
        """Raise SandboxApiError if the backend would reject the circuit in `qcis`."""
        check_circuit(
            str(fields.get("qcis")),
            _require_backend_code(fields),
            self._backends.chip,
            self.switches,
            self._task_store.create_context(),
        )

    def submit_tasks(self, fields: RequestFields) -> Any:
        """Validate a batch, create one task per circuit, and return the task ids."""
        circuits = _require_string_list(fields, "circuit")
        backend_code = _require_backend_code(fields)
        shots = fields.get("shots")
        if type(shots) is not int or not 0 < shots <= MAX_SHOTS:
            raise SandboxApiError(f"shots must be from 1 to {MAX_SHOTS}")
        if fields.get("language") != "qcis" or fields.get("noise") or fields.get("quantumState"):
            raise SandboxApiError(
                "The sandbox requires language qcis, no noise, and quantumState 0 or unset"
            )
        context = self._task_store.create_context()
        check_batch(circuits, backend_code, self._backends.chip, self.switches, context)
        name = _replace_surrogates(str(fields.get("name") or ""))
        task_ids = self._task_store.add_tasks(
            circuits, backend_code, shots, name, fields[ACCOUNT_FIELD], self.switches
        )
        return {"query_ids": task_ids}

    def _find_queried_tasks(self, fields: RequestFields) -> list[sqlite3.Row | None]:
        """Return the tasks in `query_ids`. An unknown id is None if `unknown_ids_wait` is set."""
        task_ids = _require_string_list(fields, "query_ids")
        tasks = [self._task_store.find_task(task_id, fields[ACCOUNT_FIELD]) for task_id in task_ids]
        if None in tasks and not self.switches.unknown_ids_wait:
            raise SandboxApiError("The task does not exist")
        return tasks

    def _build_result_item(self, task: sqlite3.Row | None) -> dict[str, Any] | None:
        """Return the task's result in the format that the switches select, or None if pending."""
        if task is None:
            return None
        switches = self.switches
        item = self._task_store.poll_result(task, switches)
        if item is None:
            return None
        probabilities = item.pop("probability", None)
        if probabilities and switches.probability != "absent":
            if switches.probability_decimals is not None:
                probabilities = {
                    bitstring: round(probability, switches.probability_decimals)
                    for bitstring, probability in probabilities.items()
                }
            if switches.probability == "json_text":
                probabilities = json.dumps(probabilities)
            item["probability"] = probabilities
        if "resultStatus" in item:
            if switches.max_rows is not None:
                del item["resultStatus"][1 + switches.max_rows :]  # row 0 lists the qubits
            if switches.rows_as_text:
                item["resultStatus"] = json.dumps(item["resultStatus"])
        item["experimentTaskId"] = task["id"] if switches.task_id_as_text else int(task["id"])
        return item

    def get_results(self, fields: RequestFields) -> Any:
        """Return the results of the finished tasks in `query_ids`."""
        items = [self._build_result_item(task) for task in self._find_queried_tasks(fields)]
        finished_items = []
        if self.switches.partial_results or all(items):
            finished_items = [item for item in items if item]
        return {"experimentResultModelList": finished_items}

    def get_status(self, fields: RequestFields) -> Any:
        """Return status 0 if every task in `query_ids` has finished, or 1 if one is pending."""
        tasks = self._find_queried_tasks(fields)
        try:
            are_all_finished = all(self._build_result_item(task) for task in tasks)
        except TaskFailedError:
            return {"status": self.switches.failed_status}
        return {"status": 0 if are_all_finished else 1}

    def get_circuits(self, fields: RequestFields) -> Any:
        """Return the submitted QCIS of each task in `query_ids`."""
        return [
            dict.fromkeys(("qcis", "mapQcis", "computerQcis"), task["qcis"])
            for task in self._find_queried_tasks(fields)
            if task
        ]
