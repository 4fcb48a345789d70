"""Sandbox switches: injected faults, and variants where Tianyan's behaviour is unknown."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

RouteKind = Literal["login", "list", "submit", "status", "result", "config", "other"]
# The suffix says whether the fault occurs before or after the request takes effect.
Fault = Literal[
    "none", "504_before", "504_after", "hang_before", "hang_after", "drop_before", "drop_after",
    "garble_before", "garble_after", "408_before", "408_after", "302_before", "302_after",
    "expire_token", "429", "busy", "code500", "code429", "html", "null",
]  # fmt: skip


class Switches(BaseModel):
    """The sandbox's behaviour, set by `--switches` or `PUT /sandbox/switches`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    faults: dict[RouteKind, list[Fault]] = Field(
        default={}, description="For each route, the faults to inject into its next requests"
    )
    hang_seconds: float = Field(default=90, description="Duration of a `hang` fault")
    pending_seconds: float = Field(default=0, description="Time for which a new task is pending")
    fail_tasks: bool = Field(default=False, description="Accept new tasks, then fail them")
    refuse_submissions: Literal["no", "no_machine_time", "too_wide", "calibrating"] = Field(
        default="no", description="API error with which to reject every submission"
    )
    refuse_repeated_names: bool = Field(
        default=False, description="Reject a task name that the account has already used"
    )
    refuse_logins: bool = Field(default=False, description="Reject every login")
    chip_status: int = Field(
        default=0, description="Status of the chip in the backend list; 0 is running"
    )
    gate_noise: bool = Field(default=True, description="Simulate the chip's gate errors")
    readout_noise: bool = Field(default=True, description="Simulate the chip's readout errors")
    strict_syntax: bool = Field(
        default=True, description="Reject lower case, comments, expressions and exponents in QCIS"
    )
    simulators_take_cx: bool = Field(
        default=False, description="Accept CX, SWAP and CCX on simulators"
    )
    expiry_status: Literal[200, 401, 403] = Field(
        default=200, description="HTTP status for an invalid token"
    )
    expires_in: int | None = Field(
        default=None, description="Token lifetime in seconds in the login response; null omits it"
    )
    login_voids_tokens: bool = Field(
        default=False, description="Invalidate all earlier tokens at each login"
    )
    success_field: bool = Field(default=False, description="Include `success` in responses")
    message_key: Literal["msg", "message"] = Field(
        default="msg", description="Key of a response's message"
    )
    message_form: Literal["json_text", "object", "plain"] = Field(
        default="json_text", description="Encoding of a response's message"
    )
    numbers_as_text: bool = Field(
        default=False, description="Encode the numbers in the backend list as strings"
    )
    config_as_text: bool = Field(
        default=False, description="Encode the chip configuration as a JSON string"
    )
    probability: Literal["json_text", "object", "absent"] = Field(
        default="json_text", description="Encoding of a result's probabilities"
    )
    exact_probabilities: bool = Field(
        default=False, description="Return exact probabilities from simulators, not frequencies"
    )
    probability_decimals: int | None = Field(
        default=None, ge=0, description="Round a result's probabilities to this many decimals"
    )
    max_rows: int | None = Field(
        default=None, ge=0, description="Maximum number of shots included in a result"
    )
    rows_as_text: bool = Field(
        default=False, description="Encode a result's shots as a JSON string"
    )
    task_id_as_text: bool = Field(
        default=False, description="Encode a result's task id as a string, not an integer"
    )
    partial_results: bool = Field(
        default=True, description="Return a query's finished tasks while others are pending"
    )
    unknown_ids_wait: bool = Field(
        default=False, description="Report an unknown task id as pending instead of rejecting it"
    )
    failed_status: int = Field(
        default=1, description="Status that findStatus returns for a failed task"
    )
