"""Matrix product state simulation."""
