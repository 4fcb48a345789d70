"""Ketlab: an MCP server that takes an agent from a quantum circuit to a measured result."""

__version__ = "0.1.0"
