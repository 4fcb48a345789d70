"""Define tools, validate their arguments, and wrap each outcome in the response envelope."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import pydantic
from fastmcp import Context
from fastmcp.exceptions import NotFoundError
from fastmcp.server.dependencies import get_context
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.tools import FunctionTool, InputRequiredToolResult, Tool, ToolResult
from mcp_types import CallToolRequestParams, InputRequiredResult, ToolAnnotations
from pydantic.fields import FieldInfo

from ketlab.errors import (
    CloudError,
    InvalidInputError,
    ServerBusyError,
    format_value,
    suggest_names,
    translate_error_code,
)
from ketlab.tools.framework.argument_models import format_value_error
from ketlab.tools.framework.confirmation import ElicitationRequired
from ketlab.tools.framework.context import ServerServices, ToolCall
from ketlab.tools.framework.responses import (
    build_error_result,
    build_success_result,
    to_ketlab_error,
)

_MAX_REPORTED_ARGUMENT_ERRORS = 3
_INTERRUPTED_CALL_ERROR = CloudError(
    "SERVER_STOPPING",
    "The server is stopping, and interrupted this call. Try again.",
    retryable=True,
)
_INTERRUPTED_SUBMISSION_ERROR = CloudError(
    "SUBMISSION_OUTCOME_UNKNOWN",
    "The server is stopping, and interrupted this call, whose tasks may exist. Do not resubmit; "
    "when the server is running again, look for them with list_quantum_submissions.",
)


def _remove_null_branch(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove the null branch and null default of an optional argument: some hosts reject them."""
    branches = [branch for branch in schema.get("anyOf", ()) if branch != {"type": "null"}]
    keywords = {key: value for key, value in schema.items() if key != "anyOf" and value is not None}
    if len(branches) == 1:
        keywords.update(branches[0])
    elif branches:
        keywords["anyOf"] = branches
    return keywords


class _BoundTool(FunctionTool):
    """A FastMCP tool that passes its raw arguments to `_handler`.

    The inherited `run` traverses every argument in Python, on the event loop, before validation.
    """

    _handler: Callable[[Mapping[str, Any]], Awaitable[Any]]

    async def run(self, arguments: dict[str, Any]) -> ToolResult:
        result: ToolResult | InputRequiredResult = await self._handler(arguments)
        if isinstance(result, InputRequiredResult):
            return InputRequiredToolResult(result)
        return result


@dataclass(frozen=True)
class ToolDefinition(ABC):
    """A tool and its metadata.

    `function` takes a ToolCall, then the tool's arguments. Its signature is the input schema.
    """

    title: str
    function: Callable[..., Any]
    annotations: ToolAnnotations

    @property
    def name(self) -> str:
        """The tool's public name."""
        return self.function.__name__

    @abstractmethod
    async def run_call(self, services: ServerServices, arguments: Mapping[str, Any]) -> Any:
        """Run the tool on validated `arguments` and return its MCP result."""

    def build_argument_error(self, services: ServerServices, message: str) -> ToolResult:
        """Return the error envelope for arguments that failed validation."""
        return build_error_result(InvalidInputError(message))

    def build_shutdown_error(
        self, services: ServerServices, arguments: Mapping[str, Any]
    ) -> ToolResult:
        """Return the error envelope for a call that a shutdown interrupted."""
        return build_error_result(_INTERRUPTED_CALL_ERROR)

    def _format_validation_error(self, details: Mapping[str, Any]) -> str:
        """Return a message for one entry of pydantic's `ValidationError.errors()`."""
        name, *subscripts = details["loc"]
        if details["type"] == "unexpected_keyword_argument":
            _, *valid_names = inspect.signature(self.function).parameters
            return (
                f"There is no argument {format_value(name)}.{suggest_names(name, valid_names)} "
                f"The arguments are: {', '.join(valid_names)}."
            )
        if details["type"] == "missing_argument":
            return f"The argument {name} is required."
        path = name + "".join(f"[{format_value(subscript)}]" for subscript in subscripts)
        return format_value_error(path, details)

    def bind_services(self, services: ServerServices) -> Tool:
        """Return the FastMCP tool that runs this definition with `services`."""

        def collect_arguments(**arguments: Any) -> Any:
            return arguments

        # Pydantic and FastMCP see the tool function's signature without its ToolCall parameter.
        _, *parameters = inspect.signature(self.function).parameters.values()
        vars(collect_arguments)["__signature__"] = inspect.Signature(parameters)
        collect_arguments.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        # The validator is built on first use.
        get_validator = cache(partial(pydantic.TypeAdapter[Any], cast(Any, collect_arguments)))

        async def handle_call(raw_arguments: Mapping[str, Any]) -> Any:
            try:
                arguments = get_validator().validate_python(raw_arguments)
            except pydantic.ValidationError as error:
                error_details = error.errors(include_url=False)[:_MAX_REPORTED_ARGUMENT_ERRORS]
                message = " ".join(map(self._format_validation_error, error_details))
                return self.build_argument_error(services, message)
            with services.running_calls.open_scope():
                return await self.run_call(services, arguments)
            return self.build_shutdown_error(services, arguments)

        tool = _BoundTool.from_function(
            collect_arguments,
            name=self.name,
            title=self.title,
            description=" ".join((self.function.__doc__ or "").split()),
            output_schema={"type": "object"},  # unconstrained, so an error envelope also conforms
            annotations=self.annotations,
        )
        assert isinstance(tool, _BoundTool)
        tool._handler = handle_call
        properties = tool.parameters["properties"]
        for parameter in parameters:
            schema = properties[parameter.name] = _remove_null_branch(properties[parameter.name])
            if "description" not in schema:  # pydantic omits it from an argument WithJsonSchema
                schema["description"] = FieldInfo.from_annotation(parameter.annotation).description
        return tool


class LocalTool(ToolDefinition):
    """A tool whose function is synchronous and runs in a worker thread."""

    def _run_function(self, call: ToolCall, arguments: Mapping[str, Any]) -> ToolResult:
        try:
            return build_success_result(call, self.function(call, **arguments))
        except Exception as error:
            return build_error_result(to_ketlab_error(error, self.name))

    async def run_call(self, services: ServerServices, arguments: Mapping[str, Any]) -> ToolResult:
        """Run the tool function in a worker thread, within the caller's quota."""
        call = ToolCall(services, get_context())
        try:
            with call.quota.track_call():
                return await call.run_in_thread(self._run_function, call, arguments)
        except ServerBusyError as error:
            return build_error_result(error)


def define_local_tool(title: str) -> Callable[[Callable[..., Mapping[str, Any]]], LocalTool]:
    """Return a decorator that defines a read-only tool with no network access."""
    annotations = ToolAnnotations(
        read_only_hint=True, destructive_hint=False, open_world_hint=False
    )
    return lambda function: LocalTool(title, function, annotations)


class UnknownToolMiddleware(Middleware):
    """Returns the error envelope for a call to a tool that does not exist."""

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names

    async def on_call_tool(
        self,
        context: MiddlewareContext[CallToolRequestParams],
        call_next: CallNext[CallToolRequestParams, ToolResult],
    ) -> ToolResult:
        """Forward the call, and convert NotFoundError to an error that suggests tool names."""
        tool_name = context.message.name
        try:
            return await call_next(context)
        except NotFoundError:
            suggestion = suggest_names(tool_name, self._tool_names)
            return build_error_result(
                InvalidInputError(f"There is no tool {format_value(tool_name)}.{suggestion}")
            )


def _get_sandbox_fields(services: ServerServices) -> dict[str, bool]:
    """Return the sandbox marker. Call after the tool runs: an upstream reply can set the flag."""
    return {"sandbox": True} if services.transport.is_sandbox else {}


class CloudCall(ToolCall):
    """A call to a cloud tool, which also has its arguments, start time and cleanup stack."""

    def __init__(
        self, services: ServerServices, mcp_context: Context, arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(services, mcp_context)
        self.arguments = arguments
        self.start_time = services.confirmations.get_call_start_time(mcp_context, self.owner)
        self.exit_stack = AsyncExitStack()  # closed after the response is built


@dataclass(frozen=True)
class CloudTool(ToolDefinition):
    """A tool whose function is a coroutine. Every input error has the code `input_error_code`."""

    input_error_code: str
    is_billable: bool

    def build_argument_error(self, services: ServerServices, message: str) -> ToolResult:
        """Return the error envelope for invalid arguments, with `input_error_code`."""
        error = CloudError(self.input_error_code, message)
        return build_error_result(error, **_get_sandbox_fields(services))

    def build_shutdown_error(
        self, services: ServerServices, arguments: Mapping[str, Any]
    ) -> ToolResult:
        """Return the envelope for an interrupted call, retryable only if it cannot have submitted.

        A billable call may have sent a POST, or may be waiting for an identical call that has.
        """
        may_have_submitted = self.is_billable and not arguments.get("dry_run")
        error = _INTERRUPTED_SUBMISSION_ERROR if may_have_submitted else _INTERRUPTED_CALL_ERROR
        return build_error_result(error, **_get_sandbox_fields(services))

    async def run_call(self, services: ServerServices, arguments: Mapping[str, Any]) -> Any:
        """Await the tool function. Return its envelope, or its request for user confirmation."""
        call = CloudCall(services, get_context(), arguments)
        try:
            with call.quota.track_call():
                async with call.exit_stack:
                    with translate_error_code(self.input_error_code):
                        fields = await self.function(call, **arguments)
                    return await call.run_in_thread(
                        build_success_result, call, {**fields, **_get_sandbox_fields(services)}
                    )
        except ElicitationRequired as elicitation:
            return elicitation.result
        except Exception as error:
            return build_error_result(
                to_ketlab_error(error, self.name), **_get_sandbox_fields(services)
            )


def define_cloud_tool(
    title: str,
    input_error_code: str = InvalidInputError.code,
    *,
    is_billable: bool = False,
    uses_network: bool = True,
) -> Callable[[Callable[..., Awaitable[Mapping[str, Any]]]], CloudTool]:
    """Return a decorator that defines a cloud tool.

    `is_billable` marks a tool that submits jobs, and `uses_network` one that contacts Tianyan.
    """
    annotations = ToolAnnotations(
        read_only_hint=not is_billable,
        destructive_hint=is_billable,
        idempotent_hint=not is_billable,
        open_world_hint=uses_network,
    )
    return lambda function: CloudTool(title, function, annotations, input_error_code, is_billable)
