"""Declared dependencies, release metadata and portability to Windows."""

import ast
import asyncio
import json
import re
import sys
import tomllib
from functools import partial
from importlib.metadata import packages_distributions
from pathlib import PureWindowsPath

import anyio
import pytest

from ketlab import __version__
from ketlab.formats.files import is_foreign_share
from ketlab.runtime.worker_process import run_in_worker
from ketlab.settings import Settings
from tests.support.client import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def normalize_distribution_name(name):
    return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-").removesuffix("-slim")


def iterate_imported_modules():
    for source in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.split(".")[0]


def test_every_imported_library_is_declared():
    distributions = packages_distributions()
    modules = {*iterate_imported_modules()} - sys.stdlib_module_names - {"ketlab"}
    imported_distributions = {
        normalize_distribution_name(distribution)
        for module in modules
        for distribution in distributions[module]
    }
    assert imported_distributions <= set(map(normalize_distribution_name, PROJECT["dependencies"]))


def test_registry_entry_matches_release():
    entry = json.loads((ROOT / "docs" / "server.json").read_bytes())
    (package,) = entry["packages"]
    assert entry["version"] == package["version"] == PROJECT["version"] == __version__
    assert package["identifier"] == PROJECT["name"] and len(entry["description"]) <= 100
    variables = {variable["name"] for variable in package["environmentVariables"]}
    assert variables <= set(map(Settings.get_variable_name, Settings.model_fields))


async def test_worker_has_main_module_when_command_is_exe(monkeypatch):
    monkeypatch.setattr("__main__.__file__", "ketlab.exe/__main__.py", raising=False)
    job = partial(eval, "__import__('__main__').__name__", {})
    assert await asyncio.to_thread(anyio.run, run_in_worker, job) == "__main__"


@pytest.mark.parametrize(
    "name, expected",
    [
        (r"\\other\share\a.qasm", True),
        ("//other/share/a.qasm", True),
        (r"\\?\UNC\other\share\a.qasm", True),
        (r"\\.\pipe\a.qasm", True),
        (r"\\OURS\Lab\circuits\a.qasm", False),
        (r"Z:\a.qasm", False),
        ("a.qasm", False),
    ],
)
def test_disallowed_windows_share_is_detected_from_path_alone(name, expected):
    allowed_directories = [PureWindowsPath(r"C:\work"), PureWindowsPath(r"\\ours\lab\circuits")]
    assert is_foreign_share(allowed_directories[0] / name, allowed_directories) == expected
