"""Write the reference pages and the tool list: uv run python -m tests.support.references"""

import asyncio
import json
from typing import Literal, get_args, get_origin

from fastmcp import Client

from ketlab.circuit.gates import GATES
from ketlab.identity.keys import TenantSettings
from ketlab.identity.modes.direct_sdk import DirectSdkSettings
from ketlab.sandbox.switches import Fault, RouteKind, Switches
from ketlab.server.app import ServerOptions, build_app
from ketlab.settings import Settings
from tests.support.client import ROOT

TOOL_LIST = ROOT / "tests" / "tool_list.json"
NOTICE = "<!-- Written by tests/support/references.py. Change the code, then run it. -->\n"


def _format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )


def _format_choices(choices):
    return ", ".join(f"`{choice}`" for choice in choices)


def _format_schema_type(schema):
    if "enum" in schema:
        return _format_choices(schema["enum"])
    return schema.get("type") or " or ".join(branch["type"] for branch in schema["anyOf"])


async def _render_tools_page():
    page = "# Tools\n"
    for tool in await build_app(Settings(), ServerOptions()).list_tools():
        rows = []
        for name, schema in tool.parameters["properties"].items():
            default = f"`{json.dumps(schema['default'])}`" if "default" in schema else ""
            required = name in tool.parameters.get("required", ())
            notes = (
                "See [formats](formats.md)." if name == "circuit" else schema.get("description", "")
            )
            rows.append(
                [
                    f"`{name}`",
                    _format_schema_type(schema),
                    "required" if required else default,
                    notes.replace("<", "&lt;"),
                ]
            )
        page += f"\n## {tool.name}\n\n{tool.description}\n\n" + _format_table(
            ["Argument", "Type", "Default", "Notes"], rows
        )
    return page


def _render_gates_page():
    rows = [
        [
            f"`{gate.name}`",
            ", ".join(gate.aliases),
            gate.arity,
            ", ".join(gate.params),
            gate.description,
        ]
        for gate in GATES.values()
    ]
    return (
        "# Gates\n\nAngles are radians. Controls come first. In the meanings, θ, φ and λ are "
        "`theta`, "
        "`phi` and `lbd`.\n\n"
        + _format_table(["Gate", "Aliases", "Wires", "Parameters", "Meaning"], rows)
    )


def _format_variable_table(settings_class):
    def format_default(field):
        value = None if field.default_factory or field.is_required() else field.default
        return ",".join(value) if isinstance(value, tuple) else "" if value is None else value

    rows = [
        [f"`{field.validation_alias}`", format_default(field), field.description]
        for field in settings_class.model_fields.values()
    ]
    return _format_table(["Variable", "Default", "Meaning"], rows)


def _render_settings_page():
    return (
        "# Settings\n\nKetlab reads these environment variables once, at start-up. Values are "
        "trimmed, and an empty one is unset. A bad value stops it with a message that names the "
        "variable. For any `TIANYAN_*` variable, `TIANYAN_*_FILE` may name a file that holds the "
        f"value instead.\n\n{_format_variable_table(Settings)}"
        f"\n## multi_tenant\n\n{_format_variable_table(TenantSettings)}"
        f"\n## direct_sdk\n\n{_format_variable_table(DirectSdkSettings)}"
    )


def _render_switches_page():
    rows = []
    for name, field in Switches.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        choice_suffix = f": {_format_choices(choices)}" if choices else ""
        rows.append(
            [f"`{name}`", f"`{json.dumps(field.default)}`", field.description + choice_suffix]
        )
    return (
        "# Sandbox switches\n\nThese make the [sandbox](sandbox.md) misbehave, or take the other "
        "side where Tianyan's habits are unknown.\n\n"
        + _format_table(["Switch", "Default", "Meaning"], rows)
        + f"\nThe routes are {_format_choices(get_args(RouteKind))}.\n\nThe faults are "
        f"{_format_choices(get_args(Fault))}. "
        "Before and after say whether the request has taken effect.\n"
    )


async def _render_tool_list():
    """Render the tool list as a host receives it, so that contract changes show in review."""
    async with Client(build_app(Settings(), ServerOptions())) as client:
        tools = await client.list_tools()
    definitions = [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in tools]
    return json.dumps(definitions, indent=1, ensure_ascii=False) + "\n"


async def render_generated_files():
    text_by_name = {
        "tools": await _render_tools_page(),
        "gates": _render_gates_page(),
        "settings": _render_settings_page(),
    }
    text_by_name["switches"] = _render_switches_page()
    text_by_path = {
        ROOT / "docs" / f"{name}.md": NOTICE + text for name, text in text_by_name.items()
    }
    return text_by_path | {TOOL_LIST: await _render_tool_list()}


if __name__ == "__main__":
    for path, text in asyncio.run(render_generated_files()).items():
        path.write_text(text, encoding="utf-8", newline="\n")
