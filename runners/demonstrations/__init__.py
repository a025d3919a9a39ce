"""Recorded episodes: the formats that hold them, and their way into an agent's rings."""
