"""Tools that use the Tianyan cloud."""
