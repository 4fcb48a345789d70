"""Simulation of Clifford circuits on stim."""
