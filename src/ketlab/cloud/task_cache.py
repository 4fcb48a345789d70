"""Cache the completed tasks of unfinished estimates, so that a repeated read skips them."""

import json
import threading
import zlib
from collections.abc import Iterable, Mapping

from cachetools import TTLCache

from ketlab.cloud.models import COMPLETED, CloudTask
from ketlab.cloud.polling import TaskState, is_final
from ketlab.settings import MIB

_CAPACITY_BYTES = 64 * MIB
_ENTRY_OVERHEAD_BYTES = 512
_TTL_SECONDS = 3600


def _get_entry_bytes(payload: bytes) -> int:
    return len(payload) + _ENTRY_OVERHEAD_BYTES


class TaskCache:
    """Results keyed by owner and query id. Its methods compress JSON, so call them in a thread."""

    def __init__(self) -> None:
        self._payloads: TTLCache[tuple[str, str], bytes] = TTLCache(
            _CAPACITY_BYTES, _TTL_SECONDS, getsizeof=_get_entry_bytes
        )
        self._lock = threading.Lock()

    def get_tasks(self, owner: str, query_ids: Iterable[str]) -> dict[str, CloudTask]:
        """Return the tasks among `query_ids` that are cached for `owner`."""
        with self._lock:
            payloads = {query_id: self._payloads.get((owner, query_id)) for query_id in query_ids}
        return {
            query_id: CloudTask(COMPLETED, json.loads(zlib.decompress(payload)))
            for query_id, payload in payloads.items()
            if payload
        }

    def update_tasks(self, owner: str, states: Mapping[str, TaskState]) -> None:
        """Store the completed tasks in `states`, or evict them once every state is final."""
        if all(map(is_final, states.values())):
            with self._lock:
                for query_id in states:
                    self._payloads.pop((owner, query_id), None)
            return
        for query_id, state in states.items():
            if isinstance(state, CloudTask) and state.status == COMPLETED:
                payload = zlib.compress(json.dumps(state.raw_result).encode(), level=1)
                if _get_entry_bytes(payload) <= _CAPACITY_BYTES:
                    with self._lock:
                        self._payloads[owner, query_id] = payload
