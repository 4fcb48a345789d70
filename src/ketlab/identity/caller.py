"""The interface of an identity mode, and the authenticated caller that it produces."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from ketlab.cloud.tianyan.auth import Account
from ketlab.cloud.tianyan.transport import HttpTransport
from ketlab.settings import Settings
from ketlab.storage import Database


class CredentialBinding(Protocol):
    """Access to a caller's stored Tianyan key. Both methods block on disk I/O."""

    def get_status(self) -> dict[str, Any]:
        """Return whether a key is stored, and when it was last updated."""

    def set_credential(self, open_id: str | None) -> dict[str, Any]:
        """Store `open_id`, or delete the stored key if it is None. Return the new status."""


@dataclass(frozen=True)
class Caller:
    """The identity of one request. Sessions, ids, results and journal entries belong to `owner`."""

    owner: str
    log_name: str
    account: Account
    journal: Database
    request_id: str | None = None
    binding: CredentialBinding | None = None
    record_submission: Callable[[str], None] | None = None  # receives each submission's outcome
    is_single_user: bool = False  # the server's own user, whose Tianyan key may change


class HttpError(Exception):
    """Rejects an HTTP request. `error_code` becomes the `error` field of the response."""

    def __init__(
        self, status_code: int, error_code: str, retry_after_seconds: int | None = None
    ) -> None:
        self.status_code = status_code
        self.error_code = error_code
        self.retry_after_seconds = retry_after_seconds


class IdentityMode(ABC):
    """A way to authenticate callers.

    A subclass's constructor reads the mode's settings, and raises SettingError for an invalid one.
    """

    has_many_callers: ClassVar[bool] = True
    local_caller: Caller | None = None  # the only caller on transports other than HTTP
    authenticates_callers = True
    journal: Database  # holds the entries of all callers

    def __init__(self, settings: Settings, transport: HttpTransport) -> None:
        self._transport = transport

    @staticmethod
    @abstractmethod
    def generate_secrets() -> dict[str, str]:
        """Return new values for the mode's required secrets, by environment variable name."""

    def is_protected_path(self, path: str) -> bool:
        """Return True if requests to the URL path `path` must be authenticated."""
        return True

    def close(self) -> None:  # noqa: B027
        """Release the mode's resources. Called once, at shutdown."""

    @abstractmethod
    async def authenticate_request(self, bearer_token: str | None, request_id: str) -> Caller:
        """Return the request's caller, or raise HttpError.

        `bearer_token` is None unless the request has exactly one Authorization header, and is
        empty if that header is not a well-formed Bearer value.
        """
