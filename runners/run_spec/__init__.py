"""The one description of a run, and what follows from it: its task, settings, changes and code."""
