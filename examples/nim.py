"""A compiled game of one's own, which AlphaZero learns: python -m examples.nim"""

import gin
import jax
import jax.numpy as jnp
from gymnasium.spaces import Dict, Discrete, MultiBinary

from runners.run_experiment import JaxGame
from runners.train import train

PLAYERS = ("ann", "bob")


@gin.configurable
class Nim(JaxGame):
    """Each takes one to three stones in turn. Whoever takes the last one wins."""

    takes_turns, is_zero_sum, has_hidden_information = True, True, False

    def __init__(self, most_stones=15):
        self.most_stones = most_stones
        seen = Dict(observation=Discrete(most_stones + 1), action_mask=MultiBinary(3))
        self.observation_spaces = dict.fromkeys(PLAYERS, seen)
        self.action_spaces = dict.fromkeys(PLAYERS, Discrete(3))

    def reset(self, key):
        stones = jax.random.randint(key, (), 1, self.most_stones + 1)
        return self.observe(stones), {"stones": stones, "mover": 0}

    def step(self, key, state, action):
        stones, mover = state["stones"] - (action + 1), state["mover"]
        is_over = stones == 0
        rewards = {name: is_over * jnp.where(mover == i, 1, -1) for i, name in enumerate(PLAYERS)}
        state = {"stones": stones, "mover": 1 - mover}
        return self.observe(stones), state, rewards, is_over, False, {}

    def current_player(self, state):
        return state["mover"]

    def observe(self, stones):
        seen = {"observation": stones, "action_mask": jnp.arange(3) < stones}
        return dict.fromkeys(PLAYERS, seen)


def main(**settings):
    """Returns how many stones the network takes from each heap, with no search."""
    run = train(
        "alpha_zero",
        Nim,
        steps=40_000,
        gin_files=["configs/self_play/alpha_zero_tic_tac_toe.gin"],
        num_envs=64,
        **settings,
    )
    ann = run.policy["ann"]
    return {n: 1 + int(ann.act(n, action_mask=jnp.arange(3) < n)) for n in range(1, 16)}


if __name__ == "__main__":
    print(main())
