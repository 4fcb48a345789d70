"""Run fuzz inputs, and keep the smallest example of each distinct fault."""

import json
import logging
import math
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

from fastmcp import Client
from pydantic_core import PydanticSerializationError, to_json

from ketlab.errors import KetlabError
from ketlab.runtime.context import ExecutionContext
from ketlab.server.app import ServerOptions, build_app
from ketlab.settings import load_settings
from tests.fuzz.mutation import mutate_input

SLOW_SECONDS = 2
_TOOL_CALL_FRACTION = 0.08  # of accepted inputs; a tool call costs far more than parsing
_MAX_CORPUS_SIZE = 500
_MAX_CORPUS_INPUT_CHARS = 4000


def _format_traceback_location(error, depth):
    """Return the last `depth` traceback frames that are in ketlab or its tests."""
    frames = [
        f"{Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"].startswith(("ketlab", "tests"))
    ]
    return " > ".join(frames[-depth:])


class FuzzRun(logging.Handler):
    """The state of one fuzz run. As a log handler, it receives each INTERNAL_ERROR's exception."""

    def __init__(self, client, settings, seed):
        super().__init__(logging.ERROR)
        self.client, self.settings, self.rng = client, settings, random.Random(seed)
        self.counts, self.faults = Counter(), {}
        self.slow_seconds = math.inf  # tests keep this default, so they never depend on timing
        self.save_input = self.save_faults = lambda *_: None
        self._current_input = None

    def emit(self, record):
        if error := sys.exception():
            self._record_exception(error)

    def _record_exception(self, error):
        self._record_fault(
            f"{type(error).__name__} at {_format_traceback_location(error, 3)}", str(error)[:300]
        )

    def _record_fault(self, kind, detail):
        self.counts["faults"] += 1
        size, previous = len(json.dumps(self._current_input)), self.faults.get(kind)
        if previous is None or size < previous["size"]:
            self.faults[kind] = {"detail": detail, "size": size, "input": self._current_input}
            self.save_faults()

    async def call_tool(self, tool, arguments):
        """Return the tool's reply, or None if `arguments` cannot be serialized."""
        try:
            to_json(arguments)
        except PydanticSerializationError:
            return None
        fault_count = self.counts["faults"]
        reply = (await self.client.call_tool_mcp(tool, arguments)).structured_content
        assert reply is not None, f"{tool} returned no structured content"
        json.dumps(reply, allow_nan=False)
        if reply.get("error", {}).get("code") == KetlabError.code:
            assert self.counts["faults"] > fault_count, (
                f"{tool} returned INTERNAL_ERROR without logging it"
            )
        return reply

    async def _time_attempt(self, attempt):
        start = time.process_time()
        try:
            await attempt()
        except Exception as error:
            self._record_exception(error)
        return time.process_time() - start

    async def check_input(self, fuzz_input, attempt, name="input"):
        """Run `attempt` and record its faults.

        A slow input is timed again before it counts as a fault, since first use imports libraries.
        """
        self._current_input = fuzz_input
        self.save_input(fuzz_input)
        self.counts["inputs"] += 1
        if await self._time_attempt(attempt) > self.slow_seconds:
            seconds = await self._time_attempt(attempt)
            if seconds > self.slow_seconds:
                self._record_fault(
                    f"slow {name} {self.counts['inputs']}", f"{seconds:.1f} s of CPU"
                )


@asynccontextmanager
async def start_fuzz_run(seed):
    """Yield a run whose cloud tools use the in-process sandbox. Warnings count as faults."""
    settings, logger = load_settings(), logging.getLogger("ketlab")
    async with Client(build_app(settings, ServerOptions(sandbox=True))) as client:
        run = FuzzRun(client, settings, seed)
        logger.addHandler(run)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", ResourceWarning)
                yield run
        finally:
            logger.removeHandler(run)


class ReaderFuzzer:
    """Mutates new inputs, and a corpus of those that were accepted or raised a new error."""

    def __init__(self, run, reader):
        self._run, self._reader = run, reader
        self._corpus, self._error_locations = [], set()

    def _generate_input(self):
        rng = self._run.rng
        source = self._reader.generate(rng)
        if rng.random() < 0.25 or not self._corpus:
            return source
        donor = rng.choice(self._corpus)
        return mutate_input(rng, *rng.sample((source, donor), 2))

    def _add_to_corpus(self, source):
        if len(json.dumps(source)) < _MAX_CORPUS_INPUT_CHARS:
            index = self._run.rng.randrange(_MAX_CORPUS_SIZE)
            self._corpus[index : index + 1] = [source]

    async def check_source(self, source):
        run, context = self._run, ExecutionContext.create_standalone(self._run.settings)
        try:
            value = self._reader.read(source, context)
        except KetlabError as error:
            assert error.code != KetlabError.code, "the error has no specific code"
            to_json(str(error))
            if (
                location := _format_traceback_location(error.__context__ or error, 2)
            ) not in self._error_locations:
                self._error_locations.add(location)
                self._add_to_corpus(source)
            return
        run.counts["accepted"] += 1
        self._add_to_corpus(source)
        call_tools = self._reader.check(source, value, context)
        if run.rng.random() < _TOOL_CALL_FRACTION:
            await call_tools(run)

    async def run_step(self):
        source = self._generate_input()
        await self._run.check_input(source, lambda: self.check_source(source))
