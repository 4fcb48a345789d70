"""FlagQuantum's SABRE routers."""

from collections.abc import Sequence

from ketlab.circuit.model import BARRIER
from ketlab.interop.flagquantum_ir import translate_sdk_errors


def route_with_sabre(
    steps: Sequence[tuple[bool, tuple[int, ...]]],
    n_wires: int,
    edges: Sequence[tuple[int, int]],
    strategy: str,
) -> tuple[list[tuple[int | None, tuple[int, ...]]], list[int]]:
    """Route `steps`, each a pair (requires an edge, wires), on the coupling graph `edges`.

    Return the routed steps as (index in `steps`, physical wires), where an index of None is an
    inserted swap, and the initial layout.
    """
    with translate_sdk_errors():
        from flagquantum.compiler.routing import CouplingMap, route_to_topology
        from flagquantum.core.ir import CircuitIR, Instruction

        placeholders = tuple(
            Instruction(
                "cz" if requires_edge else BARRIER,
                wires,
                metadata={"is_dynamic": not requires_edge, "step": index},
            )
            for index, (requires_edge, wires) in enumerate(steps)
        )
        routed_circuit = route_to_topology(
            CircuitIR(n_wires, placeholders), CouplingMap(n_wires, edges), strategy=strategy
        )
        routed_steps = [
            (instruction.metadata.get("step"), tuple(instruction.wires))
            for instruction in routed_circuit.instructions
        ]
        initial_layout = list(routed_circuit.metadata["routing"]["initial_logical_to_physical"])
        return routed_steps, initial_layout
