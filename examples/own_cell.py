"""Trains PPO on the T-maze with a recurrent cell of one's own: python examples/own_cell.py"""

import flax.linen as nn
import gin
import jax.numpy as jnp

import agents
from runners.train import train


@gin.configurable
class Traces(agents.Cell):
    """Keeps averages of its input, over times from one step to `longest`."""

    longest: float = 100.0

    @nn.compact
    def __call__(self, state, inputs):
        rates = 1 / jnp.geomspace(1.0, self.longest, self.size)
        state = (1 - rates) * state + jnp.sqrt(rates) * agents.Dense(self.size)(inputs)
        return state, nn.tanh(agents.Dense(self.size)(jnp.hstack([state, inputs])))


def main(steps=120_000, **settings):
    preset = ["configs/base/t_maze.gin"]
    run = train("ppo", "TMaze-v0", steps=steps, gin_files=preset, recurrent=Traces(), **settings)
    print(f"The return is {run.metrics[-1]['eval_return']:.2f}. With no memory, it is 0.5.")
    return run


if __name__ == "__main__":
    main()
