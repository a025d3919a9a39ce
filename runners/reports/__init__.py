"""Reads runs, compares them, and writes the page that shows the result."""
