"""`file:` references to circuits and devices are confined to the allowed directories."""

import json
import nturl2path
import os
import random

import pytest

from ketlab.errors import KetlabError
from ketlab.formats.files import AllowedDirectories, parse_file_reference
from tests.support.client import INVALID_INPUT

FILE_CONTENTS = {"a.qcis": "X Q0", "a.json": json.dumps({"edges": [[0, 1]]})}


@pytest.fixture
def allowed_directory(tmp_path):
    """An allowed directory with symlinks into a sibling whose name has the same prefix."""
    allowed = tmp_path / "in"
    sibling = tmp_path / "in2"
    for directory in (
        allowed,
        allowed / "my files",
        allowed / ".hidden",
        sibling,
        sibling / "deep",
    ):
        directory.mkdir()
        is_readable = directory in (allowed, allowed / "my files")
        for name, text in FILE_CONTENTS.items():
            (directory / name).write_text(text if is_readable else f"{text}\n\n")
    links = {
        **{f"link{name[1:]}": f"../in2/{name}" for name in FILE_CONTENTS},
        **{f"chain{name[1:]}": f"link{name[1:]}" for name in FILE_CONTENTS},
        **{f"maze{name[1:]}": f"loop/../link{name[1:]}" for name in FILE_CONTENTS},
        "loop": "loop",
        "door": sibling / "deep",
        "shy": ".hidden",
        "here": ".",
    }
    try:
        for name, target in links.items():
            (allowed / name).symlink_to(target)
        (tmp_path / "alias").symlink_to(allowed)
    except OSError:
        pytest.skip("this account cannot create symlinks")
    return allowed


@pytest.mark.parametrize(
    "stem",
    [
        *("../in2/a", "link", "chain", "door/a", "door/../a", "here/../in2/a", "maze"),
        *("loop/../link", "loop/../door/a", "none/../link", "{url}/%2e%2e/in2/a", "{url}2/a"),
    ],
)
async def test_path_outside_allowed_directory_is_rejected(server, allowed_directory, stem):
    reference = "file:" + stem.format(url=allowed_directory.as_uri().removeprefix("file:"))
    async with server([allowed_directory]) as tools:
        message = await tools.call_expecting_error(
            INVALID_INPUT, "analyze_circuit", f"{reference}.qcis"
        )
        assert "outside" in message
        message = await tools.call_expecting_error(
            INVALID_INPUT, "compile_for_device", "X Q0", device=f"{reference}.json"
        )
        assert "outside" in message


def test_random_paths_never_read_outside_or_hidden_files(allowed_directory, context):
    rng = random.Random(1)
    directories = AllowedDirectories.from_stdio_options([allowed_directory])
    contents_read = set()
    components = [
        *(path.name for path in allowed_directory.iterdir()),
        *[".."] * 8,
        "in",
        "in2",
        "alias",
        "none",
    ]
    for _ in range(3000):
        file_name = rng.choice(("a", "link", "chain", "maze")) + ".qcis"
        relative_path = "/".join([*rng.choices(components, k=rng.randrange(4)), file_name])
        try:
            contents_read.add(directories.read_file(relative_path, context))
        except KetlabError as error:
            assert error.code == INVALID_INPUT
    assert contents_read == {FILE_CONTENTS["a.qcis"]}


@pytest.mark.parametrize(
    "url, path",
    [("///C:/my%20files/a.qcis", r"C:\my files\a.qcis"), ("////host/s/a.qcis", r"\\host\s\a.qcis")],
)
def test_file_url_converts_to_windows_path(monkeypatch, url, path):
    monkeypatch.setattr("ketlab.formats.files.url2pathname", nturl2path.url2pathname)
    assert parse_file_reference(url) == path


async def test_file_reference_accepts_common_path_variants(server, allowed_directory):
    """`alias` reproduces macOS, where the temporary directory is behind a symlink."""
    path = allowed_directory / "my files" / "a.qcis"
    alias = allowed_directory.parent / "alias"
    url = path.as_uri()
    references = (
        url,
        url.replace("//", "//localhost", 1),
        f'file:"{path}"',
        f"file:{alias / 'a.qcis'}",
    )
    for directory in (allowed_directory, alias):
        async with server([directory]) as tools:
            for reference in references:
                assert await tools.simulate_value(reference) == [0, 1]


async def test_non_regular_file_is_rejected(server, allowed_directory):
    (allowed_directory / "folder.qcis").mkdir()
    getattr(os, "mkfifo", os.mkdir)(allowed_directory / "pipe.qcis")
    async with server([allowed_directory]) as tools:
        for name in ("folder.qcis", "pipe.qcis", "loop/a.qcis"):
            await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", f"file:{name}")
        message = await tools.call_expecting_error(
            INVALID_INPUT, "analyze_circuit", "file:" + "a/" * 10**6
        )
        assert "too long" in message


async def test_invalid_device_file_error_gives_cause_without_contents(server, tmp_path):
    edges = FILE_CONTENTS["a.json"]
    (tmp_path / "noted.json").write_text(f"// mine\n{edges}")
    (tmp_path / "wrapped.json").write_text(f'{{"key": "hunter2", "graph": {edges}}}')
    async with server([tmp_path]) as tools:
        for name, cause in (("noted", "not valid JSON at line 1"), ("wrapped", "not a device")):
            message = await tools.call_expecting_error(
                INVALID_INPUT, "compile_for_device", "X Q0", device=f"file:{name}.json"
            )
            assert cause in message and "hunter2" not in message
