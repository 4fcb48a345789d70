"""Readers of Pauli strings and Hamiltonians."""
