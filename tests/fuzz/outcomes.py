"""Reference simulator for small circuits, with one density matrix per classical outcome."""

from collections import defaultdict

import numpy as np

from ketlab.circuit.matrices import get_op_matrix

_MAX_WIRES, _MAX_OPS, _MAX_ANGLE = 5, 400, 1e6
_PROJECT_ZERO, _PROJECT_ONE, _LOWERING = np.array(
    [[[1, 0], [0, 0]], [[0, 0], [0, 1]], [[0, 1], [0, 0]]]
)


def _bind_symbols_by_name(circuit, renamed):
    """Bind each symbol to a value derived from its name before an export renamed it."""
    original_names = {new: old for old, new in renamed.items()}
    codes = {name: sum(map(ord, original_names.get(name, name))) for name in circuit.symbols}
    return circuit.bind_symbols({name: code % 97 / 61 for name, code in codes.items()})


def _embed_matrix(matrix, wires, register):
    """Return `matrix` on `wires`, tensored with the identity on the rest of `register`."""
    order = [*wires, *(wire for wire in register if wire not in wires)]
    axes = [order.index(wire) for wire in register]
    embedded = np.kron(matrix, np.eye(1 << len(order) - len(wires)))
    tensor = embedded.reshape((2,) * 2 * len(order))
    return tensor.transpose([*axes, *(len(order) + axis for axis in axes)]).reshape(embedded.shape)


def _list_branches(op, set_bits):
    """Return each operator of `op`, with the classical bits that are 1 after it applies."""
    if op.name == "measure":
        return [(_PROJECT_ZERO, set_bits - {op.bit}), (_PROJECT_ONE, set_bits | {op.bit})]
    operators = (
        (_PROJECT_ZERO, _LOWERING) if op.name == "reset" else op.kraus or [get_op_matrix(op)]
    )
    return [(operator, set_bits) for operator in operators]


def _simulate_outcomes(ops, register, initial_state):
    states = {frozenset(): np.outer(initial_state, initial_state.conj())}
    for op in (op for op in ops if op.name != "barrier"):
        next_states = defaultdict(float)
        for set_bits, state in states.items():
            if not any(
                all((bit in set_bits) == value for bit, value in clause) for clause in op.condition
            ):
                next_states[set_bits] += state
                continue
            for operator, bits in _list_branches(op, set_bits):
                embedded = _embed_matrix(operator, op.wires, register)
                next_states[bits] += embedded @ state @ embedded.conj().T
        states = {
            set_bits: state for set_bits, state in next_states.items() if state.trace().real > 1e-14
        }
    return defaultdict(float, states)


def _is_small(circuit):
    angles = [abs(angle) for op in circuit.ops for angle in op.params]
    measurement_count = sum(op.name == "measure" for op in circuit.ops)
    return len(circuit.ops) <= _MAX_OPS and measurement_count < 9 and max([0, *angles]) < _MAX_ANGLE


def compute_probabilities(circuit):
    """Return the probabilities on all wires from |0…0⟩, or None if the circuit is too large."""
    if circuit.n_wires > _MAX_WIRES or not _is_small(circuit):
        return None
    initial_state = np.eye(1 << circuit.n_wires)[0]
    return (
        sum(_simulate_outcomes(circuit.ops, range(circuit.n_wires), initial_state).values())
        .diagonal()
        .real
    )


def assert_same_outcomes(first, second, renamed=None, *, with_bits=True):
    """Assert that two circuits act identically. Circuits too large to simulate are skipped."""
    first, second = _bind_symbols_by_name(first, {}), _bind_symbols_by_name(second, renamed or {})
    register = sorted({wire for op in first.ops + second.ops for wire in op.wires})
    if len(register) > _MAX_WIRES or not (_is_small(first) and _is_small(second)):
        return
    # A random initial state also exposes phase errors. But a reset of an unused wire may be
    # dropped, which is only correct from |0…0⟩.
    initial_state = np.random.default_rng(0).normal(size=(1 << len(register), 2)) @ [1, 1j]
    if first.initial_reset_indices:
        initial_state[1:] = 0
    initial_state /= np.linalg.norm(initial_state)
    first_states, second_states = (
        _simulate_outcomes(circuit.ops, register, initial_state) for circuit in (first, second)
    )
    differences = [
        first_states[set_bits] - second_states[set_bits]
        for set_bits in {*first_states, *second_states}
    ]
    assert np.abs(differences if with_bits else sum(differences)).max() < 1e-6, (
        "the outcomes differ"
    )
