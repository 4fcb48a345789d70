"""Tools that describe topologies and route circuits onto them."""

from typing import Annotated, NotRequired, TypedDict

from pydantic import Field

from ketlab import visualization
from ketlab.circuit.analysis import CircuitAnalysis, analyze_circuit
from ketlab.circuit.model import Circuit
from ketlab.circuit.topology import Topology, build_topology, require_wire_pair
from ketlab.compiler.passes.peephole import optimize_circuit
from ketlab.compiler.provenance import record_source
from ketlab.compiler.routing.strategies import (
    BEST,
    RESTORE,
    STRATEGIES,
    RoutedCircuit,
    check_strategy,
    route_circuit,
)
from ketlab.errors import InvalidInputError, LimitExceededError, UnsupportedError
from ketlab.formats.ir.writer import compute_content_hash
from ketlab.tools.framework.argument_types import (
    CircuitFormat,
    CircuitSource,
    Integer,
    StringList,
    WirePairs,
)
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_types import (
    CircuitIdResponse,
    CircuitSummary,
    ProvenanceFields,
    describe_provenance,
    summarize_circuit,
)
from ketlab.tools.framework.responses import ImageFlag, attach_image
from ketlab.tools.framework.tool import define_local_tool
from ketlab.tools.local.optimize import TransformResponse, describe_transformation
from ketlab.validation import require_integer

_MAX_PAIRS = 1024
TopologyKindArgument = Annotated[
    str | None,
    Field(
        description="line (default), ring, grid (rows, cols optional), heavy_hex or custom (edges)."
    ),
]
GridRows = Annotated[Integer | None, Field(description="Grid rows; pass with cols.")]
GridColumns = Annotated[Integer | None, Field(description="Grid columns; near-square by default.")]
CustomEdges = Annotated[
    WirePairs, Field(description="Undirected [a, b] pairs of a custom topology.")
]
StrategyArgument = Annotated[
    str, Field(description=f"{', '.join(STRATEGIES[:-1])} or {STRATEGIES[-1]}.")
]
OptimizeFirstFlag = Annotated[bool, Field(description="Optimize before routing.")]
QubitCountArgument = Annotated[
    Integer | None, Field(description="Device size, if wider than the circuit.")
]
SeedArgument = Annotated[
    Integer | None, Field(description="Seeds the strategy `best`; 0 by default.")
]


class TopologyRecord(TypedDict):
    """The description of a coupling graph. `rows` and `cols` are present for a grid."""

    kind: str
    n_wires: int
    n_edges: int
    edges: list[list[int]]
    rows: NotRequired[int]
    cols: NotRequired[int]


def _describe_topology(topology: Topology) -> TopologyRecord:
    record: TopologyRecord = {
        "kind": topology.kind,
        "n_wires": topology.n_wires,
        "n_edges": len(topology.edges),
        "edges": [list(edge) for edge in topology.edges],
    }
    if topology.grid_shape:
        record["rows"], record["cols"] = topology.grid_shape
    return record


def _build_topology_within_limit(
    call: ToolCall,
    kind: str | None,
    n_wires: int,
    rows: int | None = None,
    cols: int | None = None,
    edges: WirePairs = None,
) -> Topology:
    call.context.check_limit("max_qubits", n_wires, "Wires in the topology")
    return build_topology(kind, n_wires, rows, cols, edges)


def _resolve_seed(strategy: str, seed: int | None) -> int:
    if seed is not None and strategy != BEST:
        raise InvalidInputError(
            f"The strategy {strategy} takes no seed. Remove seed, or use the strategy {BEST}."
        )
    return require_integer(seed or 0, "seed")


def _attach_source(routed: RoutedCircuit, source: Circuit) -> Circuit:
    """Record `source` and the layouts in the routed circuit, unless both layouts are the identity.

    A circuit with the source's width and wire order needs no layout, and keeps the SDK's hash.
    """
    if routed.initial_layout == routed.final_layout == list(range(routed.circuit.n_wires)):
        return routed.circuit.with_unknown_phase()
    return record_source(routed.circuit, source, routed.initial_layout, routed.final_layout)


class RouteResponse(TransformResponse, ProvenanceFields):
    """The response of route_circuit_tool."""

    topology: TopologyRecord
    strategy: str
    optimize_first: bool
    swap_count: int
    initial_layout: list[int]
    final_layout: list[int]


@define_local_tool("Route a circuit")
def route_circuit_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    topology: TopologyKindArgument = None,
    rows: GridRows = None,
    cols: GridColumns = None,
    edges: CustomEdges = None,
    strategy: StrategyArgument = RESTORE,
    optimize_first: OptimizeFirstFlag = True,
    n_qubits: QubitCountArgument = None,
    seed: SeedArgument = None,
) -> RouteResponse:
    """Insert swaps so that every two-wire gate lies on an edge of a topology; wider gates are
    decomposed first. `best` needs the fewest swaps, and leaves wire k on final_layout[k], where
    its measurement follows; the other strategies end with it on qubit k. For a real chip, use
    compile_for_device_tool."""
    source = call.load_circuit(circuit, circuit_format)
    check_strategy(strategy)
    seed = _resolve_seed(strategy, seed)
    min_qubits = source.circuit.n_wires
    if n_qubits is None:
        grid_size = rows * cols if rows and cols and min(rows, cols) > 0 else 0
        n_qubits = max(min_qubits, grid_size)
    require_integer(n_qubits, "n_qubits", min_qubits)
    coupling_graph = _build_topology_within_limit(call, topology, n_qubits, rows, cols, edges)
    unrouted = optimize_circuit(source.circuit, call.context) if optimize_first else source.circuit
    routed = route_circuit(unrouted, coupling_graph, strategy, call.context, seed)
    note = (
        "Equivalent to the source when wire k starts on initial_layout[k] and ends on "
        "final_layout[k]. swap_count is the routing cost; instruction_delta also counts what "
        "optimization and decomposition changed."
    )
    routed_circuit = _attach_source(routed, source.circuit)
    call.store_circuit(source.circuit)  # the provenance refers to its id
    return {
        **describe_transformation(call, source, routed_circuit, "route_to_topology", note),
        "topology": _describe_topology(coupling_graph),
        "strategy": strategy,
        "optimize_first": optimize_first,
        "swap_count": routed.swap_count,
        "initial_layout": routed.initial_layout,
        "final_layout": routed.final_layout,
        **describe_provenance(routed_circuit),
    }


class TopologyCandidate(CircuitAnalysis, CircuitIdResponse):
    """The result of routing onto one of the compared topologies."""

    topology: TopologyRecord
    swap_count: int
    initial_layout: list[int]
    final_layout: list[int]
    instruction_delta: int
    content_hash_changed: bool


class CompareTopologiesResponse(CircuitIdResponse):
    """The response of compare_topologies_tool."""

    transformation: str
    strategy: str
    optimize_first: bool
    source: CircuitSummary
    topologies: list[TopologyCandidate]
    cheapest: TopologyRecord


@define_local_tool("Compare topologies")
def compare_topologies_tool(
    call: ToolCall,
    circuit: CircuitSource,
    circuit_format: CircuitFormat = "auto",
    topologies: Annotated[
        StringList, Field(description="Any of line, ring, grid (the default three) and heavy_hex.")
    ] = None,
    strategy: StrategyArgument = RESTORE,
    optimize_first: OptimizeFirstFlag = True,
    n_qubits: QubitCountArgument = None,
    seed: SeedArgument = None,
) -> CompareTopologiesResponse:
    """Route a circuit onto several topologies and report the swaps, size and depth on each. The
    cheapest has the fewest instructions, then the least depth."""
    source = call.load_circuit(circuit, circuit_format).circuit
    kinds = ["line", "ring", "grid"] if topologies is None else topologies
    if not kinds:
        raise InvalidInputError(
            "topologies is empty. List some of line, ring and grid, or omit the argument."
        )
    call.context.check_limit("max_topologies", len(kinds), "Topologies to compare")
    if "custom" in kinds:
        raise UnsupportedError(
            "A custom topology requires edges. Route onto it with route_circuit_tool."
        )
    check_strategy(strategy)
    seed = _resolve_seed(strategy, seed)
    if n_qubits is None:
        n_qubits = source.n_wires
    require_integer(n_qubits, "n_qubits", source.n_wires)
    coupling_graphs = [_build_topology_within_limit(call, kind, n_qubits) for kind in kinds]
    unrouted = optimize_circuit(source, call.context) if optimize_first else source
    candidates: list[TopologyCandidate] = []
    for coupling_graph in coupling_graphs:
        routed = route_circuit(unrouted, coupling_graph, strategy, call.context, seed)
        routed_circuit = _attach_source(routed, source)
        has_new_hash = compute_content_hash(routed_circuit) != compute_content_hash(source)
        candidates.append(
            {
                "topology": _describe_topology(coupling_graph),
                "swap_count": routed.swap_count,
                "initial_layout": routed.initial_layout,
                "final_layout": routed.final_layout,
                "instruction_delta": len(routed.circuit.ops) - len(source.ops),
                "content_hash_changed": has_new_hash,
                **analyze_circuit(routed.circuit),
                "circuit_id": call.store_circuit(routed_circuit),
            }
        )
    source_id = call.store_circuit(source)
    for candidate in candidates:  # large circuits can evict each other from the store
        if not call.has_circuit(candidate["circuit_id"]):
            candidate["circuit_id"] = None
    costs = [(candidate["n_instructions"], candidate["depth"]) for candidate in candidates]
    cheapest_index = costs.index(min(costs))
    return {
        "transformation": "compare_topologies",
        "strategy": strategy,
        "optimize_first": optimize_first,
        "source": summarize_circuit(source),
        "topologies": candidates,
        "cheapest": _describe_topology(coupling_graphs[cheapest_index]),
        "circuit_id": source_id,
    }


class AdjacencyRecord(TypedDict):
    """A wire and the wires adjacent to it."""

    wire: int
    neighbours: list[int]
    degree: int


# The functional syntax is required because `from` is a keyword.
PathRecord = TypedDict(
    "PathRecord", {"from": int, "to": int, "distance": int | None, "path": list[int] | None}
)


class TopologyResponse(TypedDict):
    """The response of describe_topology_tool."""

    topology: TopologyRecord
    adjacency: list[AdjacencyRecord]
    pairs: list[PathRecord]
    note: str


@define_local_tool("Describe a topology")
def describe_topology_tool(
    call: ToolCall,
    n_qubits: Annotated[Integer, Field(description="Number of qubits.")],
    topology: TopologyKindArgument = None,
    rows: GridRows = None,
    cols: GridColumns = None,
    edges: CustomEdges = None,
    pairs: Annotated[
        WirePairs, Field(description="Wire pairs to find paths for; each [k, k+1] by default.")
    ] = None,
    image: ImageFlag = False,
) -> TopologyResponse:
    """Show a topology's edges, each wire's neighbours, and shortest paths between wires."""
    require_integer(n_qubits, "n_qubits", 1)
    coupling_graph = _build_topology_within_limit(call, topology, n_qubits, rows, cols, edges)
    if pairs is None:
        pairs = [[wire, wire + 1] for wire in range(n_qubits - 1)]
    elif len(pairs) > _MAX_PAIRS:
        raise LimitExceededError(f"pairs must have at most {_MAX_PAIRS} entries, got {len(pairs)}.")
    paths: list[PathRecord] = []
    for index, pair in enumerate(pairs):
        call.context.check_deadline()
        start, end = require_wire_pair(pair, f"pairs[{index}]", n_qubits)
        path = coupling_graph.find_path(start, end)
        distance = len(path) - 1 if path else None
        paths.append({"from": start, "to": end, "distance": distance, "path": path})
    attach_image(call, image, lambda: visualization.draw_topology_map(coupling_graph))
    return {
        "topology": _describe_topology(coupling_graph),
        "adjacency": [
            {"wire": wire, "neighbours": neighbours, "degree": len(neighbours)}
            for wire, neighbours in enumerate(coupling_graph.neighbours)
        ],
        "pairs": paths,
        "note": "distance counts edges, and is null where no path exists. Making two wires "
        "adjacent takes distance - 1 swaps, and as many again to restore the layout.",
    }
