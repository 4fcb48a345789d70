"""Synthesize a unitary matrix or a state as gates, global phase included.

`synthesize_with_minimal_cx` uses Qiskit, for gates that a device or an export receives.
`synthesize_unitary` emits about twice as many CX gates, and serves where Qiskit cannot:

- Qiskit approximates a matrix that is close to a special one, with errors of up to 1e-4.
- The simulators execute a CX at no cost, and importing Qiskit takes longer than most simulations.
- The gates of OpenQASM's fractional `pow @` are part of a circuit's content hash, which must not
  depend on the installed version of Qiskit.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.gates import compute_euler_angles, create_op
from ketlab.circuit.matrices import Matrix, apply_ops, diagonalize_unitary
from ketlab.circuit.model import Op
from ketlab.errors import KetlabError

_AMPLITUDE_TOLERANCE = 1e-11
_MAX_TEST_STATES = 8
_GATE_NAME_BY_QISKIT_NAME = {"u": "u3", **{name: name for name in ("u3", "ry", "rz", "h", "cx")}}


def _build_multiplexed_rotation(
    name: str, angles: NDArray[np.float64], wires: Sequence[int]
) -> list[Op]:
    """Rotate the first wire by angles[k] where the other wires have the value k."""
    target, controls = wires[0], wires[1:]
    count = len(angles)
    steps = np.arange(count)
    gray = steps ^ (steps >> 1)
    signs = 1 - 2.0 * (np.bitwise_count(gray[:, None] & steps) & 1)
    ops = []
    for k, angle in enumerate(signs @ angles / count):
        changed = int(gray[k] ^ gray[(k + 1) % count]).bit_length()
        ops += [
            create_op(name, target, angle=float(angle)),
            create_op("cx", controls[-changed], target),
        ]
    return ops


def _synthesize_block_diagonal(top: Matrix, bottom: Matrix, wires: Sequence[int]) -> list[Op]:
    phases, vectors = diagonalize_unitary(top @ bottom.conj().T)
    first = np.exp(0.5j * phases)[:, None] * (vectors.conj().T @ bottom)
    middle = _build_multiplexed_rotation("rz", -phases, wires)
    return [*synthesize_unitary(first, wires[1:]), *middle, *synthesize_unitary(vectors, wires[1:])]


def synthesize_unitary(unitary: Matrix, wires: Sequence[int]) -> list[Op]:
    """Return gates that equal `unitary`, global phase included, by the Shannon decomposition."""
    if len(wires) == 1:
        a, b, c, d = unitary.ravel().tolist()
        alpha, after, theta, before = compute_euler_angles((a, b, c, d))
        shift = 2 * alpha - after - before  # u3(θ, φ, λ) · rz(-shift) supplies the phase
        u3 = Op("u3", (wires[0],), (theta, after, before + shift))
        return [u3] if abs(shift) < 1e-15 else [create_op("rz", wires[0], angle=-shift), u3]
    from scipy.linalg import cossin

    half = len(unitary) // 2
    after_blocks, angles, before_blocks = cossin(unitary, p=half, q=half, separate=True)
    return [
        *_synthesize_block_diagonal(before_blocks[0], before_blocks[1], wires),
        *_build_multiplexed_rotation("ry", 2 * angles, wires),
        *_synthesize_block_diagonal(after_blocks[0], after_blocks[1], wires),
    ]


def _synthesize_with_qiskit(unitary: Matrix, wires: Sequence[int]) -> list[Op] | None:
    from qiskit.synthesis import qs_decomposition

    return _run_qiskit_synthesis(lambda: qs_decomposition(unitary), wires)


def _run_qiskit_synthesis(synthesize: Callable[[], Any], wires: Sequence[int]) -> list[Op] | None:
    """Return Qiskit's unverified gates, or None if it fails or emits an unknown gate."""
    try:
        circuit = synthesize()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in Qiskit's Rust code is not an Exception
        return None
    if not circuit.count_ops().keys() <= _GATE_NAME_BY_QISKIT_NAME.keys():
        return None
    # Qiskit's first qubit is the least significant bit.
    wire_by_qubit = dict(zip(circuit.qubits, reversed(wires), strict=True))
    ops = [
        Op(
            _GATE_NAME_BY_QISKIT_NAME[instruction.name],
            tuple(wire_by_qubit[qubit] for qubit in instruction.qubits),
            tuple(map(float, instruction.params)),
        )
        for instruction in circuit.data
    ]
    # phase(2α) · rz(-2α) = exp(iα)
    angle = 2 * math.remainder(circuit.global_phase, math.tau)
    if angle:
        ops += [create_op("rz", wires[0], angle=-angle), create_op("phase", wires[0], angle=angle)]
    return ops


def _is_exact_synthesis(ops: Sequence[Op], wires: Sequence[int], unitary: Matrix) -> bool:
    """Compare on orthonormal random states. On up to 3 wires they are a complete basis."""
    shape = (len(unitary), min(len(unitary), _MAX_TEST_STATES))
    rng = np.random.default_rng(0)
    states, _ = np.linalg.qr(rng.normal(size=shape) + 1j * rng.normal(size=shape))
    max_error = np.abs(apply_ops(ops, wires, states) - unitary @ states).max()
    return bool(max_error < _AMPLITUDE_TOLERANCE)


def synthesize_with_minimal_cx(unitary: Matrix, wires: Sequence[int]) -> list[Op]:
    """Return Qiskit's gates for `unitary` if they are exact, or else `synthesize_unitary`'s.

    Qiskit needs at most 3, 19 and 95 CX gates on 2, 3 and 4 wires, against 6, 36 and 168.
    """
    if len(wires) > 1:
        ops = _synthesize_with_qiskit(unitary, wires)
        if ops is not None and _is_exact_synthesis(ops, wires, unitary):
            return ops
    return synthesize_unitary(unitary, wires)


def _prepare_with_qiskit(state: Matrix, wires: Sequence[int]) -> list[Op] | None:
    from qiskit import QuantumCircuit, transpile

    def build_preparation() -> Any:
        circuit = QuantumCircuit(len(wires))
        circuit.prepare_state(state)
        circuit = transpile(circuit, basis_gates=["u", "cx"], optimization_level=0)
        circuit.global_phase = 0  # `synthesize_state` sets it
        return circuit

    return _run_qiskit_synthesis(build_preparation, wires)


def _prepare_with_rotations(state: Matrix, wires: Sequence[int]) -> list[Op]:
    """Prepare `state` up to a global phase, with multiplexed ry and rz on each wire."""
    magnitudes, phases = np.abs(state), np.angle(state)
    ops: list[Op] = []
    for index in reversed(range(len(wires))):
        angles_by_gate = {
            "rz": phases[1::2] - phases[::2],
            "ry": 2 * np.arctan2(magnitudes[1::2], magnitudes[::2]),
        }
        for name, angles in angles_by_gate.items():
            if index:
                ops[:0] = _build_multiplexed_rotation(name, angles, [wires[index], *wires[:index]])
            else:
                ops.insert(0, create_op(name, wires[0], angle=float(angles[0])))
        magnitudes = np.hypot(magnitudes[::2], magnitudes[1::2])
        phases = (phases[::2] + phases[1::2]) / 2
    return ops


def synthesize_state(amplitudes: Sequence[complex]) -> list[Op]:
    """Return gates that take |0…0⟩ to the normalized `amplitudes`, global phase included.

    They are Qiskit's if those are exact. Wire 0 is the most significant bit of an index.
    """
    state = np.array(amplitudes, dtype=np.complex128)
    wires = range(len(state).bit_length() - 1)
    zero_state = np.zeros_like(state)
    zero_state[0] = 1
    for prepare in (_prepare_with_qiskit, _prepare_with_rotations):
        if (ops := prepare(state, wires)) is None:
            continue
        prepared = apply_ops(ops, wires, zero_state)
        phase = cmath.phase(np.vdot(prepared, state))
        if np.abs(prepared * cmath.rect(1, phase) - state).max() < _AMPLITUDE_TOLERANCE:
            # On |0⟩, rz(-2α) multiplies by exp(iα).
            return [create_op("rz", 0, angle=-2 * phase), *ops] if abs(phase) > 1e-14 else ops
    raise KetlabError("The synthesized gates did not reproduce state. Send a circuit instead.")
