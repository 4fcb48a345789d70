"""The object store's eviction policy, ownership checks and memory retention."""

import gc

import pytest
from fastmcp import Context
from mcp.shared.exceptions import MCPError

from ketlab.circuit.model import Circuit
from ketlab.errors import InvalidInputError
from ketlab.tools.framework.object_store import ObjectStore
from tests.support.circuits import parse_gates
from tests.support.client import INVALID_INPUT


async def test_stored_result_does_not_retain_request_context(tools):
    def count_request_contexts():
        gc.collect()
        return sum(type(instance) is Context for instance in gc.get_objects())

    initial_count = count_request_contexts()
    for _ in range(10):
        assert (await tools("simulate_circuit", "H Q14"))["omitted"]
    assert count_request_contexts() - initial_count < 5


def test_store_evicts_from_largest_owner():
    store = ObjectStore(40_000)
    light_id = store.store_circuit("light", Circuit(1, ()))
    heavy_ids = [store.store_circuit("heavy", Circuit(n, ())) for n in range(1, 50)]
    assert store.has_circuit("light", light_id) and store.has_circuit("heavy", heavy_ids[-1])
    assert not store.has_circuit("heavy", heavy_ids[0])


async def test_evicted_id_is_reported_as_expired(server):
    async with server(KETLAB_STORE_BYTES=20_000) as tools:
        circuit_ids = [
            (await tools("analyze_circuit", parse_gates(f"x {wire}")))["circuit_id"]
            for wire in range(5)
        ]
        assert (await tools("analyze_circuit", circuit_ids[-1]))["circuit"]["n_qubits"] == 5
        message = await tools.call_expecting_error(INVALID_INPUT, "analyze_circuit", circuit_ids[0])
        assert "expired" in message
        with pytest.raises(MCPError, match="expired"):
            await tools.client.read_resource("ketlab://results/00")


def test_ids_and_results_are_scoped_to_owner():
    store = ObjectStore(10**6)
    circuit_id = store.store_circuit("ada", Circuit(1, ()))
    key = store.store_result("ada", lambda: b"1", 1).rpartition("/")[2]
    assert (store.get_circuit("ada", circuit_id).n_wires, store.get_result("ada", key)) == (1, b"1")
    for getter, identifier in ((store.get_circuit, circuit_id), (store.get_result, key)):
        with pytest.raises(InvalidInputError):
            getter("bob", identifier)
