"""The command-line parser: subcommands, flags and their help text."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ketlab import __version__

_ADMIN_ACTION_HELP = {
    "create-user": "create a tenant and print its API key, which is shown only once",
    "list-users": "list the tenants, oldest first",
    "disable-user": "block a tenant's access without deleting its keys",
    "enable-user": "restore a disabled tenant's access",
    "rotate-key": "replace a tenant's API key and print the new key, which is shown only once",
    "revoke-key": "revoke a tenant's API key without issuing a new one",
    "backup": "copy the database; safe while the server is running",
    "verify-backup": "check a backup's integrity, and that it matches the server's secrets",
    "reencrypt": "re-encrypt every Tianyan key with the current encryption key",
    "generate-secrets": "print new secrets for a server's environment",
}
_PER_TENANT_ACTIONS = ("disable-user", "enable-user", "rotate-key", "revoke-key")
ACTIONS_REQUIRING_CONFIRM = (*_PER_TENANT_ACTIONS, "backup", "reencrypt")


def _parse_directory(text: str) -> Path:
    path = Path(text).expanduser()
    if not path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return path


def _parse_port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 65535, got {text!r}")
    return int(text)


def _parse_positive_integer(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _reject_wildcard(text: str) -> str:
    if "*" in text:
        raise argparse.ArgumentTypeError(f"must be an exact name without *, got {text!r}")
    return text


def _parse_toolsets(text: str) -> list[str]:
    toolsets = ["local", "cloud"] if text == "all" else text.split(",")
    if not {"local", "cloud"}.issuperset(toolsets):
        raise argparse.ArgumentTypeError(f"must be local, cloud or all, got {text!r}")
    return toolsets


def _add_chip_flag(group: "argparse._ArgumentGroup") -> None:
    group.add_argument(
        "--chip",
        type=Path,
        metavar="FILE",
        help="Tianyan chip configuration for the sandbox to emulate",
    )


def _add_tool_flags(parser: argparse.ArgumentParser) -> None:
    # Defaults are suppressed, so that the flags work both before and after the subcommand.
    group = parser.add_argument_group("tools", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--allow-dir",
        type=_parse_directory,
        action="append",
        metavar="DIRECTORY",
        help="directory that file: arguments may read; repeatable (default: the working directory)",
    )
    group.add_argument(
        "--toolsets",
        type=_parse_toolsets,
        metavar="local|cloud|all",
        help="tools to enable (default: all)",
    )
    group.add_argument(
        "--cloud",
        choices=("live", "sandbox"),
        help="sandbox emulates Tianyan and needs no key (default: live)",
    )
    _add_chip_flag(group)


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--transport", choices=("stdio", "http"), help="MCP transport (default: stdio)"
    )
    group.add_argument("--host", help="HTTP bind address (default: 127.0.0.1)")
    group.add_argument("--port", type=_parse_port, help="HTTP port (default: 8105)")
    group.add_argument(
        "--allowed-host",
        type=_reject_wildcard,
        action="append",
        metavar="HOST[:PORT]",
        help="Host header to accept; repeatable, and required with a non-loopback --host",
    )
    group.add_argument(
        "--allowed-origin",
        type=_reject_wildcard,
        action="append",
        metavar="ORIGIN",
        help="browser Origin header to accept; repeatable",
    )
    _add_tool_flags(parser)


def _add_sandbox_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sandbox", argument_default=argparse.SUPPRESS)
    group.add_argument("--port", type=_parse_port, help="HTTP port (default: 8106)")
    group.add_argument("--seed", type=int, help="seed that makes a sequence of tasks reproducible")
    group.add_argument("--switches", metavar="JSON", help="initial faults and response variants")
    _add_chip_flag(group)


def _add_call_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tool", nargs="?", help="tool name, with or without `_tool`; omit it to list the tools"
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="name=value, name=- to read the value from standard input, or one JSON object",
    )
    parser.add_argument("--full", action="store_true", help="do not omit large fields")
    parser.add_argument(
        "--field", help="print only this field of the reply, such as text or diagram"
    )
    _add_tool_flags(parser)


def _add_admin_actions(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    action_parsers = {
        action: subparsers.add_parser(action, help=help_text)
        for action, help_text in _ADMIN_ACTION_HELP.items()
    }
    for action, action_parser in action_parsers.items():
        confirm_help = "required" if action in ACTIONS_REQUIRING_CONFIRM else argparse.SUPPRESS
        action_parser.add_argument("--confirm", action="store_true", help=confirm_help)
    for action in _PER_TENANT_ACTIONS:
        action_parsers[action].add_argument("--tenant-id", required=True)
    action_parsers["create-user"].add_argument("--name", required=True)
    action_parsers["backup"].add_argument("--output", type=Path, required=True, metavar="NEW_FILE")
    action_parsers["verify-backup"].add_argument(
        "--input", type=Path, required=True, metavar="FILE"
    )
    action_parsers["generate-secrets"].add_argument(
        "--mode", default="multi_tenant", help="identity mode (default: multi_tenant)"
    )
    action_parsers["generate-secrets"].add_argument(
        "--key-version",
        type=_parse_positive_integer,
        default=1,
        metavar="N",
        help="encryption key version; above 1, print only the new encryption key",
    )


def _add_client_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("configure", "status", "remove"))
    parser.add_argument(
        "--server", required=True, help="server URL, such as https://ketlab.example.com"
    )
    parser.add_argument("--ca-file", help="PEM certificate to trust instead of the system's")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for `ketlab` and all its subcommands."""
    parser = argparse.ArgumentParser(
        prog="ketlab",
        description="An MCP server that builds, simulates, compiles and runs quantum circuits.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    _add_serve_flags(parser)
    commands = parser.add_subparsers(dest="command", title="commands")
    _add_serve_flags(commands.add_parser("serve", help="run the server (the default)"))
    commands.add_parser("demo", help="estimate the energy of hydrogen through an MCP client")
    commands.add_parser("warm", help="compile the kernels now, instead of at the first start")
    _add_sandbox_flags(commands.add_parser("sandbox", help="serve a Tianyan emulator on loopback"))
    call_parser = commands.add_parser(
        "call",
        help="run one tool and print its JSON reply",
        epilog="example: ketlab call simulate_circuit circuit=file:bell.qasm "
        "options='{\"shots\": 100}'",
    )
    _add_call_arguments(call_parser)
    _add_admin_actions(commands.add_parser("admin", help="manage a multi_tenant server's tenants"))
    _add_client_arguments(
        commands.add_parser("client", help="manage your Tianyan key on a multi_tenant server")
    )
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`, allowing flags between the tool arguments of `ketlab call`."""
    parser = build_parser()
    # argparse stops collecting positional arguments at the first flag among them.
    args, unparsed_tokens = parser.parse_known_args(argv)
    if args.command == "call" and not any(token.startswith("--") for token in unparsed_tokens):
        args.arguments += unparsed_tokens
    elif unparsed_tokens:
        parser.error(f"unrecognized arguments: {' '.join(unparsed_tokens)}")
    return args
