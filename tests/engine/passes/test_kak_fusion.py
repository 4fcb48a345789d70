"""KAK fusion of two-qubit gate runs, compared with Qiskit."""

import numpy as np
import pytest

from ketlab.engine.methods import statevector
from ketlab.formats.ir.gate_list import read_gate_list
from tests.support import oracle
from tests.support.circuits import draw_random_gates, make_gate, parse_gates
from tests.support.client import DOUBLE_PRECISION


def draw_two_qubit_runs(rng, gate_names):
    gates = parse_gates("i 4")
    for _ in range(8):
        wires = rng.permutation(5)[: 2 + (rng.random() < 0.2)].tolist()
        run = draw_random_gates(rng, len(wires), 14, gate_names, matrices=0 if gate_names else 0.05)
        gates += [{**entry, "index": [wires[k] for k in entry["index"]]} for entry in run]
    return gates


@pytest.mark.parametrize(
    "gate_names", [None, ("h", "s", "cx", "swap"), ("h", "t", "cz", "rxx")], ids=str
)
async def test_fusion_preserves_amplitudes_and_global_phase(tools, rng, monkeypatch, gate_names):
    monkeypatch.setattr(statevector, "MIN_FUSION_BITS", 0)
    for _ in range(15):
        gates = draw_two_qubit_runs(rng, gate_names) + draw_random_gates(
            rng, 5, 40, ("cx", "ry", "rx", "u3", "t")
        )
        actual = await tools.simulate_value(
            gates, {"kind": "amplitudes"}, mode="statevector", **DOUBLE_PRECISION
        )
        expected = oracle.compute_state(oracle.to_qiskit(gates))
        np.testing.assert_allclose(np.array(actual) @ [1, 1j], expected, atol=1e-11)


@pytest.mark.parametrize("wire_count", [3, 6, 9, 12])
async def test_trotter_steps_on_ring_match_qiskit(tools, rng, wire_count):
    gates = draw_random_gates(rng, wire_count, 2 * wire_count, ("ry", "cx"))
    for wire in [*range(wire_count), *reversed(range(wire_count)), *range(wire_count)]:
        for name in rng.permutation(["rxx", "ryy", "rzz"])[: rng.integers(1, 4)].tolist():
            gates.append(make_gate(name, [wire, (wire + 1) % wire_count], rng.uniform(-3, 3)))
    actual = await tools.simulate_value(
        gates, {"kind": "amplitudes"}, mode="statevector", **DOUBLE_PRECISION
    )
    expected = oracle.compute_state(oracle.to_qiskit(gates))
    np.testing.assert_allclose(np.array(actual) @ [1, 1j], expected, atol=1e-11)


@pytest.mark.parametrize("is_isotropic", [False, True])
async def test_cx_decomposed_trotter_steps_cost_same_as_native_rotations(
    tools, rng, context, monkeypatch, is_isotropic
):
    monkeypatch.setattr(statevector, "MIN_FUSION_BITS", 0)
    initial_gates = draw_random_gates(rng, 5, 20, ("ry", "cx"))
    decomposed = []
    bonds = [(0, 1), (3, 2), (1, 2), (4, 3), (4, 0)] * 3
    for a, b in bonds:
        x, y, z = [rng.uniform(0.2, 3)] * 3 if is_isotropic else rng.uniform(0.2, 3, 3)
        zz_template = f"cx {a} {b}; rz({{}}) {b}; cx {a} {b}"
        basis_template = f"{{0}} {a}; {{0}} {b}"
        steps = [
            basis_template.format("h"),
            zz_template.format(x),
            basis_template.format("h"),
            basis_template.format("sx"),
        ]
        steps += [
            zz_template.format(y),
            basis_template.format("sxdg"),
            zz_template.format(z),
            f"rz(0.3) {a}",
        ]
        decomposed += parse_gates("; ".join(steps))
    actual = await tools.simulate_value(
        initial_gates + decomposed, {"kind": "amplitudes"}, mode="statevector", **DOUBLE_PRECISION
    )
    expected = oracle.compute_state(oracle.to_qiskit(initial_gates + decomposed))
    np.testing.assert_allclose(np.array(actual) @ [1, 1j], expected, atol=1e-11)
    lowered = statevector.lower_to_rotations(
        statevector.fuse_two_qubit_runs(read_gate_list(decomposed, context).ops, context)[0],
        5,
        context,
    )
    # Each bond needs 2 off-diagonal rotations (rxx and ryy) with fusion, and 6 without.
    assert sum(map(bool, lowered.x_masks)) <= 2.5 * len(bonds)


def test_field_rotations_do_not_separate_rxx_and_ryy(context):
    step = parse_gates("rx(0.3) 0; rx(0.4) 1; rxx(0.5) 0 1; ryy(0.6) 0 1")
    lowered = statevector.lower_to_rotations(read_gate_list(step, context).ops, 2, context)
    masks = [mask for mask in lowered.x_masks if mask]
    assert masks == [1, 2, 3, 3]


def test_long_two_qubit_run_fuses_to_seven_gates(context):
    run = parse_gates(
        ";".join(f"ry(0.{k}) 0; rx(1.{k}) 1; cx {k % 2} {1 - k % 2}" for k in range(1, 7))
    )
    ops, _ = statevector.fuse_two_qubit_runs(read_gate_list(run, context).ops, context)
    assert [op.name for op in ops[2:]] == ["u3", "u3", "rxx", "ryy", "rzz", "u3", "u3"]
