"""`ketlab call`: run one tool from a shell. The exit status is 1 if the tool returns an error."""

import json
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import anyio
from fastmcp import Client

from ketlab.cli.progress import call_with_progress
from ketlab.cli.setup import build_server_options
from ketlab.errors import KetlabError, UsageError, format_value
from ketlab.server.app import build_app, build_local_services
from ketlab.server.shutdown import run_with_signal_handler
from ketlab.settings import Settings
from ketlab.validation import decode_json, require_object


def _read_standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("standard input is not UTF-8 text") from None


def _convert_scalar(value: str, schema: Mapping[str, Any]) -> Any:
    """Decode `value` if `schema` is a number or a boolean. Tools decode lists and objects."""
    if schema.get("type") in ("integer", "number", "boolean"):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _parse_json_argument(text: str) -> dict[str, Any]:
    label = "the JSON argument"
    try:
        return require_object(decode_json(text, label), label)
    except KetlabError as error:
        raise UsageError(str(error)) from None


def _parse_tool_arguments(tokens: Sequence[str], schemas: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `name=value` tokens and JSON objects. A token or value of "-" reads standard input."""
    arguments: dict[str, Any] = {}
    for token in tokens:
        if token == "-":
            arguments |= _parse_json_argument(_read_standard_input())
        elif token.lstrip().startswith("{"):
            arguments |= _parse_json_argument(token)
        elif "=" in token:
            name, _, value = token.partition("=")
            if value == "-":
                value = _read_standard_input()
            arguments[name] = _convert_scalar(value, schemas.get(name, {}))
        else:
            raise UsageError(f"{format_value(token)} is neither name=value nor a JSON object")
    return arguments


def _print_reply(reply: Mapping[str, Any], field: str | None) -> None:
    """Print `reply`, or only its `field`. If `field` is set, an error goes to standard error."""
    is_error = reply["status"] == "error"
    output: object = reply
    if field and not is_error:
        if field not in reply:
            raise UsageError(
                f"--field {format_value(field)} is not in the reply. Its fields: {', '.join(reply)}"
            )
        output = reply[field]
    if not isinstance(output, str):
        indent = 2 if sys.stdout.isatty() else None
        output = json.dumps(output, indent=indent, ensure_ascii=False)
    print(output, file=sys.stderr if is_error and field else sys.stdout)
    if any(entry["resource"] for entry in reply.get("omitted", ())):
        print("ketlab: large fields were omitted; add --full to print them", file=sys.stderr)


def run_command(args: Namespace, settings: Settings) -> int:
    """Call `args.tool` and print its reply, or list the tools. Return the exit status."""
    options = build_server_options(args, allow_files=True)
    titles = {tool.name: tool.title for tool in options.tools}
    if args.tool is None:
        print("\n".join(f"{name:36}{title}" for name, title in titles.items()))
        return 0
    tool_name = f"{args.tool}_tool" if f"{args.tool}_tool" in titles else args.tool
    is_submission = any(
        tool.name == tool_name and tool.annotations.destructive_hint for tool in options.tools
    )
    # A submission's reply is never truncated, because rerunning it with --full would submit again.
    if args.full or args.field or is_submission:
        settings = settings.model_copy(update={"max_reply_bytes": sys.maxsize})
    services = build_local_services(settings, options)
    app = build_app(settings, options, services)
    tool = anyio.run(app.get_tool, tool_name)
    argument_schemas = tool.parameters["properties"] if tool else {}
    arguments = _parse_tool_arguments(args.arguments, argument_schemas)

    async def call_tool() -> dict[str, Any]:
        async with Client(app) as client:
            return await call_with_progress(client, tool_name, arguments)

    if is_submission:
        # On a signal, the call ends after the in-flight request, so its task ids are printed.
        reply = anyio.run(
            run_with_signal_handler, call_tool, lambda _: services.submissions.drain_submissions()
        )
    else:
        reply = anyio.run(call_tool)
    _print_reply(reply, args.field)
    return 1 if reply["status"] == "error" else 0
