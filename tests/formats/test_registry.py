"""A circuit format is one definition in the registry."""

import pytest

from ketlab.circuit.gates import create_op
from ketlab.circuit.model import Circuit
from ketlab.formats.circuit_format import FormatDefinition
from ketlab.formats.ir.gate_list import read_gate_list
from ketlab.formats.registry import FORMATS
from tests.support import oracle
from tests.support.circuits import draw_random_gates


def read_bit_pattern(text, context):
    bits = text.split()[1]
    flips = [create_op("x", wire) for wire, bit in enumerate(bits) if bit == "1"]
    return Circuit(len(bits), tuple(flips))


def is_bit_pattern(text):
    return text.startswith("BITS ")


@pytest.fixture
def bit_pattern_format():
    definition = FormatDefinition(
        "bits", (".bits",), "a bit pattern", is_bit_pattern, read_bit_pattern, is_bit_pattern
    )
    FORMATS.append(definition)
    yield
    FORMATS.remove(definition)


async def test_added_format_is_read_from_text_and_files(bit_pattern_format, server, tmp_path):
    (tmp_path / "state.bits").write_text("BITS 01")
    async with server([tmp_path]) as tools:
        assert await tools.simulate_value("BITS 10") == [0, 0, 1, 0]
        assert await tools.simulate_value("file:state.bits") == [0, 1, 0, 0]
        message = await tools.call_expecting_error("INVALID_INPUT", "analyze_circuit", "hello")
    assert "a bit pattern" in message


@pytest.mark.parametrize(
    "definition", [each for each in FORMATS if each.write], ids=lambda each: each.name
)
async def test_written_text_is_detected_and_keeps_the_unitary(definition, tools, context, rng):
    gate_list = draw_random_gates(rng, 3, 20)
    text = definition.write(read_gate_list(gate_list, context), context)
    assert definition.is_certain(text)
    expected = oracle.compute_unitary(oracle.to_qiskit(gate_list))
    oracle.assert_same_up_to_phase(await tools.simulate_unitary(text), expected)
