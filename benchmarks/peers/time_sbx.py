"""Times SBX on a workload."""

import functools
from typing import Any

import jax
import sbx

from benchmarks.peers import sb3_api, timing

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jax.nn.tanh}


def count_updates(model: Any) -> int:
    critic = model.policy.vf_state if isinstance(model, sbx.PPO) else model.policy.qf_state
    return int(jax.block_until_ready(critic).step)


if __name__ == "__main__":
    timing.main(functools.partial(sb3_api.start, sbx, ACTIVATIONS, count_updates))
