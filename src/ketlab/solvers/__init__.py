"""Eigensolvers for Hamiltonians."""
