"""A policy's greedy step, as a function from named arrays to named arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from agents import Mode, Policy, spaces
from agents.errors import InputError
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree

OBSERVATION, STATE, ACTION = "observation", "state", "action"
_KEY = "key"


def named(root: str, tree: Tree) -> dict[str, Any]:
    """Returns a tree's leaves by path, such as 'observation/image'."""
    leaves = tensor_file.flatten({root: tree})
    if len(leaves) < len(jax.tree.leaves(tree)):
        raise InputError(f"Two parts of its {root} would get one name. Take the '/' out of keys.")
    return leaves


def following(state_name: str) -> str:
    return f"next_{state_name}"


class GreedyStep:
    """Of the agent's carry, it takes and returns only what some later action depends on.

    Attributes:
        initial_state: That part when an episode starts, for a batch of one.
        example: All the inputs, for a batch of one.
        output_names: The actions, and then the next state.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        agent = policy.agent
        blank = named(OBSERVATION, spaces.zeros(agent.actor_observation_space, 1, agent.stack_size))
        carry = named(STATE, agent.init_carry(1))
        actions = list(named(ACTION, spaces.zeros(agent.action_space, 1)))
        used = self._inputs_behind(actions, {**blank, **carry, _KEY: jax.random.key(0)})
        state = {name: leaf for name, leaf in carry.items() if name in used and np.size(leaf)}
        self._check(used, state)
        self.initial_state: Arrays = {name: np.asarray(leaf) for name, leaf in state.items()}
        self.example = {**blank, **state}
        self.output_names = [*actions, *map(following, state)]

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        """Takes arrays in the order of `example`, and returns them in that of `output_names`."""
        outputs = self._act(dict(zip(self.example, inputs, strict=True)))
        return [outputs[name] for name in self.output_names]

    def _act(self, inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        agent = self.policy.agent
        size = next(len(leaf) for name, leaf in inputs.items() if name.startswith(OBSERVATION))
        # What only the critic reads stays blank.
        blank = {OBSERVATION: spaces.zeros(agent.observation_space, size, agent.stack_size)}
        observation = tensor_file.unflatten(blank, {**tensor_file.flatten(blank), **inputs})[
            OBSERVATION
        ]
        fresh = agent.init_carry(size)
        carry = tensor_file.unflatten({STATE: fresh}, {**named(STATE, fresh), **inputs})[STATE]
        is_first, key = jnp.zeros(size, bool), inputs.get(_KEY, jax.random.key(0))
        action, carry, _ = agent.act(
            self.policy.params, carry, observation, is_first, key, jnp.zeros(()), Mode.GREEDY
        )
        action = spaces.to_environment(agent.action_space, action)
        return {**named(ACTION, action), **named(following(STATE), carry)}

    def _inputs_behind(self, actions: list[str], inputs: Mapping[str, Any]) -> set[str]:
        """Follows the actions back through any number of steps."""
        traced, outputs = jax.make_jaxpr(self._act, return_shape=True)(inputs)
        used: set[str] = set()
        while True:
            wanted = {*actions, *map(following, used)}
            _, is_used = dce_jaxpr(traced.jaxpr, [name in wanted for name in sorted(outputs)])
            found = {name for name, flag in zip(sorted(inputs), is_used, strict=True) if flag}
            if found == used:
                return used
            used = found

    def _check(self, used: set[str], state: Mapping[str, Any]) -> None:
        for name, leaf in tensor_file.flatten(self.policy.params).items():
            if np.isnan(np.asarray(leaf)).any():
                raise InputError(f"Its {name} holds a NaN. Export one from before it diverged.")
        if _KEY in used:
            raise InputError("Its greedy action is random. In Mode.GREEDY, leave the key unused.")
        pair = named(STATE, jax.eval_shape(lambda: self.policy.agent.init_carry(2)))
        for name, leaf in state.items():
            if pair[name].shape != (2, *np.shape(leaf)[1:]):
                raise InputError(
                    f"Its {name} has no batch axis. In init_carry, lead each array with num_envs."
                )
