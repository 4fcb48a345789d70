"""Initial layouts from Qiskit's layout passes. Qubits are nodes of a WeightedCouplingGraph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from qiskit import QuantumCircuit
from qiskit.circuit import Measure
from qiskit.circuit.library import CZGate
from qiskit.transpiler import CouplingMap, InstructionProperties, Target
from qiskit.transpiler.passes import SabreLayout, VF2Layout

from ketlab.compiler.routing.coupling_graph import WeightedCouplingGraph

_ERROR_PER_UNIT_COST = 0.01  # scales normalized costs to error rates typical of a real device
_LATTICE_DEGREE = 4  # above this mean degree, the time of a VF2 call grows in proportion


def _create_instruction_properties(cost: float) -> Any:
    return InstructionProperties(error=-math.expm1(-_ERROR_PER_UNIT_COST * cost))


def _build_interaction_circuit(
    interactions: Iterable[Sequence[int]], n_wires: int, measured_wires: Iterable[int]
) -> Any:
    circuit = QuantumCircuit(n_wires, 1)
    for a, b in interactions:
        circuit.cz(a, b)
    for wire in measured_wires:
        circuit.measure(wire, 0)
    return circuit


def _run_layout_pass(layout_pass: Any, circuit: Any) -> list[int] | None:
    property_set: dict[str, Any] = {}
    layout_pass(circuit, property_set=property_set)
    layout = property_set.get("layout")
    return None if layout is None else [layout[wire] for wire in circuit.qubits]


class InitialLayoutFinder:
    """Runs VF2Layout and SabreLayout on one coupling graph."""

    def __init__(self, graph: WeightedCouplingGraph) -> None:
        self._target = Target(num_qubits=len(graph.qubits))
        self._max_trials = 1 if graph.is_uniform else 0  # with 0, VF2 scores every layout it finds
        mean_degree = 2 * len(graph.coupler_costs) / len(graph.qubits)
        self._relative_degree = max(mean_degree / _LATTICE_DEGREE, 1)

        self._largest_component = graph.components[0]
        index_by_node = {node: index for index, node in enumerate(self._largest_component)}
        edges = [
            (index_by_node[a], index_by_node[b])
            for a, b in graph.coupler_costs
            if a in index_by_node
        ]
        self._component_coupling_map = CouplingMap([*edges, *(edge[::-1] for edge in edges)])

        cz_properties = {
            edge: _create_instruction_properties(cost)
            for (a, b), cost in graph.coupler_costs.items()
            for edge in ((a, b), (b, a))
        }
        self._target.add_instruction(CZGate(), cz_properties)
        measure_properties = {
            (node,): _create_instruction_properties(cost)
            for node, cost in enumerate(graph.arrays.readout_cost)
        }
        self._target.add_instruction(Measure(), measure_properties)

    def find_vf2_layout(
        self,
        interactions: Iterable[Sequence[int]],
        n_wires: int,
        measured_wires: Iterable[int],
        call_limit: int,
    ) -> list[int] | None:
        """Return the lowest-error layout found on which `interactions` need no swap, if any.

        `call_limit` bounds VF2's state visits on a square lattice; a denser graph gets fewer.
        """
        layout_pass = VF2Layout(
            target=self._target,
            seed=-1,
            call_limit=math.ceil(call_limit / self._relative_degree),
            max_trials=self._max_trials,
        )
        circuit = _build_interaction_circuit(interactions, n_wires, measured_wires)
        return _run_layout_pass(layout_pass, circuit)

    def find_sabre_layout(
        self, interactions: Iterable[Sequence[int]], n_wires: int, seed: int
    ) -> list[int] | None:
        """Return a SABRE layout on the largest component, or None if `n_wires` exceeds its size."""
        if n_wires > len(self._largest_component):
            return None
        layout_pass = SabreLayout(
            self._component_coupling_map,
            seed=seed,
            swap_trials=1,
            layout_trials=2,
            skip_routing=True,
        )
        circuit = _build_interaction_circuit(interactions, n_wires, ())
        layout = _run_layout_pass(layout_pass, circuit) or ()
        return [self._largest_component[index] for index in layout]
