"""`ketlab sandbox`: serve the Tianyan emulator on loopback, for any Tianyan client."""

import sys
from argparse import Namespace

import uvicorn
from pydantic import ValidationError

from ketlab.cli.setup import load_chip_config
from ketlab.engine.precompilation import start_background_compilation
from ketlab.errors import UsageError
from ketlab.runtime.admission import AdmissionController
from ketlab.sandbox.app import build_sandbox_app
from ketlab.sandbox.switches import Switches
from ketlab.settings import Settings

_DEFAULT_PORT = 8106


def _parse_switches(text: str) -> Switches:
    try:
        return Switches.model_validate_json(text)
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise UsageError(f"--switches {field_path}: {first_error['msg']}") from None


def run_command(args: Namespace, settings: Settings) -> int:
    """Serve the sandbox until interrupted, and return the exit status."""
    switches = _parse_switches(getattr(args, "switches", "{}"))
    port = getattr(args, "port", _DEFAULT_PORT)
    app = build_sandbox_app(
        settings,
        AdmissionController(settings.max_memory_bytes),
        config=load_chip_config(args),
        seed=getattr(args, "seed", None),
        switches=switches,
    )
    start_background_compilation()
    print(
        f"Tianyan sandbox at http://127.0.0.1:{port}. Any key is accepted. To use the sandbox from "
        "Ketlab, set KETLAB_TIANYAN_URL to that URL.",
        file=sys.stderr,
    )
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", timeout_graceful_shutdown=1)
    return 0
