"""Agents that learn a policy beside a value."""
