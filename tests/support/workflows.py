"""End-to-end experiments as an agent would run them. Each checks and summarizes its result."""

import itertools
import json

from ketlab.cli.demo import HYDROGEN
from tests.support.client import ToolClient


class MeteredToolClient(ToolClient):
    """Counts calls, and the bytes of their arguments and of their replies' JSON."""

    def __init__(self, client):
        super().__init__(client)
        self.calls = self.sent = self.received = 0

    async def call_unchecked(self, tool, circuit=None, **arguments):
        reply = await super().call_unchecked(tool, circuit, **arguments)
        self.calls += 1
        self.sent += len(tool) + _count_json_bytes({"circuit": circuit, **arguments})
        self.received += _count_json_bytes(reply)
        return reply


def _count_json_bytes(value):
    return len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())


async def _get_device_id(tools):
    chip = await tools("get_quantum_backend", identifier="tianyan176", include_calibration=True)
    return chip["device_id"]


async def run_hydrogen_workflow(tools):
    (exact,) = (await tools("solve_hamiltonian", hamiltonian=HYDROGEN))["energies"]
    ansatz = await tools("build_circuit", template="uccsd", n_qubits=4, n_electrons=2)
    trained = await tools("train_parameters", ansatz["circuit_id"], hamiltonian=HYDROGEN)
    plan = await tools(
        "estimate_quantum_expectation", trained["circuit_id"], computer_code="tianyan176",
        observable=HYDROGEN, device=await _get_device_id(tools), shots=1000, zne=True,
        name="hydrogen", allow_hardware=True, dry_run=False,
    )  # fmt: skip
    reply = await tools(
        "get_quantum_expectation_result", manifest=plan["estimate_id"], wait_seconds=60
    )
    (estimate,) = reply["results"]
    assert abs(trained["best_loss"] - exact) < 1e-4
    assert abs(estimate["value"] - exact) < 5 * estimate["standard_error"]
    return (
        f"trained to {abs(trained['best_loss'] - exact):.0e} Ha of {exact:.4f}; measured "
        f"{estimate['value']:.3f} ± {estimate['standard_error']:.3f}, "
        f"raw {estimate['raw_value']:.3f}"
    )


def _draw_graph_edges(rng):
    pairs = list(itertools.combinations(range(12), 2))
    return [list(pairs[k]) for k in rng.permutation(len(pairs))[:18]]


async def run_qaoa_workflow(tools, rng):
    edges = _draw_graph_edges(rng)
    qaoa_reply = await tools("build_circuit", template="qaoa", n_qubits=12, edges=edges, layers=2)
    trained = await tools(
        "train_parameters", qaoa_reply["circuit_id"], hamiltonian=qaoa_reply["hamiltonian"]
    )

    def count_cut_edges(partition):
        return sum(partition[a] != partition[b] for a, b in edges)

    best = max(map(count_cut_edges, itertools.product("01", repeat=12)))
    assert (
        count_cut_edges(trained["best_bitstring"]["bitstring"])
        == best
        == -trained["best_bitstring"]["cost"]
    )
    return f"the best cut, {best} of 18 edges"


async def run_sweep_workflow(tools, qaoa_reply):
    """Sweep and plot the first two symbols of a QAOA circuit."""
    first, second, *others = qaoa_reply["parameter_names"]
    axis = {"start": 0.01, "stop": 3.1, "points": 101}
    sweep_reply = await tools(
        "sweep_parameters", qaoa_reply["circuit_id"], hamiltonian=qaoa_reply["hamiltonian"],
        grid={first: axis, second: axis}, values=dict.fromkeys(others, 0.4), image=True,
    )  # fmt: skip
    assert "warnings" not in sweep_reply
    return f"lowest energy {sweep_reply['best']['energy']:.3f}"


async def run_file_workflow(tools, name):
    simulation = await tools("simulate_circuit", f"file:{name}")
    compiled = await tools(
        "compile_for_device", simulation["circuit_id"], device=await _get_device_id(tools)
    )
    assert compiled["verification"]["verdict"] == "equivalent"
    return f"{compiled['two_qubit_gates']} CZ, verified"
