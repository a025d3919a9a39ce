"""Disturbs a trained agent's actions, for recording data that shows more than one action."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import Agent, AgentState, Memory
from agents.components.actions import Action
from agents.errors import InputError
from agents.settings import Fraction, NonNegative
from replay_memory.records import Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exploring(Agent):
    """Adds Gaussian `noise` to continuous actions, and acts at random with the chance `epsilon`."""

    agent: Agent
    noise: NonNegative = 0.0
    epsilon: Fraction = 0.0

    @classmethod
    def around(cls, agent: Agent, noise: float, epsilon: float) -> Agent:
        if noise and not agent.layout.num_continuous:
            raise InputError(
                f"--noise is for Box actions, not {agent.action_space}. Use --epsilon."
            )
        if not (noise or epsilon):
            return agent
        shared = {
            name: getattr(agent, name)
            for name in ("observation_space", "action_space", "stack_size")
        }
        return cls(agent=agent, noise=noise, epsilon=epsilon, **shared)

    @property
    def reads_rewards(self) -> bool:
        return self.agent.reads_rewards

    @property
    def memory(self) -> Memory:
        return self.agent.memory

    def init_params(self, key: jax.Array) -> Tree:
        return self.agent.init_params(key)

    def init_state(self, params: Tree) -> AgentState:
        return self.agent.init_state(params)

    def init_carry(self, num_envs: int) -> Tree:
        return self.agent.init_carry(num_envs)

    def observe(self, carry: Tree, reward: jax.Array) -> Tree:
        return self.agent.observe(carry, reward)

    def update(self, *arguments: Any) -> Any:
        return self.agent.update(*arguments)

    def act(
        self, params: Tree, carry: Tree, observation: Tree, is_first: Any, key: Any, *rest: Any
    ) -> tuple[Tree, Tree, Tree]:
        key, noise_key, uniform_key, choice_key = jax.random.split(key, 4)
        action, carry, extras = self.agent.act(params, carry, observation, is_first, key, *rest)
        layout, size = self.layout, spaces.batch_size(observation)
        own = layout.split(action)
        noisy = own.continuous + self.noise * jax.random.normal(noise_key, own.continuous.shape)
        logits, legal = jnp.zeros((size, layout.num_logits)), self.legal_actions(observation)
        uniform = layout.distribution(noisy, noisy, logits, legal).sample_uniform(uniform_key)
        is_random = jax.random.uniform(choice_key, (size, 1)) < self.epsilon
        chosen = Action(
            jnp.where(is_random, uniform.continuous, noisy),
            jnp.where(is_random, uniform.discrete, own.discrete),
        )
        action = layout.join(chosen)
        return action, self.agent.with_action(carry, action), extras
