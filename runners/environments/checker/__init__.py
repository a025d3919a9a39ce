"""Finds what in an environment will hurt learning."""
