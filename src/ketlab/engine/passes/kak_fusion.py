"""Rewrite gates into the forms that the kernels execute fastest.

The KAK decomposition turns a long run of gates on one wire pair into rxx · ryy · rzz between
one-wire gates, and the kernels apply those three as one rotation. Qiskit also implements it, but
importing Qiskit takes longer than most simulations, and its version does not accept a batch.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.angles import require_numeric
from ketlab.circuit.gates import (
    GATES,
    Matrix2x2,
    convert_to_u3,
    create_op,
    get_gate_matrix,
    multiply_2x2,
)
from ketlab.circuit.matrices import Matrix, get_op_matrix, to_array_2x2
from ketlab.circuit.model import Op
from ketlab.runtime.context import ExecutionContext

# Within a run, a one-wire rotation costs 2 and a two-wire rotation 1: rxx and ryy can share a pass.
_MIN_FUSED_COST = 3
# X, CX and SWAP cost the kernels nothing, and phases almost nothing.
_ZERO_COST_GATES = {
    *("i", "x", "y", "cx", "cy", "swap"),
    *(gate.name for gate in GATES.values() if gate.axes in ("z", "zz")),
}
# These commute with a CX on its target.
_X_AXIS_GATES = {gate.name for gate in GATES.values() if gate.axes == "x"}
_TOLERANCE = 1e-13
_IDENTITY = get_gate_matrix("i")
_SWAP_WIRES_INDEX = np.ix_((0, 2, 1, 3), (0, 2, 1, 3))
# In this basis products of one-wire gates are real, and XX, YY and ZZ are diagonal.
_MAGIC_BASIS = np.array([[1, 0, 0, 1j], [0, 1j, 1, 0], [0, 1j, -1, 0], [1, 0, 0, -1j]]) / 2**0.5
# The diagonals of XX, YY and ZZ in the magic basis.
_PAULI_DIAGONALS = np.array(
    [
        (_MAGIC_BASIS.conj().T @ np.kron(pauli, pauli) @ _MAGIC_BASIS).diagonal().real
        for pauli in (to_array_2x2(get_gate_matrix(letter)) for letter in "xyz")
    ]
)


@dataclass
class _TwoQubitRun:
    """The gates from a two-wire gate to the last before either wire interacts with a third."""

    op_indices: list[int]
    cost: int = 0


def _find_fusable_runs(ops: Sequence[Op], context: ExecutionContext) -> list[list[int]]:
    """Return the op indices of each run that costs at least _MIN_FUSED_COST."""
    runs: list[_TwoQubitRun] = []
    run_by_wire: dict[int, _TwoQubitRun | None] = defaultdict(lambda: None)
    # For each wire, its one-wire gates since the last wider gate.
    pending_indices: dict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(context.iterate_with_checks(ops)):
        wires = op.wires
        if len(wires) == 1 and op.matrix is None:
            pending_indices[wires[0]].append(index)
            continue
        run = None
        if len(wires) == 2:
            run = run_by_wire[wires[0]]
            if run is None or run is not run_by_wire[wires[1]]:
                run = _TwoQubitRun([])
                runs.append(run)
            else:
                for wire in wires:
                    run.op_indices += pending_indices[wire]
                    if any(ops[k].name not in _ZERO_COST_GATES for k in pending_indices[wire]):
                        run.cost += 2
            run.op_indices.append(index)
            if op.matrix is not None:
                run.cost += _MIN_FUSED_COST
            elif op.name not in _ZERO_COST_GATES:
                run.cost += 1
        for wire in wires:
            run_by_wire[wire] = run
            pending_indices[wire] = []
    return [run.op_indices for run in runs if run.cost >= _MIN_FUSED_COST]


def convert_cx_to_cz(ops: Sequence[Op], context: ExecutionContext) -> list[Op]:
    """Replace each CX whose target is rotated immediately before and after it with H · CZ · H.

    The Hadamards merge into those rotations at no cost. A CZ leaves the parity frame unchanged, so
    more gates fit in a tile and fewer cross its lanes.
    """
    replacements: list[Sequence[Op]] = []
    rotated_wires: set[int] = set()
    candidate_cx_indices: dict[int, int] = {}  # by target; converted if a rotation follows
    for op in context.iterate_with_checks(ops):
        name, wires = op[:2]
        if len(wires) > 1:
            for wire in wires:
                candidate_cx_indices.pop(wire, None)
            if name == "cx" and wires[1] in rotated_wires:
                candidate_cx_indices[wires[1]] = len(replacements)
            rotated_wires.difference_update(wires)
        elif name not in _ZERO_COST_GATES:
            if name not in _X_AXIS_GATES:
                rotated_wires.add(wires[0])
            if (cx_index := candidate_cx_indices.pop(wires[0], None)) is not None:
                hadamard = create_op("h", *wires)
                cz = Op("cz", replacements[cx_index][0].wires)
                replacements[cx_index] = (hadamard, cz, hadamard)
        replacements.append((op,))
    return [op for replacement in replacements for op in replacement]


def _compute_run_unitaries(runs: Sequence[Sequence[Op]], context: ExecutionContext) -> Matrix:
    """Return the 4×4 unitary of each run, in the wire order of its last gate."""
    local_matrices: list[Matrix2x2] = []  # two for each two-wire gate: the products preceding it
    two_wire_matrices = []
    run_ends = []
    for run in context.iterate_with_checks(runs):
        wires = run[-1].wires
        pending_gates = dict.fromkeys(wires, _IDENTITY)
        for op in run:
            if len(op.wires) == 1:
                gate = get_gate_matrix(op.name, *map(require_numeric, op.params))
                pending_gates[op.wires[0]] = multiply_2x2(gate, pending_gates[op.wires[0]])
                continue
            local_matrices += pending_gates.values()
            pending_gates = dict.fromkeys(wires, _IDENTITY)
            matrix = get_op_matrix(op)
            two_wire_matrices.append(matrix if op.wires == wires else matrix[_SWAP_WIRES_INDEX])
        run_ends.append(len(two_wire_matrices))
    first, second = np.array(local_matrices, np.complex128).reshape(-1, 2, 2, 2).swapaxes(0, 1)
    local_products = np.einsum("kab,kcd->kacbd", first, second).reshape(-1, 4, 4)
    layers = np.array(two_wire_matrices) @ local_products
    return np.array(
        [reduce(np.dot, layers[start:end][::-1]) for start, end in pairwise([0, *run_ends])]
    )


def _split_tensor_products(magic_matrices: NDArray[Any]) -> list[list[Matrix2x2]]:
    """Return the entries of A and B for each A ⊗ B, given in the magic basis."""
    products = _MAGIC_BASIS @ magic_matrices @ _MAGIC_BASIS.conj().T
    outer_products = products.reshape(-1, 2, 2, 2, 2).swapaxes(2, 3).reshape(-1, 4, 4)
    largest_rows = np.linalg.norm(outer_products, axis=2).argmax(axis=1)
    second = outer_products[np.arange(len(outer_products)), largest_rows]
    second *= 2**0.5 / np.linalg.norm(second, axis=1, keepdims=True)
    first = np.einsum("kab,kb->ka", outer_products, second.conj()) / 2
    factor_pairs: list[list[Matrix2x2]] = np.stack((first, second), axis=1).tolist()
    return factor_pairs


def _decompose_kak(
    unitaries: Matrix, wire_pairs: Sequence[Sequence[int]]
) -> list[tuple[list[Op], float] | None]:
    """Return each unitary's gates and global phase, or None if they are not exact to rounding."""
    # In the magic basis, U = left · diag(exp(i · phases)) · rightᵀ with real orthogonal factors.
    magic = _MAGIC_BASIS.conj().T @ unitaries @ _MAGIC_BASIS
    symmetric = magic.swapaxes(1, 2) @ magic
    # Its real and imaginary parts commute, so a generic combination has the same eigenvectors.
    combination = symmetric.real + 0.6180339887 * symmetric.imag
    # Where possible, the ZZ axis is that of the run's own last ZZ. A Trotter step written with CX
    # gates then gets one-wire gates that cancel its basis changes.
    conjugated_zz = magic.conj().swapaxes(1, 2) * _PAULI_DIAGONALS[2] @ magic
    has_zz_axis = np.abs(conjugated_zz.imag).max(axis=(1, 2)) < _TOLERANCE
    zz_bias = 4 * conjugated_zz.real * has_zz_axis[:, None, None]
    _, eigenvectors = np.linalg.eigh(combination + zz_bias)
    right = eigenvectors[:, :, [2, 0, 1, 3]]
    right[:, :, 0] *= np.sign(np.linalg.det(right))[:, None]
    phases = np.angle(np.einsum("kai,kab,kbi->ki", right, symmetric, right)) / 2
    left = magic @ right * np.exp(-1j * phases)[:, None]
    is_reflection = np.linalg.det(left.real) < 0
    left[is_reflection, :, 0] *= -1
    phases[is_reflection, 0] += np.pi
    is_exact = np.abs(left.imag).max(axis=(1, 2)) < _TOLERANCE
    pre_factors = _split_tensor_products(right.swapaxes(1, 2))
    post_factors = _split_tensor_products(left * np.exp(1j * phases.mean(axis=1))[:, None, None])
    interaction_angles = (phases @ _PAULI_DIAGONALS.T / -2).tolist()

    def build_gates(index: int) -> tuple[list[Op], float]:
        wires = wire_pairs[index]
        pre_gates, pre_phases = zip(*map(convert_to_u3, pre_factors[index], wires), strict=True)
        post_gates, post_phases = zip(*map(convert_to_u3, post_factors[index], wires), strict=True)
        interactions = [
            create_op(name, *wires, angle=angle)
            for name, angle in zip(("rxx", "ryy", "rzz"), interaction_angles[index], strict=True)
        ]
        return [*pre_gates, *interactions, *post_gates], sum(pre_phases) + sum(post_phases)

    return [build_gates(index) if is_exact[index] else None for index in range(len(wire_pairs))]


def fuse_two_qubit_runs(ops: Sequence[Op], context: ExecutionContext) -> tuple[Sequence[Op], float]:
    """Return `ops` with long runs in KAK form, and the global phase in radians that they omit."""
    runs = _find_fusable_runs(ops, context)
    if not runs:
        return ops, 0.0
    unitaries = _compute_run_unitaries([[ops[index] for index in run] for run in runs], context)
    decompositions = _decompose_kak(unitaries, [ops[run[-1]].wires for run in runs])
    replacements: dict[int, Sequence[Op]] = {}
    global_phase = 0.0
    for run, decomposition in zip(runs, decompositions, strict=True):
        if decomposition is not None:
            gates, phase = decomposition
            replacements |= dict.fromkeys(run, ())
            replacements[run[-1]] = gates
            global_phase += phase
    fused_ops = [gate for index, op in enumerate(ops) for gate in replacements.get(index, (op,))]
    return fused_ops, global_phase
