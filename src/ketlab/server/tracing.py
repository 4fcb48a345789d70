"""Read a gateway's request and trace ids, which are the only request text that is logged."""

import re
from collections.abc import Collection

from starlette.datastructures import Headers

TRACE_FIELDS_KEY = "ketlab.trace_fields"  # key of the log fields in an HTTP request's ASGI scope
# A UUID, 128 bits in hexadecimal, or a token that is shorter than any API key.
_REQUEST_ID_PATTERN = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}|[0-9a-z][0-9a-z._-]{0,25}",
    re.ASCII | re.IGNORECASE,
)
# W3C Trace Context: version ff and all-zero ids are invalid, and only a later version than 00 may
# append fields.
_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff|00-.{53})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(?:-.*)?"
)
_SEPARATOR_PATTERN = re.compile(r"[^0-9a-z]")
_FRAGMENT_LENGTH = 8


def _normalize_text(text: str) -> str:
    return _SEPARATOR_PATTERN.sub("", text.lower())


def _contains_secret_fragment(identifier: str, secrets: Collection[str]) -> bool:
    """Return True if `identifier` has part of one of `secrets`, ignoring case and separators."""
    text = _normalize_text(identifier)
    for secret in filter(None, map(_normalize_text, secrets)):
        length = min(len(secret), _FRAGMENT_LENGTH)
        if any(text[start : start + length] in secret for start in range(len(text) - length + 1)):
            return True
    return False


def _match_header(headers: Headers, name: str, pattern: re.Pattern[str]) -> re.Match[str] | None:
    values = headers.getlist(name)
    return pattern.fullmatch(values[0]) if len(values) == 1 else None


def read_trace_fields(headers: Headers, secrets: Collection[str]) -> dict[str, str]:
    """Return log fields for the ids in `headers` that are well-formed and quote no secret."""
    fields = {}
    request_id = _match_header(headers, "x-request-id", _REQUEST_ID_PATTERN)
    if request_id and not _contains_secret_fragment(request_id[0], secrets):
        fields["gateway_request_id"] = request_id[0]
    traceparent = _match_header(headers, "traceparent", _TRACEPARENT_PATTERN)
    if traceparent and not _contains_secret_fragment(traceparent[1] + traceparent[2], secrets):
        fields["trace_id"], fields["parent_span_id"] = traceparent.groups()
    return fields
