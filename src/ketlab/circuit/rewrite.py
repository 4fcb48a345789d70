"""Exact rewrites of gates: decomposition, inversion and added controls."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ketlab.circuit.angles import Angle, require_valid_angle
from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.gates import (
    BASE_GATE_NAMES,
    GATES,
    PI,
    compute_euler_angles,
    create_op,
    get_gate_matrix,
)
from ketlab.circuit.model import BARRIER, Op
from ketlab.runtime.context import ExecutionContext

GLOBAL_PHASE = "gphase"
"""An op on no wires that parsing and composition convert to gates. No circuit contains it."""
_MAX_IN_PROCESS_WIRES = 5


def require_valid_angles(op: Op) -> Op:
    """Return `op` if its angles are within the limits, which a rewrite can make them exceed."""
    for angle in op.params:
        require_valid_angle(angle)
    return op


def build_global_phase(angle: Angle, wire: int) -> list[Op]:
    """Return phase(2·angle) · rz(-2·angle) on `wire`, which equals exp(i·angle)."""
    return [
        create_op("phase", wire, angle=require_valid_angle(angle * 2)),
        create_op("rz", wire, angle=angle * -2),
    ]


def decompose_once(op: Op, *, minimize_cx: bool = False) -> list[Op] | None:
    """Return one level of decomposition, or None if `op` has none.

    With `minimize_cx`, a matrix on several wires loads Qiskit, and gets about half the CX gates.
    """
    gate = GATES.get(op.name)
    if op.matrix is not None:
        from ketlab.circuit.synthesis import synthesize_unitary, synthesize_with_minimal_cx

        synthesize = synthesize_with_minimal_cx if minimize_cx else synthesize_unitary
        steps = synthesize(op.matrix, op.wires)
    elif gate is not None and gate.decompose is not None:
        steps = gate.decompose(*op.wires, *op.params)
    else:
        return None
    if op.condition != ALWAYS:
        return [step._replace(condition=op.condition) for step in steps]
    return steps


def _decompose_cancellably(op: Op, context: ExecutionContext, minimize_cx: bool) -> list[Op] | None:
    """Call `decompose_once`, in a worker process if a wide matrix makes it slow."""
    if op.matrix is not None and len(op.wires) > _MAX_IN_PROCESS_WIRES:
        return context.run_in_worker_process(decompose_once, op, minimize_cx=minimize_cx)
    return decompose_once(op, minimize_cx=minimize_cx)


def decompose_until(
    ops: Iterable[Op],
    keep: Callable[[Op], bool],
    context: ExecutionContext,
    *,
    minimize_cx: bool = False,
) -> Iterator[Op]:
    """Decompose each instruction recursively, until `keep` accepts it or it is elementary.

    Set `minimize_cx` where a device executes the gates. See `decompose_once`.
    """
    for op in ops:
        if keep(op) or (steps := _decompose_cancellably(op, context, minimize_cx)) is None:
            yield op
        else:
            yield from decompose_until(steps, keep, context)


def invert_op(op: Op) -> Op:
    """Return the inverse of a gate or barrier."""
    name, wires, params = op[:3]
    if op.matrix is not None:
        return Op(name, wires, matrix=op.matrix.conj().T)
    if name in ("u2", "u3"):
        theta, phi, lbd = (PI / 2, *params)[-3:]
        return Op("u3", wires, (-theta, -lbd, -phi))
    if params:
        return Op(name, wires, (-params[0],))
    return op if name == BARRIER else Op(GATES[name].inverse or name, wires)


def invert_ops(ops: Sequence[Op]) -> list[Op]:
    """Return the inverse of a sequence of gates."""
    return [invert_op(op) for op in reversed(ops)]


def _build_multi_controlled_x(
    controls: Sequence[int], target: int, dirty_ancillas: Sequence[int]
) -> list[Op]:
    """Build X under `controls` from Toffolis. The ancillas may be in any state, and keep it."""
    if len(controls) <= 2:
        return [create_op("c" * len(controls) + "x", *controls, target)]
    chain = [*dirty_ancillas[: len(controls) - 2], target]
    ladder = [
        create_op("ccx", control, chain[k], chain[k + 1]) for k, control in enumerate(controls[2:])
    ]
    sweep = [
        *reversed(ladder[:-1]),
        create_op("ccx", controls[0], controls[1], chain[0]),
        *ladder[:-1],
    ]
    return [ladder[-1], *sweep] * 2


def _build_controlled_rotation(
    name: str, theta: Angle, controls: Sequence[int], target: int
) -> list[Op]:
    """Build ry or rz under `controls`. Each half flips the target, with the other as ancillas."""
    if len(controls) == 1:
        return [create_op("c" + name, controls[0], target, angle=theta)]
    first, second = controls[: len(controls) // 2], controls[len(controls) // 2 :]
    return [
        create_op(name, target, angle=theta * 0.25),
        *_build_multi_controlled_x(first, target, second),
        create_op(name, target, angle=theta * -0.25),
        *_build_multi_controlled_x(second, target, first),
    ] * 2


def _generate_controlled_phase(theta: Angle, wires: Sequence[int]) -> Iterator[Op]:
    """Yield gates that apply exp(iθ) where all `wires` are 1."""
    while len(wires) > 2:
        yield from _build_controlled_rotation("rz", theta, wires[:-1], wires[-1])
        theta, wires = theta * 0.5, wires[:-1]
    yield create_op("phase" if len(wires) == 1 else "cphase", *wires, angle=theta)


def control_op(op: Op, controls: Sequence[int]) -> Iterator[Op]:
    """Yield gates that apply `op` only where all `controls` are 1."""
    name, wires, params = op[:3]
    if not controls or name in (BARRIER, "i"):
        yield op
    elif name == GLOBAL_PHASE:
        yield from _generate_controlled_phase(params[0], controls)
    elif name in GATES and (controlled_name := GATES[name].controlled_gate) and len(controls) == 1:
        yield Op(controlled_name, (*controls, *wires), params)
    elif name in BASE_GATE_NAMES:
        yield from control_op(Op(BASE_GATE_NAMES[name], wires[1:], params), (*controls, wires[0]))
    elif name == "x" and len(controls) == 2:
        yield create_op("ccx", *controls, *wires)
    elif name in ("ry", "rz"):
        yield from _build_controlled_rotation(name, params[0], controls, wires[0])
    elif name in ("phase", "z"):
        yield from _generate_controlled_phase(params[0] if params else PI, (*controls, *wires))
    elif name == "x":
        yield from _control_conjugated_gate(
            [create_op("h", *wires), create_op("z", *wires), create_op("h", *wires)], controls
        )
    elif name in ("swap", "rzz"):
        yield from _control_conjugated_gate(decompose_once(op) or [], controls)
    else:
        for step in decompose_once(op) or _decompose_to_rotations(name, wires[0]):
            yield from control_op(step, controls)


def _control_conjugated_gate(steps: Sequence[Op], controls: Sequence[int]) -> Iterator[Op]:
    """Control only the middle of three gates: the outer two cancel when it is skipped."""
    yield steps[0]
    yield from control_op(steps[1], controls)
    yield steps[2]


def _decompose_to_rotations(name: str, wire: int) -> list[Op]:
    alpha, after, theta, before = compute_euler_angles(get_gate_matrix(name))
    if theta == 0:
        return [create_op("phase", wire, angle=after + before)]
    rotations = [
        create_op("rz", wire, angle=before),
        create_op("ry", wire, angle=theta),
        create_op("rz", wire, angle=after),
    ]
    return [
        step for step in (*rotations, create_op(GLOBAL_PHASE, angle=alpha)) if step.params[0] != 0
    ]
