"""Presets: gin files by task family."""
