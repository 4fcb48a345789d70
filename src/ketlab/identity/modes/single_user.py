"""The `single_user` mode: one caller, who uses the Tianyan key in the server's environment."""

import hmac
import secrets
from dataclasses import replace

from ketlab.cloud.journal import SINGLE_USER, SINGLE_USER_HASH_LENGTH, open_journal_database
from ketlab.cloud.tianyan.auth import Account
from ketlab.cloud.tianyan.transport import HttpTransport
from ketlab.identity.caller import Caller, HttpError, IdentityMode
from ketlab.settings import Settings

_ANONYMOUS_OWNER = "anonymous"
_SANDBOX_KEY = "sbx-7c1e94d0"  # the embedded sandbox accepts any key, and never gets the real one
_KEY_SETUP_HINT = (
    "Set TIANYAN_SDK_OPEN_ID in the server's environment to the connection key from your Tianyan "
    "console. To use an emulator that needs no key, start the server with --cloud sandbox."
)


class SingleUserMode(IdentityMode):
    """Serves one user. On HTTP, checks the static API key if one is configured."""

    has_many_callers = False
    local_caller: Caller

    def __init__(self, settings: Settings, transport: HttpTransport) -> None:
        super().__init__(settings, transport)
        self._api_key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self.authenticates_callers = self._api_key is not None
        open_id = settings.open_id.get_secret_value() if settings.open_id else None
        if transport.is_embedded:
            open_id = _SANDBOX_KEY
        # The owner depends on the key: servers with different keys may share a journal, and each
        # task belongs to one Tianyan account.
        key_hash = hmac.digest(SINGLE_USER.encode(), (open_id or "").encode(), "sha256").hex()
        self.journal = open_journal_database(settings.state_dir)
        self.local_caller = Caller(
            owner=key_hash[:SINGLE_USER_HASH_LENGTH],
            log_name=SINGLE_USER,
            account=Account(transport, open_id, _KEY_SETUP_HINT),
            journal=self.journal,
            is_single_user=True,
        )

    @staticmethod
    def generate_secrets() -> dict[str, str]:
        """Return a new static API key."""
        return {Settings.get_variable_name("api_key"): secrets.token_urlsafe(32)}

    def close(self) -> None:
        """Close the journal database."""
        self.journal.close()

    def is_protected_path(self, path: str) -> bool:
        """Return True only for the MCP and metrics endpoints."""
        # A route pattern that ends in $ would also match a trailing newline.
        return path.rstrip("/\n") in ("/mcp", "/metrics")

    async def authenticate_request(self, bearer_token: str | None, request_id: str) -> Caller:
        """Return the user, or an anonymous caller if no API key is configured."""
        caller = replace(self.local_caller, request_id=request_id)
        if self._api_key is None:  # anyone can connect, so hide the user's journal entries
            return replace(caller, owner=_ANONYMOUS_OWNER, is_single_user=False)
        if bearer_token is None:
            raise HttpError(401, "authentication_required")
        if not hmac.compare_digest(bearer_token.encode("latin-1"), self._api_key):
            raise HttpError(401, "invalid_token")
        return caller


MODE = SingleUserMode
