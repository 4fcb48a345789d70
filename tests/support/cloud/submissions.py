"""A mock Tianyan whose submissions can fail or block, and a client whose HTTP stream can break."""

import asyncio
import itertools
import json
import threading
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from tests.support.cloud.upstream import PLAN, make_success_reply

LIST_SUBMISSIONS = "list_quantum_submissions"
THREE_JOB_PLAN = PLAN | {"circuit": "RY Q0 0.7", "observable": "X0 + 0.5 Z0 - Y0 + 2"}
THROTTLED, GATEWAY_TIMEOUT, EXPIRED_TOKEN = (429, ""), (504, ""), (200, {"code": 401})
BLOCK = "block"


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


class MockSubmissions:
    """`faults` has an item for each next POST: a response, None to accept it, or BLOCK to accept
    it and respond once `release` is set."""

    def __init__(self, upstream):
        self.faults, self.posted_names, self.query_ids = [], [], []
        self.blocked, self.release = threading.Event(), threading.Event()
        self._next_ids = map(str, itertools.count(2080000000000000101))
        upstream.replies["submit"] = self._handle_post

    def _handle_post(self, body):
        request = json.loads(body)
        self.posted_names.append(request["name"])
        fault = self.faults.pop(0) if self.faults else None
        if fault not in (None, BLOCK):
            return fault
        query_ids = [next(self._next_ids) for _ in request["circuit"]]
        self.query_ids += query_ids
        if fault == BLOCK:
            self.blocked.set()
            self.release.wait(60)
        return make_success_reply({"query_ids": query_ids})


async def _copy_stream(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
    writer.close()


@asynccontextmanager
async def start_proxy(url):
    """Yield a loopback TCP proxy's address, and a function that drops its connections."""
    writers = []

    async def forward_connection(client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        writers.extend([client_writer, writer])
        await asyncio.gather(
            _copy_stream(client_reader, writer), _copy_stream(reader, client_writer)
        )

    def drop_connections():
        listener.close()
        for writer in writers:
            writer.close()

    listener = await asyncio.start_server(forward_connection, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", drop_connections
    finally:
        drop_connections()
