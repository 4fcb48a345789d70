"""Convert the flags that several commands share into ServerOptions."""

from argparse import Namespace
from typing import Any

from ketlab.errors import KetlabError, UsageError
from ketlab.formats.device.config import read_device_config
from ketlab.formats.files import AllowedDirectories
from ketlab.server.app import TOOLSETS, ServerOptions
from ketlab.validation import decode_json, require_object


def load_chip_config(args: Namespace) -> dict[str, Any] | None:
    """Return the validated configuration in the `--chip` file, or None without that flag."""
    if "chip" not in args:
        return None
    try:
        text = args.chip.read_text(encoding="utf-8-sig")
        config = require_object(decode_json(text, "the file"), "the file")
        if "overview" not in config and config.get("data"):  # a complete Tianyan response
            data = config["data"]
            if isinstance(data, str):
                data = decode_json(data, "data")
            config = require_object(data, "data")
        read_device_config(config)  # raises if the configuration is invalid
    except (OSError, UnicodeDecodeError, KetlabError) as error:
        raise UsageError(f"--chip {args.chip}: {error}") from None
    return config


def build_server_options(args: Namespace, *, allow_files: bool) -> ServerOptions:
    """Return the options in `args`. If `allow_files` is False, tools may read no directory."""
    use_sandbox = getattr(args, "cloud", "live") == "sandbox"
    if "chip" in args and not use_sandbox:
        raise UsageError("--chip requires --cloud sandbox")
    if allow_files:
        allowed_directories = AllowedDirectories.from_stdio_options(getattr(args, "allow_dir", []))
    else:
        allowed_directories = AllowedDirectories()
    return ServerOptions(
        allowed_directories=allowed_directories,
        toolsets=getattr(args, "toolsets", tuple(TOOLSETS)),
        sandbox=use_sandbox,
        chip=load_chip_config(args),
    )
