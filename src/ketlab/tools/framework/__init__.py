"""The tool framework: definitions, call context, argument types and responses."""
