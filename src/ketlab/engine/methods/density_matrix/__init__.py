"""Exact simulation of noisy circuits in the Pauli basis."""
