"""FlagQuantum's JSON formats: ir and the gate list."""
