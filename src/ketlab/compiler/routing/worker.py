"""The entry point of a routing search in a worker process."""

from collections.abc import Sequence

from ketlab.circuit.device import Device
from ketlab.compiler.routing.dependencies import RoutingResult, RoutingTask
from ketlab.compiler.routing.search_budget import SearchBudget


def run_routing_search(
    tasks: Sequence[RoutingTask], device: Device, budget: SearchBudget
) -> RoutingResult:
    """Lay out and route the cheapest of `tasks` on `device`."""
    # Imported here so that only the worker process loads the router and Qiskit's transpiler.
    from ketlab.compiler.routing.search import search_layout_and_routing

    return search_layout_and_routing(tasks, device, budget)
