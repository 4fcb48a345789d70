"""Build the success or error envelope of a tool's response, and attach images."""

import base64
import logging
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from fastmcp.tools import ToolResult
from mcp_types import ImageContent, TextContent
from pydantic import Field
from pydantic_core import to_json

from ketlab.errors import KetlabError, LimitExceededError
from ketlab.runtime.context import TransportHooks
from ketlab.tools.framework.context import ToolCall
from ketlab.tools.framework.response_limit import fit_response_to_limit

logger = logging.getLogger("ketlab")
_MAX_MESSAGE_BYTES = 1200


def _encode_image(png: bytes) -> ImageContent:
    return ImageContent(type="image", data=base64.b64encode(png).decode(), mime_type="image/png")


def _build_tool_result(
    response: dict[str, Any], response_json: bytes, images: Iterable[bytes] = ()
) -> ToolResult:
    content = [TextContent(type="text", text=response_json.decode()), *map(_encode_image, images)]
    # The response contains only JSON types, so skip the constructor's conversion.
    return ToolResult.model_construct(
        content=content, structured_content=response, is_error=response["status"] == "error"
    )


def build_error_result(error: KetlabError, **extra_fields: Any) -> ToolResult:
    """Return the error envelope for `error`, with `extra_fields` at its top level."""
    encoded_message = str(error).encode(errors="backslashreplace")
    message = encoded_message[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    error_fields = {"code": error.code, "message": message, "retryable": error.retryable}
    response = {"status": "error", "error": error_fields, **extra_fields}
    return _build_tool_result(response, to_json(response))


def build_success_result(call: ToolCall, fields: Mapping[str, Any]) -> ToolResult:
    """Return the success envelope for `fields`, with the call's warnings and images."""
    response = {"status": "success", **fields}
    if call.context.warnings:
        response["warnings"] = call.context.warnings
    response_json = fit_response_to_limit(
        response, call.settings.max_reply_bytes, call.store_result
    )
    # A stored result may retain `call.context`, but must not retain the request through its hooks.
    call.context.hooks = TransportHooks()
    return _build_tool_result(response, response_json, call.images)


def _log_exception(error: Exception, operation: str) -> None:
    # The exception's message may quote input or a key, so log only its type and traceback.
    traceback_text = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed with %s\n%s", operation, type(error).__name__, traceback_text)


def to_ketlab_error(error: Exception, tool_name: str) -> KetlabError:
    """Convert any exception to an error that is safe to send, logging an unexpected one."""
    if isinstance(error, KetlabError):
        return error
    if isinstance(error, MemoryError):
        return LimitExceededError("The server ran out of memory. Use a smaller circuit.")
    _log_exception(error, tool_name)
    return KetlabError("An unexpected internal error occurred. See the server log.")


ImageFlag = Annotated[bool, Field(description="Add a PNG.")]


def get_title_suffix(call: ToolCall) -> str:
    """Return the title suffix that marks sandbox data, since an image may be shared on its own."""
    return " (sandbox)" if call.services.transport.is_sandbox else ""


def attach_image(call: ToolCall, is_requested: bool, render_png: Callable[[], bytes]) -> None:
    """Render an image and attach it to the response, if `is_requested`.

    A rendering failure is only a warning, because the result may have been paid for.
    Rendering blocks, so a cloud tool calls this through `call.run_in_thread`.
    """
    if not is_requested:
        return
    try:
        call.images.append(render_png())
    except Exception as error:
        _log_exception(error, "Image rendering")
        call.context.add_warning("The image could not be rendered. The result is unaffected.")
