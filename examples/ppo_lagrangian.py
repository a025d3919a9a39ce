"""PPO-Lagrangian (Ray et al. 2019) beside plain PPO: python examples/ppo_lagrangian.py"""

import gymnasium
import jax.numpy as jnp

from agents import PPOAgent, register_agent
from runners.train import train


@register_agent("ppo_lagrangian")
class LagrangianPPO(PPOAgent):
    value_heads: tuple[str, ...] = ("cost",)
    cost_limit: float = 0.2  # For each step, on average.
    margin: float = 0.1  # The cost swings around its aim, so that lies this far below the limit.
    multiplier_rate: float = 0.02
    largest_multiplier: float = 0.05  # With more, ending an episode would beat earning in it.

    def init_state(self, params):
        return super().init_state(params)._replace(counters={"multiplier": jnp.zeros(())})

    def prepare(self, state, rollout):
        excess = rollout.info["cost"].mean() - (self.cost_limit - self.margin)
        multiplier = state.counters["multiplier"] + self.multiplier_rate * excess
        multiplier = jnp.clip(multiplier, 0.0, self.largest_multiplier)
        return super().prepare(state._replace(counters={"multiplier": multiplier}), rollout)

    def advantage(self, state, rollout, advantages):
        return advantages["reward"] - state.counters["multiplier"] * advantages["cost"]


class Ledge(gymnasium.Wrapper):
    """The cart earns more the further right it is, but each step beyond 1 has a cost."""

    def step(self, action):
        seen, reward, *ended, info = self.env.step(action)
        return seen, reward + seen[0], *ended, {**info, "cost": float(seen[0] > 1)}


def main(agent, steps=400_000, **settings):
    options = {"steps": steps, "info_keys": ["cost"], **settings}
    lines = train(agent, lambda: Ledge(gymnasium.make("CartPole-v1")), **options).metrics[-8:]
    cost = sum(line["train_cost_sum"] / line["train_length"] for line in lines) / len(lines)
    print(f"{agent} ends at a return of {lines[-1]['train_return']:.0f}, at {cost:.2f} a step.")
    return lines[-1]["train_return"], cost


if __name__ == "__main__":
    main("ppo")
    main("ppo_lagrangian")
