"""A run's folder: its record, logs and checkpoints."""
