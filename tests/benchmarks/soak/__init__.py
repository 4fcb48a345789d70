"""The soak test: many clients run mixed scenarios against one server."""
