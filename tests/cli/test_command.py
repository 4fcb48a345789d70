"""The ketlab command: output, exit codes and kernel precompilation."""

import json
import os
import re
import subprocess
from itertools import count
from types import SimpleNamespace

import pytest

from ketlab import __version__
from ketlab.cli.warm import precompile_router
from ketlab.engine.dense.warmup import precompile_kernels
from ketlab.errors import DeadlineExceededError
from ketlab.runtime import context as context_module
from ketlab.settings import load_settings
from tests.support.circuits import QASM2
from tests.support.client import KETLAB_COMMAND

BELL = QASM2 + "qreg q[2]; creg c[2]; h q[0]; cx q[0], q[1]; measure q -> c;"


def run_ketlab(*arguments, stdin="", cwd=None, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(
        [*KETLAB_COMMAND, *arguments],
        input=stdin,
        cwd=cwd,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )


def test_version_prints_only_version_number():
    assert run_ketlab("--version").stdout == f"{__version__}\n"


def test_demo_reaches_exact_energy():
    result = run_ketlab("demo", PYTHONIOENCODING="cp1252")  # as in a pipe on Windows
    assert result.returncode == 0
    energies = dict(re.findall(r"(exact energy|trained energy|mitigated) +(\S+)", result.stdout))
    assert float(energies["exact energy"]) == float(energies["trained energy"]) == -1.137276
    assert float(energies["mitigated"]) == pytest.approx(-1.137, abs=0.12)


def test_call_accepts_name_value_pairs_json_files_and_stdin(tmp_path):
    (tmp_path / "bell.qasm").write_text(BELL)
    options = {"shots": 20, "seed": 4}
    results = [
        run_ketlab(
            "call",
            "simulate_circuit",
            "circuit=file:bell.qasm",
            f"options={json.dumps(options)}",
            cwd=tmp_path,
        ),
        run_ketlab(
            "call",
            "simulate_circuit_tool",
            "circuit=-",
            json.dumps({"options": options}),
            stdin=BELL,
        ),
    ]
    first, second = (json.loads(result.stdout) for result in results)
    assert first == second and sum(first["outputs"][0]["value"][0].values()) == 20
    assert (
        run_ketlab("call", "emit_qcis", "--field", "text", "circuit=X2P Q0", "measure=true").stdout
        == "X2P Q0\nM Q0\n"
    )


def test_call_exits_with_1_on_error_and_reads_no_files_from_home(tmp_path):
    (tmp_path / "bell.qasm").write_text(BELL)
    result = run_ketlab(
        "call",
        "analyze_circuit",
        "circuit=file:bell.qasm",
        cwd=tmp_path,
        HOME=str(tmp_path),
        USERPROFILE=str(tmp_path),
    )
    assert result.returncode == 1 and "--allow-dir" in json.loads(result.stdout)["error"]["message"]


def test_call_shows_progress_bar_on_terminal():
    arguments = [
        "call",
        "train_parameters",
        "circuit=RY Q0 a",
        "hamiltonian=X0",
        "steps=1000000000",
    ]
    result = run_ketlab(*arguments, FORCE_COLOR="1", TERM="xterm", KETLAB_MAX_SECONDS="5")
    assert "Training: energy" in result.stderr
    assert json.loads(result.stdout)["stop_reason"] == "deadline"


@pytest.mark.parametrize(
    "arguments, variables, expected_text",
    [
        (["--transport", "http", "--host", "0.0.0.0"], {}, "--allowed-host"),
        (["serve", "--transport", "http"], {"TIANYAN_MCP_HOST": "0.0.0.0"}, "--allowed-host"),
        ([], {"FLAGQUANTUM_MCP_MAX_QUBITS": "many"}, "FLAGQUANTUM_MCP_MAX_QUBITS"),
        ([], {"KETLAB_MAX_SECONDS": "0"}, "KETLAB_MAX_SECONDS"),
        (["--transport", "http"], {"TIANYAN_SDK_OPEN_ID": "hunter2"}, "TIANYAN_MCP_API_KEY"),
        (["--transport", "http"], {"TIANYAN_MCP_API_KEY": "hunter2"}, "TIANYAN_MCP_API_KEY"),
        ([], {"TIANYAN_ALLOW_HARDWARE_SUBMISSION": "1"}, "TIANYAN_ALLOW_HARDWARE_SUBMISSION"),
        ([], {"TIANYAN_IDENTITY_MODE": "multi_tenant"}, "TIANYAN_IDENTITY_MODE"),
        ([], {"KETLAB_TIANYAN_URL": "http://hunter2.test"}, "KETLAB_TIANYAN_URL"),
        (["sandbox", "--switches", '{"oops": 1}'], {}, "oops"),
        (["--cloud", "sandbox", "--chip", "none.json"], {}, "none.json"),
        (["--port", "0"], {}, "port"),
        (["--port", "8105"], {}, "--transport http"),
        (["call", "analyze_circuit", "--oops"], {}, "unrecognized"),
        (["call", "analyze_circuit", "oops"], {}, "name=value"),
    ],
)
def test_usage_error_exits_with_2(arguments, variables, expected_text):
    result = run_ketlab(*arguments, **variables)
    assert (
        result.returncode == 2
        and expected_text in result.stderr
        and "Traceback" not in result.stderr
    )
    assert "hunter2" not in result.stderr


def test_kernels_compile_when_cache_directory_cannot_be_created(tmp_path):
    (tmp_path / "file").touch()
    result = run_ketlab(
        "call",
        "simulate_circuit",
        "circuit=H Q0",
        KETLAB_CACHE_DIR=str(tmp_path / "file" / "cache"),
        KETLAB_MAX_SECONDS="4",  # compilation takes longer, but does not count toward the deadline
        TMPDIR=str(tmp_path),
    )
    assert "Traceback" not in result.stderr
    assert json.loads(result.stdout)["outputs"][0]["value"] == [0.5, 0.5]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_precompilation_has_no_deadline(monkeypatch):
    """The mock clock advances by one hour on each read, so any deadline would expire."""
    monkeypatch.setattr(
        context_module, "time", SimpleNamespace(monotonic=count(1e9, 3600).__next__)
    )
    with pytest.raises(DeadlineExceededError):
        context_module.ExecutionContext.create_standalone(load_settings()).check_deadline()
    precompile_router()
    precompile_kernels("complex64")
