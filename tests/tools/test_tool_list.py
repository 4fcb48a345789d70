"""Check the tool list snapshot, which test_docs.py keeps current, against MCP hosts' limits."""

import json
import re

import pytest
from jsonschema import Draft202012Validator

from ketlab.server.app import ServerOptions
from tests.support.references import TOOL_LIST

TOOLS = json.loads(TOOL_LIST.read_text(encoding="utf-8"))
# Every other keyword, such as $ref, oneOf and prefixItems, is rejected by at least one host.
PORTABLE_KEYWORDS = {
    *("type", "anyOf", "enum", "default", "description", "pattern"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "minLength", "maxLength"),
}
parametrize_tool = pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool["name"])


def iterate_subschemas(schema):
    yield schema
    subschemas = [*schema.get("anyOf", ()), *schema.get("properties", {}).values()]
    for subschema in (*subschemas, schema.get("items"), schema.get("additionalProperties")):
        if isinstance(subschema, dict):
            yield from iterate_subschemas(subschema)


async def test_tool_list_and_instructions_are_within_size_limits(server):
    assert len(TOOLS) <= 32 and len(json.dumps(TOOLS)) < 46_000
    async with server(setup=ServerOptions(sandbox=True)) as tools:
        assert len(tools.client.instructions) <= 2048


@parametrize_tool
def test_schema_uses_only_keywords_that_all_hosts_accept(tool):
    Draft202012Validator.check_schema(tool["inputSchema"])
    assert tool["inputSchema"]["type"] == "object" and "anyOf" not in tool["inputSchema"]
    assert tool["outputSchema"] == {"type": "object"}  # an error envelope must conform too
    for argument in tool["inputSchema"]["properties"].values():
        assert {"type": "null"} not in argument.get("anyOf", ())
    for schema in iterate_subschemas(tool["inputSchema"]):
        assert schema.keys() <= PORTABLE_KEYWORDS
        assert "anyOf" in schema or isinstance(schema["type"], str)
        assert schema.get("type") != "array" or "items" in schema
        assert set(schema.get("required", ())) <= schema.get("properties", {}).keys()
        assert "default" not in schema or Draft202012Validator(schema).is_valid(schema["default"])


@parametrize_tool
def test_every_argument_and_nested_property_has_a_description(tool):
    undescribed_names = [
        name
        for schema in iterate_subschemas(tool["inputSchema"])
        for name, property_schema in schema.get("properties", {}).items()
        if not property_schema.get("description")
    ]
    assert undescribed_names == []


@parametrize_tool
def test_tool_metadata_describes_purpose_and_cost(tool):
    annotations = tool["annotations"]
    name = tool["name"]
    assert re.fullmatch(r"[a-z_]{1,64}", name) and len(f"mcp__ketlab__{name}") <= 64
    assert 40 < len(tool["description"]) <= 2048 and tool["title"]
    is_billable = "submit_" in name or "estimate_" in name
    assert (annotations["readOnlyHint"], annotations["destructiveHint"]) == (
        not is_billable,
        is_billable,
    )
    assert annotations["openWorldHint"] == ("quantum" in name and "submissions" not in name)
    assert not is_billable or "consent" in tool["description"]
