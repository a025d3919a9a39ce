"""The built-in tasks and games."""
