"""Plain values: circuits, gates, angles, Pauli sums and topologies."""
