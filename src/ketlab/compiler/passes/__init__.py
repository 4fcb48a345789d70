"""Circuit-to-circuit optimization and synthesis passes."""
