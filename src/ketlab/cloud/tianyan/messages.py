"""Redact Tianyan's error messages, and explain the known ones in English."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any
from urllib.parse import quote, quote_plus, unquote_plus

_MAX_OUTPUT_CHARACTERS = 300
_MAX_INPUT_CHARACTERS = 20_000
_REDACTED = "[redacted]"
_SECRET_FRAGMENT_CHARACTERS = 8  # a substring of a secret that is this long counts as a leak
_INTERNAL_DETAILS = re.compile(
    r"""(?ax)
      \b[a-z][a-z0-9+]{1,15}://\S+                     # a URL
    | \bat\s+[\w$]+(?:\.[\w$<>]+)+\s*\([^()]*\)        # a Java stack frame
    | File\s"[^"]*",\sline\s\d+                        # a Python stack frame
    | (?<![\w$.])[\w$.]*[A-Za-z](?:Exception|Error)\b  # an exception's name
    | (?<![\w/])(?:/[\w.@+-]+){2,}/? | \b[A-Za-z]:\\\S+  # a path
    | (?<![\w.-])[\w.-]+\.(?:pem|key|p12|pfx|jks|crt)\b  # a key or certificate file
    | \b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?               # an IPv4 address
    | \bBearer\s+\S+
    | (?<![\w+/=.-])(?=[\d]*[A-Za-z])[\w+/=.-]{32,}    # any string that resembles a key
    """
)
RUN_FAILURE_PHRASES = ("运行失败", "run failure", "tasks have failed")
# A timeout or "system busy" inside Tianyan may come after the request has taken effect.
TIMEOUT_PHRASES = ("超时", "timed out", "timeout", "繁忙", "busy")
UNAVAILABLE_PHRASES = ("校准", "维护")  # calibrating, under maintenance
_EXPLANATIONS_BY_PHRASE = {
    "剩余机时不足": (
        "The account has no machine time left; free backends and simulators use it too. "
        "Add machine time in the Tianyan console."
    ),
    "机时包最大比特数不支持本任务": (
        "The circuit is wider than the account's plan allows. Use fewer qubits."
    ),
    "校准": "The backend is calibrating. Try later, or choose another backend.",
    "维护": "The backend is under maintenance. Try later, or choose another backend.",
    "参数非法": "The arguments are invalid; a hardware batch must measure the same qubits.",
}


def _extract_translations(raw_message: object) -> list[str]:
    """Return the texts of a string, or of an object with EN and CN, which may be JSON text."""
    if isinstance(raw_message, str) and raw_message.lstrip().startswith("{"):
        try:
            raw_message = json.loads(raw_message)
        except (ValueError, RecursionError):
            return [raw_message]
    candidates = [raw_message]
    if isinstance(raw_message, dict):
        candidates = [raw_message.get("EN"), raw_message.get("CN")]
    return [text for text in candidates if isinstance(text, str) and text]


def _redact_secrets(text: str, secrets: Iterable[str]) -> str:
    """Redact every fragment of a secret, because an echo may be truncated or URL-encoded."""
    encodings = {
        encoding.lower()
        for secret in secrets
        for encoding in (secret, quote(secret, safe=""), quote_plus(secret), unquote_plus(secret))
    }
    fragments = {
        encoding[start : start + _SECRET_FRAGMENT_CHARACTERS]
        for encoding in encodings
        for start in range(max(len(encoding) - _SECRET_FRAGMENT_CHARACTERS, 0) + 1)
    }
    secret_mask = [False] * len(text)
    for length in {len(fragment) for fragment in fragments}:
        for start in range(len(text) - length + 1):
            if text[start : start + length].lower() in fragments:
                secret_mask[start : start + length] = [True] * length
    runs = groupby(zip(secret_mask, text, strict=True), lambda pair: pair[0])
    return "".join(
        _REDACTED if is_secret else "".join(character for _, character in run)
        for is_secret, run in runs
    )


class UpstreamMessage:
    """The `message` or `msg` field of a response `body`. Its text never contains `secrets`."""

    def __init__(self, body: Mapping[str, Any] | None, secrets: Iterable[str]) -> None:
        fields = body or {}
        self._translations = _extract_translations(fields.get("message"))
        if not self._translations:
            self._translations = _extract_translations(fields.get("msg"))
        self._secrets = list(secrets)

    def contains_any(self, phrases: Iterable[str]) -> bool:
        """Return True if any translation contains one of the lower-case `phrases`."""
        return any(phrase in text.lower() for phrase in phrases for text in self._translations)

    @property
    def text(self) -> str:
        """The translations on one line, redacted and truncated."""
        text = " / ".join(dict.fromkeys(self._translations))
        text = "".join(
            " " if character.isspace() else character
            for character in text[:_MAX_INPUT_CHARACTERS]
            if character.isprintable() or character.isspace()
        )
        text = _redact_secrets(text, self._secrets)
        text = _INTERNAL_DETAILS.sub(_REDACTED, text)
        return " ".join(text.split())[:_MAX_OUTPUT_CHARACTERS]

    @property
    def quotation(self) -> str:
        """A sentence that quotes `text`, with a leading space, or "" if there is no text."""
        text = self.text
        return f' Tianyan said: "{text}"' if text else ""

    def append_explanation_to(self, cause: str) -> str:
        """Return `cause`, then this message's explanation if it has one."""
        for phrase, explanation in _EXPLANATIONS_BY_PHRASE.items():
            if self.contains_any([phrase]):
                return f"{cause} {explanation}"
        return cause

    def append_to(self, cause: str) -> str:
        """Return `cause`, then this message's explanation if it has one, then its quoted text."""
        return self.append_explanation_to(cause) + self.quotation
