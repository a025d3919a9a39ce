"""Builds the agent that gin describes: a single one, a team, or one that imitates."""
