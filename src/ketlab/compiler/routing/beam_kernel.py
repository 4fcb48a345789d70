"""numba kernels that route a list of two-qubit gates by beam search.

Each iteration executes one more gate in every state of the beam, so their costs are comparable.
A state is one row: the qubit of each wire, then the index of the last gate on each wire.
Costs are in units of one CZ on a low-error coupler.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlab.compiler.routing.dependencies import WINDOW_SIZE
from ketlab.jit.decorators import (
    DoubleArray,
    IntArray,
    count_trailing_zeros,
    jit_helper,
    jit_kernel,
)

KernelArray = NDArray[Any]

# Sentinels for a wire's last gate. Moving an untouched wire only changes the initial layout, so it
# costs nothing.
MOVED = -1
UNTOUCHED = -2
# A move is (gate, operand that moves first, first hop, hop count). With this hop count, the operand
# is reassigned directly to the first hop.
REASSIGN = -1
_MAX_CANDIDATE_GATES = 3  # front-layer gates expanded in each state
_MAX_MEETING_POINTS = 4  # couplers along one path on which the gate is tried
_MAX_DETOUR_COST = 1.0


class CouplingArrays(NamedTuple):
    """A weighted coupling graph, as arrays indexed by qubit."""

    coupler_cost: KernelArray  # the cost of a CZ between two qubits; 0 if they are not coupled
    distance: KernelArray
    next_hop: KernelArray  # [q, p] is the qubit after p on the cheapest path from p to q
    neighbours: KernelArray  # padded with -1
    readout_cost: DoubleArray


class GateArrays(NamedTuple):
    """The two-qubit gates to route, and the wires that are measured after them."""

    table: IntArray  # rows of: two wires, CZ count, extra CZ count for a swap, dependency mask
    is_measured: DoubleArray  # by wire


@jit_helper
def _find_wire(state: KernelArray, qubit: int) -> int:
    """Return the wire on `qubit`, or -1 if it holds none."""
    matching_wire = -1
    for wire in range(len(state) // 2):
        matching_wire = max(matching_wire, wire if state[wire] == qubit else -1)
    return matching_wire


@jit_helper
def _apply_swap(
    state: KernelArray,
    source: int,
    target: int,
    graph: CouplingArrays,
    gate_table: IntArray,
    swap_log: KernelArray,
) -> float:
    """Swap the wires on the qubits `source` and `target`, and return the cost.

    Unless both wires are untouched, append (source, target, absorbing gate or -1) to `swap_log`.
    """
    n_wires = len(state) // 2
    source_wire = _find_wire(state, source)
    target_wire = _find_wire(state, target)
    source_last_gate = state[n_wires + source_wire]
    target_last_gate = state[n_wires + target_wire] if target_wire >= 0 else UNTOUCHED
    state[source_wire] = target
    state[n_wires + source_wire] = min(source_last_gate, MOVED)
    if target_wire >= 0:
        state[target_wire] = source
        state[n_wires + target_wire] = min(target_last_gate, MOVED)
    if source_last_gate == target_last_gate == UNTOUCHED:
        return 0.0
    absorbing_gate = source_last_gate if source_last_gate == target_last_gate else -1
    swap_log[0, 0] += 1
    row = swap_log[0, 0]
    swap_log[row, 0] = source
    swap_log[row, 1] = target
    swap_log[row, 2] = absorbing_gate
    coupler_cost = graph.coupler_cost[source, target]
    cz_count = gate_table[absorbing_gate, 3] if absorbing_gate >= 0 else 3
    return float(coupler_cost * cz_count)


@jit_kernel
def apply_move(
    state: KernelArray,
    move: KernelArray,
    graph: CouplingArrays,
    gate_table: IntArray,
    swap_log: KernelArray,
) -> float:
    """Make a gate's wires adjacent and execute it. Return the cost beyond the gate's CZ count.

    swap_log[0, 0] is set to the swap count, and the following rows to the swaps.
    """
    gate = move[0]
    hop = move[2]
    hop_count = move[3]
    first_wire = gate_table[gate, move[1]]
    second_wire = gate_table[gate, 1 - move[1]]
    swap_log[0, 0] = 0
    cost = 0.0
    for _ in range(abs(hop_count)):
        cost += _apply_swap(state, state[first_wire], hop, graph, gate_table, swap_log)
        hop = graph.next_hop[state[second_wire], hop]
    if hop_count != REASSIGN and hop != state[second_wire]:
        while state[second_wire] != hop:
            source = state[second_wire]
            target = graph.next_hop[hop, source]
            cost += _apply_swap(state, source, target, graph, gate_table, swap_log)
    n_wires = len(state) // 2
    state[n_wires + first_wire] = gate
    state[n_wires + second_wire] = gate
    excess_cost = graph.coupler_cost[state[first_wire], state[second_wire]] - 1
    return cost + float(gate_table[gate, 2] * excess_cost)


@jit_helper
def _append_move(
    moves: KernelArray, move_count: int, gate: int, operand: int, hop: int, hop_count: int
) -> int:
    """Append a move unless `moves` is full, and return the new move count."""
    if move_count == len(moves):
        return move_count
    moves[move_count, 0] = gate
    moves[move_count, 1] = operand
    moves[move_count, 2] = hop
    moves[move_count, 3] = hop_count
    return move_count + 1


@jit_helper
def _append_gate_moves(
    state: KernelArray,
    gate: int,
    graph: CouplingArrays,
    gate_table: IntArray,
    moves: KernelArray,
    move_count: int,
) -> int:
    """Append the moves that execute `gate`, and return the new move count."""
    n_wires = len(state) // 2
    initial_move_count = move_count
    for operand in range(2):
        wire = gate_table[gate, operand]
        source = state[wire]
        target = state[gate_table[gate, 1 - operand]]
        for hop in graph.neighbours[target]:
            if hop >= 0 and hop != source and state[n_wires + wire] == UNTOUCHED:
                occupant = _find_wire(state, hop)
                if occupant < 0 or state[n_wires + occupant] == UNTOUCHED:
                    move_count = _append_move(moves, move_count, gate, operand, hop, REASSIGN)
    source = state[gate_table[gate, 0]]
    target = state[gate_table[gate, 1]]
    if graph.coupler_cost[source, target]:
        return _append_move(moves, move_count, gate, 0, target, 0)
    for hop in graph.neighbours[source]:
        # Rounding can drop a very cheap coupler from `distance`, but never from `next_hop`.
        if hop != graph.next_hop[target, source] and (
            hop < 0 or graph.distance[target, hop] >= graph.distance[target, source]
        ):
            continue
        path_cost = graph.coupler_cost[source, hop] + graph.distance[target, hop]
        is_short_path = path_cost <= graph.distance[target, source] + _MAX_DETOUR_COST
        path_length = 0
        qubit = hop
        while qubit != target and (is_short_path or move_count == initial_move_count):
            path_length += 1
            qubit = graph.next_hop[target, qubit]
        meeting_count = min(path_length + 1, _MAX_MEETING_POINTS) if path_length else 0
        for meeting_index in range(meeting_count):
            hop_count = meeting_index * path_length // min(path_length, _MAX_MEETING_POINTS - 1)
            move_count = _append_move(moves, move_count, gate, 0, hop, hop_count)
    return move_count


@jit_helper
def _generate_moves(
    state: KernelArray,
    head: int,
    executed_mask: int,
    graph: CouplingArrays,
    gate_table: IntArray,
    moves: KernelArray,
) -> int:
    """Fill `moves` for the nearest and earliest gates of the front layer, and return their count.

    `head` is the earliest unexecuted gate. Bit k of `executed_mask` is gate head + k.
    """
    front_layer = 0
    for offset in range(min(WINDOW_SIZE, len(gate_table) - head)):
        if not (
            (executed_mask >> offset) & 1
            or (gate_table[head + offset, 4] >> (WINDOW_SIZE - offset)) & ~executed_mask
        ):
            front_layer |= 1 << offset
    move_count = 0
    for _ in range(_MAX_CANDIDATE_GATES):
        best_offset = -1
        best_score = np.inf
        remaining_mask = front_layer
        order_penalty = 0.0
        while remaining_mask:
            offset = count_trailing_zeros(remaining_mask)
            gate = head + offset
            distance = graph.distance[state[gate_table[gate, 0]], state[gate_table[gate, 1]]]
            score = distance + order_penalty
            if score < best_score:
                best_offset = offset
                best_score = score
            remaining_mask &= remaining_mask - 1
            order_penalty += 0.25
        if best_offset >= 0:
            front_layer ^= 1 << best_offset
            gate = head + best_offset
            move_count = _append_gate_moves(state, gate, graph, gate_table, moves, move_count)
    return move_count


@jit_helper
def _compute_lookahead_cost(
    state: KernelArray,
    head: int,
    executed_mask: int,
    graph: CouplingArrays,
    gates: GateArrays,
    lookahead_weights: DoubleArray,
) -> float:
    """Return the readout cost of the current layout plus an estimated cost of the next gates."""
    cost = 0.0
    weight_index = 0
    gate_table = gates.table
    for wire in range(len(state) // 2):
        cost += gates.is_measured[wire] * graph.readout_cost[state[wire]]
    for offset in range(min(WINDOW_SIZE, len(gate_table) - head)):
        if weight_index == len(lookahead_weights):
            break
        if not (executed_mask >> offset) & 1:
            gate = head + offset
            distance = graph.distance[state[gate_table[gate, 0]], state[gate_table[gate, 1]]]
            cost += lookahead_weights[weight_index] * (distance - 1)
            weight_index += 1
    return cost


@jit_helper
def _copy_row(source: KernelArray, destination: KernelArray) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@jit_helper
def _hash_state(state: KernelArray, hash_multipliers: IntArray) -> int:
    state_hash = 0
    for index in range(len(state)):
        state_hash += state[index] * hash_multipliers[index]
    return state_hash


@jit_helper
def _select_slot(
    state_hash: int, score: float, hashes: IntArray, scores: DoubleArray, worst_slot: int
) -> int:
    """Return the beam slot that a new state overwrites, or -1 if a duplicate scores as well."""
    duplicate_slot = -1
    for slot in range(len(hashes)):
        duplicate_slot = max(duplicate_slot, slot if hashes[slot] == state_hash else -1)
    if duplicate_slot < 0:
        return worst_slot
    return duplicate_slot if score < scores[duplicate_slot] else -1


@jit_helper
def _find_extreme_slot(scores: DoubleArray, sign: float) -> int:
    """Return the argmax of `scores` if `sign` is 1, or the argmin if it is -1."""
    extreme_slot = 0
    for slot in range(len(scores)):
        if sign * scores[slot] > sign * scores[extreme_slot]:
            extreme_slot = slot
    return extreme_slot


@jit_kernel
def run_beam_search(
    initial_state: KernelArray,
    graph: CouplingArrays,
    gates: GateArrays,
    lookahead_weights: DoubleArray,
    hash_multipliers: IntArray,
    swap_log: KernelArray,
    history: KernelArray,
    states: KernelArray,
    progress: IntArray,
    costs: DoubleArray,
    moves: KernelArray,
) -> float:
    """Return the cost of the best routing, or infinity if no path joins the wires of some gate.

    The routing's final state overwrites `initial_state`, and its moves are left in history[:, 0].
    `history` has the shape (gate count, beam width, 5): a move, then the slot of its parent.

    `states`, `progress` (head, executed mask, hash) and `costs` (accumulated, with lookahead) are
    double buffers for the current and the next iteration, each with one scratch slot.
    """
    beam_width = history.shape[1]
    gate_table = gates.table
    for slot in range(beam_width):
        costs[0, 1, slot] = np.inf
    _copy_row(initial_state, states[0, 0])
    progress[0, 0, 0] = progress[0, 1, 0] = 0
    costs[0, 0, 0] = costs[0, 1, 0] = 0
    for iteration in range(len(gate_table)):
        read_buffer = iteration & 1
        write_buffer = ~iteration & 1
        worst_slot = 0
        child = states[write_buffer, beam_width]
        hashes = progress[write_buffer, 2, :beam_width]
        scores = costs[write_buffer, 1, :beam_width]
        for slot in range(beam_width):
            hashes[slot] = 0
            scores[slot] = np.inf
        for parent_slot in range(beam_width):
            if costs[read_buffer, 1, parent_slot] == np.inf:
                continue
            parent = states[read_buffer, parent_slot]
            parent_head = progress[read_buffer, 0, parent_slot]
            parent_mask = progress[read_buffer, 1, parent_slot]
            move_count = _generate_moves(parent, parent_head, parent_mask, graph, gate_table, moves)
            for move_index in range(move_count):
                _copy_row(parent, child)
                cost = costs[read_buffer, 0, parent_slot]
                cost += apply_move(child, moves[move_index], graph, gate_table, swap_log)
                executed_mask = parent_mask | (1 << (moves[move_index, 0] - parent_head))
                head_advance = count_trailing_zeros(~executed_mask)
                head = parent_head + head_advance
                executed_mask >>= head_advance
                score = cost + _compute_lookahead_cost(
                    child, head, executed_mask, graph, gates, lookahead_weights
                )
                if score >= scores[worst_slot]:
                    continue
                state_hash = _hash_state(child, hash_multipliers)
                state_hash += head + executed_mask * hash_multipliers[-1]
                slot = _select_slot(state_hash, score, hashes, scores, worst_slot)
                if slot < 0:
                    continue
                _copy_row(child, states[write_buffer, slot])
                _copy_row(moves[move_index], history[iteration, slot])
                history[iteration, slot, 4] = parent_slot
                progress[write_buffer, 0, slot] = head
                progress[write_buffer, 1, slot] = executed_mask
                hashes[slot] = state_hash
                costs[write_buffer, 0, slot] = cost
                scores[slot] = score
                worst_slot = _find_extreme_slot(scores, 1.0)
        if scores[_find_extreme_slot(scores, -1.0)] == np.inf:  # no history to backtrack through
            return np.inf
    final_buffer = len(gate_table) & 1
    best_slot = _find_extreme_slot(costs[final_buffer, 1, :beam_width], -1.0)
    total_cost = float(costs[final_buffer, 1, best_slot])
    _copy_row(states[final_buffer, best_slot], initial_state)
    for iteration in range(len(gate_table) - 1, -1, -1):
        _copy_row(history[iteration, best_slot], history[iteration, 0])
        best_slot = history[iteration, 0, 4]
    return total_cost
