"""Counts and layers of a circuit."""

from collections import Counter
from itertools import chain
from typing import TypedDict

from ketlab.circuit.conditions import ALWAYS
from ketlab.circuit.model import BARRIER, Circuit, Op


class CircuitAnalysis(TypedDict):
    """The size and composition of a circuit. Its keys are reply keys."""

    n_wires: int
    n_instructions: int
    depth: int
    gate_counts: dict[str, int]
    wire_usage: list[int]
    max_gate_width: int
    two_qubit_gates: int
    multi_qubit_gates: int
    channel_count: int
    has_noise: bool


def compute_layers(circuit: Circuit) -> list[list[Op]]:
    """Group the instructions into the earliest layers that their wires and classical bits allow.

    A barrier delays the instructions after it, but occupies no layer itself.
    """
    next_free_layer = [0] * (circuit.n_wires + len(circuit.bit_labels))
    layers: list[list[Op]] = []
    for op in circuit.ops:
        lines = op.wires
        if op.bit is not None or op.condition != ALWAYS:
            lines += tuple(circuit.n_wires + bit for bit in op.bits)
        layer_index = next_free_layer[lines[0]]
        for line in lines:
            if next_free_layer[line] > layer_index:
                layer_index = next_free_layer[line]
        if op.name != BARRIER:
            if layer_index == len(layers):
                layers.append([])
            layers[layer_index].append(op)
            layer_index += 1
        for line in lines:
            next_free_layer[line] = layer_index
    return layers


def analyze_circuit(circuit: Circuit) -> CircuitAnalysis:
    """Return the depth and the instruction counts of `circuit`."""
    ops = circuit.ops
    usage = Counter(chain.from_iterable([op.wires for op in ops]))
    widths = Counter([len(op.wires) for op in ops if op.name != BARRIER])
    channel_count = len([op for op in ops if op.kraus is not None])
    return {
        "n_wires": circuit.n_wires,
        "n_instructions": len(ops),
        "depth": len(compute_layers(circuit)),
        "gate_counts": dict(Counter([op.name for op in ops])),
        "wire_usage": [usage[wire] for wire in range(circuit.n_wires)],
        "max_gate_width": max(widths, default=0),
        "two_qubit_gates": widths[2],
        "multi_qubit_gates": sum(count for width, count in widths.items() if width > 2),
        "channel_count": channel_count,
        "has_noise": channel_count > 0,
    }
