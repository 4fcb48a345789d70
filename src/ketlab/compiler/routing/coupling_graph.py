"""A device's coupling graph, weighted by its calibration, and the assignment of wires to it."""

from collections.abc import Sequence
from random import Random

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from ketlab.circuit.device import Device, compute_error_costs
from ketlab.circuit.topology import find_connected_components
from ketlab.compiler.routing.beam_kernel import CouplingArrays
from ketlab.errors import InvalidInputError, format_value

WireGroups = Sequence[Sequence[int]]  # the connected components of a circuit's interaction graph

_PULSES_PER_CZ = 1.2  # typical of compiled circuits, on each of the two qubits
_MIN_COUPLER_COST = 1e-5  # keeps the cost of an error-free coupler positive
_MAX_PACKING_ATTEMPTS = 100


class WeightedCouplingGraph:
    """The coupling graph of a device's working qubits. Node k is the qubit `qubits[k]`.

    Costs are normalized so that the lower quartile of the coupler costs is 1.
    """

    def __init__(self, device: Device) -> None:
        self.qubits = sorted(device.gate_errors)
        node_count = len(self.qubits)
        node_by_qubit = {qubit: node for node, qubit in enumerate(self.qubits)}
        pulse_costs = compute_error_costs(device.gate_errors)
        readout_costs = compute_error_costs(device.readout_errors)
        raw_costs = {
            (node_by_qubit[a], node_by_qubit[b]): (
                cz_cost + _PULSES_PER_CZ * (pulse_costs[a] + pulse_costs[b]) + _MIN_COUPLER_COST
            )
            for (a, b), cz_cost in compute_error_costs(device.cz_errors).items()
        }
        unit_cost = float(np.quantile([*raw_costs.values()], 0.25)) if raw_costs else 1.0
        self.coupler_costs = {edge: cost / unit_cost for edge, cost in raw_costs.items()}
        self.components = find_connected_components(self.coupler_costs, node_count)

        cost_matrix = np.zeros((node_count, node_count), np.float32)
        for (a, b), cost in self.coupler_costs.items():
            cost_matrix[a, b] = cost_matrix[b, a] = cost
        adjacency_lists = [np.flatnonzero(row) for row in cost_matrix]
        max_degree = max(map(len, adjacency_lists))
        neighbours = np.full((node_count, max_degree), -1, np.int32)
        for row, adjacent_nodes in zip(neighbours, adjacency_lists, strict=True):
            row[: len(adjacent_nodes)] = adjacent_nodes
        distance, next_hop = dijkstra(csr_array(cost_matrix), return_predecessors=True)
        readout_cost = np.array([readout_costs[qubit] / unit_cost for qubit in self.qubits])
        # On a uniform graph, no region has a lower error than another.
        self.is_uniform = len(set(raw_costs.values())) < 2 and not readout_cost.any()
        self.arrays = CouplingArrays(
            cost_matrix, distance.astype(np.float32), next_hop, neighbours, readout_cost
        )

    def _pack_groups(self, wire_groups: WireGroups, rng: Random | None) -> list[list[int]] | None:
        """Assign each group to a random component with enough capacity; best fit without `rng`."""
        wires_by_component: list[list[int]] = [[] for _ in self.components]
        capacities = [len(component) for component in self.components]
        for group in wire_groups:
            candidates = [k for k, capacity in enumerate(capacities) if capacity >= len(group)]
            if not candidates:
                return None
            if rng:
                (component_index,) = rng.choices(candidates, [capacities[k] for k in candidates])
            else:
                component_index = min(candidates, key=capacities.__getitem__)
            wires_by_component[component_index] += group
            capacities[component_index] -= len(group)
        return wires_by_component

    def assign_components(self, wire_groups: WireGroups) -> list[list[int]] | None:
        """Return the wires assigned to each component, or None if no packing is found."""
        if assignment := self._pack_groups(wire_groups, None):
            return assignment
        rng = Random(0)
        for _ in range(_MAX_PACKING_ATTEMPTS):
            if assignment := self._pack_groups(wire_groups, rng):
                return assignment
        return None

    def require_capacity(self, wire_groups: WireGroups) -> None:
        """Raise InvalidInputError unless `wire_groups` can be packed into the components."""
        if self.assign_components(wire_groups) is None:
            component_sizes = [len(component) for component in self.components]
            group_sizes = [len(group) for group in wire_groups]
            raise InvalidInputError(
                "The device's coupling graph is disconnected, with components of "
                f"{format_value(component_sizes)} qubits. No layout was found for groups of "
                f"{format_value(group_sizes)} interacting wires. Use fewer wires, or another "
                "device."
            )

    def sample_layout(self, wire_groups: WireGroups, rng: Random) -> list[int]:
        """Return a layout with the wires in random order on the nodes nearest a random node."""
        layout = [0] * sum(map(len, wire_groups))
        assignment = self._pack_groups(wire_groups, rng) or self.assign_components(wire_groups)
        for component, wires in zip(self.components, assignment or [], strict=True):
            if not wires:
                continue
            center = rng.choice(component)
            node_costs = self.arrays.distance[center] + rng.random() * self.arrays.readout_cost
            region = np.argsort(node_costs, kind="stable")[: len(wires)].tolist()
            for wire, node in zip(rng.sample(wires, len(wires)), region, strict=True):
                layout[wire] = node
        return layout
