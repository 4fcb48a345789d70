"""Maps of devices and coupling graphs."""
