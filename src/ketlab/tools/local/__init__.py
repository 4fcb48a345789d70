"""Tools that run on this computer and use no network."""
