"""The HTTP transport to Tianyan: single requests, and retries for those that create nothing."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio
from starlette.types import ASGIApp

from ketlab.cloud.tianyan.messages import (
    RUN_FAILURE_PHRASES,
    TIMEOUT_PHRASES,
    UNAVAILABLE_PHRASES,
    UpstreamMessage,
)
from ketlab.errors import CloudError
from ketlab.job_protocol import SANDBOX_HEADER
from ketlab.settings import MIB, is_loopback
from ketlab.validation import parse_numeric_string

if TYPE_CHECKING:
    import httpx

_MAX_RESPONSE_BYTES = 64 * MIB
_RETRY_SECONDS = (0.2, 0.6)  # the delay before each retry
_MAX_RETRY_AFTER_SECONDS = 5


class NoResponseError(Exception):
    """A request got no complete response. Omits httpx's message, which may quote the request."""

    def __init__(self, *, timed_out: bool, maybe_sent: bool) -> None:
        self.timed_out = timed_out
        self.maybe_sent = maybe_sent


def _is_transient_status(status: int) -> bool:
    """Classify an HTTP status, or a `code` field, in which Tianyan uses the same numbers."""
    return status in (408, 429) or 500 <= status < 600


@dataclass(frozen=True)
class UpstreamResponse:
    """An HTTP response from Tianyan."""

    status: int
    body: dict[str, Any] | None  # None unless it is a JSON object
    retry_after: int = 0  # seconds

    @property
    def code(self) -> int | None:
        """The `code` field. Tianyan reports most failures here, token expiry too, with HTTP 200."""
        code = parse_numeric_string((self.body or {}).get("code"))
        return code if type(code) is int else None

    @property
    def data(self) -> Any:
        """The `data` field, or None."""
        return (self.body or {}).get("data")

    @property
    def is_transient(self) -> bool:
        """True if a retry of this read may succeed. It does not apply to a submission."""
        if _is_transient_status(self.status):
            return True
        message = UpstreamMessage(self.body, ())
        if self.is_token_rejected or message.contains_any(RUN_FAILURE_PHRASES):
            return False
        if self.status == 200 and (self.body is None or self.code in (0, 200)):
            return self.data is None  # such as a gateway's HTML page, or a truncated body
        if _is_transient_status(self.code or 0):
            return True
        return message.contains_any(UNAVAILABLE_PHRASES + TIMEOUT_PHRASES)

    @property
    def summary(self) -> str:
        """The status and code, for an error message."""
        if self.body is None and self.status == 200:
            return "HTTP 200, not JSON"
        if self.code is None:
            return f"HTTP {self.status}"
        return f"HTTP {self.status}, code {self.code}"

    @property
    def is_token_rejected(self) -> bool:
        """True if the access token is expired or not authorized."""
        return self.status in (401, 403) or self.code == 401


def _parse_body(content: bytes) -> dict[str, Any] | None:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


class HttpTransport:
    """One connection pool for all callers. `embedded_app` is a sandbox to call in process."""

    def __init__(
        self, base_url: str, timeout_seconds: float, embedded_app: ASGIApp | None = None
    ) -> None:
        self._base_url = base_url
        self._embedded_app = embedded_app
        self.timeout_seconds = timeout_seconds
        self.is_embedded = embedded_app is not None
        self.is_sandbox = self.is_embedded  # a remote sandbox is detected by its response header

    @cached_property
    def _client(self) -> "httpx.AsyncClient":
        from http.cookiejar import CookieJar, DefaultCookiePolicy

        import httpx  # on the first cloud call, not at start-up

        app = self._embedded_app
        try:
            return httpx.AsyncClient(
                base_url=self._base_url,
                transport=httpx.ASGITransport(app, raise_app_exceptions=False) if app else None,
                follow_redirects=False,
                # Callers share this client, so it must not store one caller's cookies.
                cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
                trust_env=not is_loopback(urlsplit(self._base_url).hostname or ""),
                # A submission on a connection that the peer has closed has an unknown outcome.
                limits=httpx.Limits(max_connections=256, keepalive_expiry=2),
            )
        except (ValueError, OSError, httpx.InvalidURL):  # their text may hold a proxy's password
            raise CloudError(
                "UPSTREAM_UNAVAILABLE",
                "The server's proxy or certificate settings are invalid. Check its HTTPS_PROXY, "
                "HTTP_PROXY and ALL_PROXY (http://, https:// or socks5://), NO_PROXY and "
                "SSL_CERT_FILE.",
            ) from None

    async def close(self) -> None:
        """Close the connection pool, if it was created."""
        if "_client" in vars(self):
            await vars(self).pop("_client").aclose()

    async def send_once(
        self, method: str, path: str, timeout_seconds: float, **request_options: Any
    ) -> UpstreamResponse:
        """Send one request. Raise NoResponseError on a timeout or a connection failure."""
        import httpx

        errors_before_sending = (
            httpx.ConnectError,
            httpx.ConnectTimeout,
            httpx.PoolTimeout,
            httpx.ProxyError,
        )
        timeout = httpx.Timeout(
            timeout_seconds, connect=self.timeout_seconds, pool=self.timeout_seconds
        )
        content = bytearray()
        try:
            # httpx's timeout bounds each socket read, not the whole response.
            with anyio.fail_after(timeout_seconds + self.timeout_seconds):
                stream = self._client.stream(method, path, timeout=timeout, **request_options)
                async with stream as response:
                    self.is_sandbox |= SANDBOX_HEADER in response.headers
                    async for chunk in response.aiter_bytes():
                        content += chunk
                        if len(content) > _MAX_RESPONSE_BYTES:
                            # An empty object is an invalid body, but not a transient failure.
                            return UpstreamResponse(response.status_code, {})
        except (httpx.HTTPError, OSError) as error:  # httpx does not wrap a TLS error in a read
            raise NoResponseError(
                timed_out=isinstance(error, httpx.TimeoutException | TimeoutError),
                maybe_sent=not isinstance(error, errors_before_sending),
            ) from None
        retry_after = parse_numeric_string(response.headers.get("retry-after"))
        return UpstreamResponse(
            response.status_code,
            _parse_body(bytes(content)),
            retry_after if type(retry_after) is int else 0,
        )

    async def send_with_retry(
        self,
        method: str,
        path: str,
        should_retry: Callable[[UpstreamResponse], bool] = lambda response: response.is_transient,
        **request_options: Any,
    ) -> UpstreamResponse:
        """Send a request up to three times. Use it only for requests that create nothing."""
        timeout_seconds = self.timeout_seconds
        for delay_seconds in _RETRY_SECONDS:
            try:
                response = await self.send_once(method, path, timeout_seconds, **request_options)
                if not should_retry(response) or response.retry_after > _MAX_RETRY_AFTER_SECONDS:
                    return response
                await anyio.sleep(max(delay_seconds, response.retry_after))
            except NoResponseError:
                await anyio.sleep(delay_seconds)
        return await self.send_once(method, path, timeout_seconds, **request_options)
