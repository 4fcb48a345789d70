"""Operator settings, read from the environment once at start-up."""

import os
import re
import sys
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import platformdirs
import psutil
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
)

from ketlab.errors import SettingError

MIB = 1 << 20
MAX_MANIFEST_JOBS = 4096
_MIN_SECRET_BYTES = 32
_HARDWARE_SWITCH_VARIABLE = "TIANYAN_ALLOW_HARDWARE_SUBMISSION"
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # how os.environ represents undecodable bytes
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")


def is_loopback(host: str) -> bool:
    """Return True if `host` is "localhost" or a loopback IP address, with or without brackets."""
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read_cgroup_limit(file_name: str) -> list[int]:
    """Return the integers in a cgroup file, or [] if the file is missing or contains `max`."""
    try:
        return [int(token) for token in (_CGROUP_DIRECTORY / file_name).read_text().split()]
    except (OSError, ValueError):
        return []


def _compute_default_memory_bytes() -> int:
    """Return half of the smallest of the physical memory, cgroup limits and resource limits."""
    limits = [psutil.virtual_memory().total]
    limits += _read_cgroup_limit("memory.max")
    limits += _read_cgroup_limit("memory/memory.limit_in_bytes")
    if sys.platform != "win32":
        import resource

        for resource_id in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            soft_limit, _ = resource.getrlimit(resource_id)
            limits.append(soft_limit)
    return min(limit for limit in limits if limit > 0) // 2


def _count_usable_cores() -> int:
    """Return the number of cores allowed by the CPU affinity mask and the cgroup quota."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    match _read_cgroup_limit("cpu.max"):
        case [quota, period]:
            quota_core_count = -(-quota // period)  # ceiling division
            return min(core_count or 1, quota_core_count)
    return core_count or 1


def define_setting(variable: str, description: str, **field_options: Any) -> Any:
    """Return a pydantic field that is read from the environment variable `variable`."""
    return Field(validation_alias=variable, description=description, **field_options)


def _define_limit(suffix: str, default: int, description: str) -> Any:
    return define_setting(f"FLAGQUANTUM_MCP_MAX_{suffix}", description, default=default)


def require_secure_url(text: str) -> str:
    """Return the URL without a trailing slash. Raise ValueError if it could expose a key."""
    message = "must be HTTPS, or HTTP to loopback, with no user name or query"
    try:
        url = urlsplit(text.strip())
        is_loopback_http = url.scheme == "http" and is_loopback(url.hostname or "")
        has_valid_host = url.hostname and url.port != 0
    except ValueError:  # urllib's message would quote the URL
        raise ValueError(message) from None
    is_secure = url.scheme == "https" or is_loopback_http
    has_extra_components = "@" in url.netloc or url.query or url.fragment
    if not is_secure or not has_valid_host or has_extra_components:
        raise ValueError(message)
    return url.geturl().rstrip("/")


def _parse_comma_separated(text: str) -> list[str]:
    if "*" in text:
        raise ValueError("must list exact names; the wildcard * is not supported")
    return [name.strip() for name in text.split(",") if name.strip()]


def _validate_host_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names or not all(re.fullmatch(r"[\w.:\[\]-]+", name) for name in names):
        raise ValueError("must be comma-separated host names, such as ketlab.example.com")
    return names


def _validate_secret_length(secret: SecretStr) -> SecretStr:
    if len(secret.get_secret_value().encode()) < _MIN_SECRET_BYTES:
        raise ValueError(f"must be at least {_MIN_SECRET_BYTES} bytes long")
    return secret


BooleanString = Literal["true", "false"]
LongSecret = Annotated[SecretStr, AfterValidator(_validate_secret_length)]
NameList = Annotated[tuple[str, ...], BeforeValidator(_parse_comma_separated)]

# The fields that code names by string, as types, so that mypy checks each use.
TimeoutName = Literal["max_seconds", "max_train_seconds"]
LimitName = Literal[
    "max_cloud_batch",
    "max_cloud_chars",
    "max_cloud_jobs",
    "max_cloud_shots",
    "max_export_chars",
    "max_gates",
    "max_qubits",
    "max_shots",
    "max_terms",
    "max_text_bytes",
    "max_topologies",
    "max_values",
]
SettingName = Literal[
    TimeoutName,
    LimitName,
    "allowed_hosts",
    "api_key",
    "cache_dir",
    "database",
    "enforcement",
    "fingerprint_key",
    "identity_mode",
    "key_version",
    "max_memory_bytes",
    "open_id",
    "pepper",
    "rate_limit",
    "shard_command",
    "shard_memory_bytes",
    "state_dir",
    "verify",
]


class EnvironmentSettings(BaseModel):
    """A group of settings whose validation aliases are environment variable names."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def is_set(self, field: SettingName) -> bool:
        """Return True if `field` was set explicitly rather than left at its default."""
        return field in self.model_fields_set

    @classmethod
    def get_variable_name(cls, field: SettingName) -> str:
        """Return the name of the environment variable that sets `field`."""
        return str(cls.model_fields[field].validation_alias)


SettingsT = TypeVar("SettingsT", bound=EnvironmentSettings)


class Settings(EnvironmentSettings):
    """The settings common to all identity modes."""

    # An ir document contains 2^n_wires, and Python cannot parse an integer of over 4,300 digits.
    max_qubits: PositiveInt = define_setting(
        "FLAGQUANTUM_MCP_MAX_QUBITS",
        "Maximum number of wires in a circuit or topology",
        default=4096,
        le=14_000,
    )
    max_gates: PositiveInt = _define_limit(
        "GATES", 200_000, "Maximum number of instructions in a circuit, after expansion"
    )
    max_text_bytes: PositiveInt = _define_limit(
        "IR_BYTES",
        4 * MIB,
        "Maximum size of an input circuit; if set explicitly, also of a returned `ir_json`",
    )
    max_export_chars: PositiveInt = _define_limit(
        "QASM_CHARS", 16 * MIB, "Maximum length of exported OpenQASM, QCIS or a diagram"
    )
    max_topologies: PositiveInt = _define_limit(
        "COMPARE_TOPOLOGIES", 16, "Maximum number of topologies in one comparison"
    )
    max_terms: PositiveInt = _define_limit(
        "HAMILTONIAN_TERMS", 10_000, "Maximum number of Pauli terms in one call"
    )
    max_values: PositiveInt = _define_limit(
        "RESPONSE_VALUES", 4 * MIB, "Maximum number of values in the output rows of one simulation"
    )
    max_train_seconds: PositiveInt | None = define_setting(
        "FLAGQUANTUM_MCP_MAX_TRAIN_SECONDS",
        "Timeout of a training call; defaults to `KETLAB_MAX_SECONDS`",
        default=None,
    )
    max_shots: PositiveInt = define_setting(
        "KETLAB_MAX_SHOTS", "Maximum number of shots in a local simulation", default=1_000_000
    )
    max_seconds: PositiveInt = define_setting(
        "KETLAB_MAX_SECONDS", "Timeout of one tool call", default=50
    )
    max_reply_bytes: int = define_setting(
        "KETLAB_MAX_REPLY_BYTES", "Maximum size of a reply's JSON text", default=48_000, ge=2000
    )
    max_memory_bytes: PositiveInt = define_setting(
        "KETLAB_MAX_MEMORY_BYTES",
        "Memory shared by all running simulations; defaults to half of the process's memory limit",
        default_factory=_compute_default_memory_bytes,
    )
    store_bytes: PositiveInt = define_setting(
        "KETLAB_STORE_BYTES", "Memory for stored circuits and omitted results", default=256 * MIB
    )
    thread_count: PositiveInt = define_setting(
        "KETLAB_THREADS",
        "Threads per simulation; defaults to the number of cores available to the process",
        default_factory=_count_usable_cores,
    )
    cache_dir: Path = define_setting(
        "KETLAB_CACHE_DIR",
        "Directory for compiled kernels; defaults to the platform's cache directory",
        default_factory=lambda: platformdirs.user_cache_path("ketlab"),
    )
    shard_command: str | None = define_setting(
        "KETLAB_SHARD_COMMAND",
        "`torchrun` command that launches the ranks for statevectors too large for this server",
        default=None,
    )
    shard_memory_bytes: PositiveInt | None = define_setting(
        "KETLAB_SHARD_MEMORY_BYTES",
        "Total memory of the `KETLAB_SHARD_COMMAND` ranks; defaults to the server's memory limit",
        default=None,
    )
    host: str = define_setting("TIANYAN_MCP_HOST", "HTTP bind address", default="127.0.0.1")
    port: int = define_setting("TIANYAN_MCP_PORT", "HTTP port", default=8105, ge=1, le=65535)
    allowed_hosts: Annotated[NameList, AfterValidator(_validate_host_names)] = define_setting(
        "TIANYAN_MCP_ALLOWED_HOSTS",
        "Comma-separated `Host` names to accept",
        default=("127.0.0.1", "localhost", "::1"),
    )
    allowed_origins: NameList = define_setting(
        "TIANYAN_MCP_ALLOWED_ORIGINS",
        "Comma-separated browser origins to accept, matched exactly",
        default=(),
    )
    behind_proxy: BooleanString = define_setting(
        "KETLAB_BEHIND_PROXY",
        "Declares that only a TLS proxy can reach the port, so any identity mode may bind a "
        "non-loopback address",
        default="false",
    )
    log_level: Literal["info", "warning", "error"] = define_setting(
        "KETLAB_LOG_LEVEL",
        "Log level on HTTP: `info` (logs every request), `warning` or `error`",
        default="info",
    )
    caller_share: float = define_setting(
        "KETLAB_CALLER_SHARE",
        "Fraction of the simulation memory that one caller may use in `multi_tenant` and "
        "`direct_sdk`",
        default=0.5,
        gt=0,
        le=1,
    )

    api_key: SecretStr | None = define_setting(
        "TIANYAN_MCP_API_KEY",
        "Bearer key for `single_user`; at least 32 characters",
        default=None,
        min_length=32,
    )
    identity_mode: str | None = define_setting(
        "TIANYAN_IDENTITY_MODE", "`single_user`, `multi_tenant` or `direct_sdk`", default=None
    )
    open_id: SecretStr | None = define_setting(
        "TIANYAN_SDK_OPEN_ID",
        "Your Tianyan key (the connection key in the Tianyan console)",
        default=None,
    )
    hardware_switch: BooleanString = define_setting(
        _HARDWARE_SWITCH_VARIABLE, "Whether submissions to hardware are allowed", default="false"
    )
    upstream_timeout_seconds: float = define_setting(
        "TIANYAN_HTTP_TIMEOUT_SECONDS",
        "Timeout of a read request to Tianyan, at most 60; a submission's timeout is the larger "
        "of 60 s and four times this value",
        default=10,
        gt=0,
        le=60,
    )
    upstream_url: Annotated[str, AfterValidator(require_secure_url)] = define_setting(
        "KETLAB_TIANYAN_URL",
        "Base URL of Tianyan: HTTPS, or HTTP to loopback",
        default="https://qc.zdxlz.com",
    )
    state_dir: Path = define_setting(
        "KETLAB_STATE_DIR",
        "Directory for the submission journal; defaults to the platform's state directory",
        default_factory=lambda: platformdirs.user_state_path("ketlab"),
    )
    max_cloud_shots: PositiveInt = define_setting(
        "KETLAB_MAX_CLOUD_SHOTS", "Maximum number of shots per cloud circuit", default=1000
    )
    max_cloud_batch: PositiveInt = define_setting(
        "KETLAB_MAX_CLOUD_BATCH",
        "Maximum number of circuits in one batch; Tianyan accepts up to 50",
        default=20,
        le=50,
    )
    max_cloud_jobs: PositiveInt = define_setting(
        "KETLAB_MAX_CLOUD_JOBS",
        "Maximum number of jobs in one estimate",
        default=16,
        le=MAX_MANIFEST_JOBS,
    )
    max_cloud_chars: PositiveInt = define_setting(
        "KETLAB_MAX_CLOUD_CHARS", "Maximum QCIS length of one submitted circuit", default=20_000
    )

    def reject_single_user_keys(self) -> None:
        """Raise SettingError if a key that only `single_user` mode accepts is set."""
        for field in ("api_key", "open_id"):
            if getattr(self, field) is not None:
                raise SettingError(
                    self.get_variable_name(field), "is valid only in single_user mode; unset it"
                )


def _read_setting_file(variable: str, path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError):
        raise SettingError(variable, "must be the path of a readable UTF-8 file") from None


def read_environment() -> dict[str, str]:
    """Return the non-empty environment variables, trimmed.

    The contents of the file named by `TIANYAN_<NAME>_FILE` become the value of `TIANYAN_<NAME>`.
    """
    variables = {name: value.strip() for name, value in os.environ.items() if value.strip()}
    tianyan_names = [name for name in variables if name.startswith("TIANYAN_")]
    for name in tianyan_names:
        if "PATH" not in name and _SURROGATE_PATTERN.search(variables[name]):
            raise SettingError(name, "must be UTF-8 text")
    for name in tianyan_names:
        if not name.endswith("_FILE"):
            continue
        target_name = name.removesuffix("_FILE")
        if target_name in variables:
            raise SettingError(name, f"cannot be set together with {target_name}")
        contents = _read_setting_file(name, variables[name])
        if not contents:
            raise SettingError(name, "names an empty file")
        variables[target_name] = contents
    # The hardware switch must match exactly, so it is not trimmed.
    if _HARDWARE_SWITCH_VARIABLE in os.environ and _HARDWARE_SWITCH_VARIABLE in variables:
        variables[_HARDWARE_SWITCH_VARIABLE] = os.environ[_HARDWARE_SWITCH_VARIABLE]
    return variables


def load_from_environment(settings_class: type[SettingsT]) -> SettingsT:
    """Load a group of settings. Raise SettingError for the first invalid variable."""
    try:
        return settings_class.model_validate(read_environment())
    except ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        raise SettingError(str(first_error["loc"][0]), message) from None


def load_settings() -> Settings:
    """Load the common settings from the environment."""
    return load_from_environment(Settings)
