"""Time Ketlab and its peers: uv run --group bench python -m tests.benchmarks [SUITE ...]"""

import argparse
import asyncio
import os
import subprocess

from ketlab.settings import load_settings

# Every simulator gets the same thread count. OpenMP reads it when it is loaded.
thread_count = str(load_settings().thread_count)
os.environ.update(
    KETLAB_THREADS=thread_count, OMP_NUM_THREADS=thread_count, FASTMCP_CHECK_FOR_UPDATES="off"
)

import numpy as np  # noqa: E402

from tests.benchmarks import (  # noqa: E402
    cloud,
    compiling,
    engine,
    estimator,
    families,
    limits,
    mixed,
    peers,
    roofline,
    scaling,
    serving,
    tenants,
    workflows,
)
from tests.benchmarks.soak.runner import run_soak_test  # noqa: E402
from tests.support.client import KETLAB_COMMAND  # noqa: E402

SUITES = {
    "simulate": engine.benchmark_simulation,
    "train": engine.benchmark_training,
    "expectation": engine.benchmark_expectation,
    "roofline": roofline.benchmark_roofline,
    "mixed": mixed.benchmark_mixed_states,
    "compiling": compiling.benchmark_compiler,
    "estimator": estimator.benchmark_estimator,
    "workflows": workflows.benchmark_workflows,
    "tools": serving.benchmark_tools,
    "scaling": scaling.benchmark_scaling,
    "startup": serving.benchmark_startup,
    "memory": serving.benchmark_memory,
    "cancel": serving.benchmark_cancellation,
    "limits": limits.benchmark_limits,
    "cloud": cloud.benchmark_cloud,
    "tenants": tenants.benchmark_tenants,
    "soak": run_soak_test,
}

parser = argparse.ArgumentParser(
    description=__doc__,
    epilog="suites:\n" + "\n".join(f"  {name:13}{suite.__doc__}" for name, suite in SUITES.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
parser.add_argument("--qubits", type=int, nargs="+")
parser.add_argument("--families", choices=families.FAMILIES | families.HELD_OUT, nargs="+")
parser.add_argument("--peers", choices=peers.SAMPLERS, nargs="+")
parser.add_argument("--precision", choices=("complex64", "complex128"), default="complex64")
parser.add_argument("--avx2", action="store_true", help="switch AVX-512 off in Ketlab and qsim")
parser.add_argument("--transport", choices=("stdio", "http"), default="stdio")
parser.add_argument("--repeats", type=int, default=3, help="each time is the best of this many")
parser.add_argument("--seed", type=int, help="default: new circuits on every run")
parser.add_argument(
    "--reference",
    default="uvx --compile-bytecode flagquantum-mcp-server@0.3.1",
    help="the command that starts flagquantum-mcp-server",
)
args = parser.parse_args()
if unknown := set(args.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")
if args.avx2:
    peers.disable_avx512()
# Compile the kernels now, so that JIT time does not count against the first cases.
subprocess.run([*KETLAB_COMMAND, "warm"], check=True)
print(f"{thread_count} threads. A ratio is the peer's time over Ketlab's.")
for name in args.suites or SUITES:
    asyncio.run(SUITES[name](args, np.random.default_rng(args.seed)))
