"""Environments written in JAX, which step inside the compiled loop."""
