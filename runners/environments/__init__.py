"""Adapters that give every kind of environment the same step record."""

import gymnasium

for _name in ("Goal1D", "Memory1D", "TMaze", "LongCorridor", "Darts", "BitFlip"):
    gymnasium.register(f"{_name}-v0", f"runners.environments.tasks:{_name}")
