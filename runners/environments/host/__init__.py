"""Environments that step in Python, in this process or in workers."""
