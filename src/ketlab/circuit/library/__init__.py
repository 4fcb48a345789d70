"""Generators of standard circuits."""
