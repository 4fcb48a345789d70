"""Call a tool with a progress bar on standard error."""

from collections.abc import Mapping
from typing import Any

from fastmcp import Client
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


async def call_with_progress(
    client: Client[Any], tool_name: str, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the tool's reply. The bar starts at the first progress notification, if any."""
    console = Console(stderr=True)
    progress_bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task_id = progress_bar.add_task(tool_name)

    async def update_progress(progress: float, total: float | None, message: str | None) -> None:
        progress_bar.start()
        description = message or tool_name
        progress_bar.update(task_id, completed=progress, total=total, description=description)

    try:
        result = await client.call_tool_mcp(
            tool_name, dict(arguments), progress_handler=update_progress
        )
    finally:
        if progress_bar.live.is_started:
            progress_bar.stop()
    return dict(result.structured_content or {})
