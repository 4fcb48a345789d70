"""The errors that a caller can receive. Each class has one stable error code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from reprlib import Repr

_MAX_SUGGESTION_CANDIDATES = 5000


class KetlabError(Exception):
    """An error whose message gives the caller its location, cause and remedy."""

    code = "INTERNAL_ERROR"
    retryable = False


class InvalidInputError(KetlabError):
    """An argument is malformed or inconsistent."""

    code = "INVALID_INPUT"


class UnsupportedError(KetlabError):
    """An argument is valid, but uses a format or feature that is not supported."""

    code = "UNSUPPORTED_FORMAT"


class LimitExceededError(KetlabError):
    """The call exceeds a size, memory or time limit."""

    code = "LIMIT_EXCEEDED"


class ServerBusyError(LimitExceededError):
    """The call is within the limits, but other calls hold the resources that it needs."""

    retryable = True


class DeadlineExceededError(LimitExceededError):
    """The call's deadline passed."""


class SimulationTooLargeError(LimitExceededError):
    """No simulation method can run the circuit exactly within the memory and time limits."""


class SdkUnavailableError(KetlabError):
    """FlagQuantum, PyTorch or a requested device is unavailable."""

    code = "SDK_UNAVAILABLE"


class CloudError(KetlabError):
    """An error of a cloud tool. These have many codes, so each instance carries its own."""

    def __init__(self, code: str, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable


class UsageError(Exception):
    """An invalid flag or setting. The command exits with this message."""


class SettingError(UsageError):
    """An invalid setting. The message names the variable and never its value."""

    def __init__(self, variable: str, reason: str) -> None:
        super().__init__(f"bad setting {variable}: {reason}")


class error_context:  # a class, since a generator is slow to enter for every gate or term
    """Prefix the message of any KetlabError raised in the block with `location`."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KetlabError):
            raise prefix_error(self._location, error) from None


@contextmanager
def translate_error_code(code: str) -> Iterator[None]:
    """Re-raise any input error raised in the block as a CloudError with `code`."""
    try:
        yield
    except (InvalidInputError, UnsupportedError, LimitExceededError) as error:
        raise CloudError(code, str(error), retryable=error.retryable) from None


def prefix_error(location: str, error: KetlabError) -> KetlabError:
    """Return a copy of `error` whose message starts with `location`."""
    return type(error)(f"{location}: {error}")


class _BoundedRepr(Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print very long integers.
        return str(x) if x.bit_length() < 128 else f"a {x.bit_length()}-bit integer"


_REPR = _BoundedRepr()
_REPR.maxstring = _REPR.maxother = 60
_REPR.maxlevel = 2
_REPR.maxlist = _REPR.maxtuple = 12


def format_value(value: object) -> str:
    """Return a caller's value, quoted and truncated for use in a message."""
    return _REPR.repr(value)


def suggest_names(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that names the closest `known_names`, or "" if none is close."""
    matches = get_close_matches(
        name[:40].lower(), list(islice(known_names, _MAX_SUGGESTION_CANDIDATES)), n=3, cutoff=0.5
    )
    return f" Did you mean {' or '.join(map(format_value, matches))}?" if matches else ""


def format_count(number: int, noun: str) -> str:
    """Return `number` followed by `noun`, in the plural unless `number` is 1."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
