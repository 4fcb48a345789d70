"""Build the FastMCP app and its services. Every transport serves the same app."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from fastmcp import FastMCP

from ketlab import __version__
from ketlab.cloud.tianyan.transport import HttpTransport
from ketlab.errors import SettingError
from ketlab.formats.files import AllowedDirectories
from ketlab.identity.modes import select_mode_class
from ketlab.runtime.admission import AdmissionController
from ketlab.server.logs import ToolCallLoggingMiddleware
from ketlab.server.prompts import PROMPTS
from ketlab.server.resources import add_resources
from ketlab.server.shutdown import close_services
from ketlab.settings import Settings
from ketlab.tools.cloud import backends, estimate, journal, results, submit
from ketlab.tools.framework.context import ServerServices
from ketlab.tools.framework.tool import ToolDefinition, UnknownToolMiddleware
from ketlab.tools.local import (
    build,
    compile,
    compose,
    equivalence,
    export,
    inspection,
    optimize,
    route,
    serialization,
    solve,
    sweep,
    train,
)
from ketlab.tools.local.simulate import tools as simulate

INSTRUCTIONS = """\
Ketlab builds, simulates, trains and compiles quantum circuits.
1. Get a circuit from build_circuit_tool, or send OpenQASM 2 or 3, QCIS, a gate list such as \
[{"name":"h","index":[0]}], or "file:<path>". compose_circuit_tool joins, inverts and controls \
circuits.
2. Every reply has a circuit_id. Pass it as `circuit` in later calls; never retype a circuit.
3. simulate_circuit_tool selects the simulation method automatically, including for noisy, dynamic \
and many-qubit circuits.
4. For symbolic parameters (`input float a;` in OpenQASM 3) use train_parameters_tool or \
sweep_parameters_tool, never a loop of calls. solve_hamiltonian_tool returns the exact energy.
5. compile_for_device_tool compiles a circuit for a device's native gates and couplers.
Wire 0, or the first classical bit, is the leftmost character of every bitstring and dense Pauli \
string: the reverse of Qiskit. Angles are in radians. A Hamiltonian may be text: \
"-0.8 + 0.2 Z0 Z1". `image: true` adds an image. A field too large for a reply is listed in \
`omitted`, with the URI of a resource that contains it. An error has a code and a message that \
says what to change.
"""
CLOUD_INSTRUCTIONS = """
The cloud tools use Tianyan, which does not route circuits. For hardware, first get a device_id \
from get_quantum_backend(include_calibration=true). For counts, compile for that device and \
submit; for an energy with a standard error, pass the id as `device` to \
estimate_quantum_expectation.
Every real submission spends the user's machine time, even on simulators: show the user what will \
be sent and get their consent first. Estimates are previews unless dry_run is false. Give each \
submission a request_id, so that repeating the call cannot submit twice. After \
SUBMISSION_OUTCOME_UNKNOWN, never resubmit; check list_quantum_submissions. A reply with \
"sandbox": true comes from an emulator, not from Tianyan.
"""


def _collect_tools(*modules: ModuleType) -> list[ToolDefinition]:
    """Return the tools that `modules` define, in definition order."""
    return [
        attribute
        for module in modules
        for attribute in vars(module).values()
        if isinstance(attribute, ToolDefinition)
    ]


TOOLSETS = {
    "local": _collect_tools(
        build,
        compose,
        inspection,
        serialization,
        optimize,
        route,
        compile,
        equivalence,
        export,
        simulate,
        train,
        sweep,
        solve,
    ),
    "cloud": _collect_tools(backends, submit, estimate, journal, results),
}


@dataclass(frozen=True)
class ServerOptions:
    """The server options that are set by command-line flags."""

    allowed_directories: AllowedDirectories = field(default_factory=AllowedDirectories)
    toolsets: Sequence[str] = tuple(TOOLSETS)
    sandbox: bool = False
    chip: Mapping[str, Any] | None = None  # the configuration of the sandbox's chip

    @property
    def tools(self) -> list[ToolDefinition]:
        """The tools of the enabled toolsets."""
        return [tool for name, tools in TOOLSETS.items() if name in self.toolsets for tool in tools]


def build_services(settings: Settings, options: ServerOptions) -> ServerServices:
    """Create the admission controller, Tianyan transport and identity mode that all calls share."""
    mode_class = select_mode_class(settings)
    total_memory_bytes = settings.max_memory_bytes
    caller_memory_bytes = None
    if mode_class.has_many_callers:
        caller_memory_bytes = max(int(total_memory_bytes * settings.caller_share), 1)
        settings = settings.model_copy(update={"max_memory_bytes": caller_memory_bytes})
    admission = AdmissionController(total_memory_bytes, caller_memory_bytes)
    upstream_url = settings.upstream_url
    sandbox_app = None
    if options.sandbox:
        from ketlab.sandbox.app import build_sandbox_app

        upstream_url = "http://localhost"
        # Tasks are stored on disk, so that ids and manifests survive a restart, as on Tianyan.
        tasks_file = settings.state_dir / "sandbox.sqlite3"
        sandbox_app = build_sandbox_app(
            settings, admission, config=options.chip, tasks_file=tasks_file
        )
    transport = HttpTransport(upstream_url, settings.upstream_timeout_seconds, sandbox_app)
    mode = mode_class(settings, transport)
    return ServerServices(settings, options.allowed_directories, admission, transport, mode)


def build_local_services(settings: Settings, options: ServerOptions) -> ServerServices:
    """Create the services for a transport other than HTTP, which cannot identify callers."""
    if select_mode_class(settings).has_many_callers:
        raise SettingError("TIANYAN_IDENTITY_MODE", "this mode requires --transport http")
    return build_services(settings, options)


def build_app(
    settings: Settings, options: ServerOptions, services: ServerServices | None = None
) -> FastMCP:
    """Create the FastMCP app. `services` defaults to the result of `build_local_services`."""
    services = services or build_local_services(settings, options)
    tool_names = {tool.name for tool in options.tools}
    instructions = INSTRUCTIONS
    if "cloud" in options.toolsets:
        instructions += CLOUD_INSTRUCTIONS

    @asynccontextmanager
    async def close_services_on_exit(_: FastMCP) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await close_services(services)

    app = FastMCP(
        "Ketlab",
        instructions,
        version=__version__,
        lifespan=close_services_on_exit,
        tools=[tool.bind_services(services) for tool in options.tools],
        middleware=[
            ToolCallLoggingMiddleware(tool_names, services),
            UnknownToolMiddleware(tool_names),
        ],
        mask_error_details=True,
        dereference_schemas=False,  # no tool schema contains a $ref
    )
    add_resources(app, services)
    for required_toolsets, prompts in PROMPTS.items():
        if set(required_toolsets) <= set(options.toolsets):
            for prompt in prompts:
                app.prompt(prompt)
    return app
