"""Readers of device configurations."""
