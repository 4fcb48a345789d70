"""Authentication of callers, and selection of the Tianyan key that their calls use."""
