"""Seeded fuzzers for every reader, and for every tool through a real client."""
