"""The Tianyan HTTP API."""
