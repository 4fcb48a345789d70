"""Simulation. Importing this package loads neither numba nor torch."""
