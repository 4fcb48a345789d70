"""A simulation method is one module in engine/methods/ and one row of the registry."""

import shutil
import subprocess
import sys
from pathlib import Path

from fastmcp import Client

import ketlab
from ketlab.engine import registry
from tests.support.circuits import draw_brickwork, parse_gates
from tests.support.client import ToolClient, create_stdio_transport

METHOD_MODULE = """
import numpy as np

from ketlab.engine.simulator import Simulator, SimulatorResult


class ConstantSimulator(Simulator):
    mode = "constant"
    reason = "it takes no time"
    description = "A constant"
    state_bytes = memory_bytes = 0
    predicted_seconds = 0.0
    needs_kernels = False

    def run_task(self, context):
        return SimulatorResult([np.array([0.25])])
"""
# The last row, so that it follows the fallback methods.
METHOD_ROW = """
    SimulationMethod("constant:ConstantSimulator", ("constant",), ("auto", "extra"), ("noisy",)),
)

MODES = """
EXPECTATION = [{"kind": "expectation", "pauli": "Z0 Z5"}]


def copy_package_with_method(directory):
    package = directory / "ketlab"
    shutil.copytree(Path(ketlab.__file__).parent, package)
    (package / "engine/methods/constant.py").write_text(METHOD_MODULE)
    registry_path = package / "engine/registry.py"
    source = registry_path.read_text(encoding="utf-8")
    registry_path.write_text(source.replace("\n)\n\nMODES = ", METHOD_ROW), encoding="utf-8")


async def test_method_added_by_one_class_and_one_row_is_selectable(tmp_path, rng):
    copy_package_with_method(tmp_path)
    async with Client(create_stdio_transport(cwd=tmp_path, PYTHONPATH=str(tmp_path))) as client:
        tools = ToolClient(client)
        for circuit, arguments in [
            (parse_gates("h 0; x 5"), {"options": {"mode": "constant", "backend": "extra"}}),
            (draw_brickwork(rng, 12, 12), {"noise": {"depolarizing_2q": 0.01}}),
        ]:
            reply = await tools("simulate_circuit", circuit, outputs=EXPECTATION, **arguments)
            assert reply["execution"]["mode"] == "constant"
            assert reply["outputs"][0]["value"] == [0.25]


def test_descriptions_name_every_mode_and_backend():
    assert all(mode in registry.MODE_DESCRIPTION for mode in registry.MODES)
    assert all(name in registry.BACKEND_DESCRIPTION for name in set(registry.BACKENDS) - {"auto"})


def test_registry_imports_no_simulator_or_numerical_library():
    script = "import sys, ketlab.engine.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ketlab.engine.methods", "numpy", "numba", "stim", "torch"} & set(modules)
