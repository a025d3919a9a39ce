"""The parts that agents are made of: distributions, optimizers, schedules, noise and statistics."""
