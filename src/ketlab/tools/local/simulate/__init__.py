"""The simulation and planning tools."""
