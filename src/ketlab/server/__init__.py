"""The FastMCP app and its transports."""
