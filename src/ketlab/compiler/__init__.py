"""Circuit optimization, layout and routing, native gate synthesis and equivalence checking."""
