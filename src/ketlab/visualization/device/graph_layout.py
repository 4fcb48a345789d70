"""Compute qubit positions from a coupling graph alone, so that a lattice is drawn as one.

A position is a complex number, and an edge has a length of about 1. The layout is deterministic.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, eye_array
from scipy.sparse.csgraph import depth_first_order, laplacian, shortest_path
from scipy.sparse.linalg import factorized
from scipy.spatial import KDTree

from ketlab.circuit.topology import find_connected_components

Positions = NDArray[np.complex128]
EdgeArray = NDArray[np.int64]  # a row of two nodes for each edge

# The numbers of lattice directions to try, by the graph's maximum degree. Degree 3 is hexagonal or
# square, 4 is square, and 6 is triangular.
_DIRECTION_COUNTS_BY_DEGREE = {3: (6, 4), 4: (4,), 6: (6,)}
_MIN_NODE_DISTANCE = 0.7  # in edge lengths
_GOLDEN_ANGLE_RADIANS = math.pi * (3 - math.sqrt(5))


def _build_adjacency(node_count: int, edges: EdgeArray) -> coo_array:
    directed_edges = np.vstack([edges, edges[:, ::-1]]).astype(np.int32)
    weights = np.ones(len(directed_edges))
    return coo_array((weights, directed_edges.T), (node_count, node_count)).tocsr()


def _build_kd_tree(positions: Positions) -> KDTree:
    return KDTree(np.column_stack([positions.real, positions.imag]))


def compute_min_distance(positions: Positions) -> float:
    """Return the distance between the two nearest positions, or 1 if there is only one."""
    if len(positions) <= 1:
        return 1.0
    tree = _build_kd_tree(positions)
    distances, _ = tree.query(tree.data, 2)
    return float(distances[:, 1].min())


def _sum_edge_vectors(
    node_count: int, sources: NDArray[np.int64], targets: NDArray[np.int64], vectors: Positions
) -> Positions:
    """Return, for each node, the sum of its incoming `vectors` minus its outgoing ones."""
    sums = np.zeros(node_count, complex)
    np.add.at(sums, targets, vectors)
    np.subtract.at(sums, sources, vectors)
    return sums


def _build_circle_layout(node_count: int) -> Positions:
    unit_circle = np.exp(-2j * math.pi * np.arange(node_count) / node_count)
    return 0.5j * unit_circle / math.sin(math.pi / node_count)


def _build_serpentine_layout(node_count: int) -> Positions:
    """Lay out a path in rows that alternate in direction."""
    column_count = max(12, math.ceil(math.sqrt(1.6 * node_count)))
    rows, columns = np.divmod(np.arange(node_count), column_count)
    return np.asarray(np.where(rows % 2, column_count - 1 - columns, columns) - 1j * rows)


def _minimize_stress(adjacency: coo_array) -> Positions:
    """Apply classical multidimensional scaling to the hop distances, then stress majorization."""
    distances = shortest_path(adjacency, unweighted=True)
    node_count = len(distances)
    squares = distances**2
    centered = squares - squares.mean(0) - squares.mean(1)[:, None] + squares.mean()
    eigenvalues, eigenvectors = np.linalg.eigh(-centered / 2)
    embedding = (eigenvectors[:, -2:] * np.sqrt(eigenvalues[-2:].clip(0))) @ [1j, 1]
    # Without jitter, nodes with the same neighbors would start at one point and never separate.
    jitter = 0.05 * np.exp(1j * _GOLDEN_ANGLE_RADIANS * np.arange(node_count))
    positions = (embedding + jitter).astype(np.complex64)
    inverse_distances = (1 / np.where(distances > 0, distances, np.inf)).astype(np.float32)
    weights = inverse_distances**2
    for _ in range(min(300, 15_000 // node_count)):
        repulsion = inverse_distances / (abs(positions[:, None] - positions) + 1e-6)
        attraction = weights - repulsion
        weighted_sums = (
            attraction @ positions.real
            + 1j * (attraction @ positions.imag)
            + repulsion.sum(1) * positions
        )
        positions = (positions + 3 * weighted_sums / weights.sum(1)) / 4
    return np.asarray(positions, complex)


def _fit_lattice(
    positions: Positions, adjacency: coo_array, edges: EdgeArray, direction_count: int
) -> Positions | None:
    """Snap each edge to the nearest lattice direction. Return None if the cycles do not close."""
    node_count = len(positions)
    sources, targets = edges.T
    regularized_laplacian = laplacian(adjacency) + eye_array(node_count, node_count) * 1e-9
    solve_positions = factorized(regularized_laplacian.tocsc().astype(complex))
    edge_angles = np.angle(positions[targets] - positions[sources])
    lattice_phase = np.angle(np.exp(1j * direction_count * edge_angles).sum())
    positions = positions * np.exp(-1j * lattice_phase / direction_count)
    sector_angle = 2 * math.pi / direction_count
    for _ in range(10):
        sectors = np.round(np.angle(positions[targets] - positions[sources]) / sector_angle)
        edge_vectors = np.exp(1j * sector_angle * sectors)
        positions = solve_positions(_sum_edge_vectors(node_count, sources, targets, edge_vectors))
    residuals = abs(positions[targets] - positions[sources] - edge_vectors)
    if residuals.max() < 0.25 and compute_min_distance(positions) > _MIN_NODE_DISTANCE:
        return positions
    return None


def _compute_edge_repulsion(positions: Positions, edges: EdgeArray) -> Positions:
    """Return displacements that separate nodes from edges that would appear to end at them."""
    sources, targets = edges.T
    edge_vectors = positions[targets] - positions[sources]
    # Each node's coordinates in the frame where an edge runs from 0 to 1.
    relative = (positions[:, None] - positions[sources]) / edge_vectors
    overlap = 0.5 * _MIN_NODE_DISTANCE - abs(relative.imag * edge_vectors)
    is_overlapping = (overlap > 0) & (abs(relative.real - 0.5) < 0.499)
    normals = np.where(relative.imag < 0, -1j, 1j)
    forces = is_overlapping * (overlap + 0.02) * normals * edge_vectors / abs(edge_vectors)
    net_forces = forces.sum(axis=1)
    np.subtract.at(net_forces, sources, (forces * (1 - relative.real)).sum(axis=0))
    np.subtract.at(net_forces, targets, (forces * relative.real).sum(axis=0))
    return np.asarray(net_forces / (1 + abs(net_forces)) / 2)


def _compute_node_repulsion(positions: Positions) -> Positions:
    """Return displacements that separate nodes whose labels would overlap."""
    close_pairs = _build_kd_tree(positions).query_pairs(_MIN_NODE_DISTANCE, output_type="ndarray")
    sources, targets = close_pairs.T
    jitter = 1e-3 * np.exp(1j * _GOLDEN_ANGLE_RADIANS * targets)
    separations = positions[targets] - positions[sources] + jitter
    forces = 0.5 * (1.1 * _MIN_NODE_DISTANCE - abs(separations)) * separations / abs(separations)
    return _sum_edge_vectors(len(positions), sources, targets, forces)


def _remove_overlaps(positions: Positions, edges: EdgeArray) -> Positions:
    edge_iteration_count = min(150, 1_000_000 // (len(positions) * len(edges)))
    for iteration in range(edge_iteration_count + 100):
        displacements = _compute_node_repulsion(positions)
        if iteration < edge_iteration_count:
            displacements += _compute_edge_repulsion(positions, edges)
        if not displacements.any():
            break
        positions = positions + displacements
    return positions


def _choose_orientation(positions: Positions) -> Positions:
    """Return the rotation or reflection of near-minimal area that is closest to row-major order."""
    rotations = np.exp(2j * math.pi * np.arange(24) / 24)[:, None]
    candidates = np.vstack([rotations * positions, rotations * positions.conj()])
    areas = (np.ptp(candidates.real, axis=1) + 1) * (np.ptp(candidates.imag, axis=1) + 1)
    candidates = candidates[areas < 1.05 * areas.min()]
    centered_indices = np.arange(len(positions)) - (len(positions) - 1) / 2
    column_correlation, row_correlation = (
        coordinates @ centered_indices / (coordinates.std(axis=1) + 1e-9)
        for coordinates in (candidates.real, -candidates.imag)
    )
    return np.asarray(candidates[np.argmax(row_correlation + 0.1 * column_correlation)])


def _compute_component_layout(node_count: int, edges: EdgeArray) -> Positions:
    if node_count == 1:
        return np.zeros(1, complex)
    adjacency = _build_adjacency(node_count, edges)
    degrees = np.bincount(edges.ravel(), minlength=node_count)
    if degrees.max() <= 2:
        path_order = depth_first_order(adjacency, degrees.argmin(), return_predecessors=False)
        is_cycle = len(edges) == node_count
        build_layout = _build_circle_layout if is_cycle else _build_serpentine_layout
        return build_layout(node_count)[np.argsort(path_order)]
    if len(edges) > node_count * node_count / 4 and node_count <= 64:
        return _build_circle_layout(node_count)
    positions = _minimize_stress(adjacency)
    for direction_count in _DIRECTION_COUNTS_BY_DEGREE.get(degrees.max(), ()):
        lattice_positions = _fit_lattice(positions, adjacency, edges, direction_count)
        if lattice_positions is not None:
            return _choose_orientation(lattice_positions)
    return _choose_orientation(_remove_overlaps(positions, edges))


def _pack_components(layouts: Sequence[Positions]) -> list[Positions]:
    """Translate the layouts of the connected components into rows, from left to right."""
    extents = [(np.ptp(layout.real) + 1.2, np.ptp(layout.imag) + 1.2) for layout in layouts]
    total_area = sum(width * height for width, height in extents)
    max_row_width = max(math.sqrt(1.6 * total_area), *(width for width, _ in extents))
    packed_layouts = []
    x = row_top = row_height = 0.0
    for layout, (width, height) in zip(layouts, extents, strict=True):
        if x + width > max_row_width + 1e-6:
            row_top -= row_height
            x = row_height = 0.0
        packed_layouts.append(layout + complex(x - layout.real.min(), row_top - layout.imag.max()))
        x += width
        row_height = max(row_height, height)
    return packed_layouts


def compute_layout(node_count: int, pairs: Sequence[tuple[int, int]]) -> Positions:
    """Return positions for nodes 0 to `node_count` - 1, which `pairs` connect.

    Time and memory are quadratic in the size of a connected component.
    """
    edges = np.array(sorted(pairs), np.int64).reshape(-1, 2)
    components = find_connected_components(pairs, node_count)
    layouts = []
    for nodes in components:
        component_edges = edges[np.isin(edges[:, 0], nodes)] if len(nodes) > 1 else edges[:0]
        layouts.append(
            _compute_component_layout(len(nodes), np.searchsorted(nodes, component_edges))
        )
    positions = np.empty(node_count, complex)
    positions[np.concatenate(components)] = np.concatenate(_pack_components(layouts))
    return positions
