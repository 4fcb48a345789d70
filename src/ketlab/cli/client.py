"""`ketlab client`: bind, check or remove your Tianyan key on a multi_tenant server."""

import re
import ssl
import sys
from argparse import Namespace
from getpass import getpass
from typing import Any

import httpx

from ketlab.errors import UsageError
from ketlab.settings import Settings, require_secure_url

_REQUEST_TIMEOUT_SECONDS = 20
_HTTP_METHOD_BY_ACTION = {"configure": "PUT", "status": "GET", "remove": "DELETE"}
_EXPLANATION_BY_STATUS = {
    400: "the Tianyan key must be 1 to 4,096 characters",
    401: "the API key is unknown or revoked, or its tenant is disabled",
    404: "the server is not in multi_tenant mode",
    421: "the server does not accept this host name",
    429: "too many requests; retry in a minute",
}


def _read_secret(prompt: str) -> str:
    try:
        secret = getpass(prompt).strip()
    except EOFError:
        secret = ""
    if not secret:
        raise UsageError("no key was entered; no request was sent")
    return secret


def _send_account_request(args: Namespace, server_url: str) -> httpx.Response:
    """Prompt for the keys that `args.action` requires, and send its request."""
    try:
        ssl_context = ssl.create_default_context(cafile=args.ca_file)
    except OSError:
        raise UsageError("--ca-file cannot be read as a PEM certificate") from None
    api_key = _read_secret("Ketlab API key (tymcp_...): ")
    if not re.fullmatch(r"[!-~]+", api_key):
        raise UsageError("the API key must be printable ASCII without spaces; no request was sent")
    payload = None
    if args.action == "configure":
        payload = {"sdk_open_id": _read_secret("Tianyan connection key: ")}
    try:
        return httpx.request(
            _HTTP_METHOD_BY_ACTION[args.action],
            f"{server_url}/account/sdk-credential",
            headers={"Authorization": f"Bearer {api_key}"},
            json=payload,
            verify=ssl_context,
            trust_env=False,
            follow_redirects=False,
            timeout=_REQUEST_TIMEOUT_SECONDS,
        )
    except httpx.HTTPError as error:  # never print its message, which may quote a header
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            cause = "its certificate is not trusted; see --ca-file"
        else:
            cause = type(error).__name__
        raise UsageError(f"cannot connect to the server: {cause}") from None


def _parse_credential_status(response: httpx.Response) -> dict[str, Any]:
    if response.status_code != 200:
        fallback = "redirects are not followed" if response.is_redirect else "see the server's log"
        explanation = _EXPLANATION_BY_STATUS.get(response.status_code, fallback)
        raise UsageError(f"the server returned HTTP {response.status_code}: {explanation}")
    try:
        body = response.json()
    except ValueError:
        body = None
    if not (
        isinstance(body, dict)
        and isinstance(body.get("configured"), bool)
        and re.fullmatch(r"[0-9T:.+Z-]*", str(body.get("updated_at") or ""))
    ):
        raise UsageError("the response is not from a Ketlab server; check --server")
    return body


def run_command(args: Namespace, _: Settings) -> int:
    """Run `args.action` against `args.server`, print the key's status, and return the exit code."""
    try:
        server_url = require_secure_url(args.server)
        url = httpx.URL(server_url)
        if url.path != "/" or (url.scheme == "http" and url.host == "localhost"):
            raise ValueError("must have no path, and plain HTTP requires 127.0.0.1 or [::1]")
    except (ValueError, httpx.InvalidURL) as error:
        print(f"ketlab: error: --server: {error}", file=sys.stderr)
        return 1
    credential_status = _parse_credential_status(_send_account_request(args, server_url))
    print(f"configured: {str(credential_status['configured']).lower()}")
    print(f"updated_at: {credential_status.get('updated_at') or 'none'}")
    return 0
