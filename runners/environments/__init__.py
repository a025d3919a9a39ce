"""Adapters that give every kind of environment the same step record."""

import gymnasium

for _name in ("Goal1D", "Memory1D"):
    gymnasium.register(f"{_name}-v0", f"runners.environments.tasks.goal:{_name}")
for _name in ("LongCorridor", "Darts"):
    gymnasium.register(f"{_name}-v0", f"runners.environments.tasks.sparse:{_name}")
gymnasium.register("BitFlip-v0", "runners.environments.tasks.bit_flip:BitFlip")
