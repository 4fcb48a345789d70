"""Circuit rewrites that prepare a simulation."""
