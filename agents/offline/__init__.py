"""Agents that stay close to the actions of a dataset."""
