"""Fuzz a reader or the tools: uv run python -m tests.fuzz TARGET --seconds 600"""

import argparse
import asyncio
import faulthandler
import json
import logging
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import tests.conftest  # noqa: F401  (blocks the real Tianyan and the developer's keys)
from tests.fuzz.calls import TOOL_DEADLINE_SECONDS, ToolFuzzer
from tests.fuzz.harness import SLOW_SECONDS, ReaderFuzzer, start_fuzz_run
from tests.fuzz.readers import READERS

_HANG_TIMEOUT_SECONDS = 600


def _install_record_writers(run, output_directory, target):
    """Write each input to disk before it runs, in case it hangs or kills the process."""

    def save_input(fuzz_input):
        (output_directory / f"{target}.latest.json").write_text(json.dumps(fuzz_input))
        faulthandler.dump_traceback_later(_HANG_TIMEOUT_SECONDS, exit=True)

    run.save_input = save_input
    run.save_faults = lambda: (output_directory / f"{target}.faults.json").write_text(
        json.dumps(run.faults)
    )


async def _fuzz_target(args):
    async with start_fuzz_run(args.seed) as run:
        _install_record_writers(run, args.out, args.target)
        if args.target == "tools":
            fuzzer = await ToolFuzzer.from_run(run, args.only)
            run.slow_seconds = run.settings.max_seconds + SLOW_SECONDS
        else:
            fuzzer = ReaderFuzzer(run, READERS[args.target])
            run.slow_seconds = SLOW_SECONDS
        wall_start, cpu_start = time.monotonic(), time.process_time()
        while time.process_time() - cpu_start < args.seconds:
            await fuzzer.run_step()
    for kind, fault in run.faults.items():
        print(f"{kind}\n  {fault['detail']!a}\n  {json.dumps(fault['input'])[:600]}")
    print(
        f"{args.target}, seed {args.seed}: {time.monotonic() - wall_start:.0f} s, "
        f"{time.process_time() - cpu_start:.0f} s of CPU, {len(run.faults)} kinds of fault, "
        + ", ".join(f"{count:,} {label}" for label, count in sorted(run.counts.items()))
    )
    return bool(run.faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=(*READERS, "tools"))
    parser.add_argument("--seconds", type=float, default=60, help="CPU time to fuzz for")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", default="", help="for tools: a pattern that names must match")
    parser.add_argument("--out", type=Path, help="directory for the faults and the latest input")
    args = parser.parse_args()
    args.out = args.out or Path(tempfile.mkdtemp(prefix="ketlab-fuzz-"))
    args.out.mkdir(parents=True, exist_ok=True)
    print(f"Writing records to {args.out}", flush=True)
    faulthandler.enable()
    logging.getLogger("fastmcp").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as state_directory:
        os.environ["KETLAB_STATE_DIR"] = state_directory
        # Readers are limited by CPU time, so the wall-clock deadline must not expire under load.
        deadline = TOOL_DEADLINE_SECONDS if args.target == "tools" else _HANG_TIMEOUT_SECONDS
        os.environ.setdefault("KETLAB_MAX_SECONDS", str(deadline))
        return asyncio.run(_fuzz_target(args))


if __name__ == "__main__":
    sys.exit(main())
