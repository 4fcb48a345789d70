"""The models of `options`, `outputs`, `noise` and `grid`, called through an MCP client."""

import json

import pytest
from jsonschema import Draft202012Validator

from ketlab.tools.framework.argument_models import ArgumentModel
from tests.support.client import INVALID_INPUT, UNSUPPORTED_FORMAT
from tests.support.references import TOOL_LIST

CIRCUIT = [{"name": "x", "index": [0]}, {"name": "i", "index": [1]}]
TOOL_LIST_TEXT = TOOL_LIST.read_text(encoding="utf-8")


@pytest.mark.parametrize("model", ArgumentModel.__subclasses__(), ids=lambda model: model.__name__)
def test_every_model_field_has_a_published_description(model):
    assert all(field.description for field in model.model_fields.values())
    assert json.dumps(model.describe_fields(), ensure_ascii=False)[1:-1] in TOOL_LIST_TEXT


async def test_server_and_schema_accept_null_for_omitted_keys(tools):
    arguments = {
        "circuit": CIRCUIT,
        "options": {"shots": 3, "mode": None},
        "outputs": [{"kind": "counts", "wires": "[1, 0]", "name": None, "pauli": None}],
        "noise": {"readout": None, "device": None},
    }
    (schema,) = (
        tool["inputSchema"]
        for tool in json.loads(TOOL_LIST_TEXT)
        if tool["name"] == "simulate_circuit_tool"
    )
    Draft202012Validator(schema).validate(arguments)
    reply = await tools("simulate_circuit", **arguments)
    assert reply["outputs"][0]["value"] == [{"01": 3}]


@pytest.mark.parametrize(
    ("code", "arguments", "expected_text"),
    [
        (UNSUPPORTED_FORMAT, {"options": {"shot": None}}, "Did you mean 'shots'"),
        (INVALID_INPUT, {"options": {"shots": "5"}}, "options.shots: "),
        (INVALID_INPUT, {"options": {"seed": True}}, "options.seed: "),
        (INVALID_INPUT, {"options": {"allow_approximate": 1}}, "options.allow_approximate: "),
        (INVALID_INPUT, {"options": '{"mode": []}'}, "options.mode: Input should be one of auto"),
        (INVALID_INPUT, {"noise": {"redout": 0.1}}, "Did you mean 'readout'"),
        (INVALID_INPUT, {"noise": {"readout": [0, 2]}}, "noise.readout[1]: "),
        (INVALID_INPUT, {"noise": {"phase_damping": True}}, "noise.phase_damping: "),
        (UNSUPPORTED_FORMAT, {"outputs": [{"kind": "count"}]}, "Did you mean 'counts'"),
        (INVALID_INPUT, {"outputs": [{"kind": "counts", "wires": [0, 1.0]}]}, "[0]: wires[1]: "),
        (INVALID_INPUT, {"outputs": [{"kind": "unitary", "wires": [0]}]}, "unknown key 'wires'"),
    ],
)
async def test_invalid_nested_value_is_reported_by_path(tools, code, arguments, expected_text):
    message = await tools.call_expecting_error(code, "simulate_circuit", CIRCUIT, **arguments)
    assert expected_text in message
