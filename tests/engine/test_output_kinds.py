"""The table of output kinds: its rows are consistent, and a new kind is one row."""

import os
import sys

import numpy as np
import pytest
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from qiskit import QuantumCircuit, qasm2
from qiskit.quantum_info import Statevector, partial_trace, purity

from ketlab.engine.output_kinds import OUTPUT_KINDS, Figure, Readout, ValueFormat
from tests.support.client import DOUBLE_PRECISION, INVALID_INPUT, ROOT, ToolClient

TERM_FORMATS = {ValueFormat.TERMS, ValueFormat.TERMS_ON_REQUEST_WIRES}
ARRAY_FORMATS = {ValueFormat.REAL_ARRAY, ValueFormat.COMPLEX_ARRAY}
FORMATS_BY_READOUT = {
    Readout.SAMPLES: {ValueFormat.COUNTS, ValueFormat.BIT_ROWS},
    Readout.PROBABILITIES: {ValueFormat.DISTRIBUTION},
    Readout.EXPECTATIONS: ARRAY_FORMATS | TERM_FORMATS,
    Readout.AMPLITUDES: ARRAY_FORMATS,
    Readout.ENTROPY: ARRAY_FORMATS,
    Readout.ZERO_PROBABILITY: {ValueFormat.REAL_ARRAY},
}


@pytest.mark.parametrize("kind", OUTPUT_KINDS.values(), ids=OUTPUT_KINDS)
def test_row_fields_are_consistent(kind):
    assert kind.value_format in FORMATS_BY_READOUT[kind.readout]
    has_terms = kind.value_format in TERM_FORMATS
    assert has_terms == (kind.figure is Figure.TERM_BARS)
    assert bool(kind.pauli_letters) == (kind.readout is Readout.EXPECTATIONS and not has_terms)
    assert kind.needs_pure_state or not kind.reads_choi_state
    if kind.transform:  # a diagonal readout may be estimated from shots, with a standard error
        assert not kind.readout.is_diagonal
        assert not has_terms
    for key in kind.argument_keys or ():
        assert key in kind.argument_help


async def test_added_row_is_listed_simulated_and_plotted():
    circuit = QuantumCircuit(3)
    circuit.ry(0.9, 0)
    circuit.cx(0, 1)
    circuit.rx(0.4, 1)
    circuit.cx(1, 2)
    circuit.ry(1.3, 2)
    state = Statevector(circuit)
    expected = np.mean([purity(partial_trace(state, traced)).real for traced in ([1, 2], [0, 1])])
    program = qasm2.dumps(circuit)
    outputs = [{"kind": "mean_purity", "wires": [2, 0]}]
    transport = StdioTransport(
        sys.executable,
        ["-m", "tests.support.extended_server"],
        dict(os.environ),
        str(ROOT),
        keep_alive=False,
    )
    async with Client(transport) as client:
        tools = ToolClient(client)
        (tool,) = (tool for tool in await client.list_tools() if "simulate" in tool.name)
        assert "mean_purity" in tool.input_schema["properties"]["outputs"]["description"]

        for mode in ("statevector", "density_matrix", "mps"):
            options = {"mode": mode, **DOUBLE_PRECISION}
            reply = await tools("simulate_circuit", program, outputs=outputs, options=options)
            value = [pytest.approx(expected, abs=1e-12)]
            assert reply["outputs"] == [
                {"kind": "mean_purity", "wires": [2, 0], "shots": None, "value": value}
            ]

        arguments = {"circuit": program, "outputs": outputs, "image": True}
        result = await client.call_tool("simulate_circuit_tool", arguments)
        assert [block.type for block in result.content] == ["text", "image"]

        # Purity is nonlinear in the state, so a mean over trajectories would be biased.
        message = await tools.call_expecting_error(
            INVALID_INPUT,
            "simulate_circuit",
            program,
            outputs=outputs,
            options={"mode": "trajectories"},
            noise={"depolarizing_1q": 0.1},
        )
        assert "'mean_purity' cannot be estimated from shots" in message
