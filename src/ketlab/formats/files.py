"""Resolve and read `file:` references within the allowed directories."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from urllib.request import url2pathname

from ketlab.errors import InvalidInputError, UnsupportedError, format_value
from ketlab.formats.registry import FORMATS
from ketlab.runtime.context import ExecutionContext

_MAX_PATH_CHARS = 4096
_LOCAL_URL = re.compile(r"//(?:localhost)?(/.*)", re.DOTALL)


def parse_file_reference(reference: str) -> str:
    """Return the path in the text after `file:`: a path, a quoted path or the rest of a URL."""
    path = reference.strip()
    if url := _LOCAL_URL.fullmatch(path):
        try:
            return url2pathname(url[1])
        except (OSError, IndexError):  # raised on Windows for a misplaced colon
            raise InvalidInputError(f"{format_value(path)} is not a valid path.") from None
    is_quoted = path[:1] == '"' == path[-1:]  # Windows adds quotes to a copied path
    return path[1:-1] if is_quoted else path


def is_foreign_share(path: PurePath, directories: Sequence[PurePath]) -> bool:
    """Return True if `path` is on a network share that contains none of `directories`.

    Windows authenticates to a share on the first access to any path on it.
    """
    allowed_drives = {directory.drive.lower() for directory in directories}
    return path.drive.startswith("\\\\") and path.drive.lower() not in allowed_drives


def _is_hidden(relative_path: PurePath) -> bool:
    return any(part.startswith(".") for part in relative_path.parts)


@dataclass(frozen=True)
class AllowedDirectories:
    """The directories that `file:` may read. If there are none, `disabled_reason` is the error."""

    paths: tuple[Path, ...] = ()
    disabled_reason: str = "This server reads no files over HTTP. Send the circuit's text instead."

    @classmethod
    def from_stdio_options(cls, directories: Sequence[Path]) -> "AllowedDirectories":
        """Allow `directories`, or else the working directory unless it is the root or home."""
        if directories:
            return cls(tuple(directory.resolve() for directory in directories))
        working_directory = Path.cwd().resolve()
        if working_directory in (Path(working_directory.anchor), Path.home().resolve()):
            return cls(
                (), "No directory is allowed for `file:`. Start ketlab with --allow-dir DIRECTORY."
            )
        return cls((working_directory,))

    def _create_outside_error(self, name: str) -> InvalidInputError:
        return InvalidInputError(
            f"{format_value(name)} is outside the allowed directories "
            f"({', '.join(map(str, self.paths))}). Move it, or add --allow-dir."
        )

    def _resolve_real_path(self, name: str) -> Path:
        if len(name) > _MAX_PATH_CHARS:
            raise InvalidInputError(
                f"{format_value(name)} is too long for a path: over {_MAX_PATH_CHARS} characters."
            )
        candidates = [directory / Path(name).expanduser() for directory in self.paths]
        if is_foreign_share(candidates[0], self.paths):
            raise InvalidInputError(
                f"{format_value(name)} is a network or device path. Add --allow-dir."
            )
        selected_path = next((path for path in candidates if os.path.lexists(path)), candidates[0])
        real_path = os.path.realpath(selected_path)
        # After a symlink loop, realpath leaves the rest of the path unresolved.
        if os.path.realpath(real_path) != real_path:
            raise self._create_outside_error(name)
        return Path(real_path)

    def _resolve_allowed_path(self, name: str) -> Path:
        """Return the real path of `name`. No error reveals whether the file exists."""
        if not self.paths:
            raise UnsupportedError(self.disabled_reason)
        path = self._resolve_real_path(name)
        ancestors = [directory for directory in self.paths if path.is_relative_to(directory)]
        if not ancestors:
            raise self._create_outside_error(name)
        if all(_is_hidden(path.relative_to(directory)) for directory in ancestors):
            raise InvalidInputError(
                f"{format_value(name)} is hidden, and hidden files are never read."
            )
        suffixes = dict.fromkeys(suffix for definition in FORMATS for suffix in definition.suffixes)
        if path.suffix.lower() not in suffixes:
            raise UnsupportedError(
                f"{format_value(name)} must end in one of {', '.join(suffixes)}."
            )
        return path

    def read_file(self, name: str, context: ExecutionContext) -> str:
        """Return the text of the UTF-8 file `name`, of at most max_text_bytes."""
        try:
            path = self._resolve_allowed_path(name)
            if not path.is_file():
                raise InvalidInputError(f"There is no file {format_value(name)} in {path.parent}.")
            context.check_limit(
                "max_text_bytes", path.stat().st_size, f"Bytes in {format_value(name)}"
            )
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidInputError(
                f"{format_value(name)} is not UTF-8 text. Save it as UTF-8."
            ) from None
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or "not a valid path"
            raise InvalidInputError(f"{format_value(name)} cannot be read: {cause}.") from None
