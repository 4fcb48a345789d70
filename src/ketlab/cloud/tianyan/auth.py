"""Exchange a Tianyan key for an access token, which is kept only in memory."""

import re
import time
from collections import deque
from collections.abc import Callable

import anyio
from anyio.to_thread import run_sync

from ketlab.cloud.tianyan.messages import TIMEOUT_PHRASES, UNAVAILABLE_PHRASES, UpstreamMessage
from ketlab.cloud.tianyan.transport import HttpTransport, NoResponseError, UpstreamResponse
from ketlab.errors import CloudError
from ketlab.validation import parse_numeric_string

_LOGIN_PATH = "/qccp-auth/oauth2/sdk/opnId"  # "opnId" is Tianyan's spelling
_DEFAULT_TOKEN_LIFETIME_SECONDS = 3 * 3600
_RENEWAL_MARGIN_SECONDS = 60
_TOKEN_PATTERN = re.compile(r"[!-~]{1,8192}")  # a token must be a valid header value
_MAX_CONCURRENT_READS = 16  # so that one account cannot occupy every connection
MAX_KEY_LENGTH = 4096


class Account:
    """A Tianyan key and its current access token.

    `key_advice` tells the caller how to supply a key. `missing_key_error` is the error code and
    message for a `key` of None. `on_key_rejected` is called in a thread whenever Tianyan rejects
    the key.
    """

    def __init__(
        self,
        transport: HttpTransport,
        key: str | None,
        key_advice: str,
        *,
        missing_key_error: tuple[str, str] = ("SDK_AUTH_FAILED", "This server has no Tianyan key."),
        on_key_rejected: Callable[[], None] | None = None,
    ) -> None:
        self.transport = transport
        self.read_semaphore = anyio.Semaphore(_MAX_CONCURRENT_READS)
        self._key = key
        self._key_advice = key_advice
        self._missing_key_error = missing_key_error
        self._on_key_rejected = on_key_rejected
        self._token: str | None = None
        self._renewal_time = 0.0
        self._recent_tokens: deque[str] = deque(maxlen=16)
        self._login_lock = anyio.Lock()
        self._login_error: CloudError | None = None

    def list_secrets(self) -> list[str]:
        """Return the recent tokens and the key, so that they can be kept out of a text."""
        return [*self._recent_tokens, *([self._key] if self._key else [])]

    def parse_message(self, response: UpstreamResponse) -> UpstreamMessage:
        """Return the message of `response`, with the key and the recent tokens redacted."""
        return UpstreamMessage(response.body, self.list_secrets())

    def redact_secrets(self, text: str) -> str:
        """Return `text`, which may quote Tianyan, redacted and truncated like its messages."""
        return self.parse_message(UpstreamResponse(200, {"msg": text})).text

    def require_key(self) -> None:
        """Raise CloudError if the account has no key."""
        if self._key is None:
            code, cause = self._missing_key_error
            raise CloudError(code, f"{cause} {self._key_advice}")

    async def get_token(self) -> str:
        """Return a token, logging in if needed. Calls made during a login share its outcome."""
        self.require_key()
        previous_error = self._login_error
        async with self._login_lock:
            if self._login_error and self._login_error is not previous_error:
                raise self._login_error
            if self._token is None or time.monotonic() >= self._renewal_time:
                try:
                    self._token = await self._request_token()
                except CloudError as error:
                    self._login_error = error
                    raise
            return self._token

    def invalidate_token(self, token: str) -> None:
        """Discard the rejected `token`, unless a later login has already replaced it."""
        if self._token == token:
            self._token = None

    async def _request_token(self) -> str:
        form = {"grant_type": "openId", "openId": self._key, "account_type": "member"}
        try:
            response = await self.transport.send_with_retry("POST", _LOGIN_PATH, data=form)
        except NoResponseError:
            response = UpstreamResponse(503, None)
        message = self.parse_message(response)
        is_busy = response.is_transient or message.contains_any(
            UNAVAILABLE_PHRASES + TIMEOUT_PHRASES
        )
        is_rejected = response.status in (400, 401, 403) or (
            response.status == 200 and response.code not in (0, None)
        )
        if is_rejected and not is_busy:
            if self._on_key_rejected:
                await run_sync(self._on_key_rejected)
            cause = (
                "Tianyan refused the key; keys from its test environment do not work. "
                f"{self._key_advice}"
            )
            raise CloudError("SDK_AUTH_FAILED", message.append_to(cause))
        is_success = response.status == 200 and response.code == 0
        fields = response.data if is_success and isinstance(response.data, dict) else {}
        token = fields.get("access_token")
        if not (isinstance(token, str) and _TOKEN_PATTERN.fullmatch(token)):
            cause = "Tianyan's login returned no valid access token. Try again."
            # A success message may quote a token that is not yet known as a secret.
            if response.code not in (0, 200):
                cause = message.append_to(cause)
            raise CloudError("SDK_AUTH_UNAVAILABLE", cause, retryable=True)
        expires_in = parse_numeric_string(fields.get("expires_in"))
        lifetime_seconds: float = _DEFAULT_TOKEN_LIFETIME_SECONDS
        if isinstance(expires_in, int | float) and 0 < expires_in < 1e9:
            lifetime_seconds = expires_in
        self._renewal_time = time.monotonic() + lifetime_seconds - _RENEWAL_MARGIN_SECONDS
        self._recent_tokens.append(token)
        return token
