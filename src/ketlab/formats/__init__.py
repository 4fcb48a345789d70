"""Readers and writers of circuits, Hamiltonians and devices.

`loader.load_circuit` is the entry point for reading a circuit.
"""
