"""A corrupt, full or read-only kernel cache costs at most a recompile."""

import ast
import errno
import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from fastmcp import Client

import ketlab
from ketlab.engine import precompilation
from ketlab.jit import cache as cache_files
from ketlab.jit.decorators import jit_kernel
from tests.support.client import KETLAB_COMMAND, ToolClient, create_stdio_transport

PACKAGE_DIRECTORY = Path(ketlab.__file__).parent
# Root ignores permission bits, so an audit hook makes writes fail, in child processes too.
FAILING_DISK_HOOK = """
import os, sys

def fail_writes(event, arguments):
    is_write = event in ("os.remove", "os.rename") or (
        event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    )
    if is_write and str(arguments[0]).startswith({prefixes!r}):
        with open({log_path!r}, "a") as log:
            print(event, arguments[0], file=log)
        raise OSError({error_number}, os.strerror({error_number}))

sys.addaudithook(fail_writes)
"""


def clear_middle_block(path):
    content = bytearray(path.read_bytes())
    start, end = len(content) // 2, len(content) // 2 + len(content) // 8
    content[start:end] = bytes(end - start)
    path.write_bytes(content)


CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "zeroed block": clear_middle_block,
    "missing": Path.unlink,
}


def multiply_by_two(value):
    return 2 * value


def run_new_kernel(value):
    """Call a new dispatcher, as a new process would. Return its result and whether it compiled."""
    dispatcher = jit_kernel(multiply_by_two)
    return dispatcher(value), bool(dispatcher.stats.cache_misses)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache directory, for this process and its children."""
    directory = tmp_path / "cache" / cache_files.get_cache_directory().name
    monkeypatch.setattr(cache_files, "get_cache_directory", lambda: directory)
    monkeypatch.setenv("KETLAB_CACHE_DIR", str(directory.parent))
    monkeypatch.delenv(cache_files.FALLBACK_VARIABLE, raising=False)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    return directory


@pytest.fixture(scope="module")
def shared_cache_directory():
    if not precompilation.are_all_compiled():
        subprocess.run([*KETLAB_COMMAND, "warm"], check=True)
    return cache_files.get_cache_directory()


@pytest.fixture
def warm_directory(shared_cache_directory, cache_directory):
    shutil.copytree(shared_cache_directory, cache_directory, ignore=shutil.ignore_patterns("*.tmp"))
    return cache_directory


@pytest.fixture
def write_failure_injector(tmp_path, monkeypatch):
    """A function that makes child processes' writes under `directories` fail.

    It returns the path of the log of attempted writes.
    """

    def install_hook(error_number, *directories):
        log_path = tmp_path / "failed_writes.log"
        hook = FAILING_DISK_HOOK.format(
            prefixes=tuple(map(str, directories)), log_path=str(log_path), error_number=error_number
        )
        (tmp_path / "sitecustomize.py").write_text(hook)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return log_path

    return install_hook


def run_warm():
    return subprocess.run([*KETLAB_COMMAND, "warm"], capture_output=True, text=True, check=False)


async def assert_new_server_simulates():
    async with Client(create_stdio_transport()) as client:
        probabilities = await ToolClient(client).simulate_value("RY Q0 1.0\nX Q1")
    expected = [0, math.cos(0.5) ** 2, 0, math.sin(0.5) ** 2]
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)


def test_numba_saves_and_loads_each_signature_through_ketlab_cache(cache_directory):
    """Pins the dispatcher's private `_cache` hook, and CompileResult's serialization."""
    assert [run_new_kernel(value) for value in (3, 0.25)] == [(6, True), (0.5, True)]
    assert [run_new_kernel(value) for value in (0.75, 4)] == [(1.5, False), (8, False)]
    assert [path.suffix for path in cache_directory.iterdir()] == [".nbc", ".nbc"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_kernel_is_recompiled_and_stored(cache_directory, corruption):
    run_new_kernel(1)
    (path,) = cache_directory.iterdir()
    CORRUPTIONS[corruption](path)
    assert [run_new_kernel(3), run_new_kernel(4)] == [(6, True), (8, False)]


def test_cache_file_is_not_loaded_under_another_name(cache_directory):
    run_new_kernel(1)
    (integer_path,) = cache_directory.iterdir()
    run_new_kernel(0.5)
    (float_path,) = set(cache_directory.iterdir()) - {integer_path}
    shutil.copy(integer_path, float_path)
    assert run_new_kernel(0.25) == (0.5, True)


def test_failed_write_leaves_no_partial_file(cache_directory, monkeypatch):
    def write_until_full(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert run_new_kernel(3) == (6, True)
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_index_or_indexed_file_is_detected(warm_directory, corruption):
    indexes = [f"{group}.nbi" for group in precompilation.KERNEL_GROUPS]
    indexed_files = {
        name for index in indexes for name in cache_files.read_entry(index).decode().split()
    }
    assert len(indexed_files) > 20
    for name in [*indexes, *indexed_files]:
        content = (warm_directory / name).read_bytes()
        CORRUPTIONS[corruption](warm_directory / name)
        assert not precompilation.are_all_compiled(), name
        (warm_directory / name).write_bytes(content)
    assert precompilation.are_all_compiled()


def test_warm_rebuilds_only_corrupt_entries(warm_directory):
    (corrupt_path,) = warm_directory.glob("gf2.map_masks-*")
    clear_middle_block(corrupt_path)
    CORRUPTIONS["empty"](warm_directory / "router.nbi")
    (warm_directory / "abandoned.tmp").write_text("partial")
    intact_mtimes = {path: path.stat().st_mtime_ns for path in warm_directory.glob("*.nbc")}
    del intact_mtimes[corrupt_path]
    assert run_warm().returncode == 0
    assert precompilation.are_all_compiled() and cache_files.read_entry(corrupt_path.name)
    assert intact_mtimes == {path: path.stat().st_mtime_ns for path in intact_mtimes}
    assert not (warm_directory / "abandoned.tmp").exists()


async def test_server_rebuilds_corrupt_cache(warm_directory):
    (corrupt_path,) = warm_directory.glob("gf2.map_masks-*")
    clear_middle_block(corrupt_path)
    CORRUPTIONS["empty"](warm_directory / "complex64.nbi")
    await assert_new_server_simulates()
    assert precompilation.is_compiled("complex64") and cache_files.read_entry(corrupt_path.name)


async def test_warm_read_only_cache_is_used(warm_directory, write_failure_injector):
    log_path = write_failure_injector(errno.EROFS, warm_directory)
    await assert_new_server_simulates()
    assert run_warm().returncode == 0
    assert not log_path.exists()  # a compile would have tried to store its result


@pytest.mark.parametrize("is_temporary_disk_full", [False, True])
async def test_full_disk_causes_only_recompilation(
    warm_directory, write_failure_injector, tmp_path, is_temporary_disk_full
):
    (corrupt_path,) = warm_directory.glob("gf2.map_masks-*")
    CORRUPTIONS["truncated"](corrupt_path)
    fallback_prefix = [tmp_path / "temporary" / "ketlab-"] if is_temporary_disk_full else []
    log_path = write_failure_injector(errno.ENOSPC, warm_directory, *fallback_prefix)
    await assert_new_server_simulates()
    assert log_path.exists() and not list((tmp_path / "temporary").iterdir())


def test_warm_reports_full_disk(cache_directory, write_failure_injector):
    write_failure_injector(errno.ENOSPC, cache_directory)
    result = run_warm()
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert os.strerror(errno.ENOSPC) in result.stderr and "KETLAB_CACHE_DIR" in result.stderr


def test_warm_cache_starts_no_compiler_process(warm_directory, monkeypatch):
    monkeypatch.setattr(precompilation, "_compiler_process", None)
    monkeypatch.setattr(
        precompilation,
        "_start_compiler_process",
        lambda: pytest.fail("the compiler process started"),
    )
    precompilation.start_background_compilation()


def test_cache_key_depends_on_source_content_not_path(tmp_path):
    package_copy = shutil.copytree(
        PACKAGE_DIRECTORY, tmp_path / "ketlab", copy_function=shutil.copy
    )
    keys = [cache_files.compute_cache_key(package_copy)]
    assert keys == [cache_files.compute_cache_key(PACKAGE_DIRECTORY)]
    for source in cache_files.list_kernel_sources(package_copy):
        source.write_bytes(source.read_bytes() + b"\n")
        keys.append(cache_files.compute_cache_key(package_copy))
    assert len(set(keys)) == len(keys)


def get_package_imports(tree):
    """Return (module path, imported name) for each import from the package."""
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ketlab."):
            base = PACKAGE_DIRECTORY.joinpath(*node.module.split(".")[1:])
            for alias in node.names:
                module = base / alias.name if base.is_dir() else base
                imports.append((module.with_suffix(".py"), alias.name))
    return imports


def test_cache_key_covers_every_kernel_source_module():
    sources = set(cache_files.list_kernel_sources(PACKAGE_DIRECTORY))
    kernel_directory = PACKAGE_DIRECTORY / "engine" / "dense" / "kernels"
    trees = {path: ast.parse(path.read_bytes()) for path in PACKAGE_DIRECTORY.rglob("*.py")}
    decorators = {
        (PACKAGE_DIRECTORY / "jit" / "decorators.py", name) for name in ("jit_kernel", "jit_helper")
    }
    compiled_modules = {
        path
        for path, tree in trees.items()
        if path.parent == kernel_directory or decorators.intersection(get_package_imports(tree))
    }
    assert PACKAGE_DIRECTORY / "compiler" / "routing" / "beam_kernel.py" in compiled_modules
    assert compiled_modules <= sources
    for path in compiled_modules:
        for module, name in get_package_imports(trees[path]):
            assert module in sources, f"{path.name} imports {name} from outside SOURCE_PATTERNS"
            if module.parent.name != "jit" and module not in compiled_modules:
                # Its own imports are not in the key, so the name must not depend on them.
                assignments = (node for node in trees[module].body if isinstance(node, ast.Assign))
                (value,) = (
                    assignment.value
                    for assignment in assignments
                    if ast.unparse(assignment.targets[0]) == name
                )
                assert isinstance(value, ast.Constant)
