"""Equivalence checking."""
