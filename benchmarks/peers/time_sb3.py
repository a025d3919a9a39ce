"""Times Stable-Baselines3 on a workload."""

import functools
from typing import Any

import stable_baselines3
from torch import nn

from benchmarks.peers import sb3_api, timing

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def count_updates(model: Any) -> int:
    # Adam's own count, since the model's counts epochs under PPO.
    optimizer = getattr(model, "critic", model.policy).optimizer
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


if __name__ == "__main__":
    timing.main(functools.partial(sb3_api.start, stable_baselines3, ACTIVATIONS, count_updates))
