"""A trained agent for use outside a run, and its self-describing file."""

import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent, Mode
from agents.components import parts
from agents.components.unknown_categories import UnknownCategories
from agents.errors import InputError, suggest
from agents.policy import description, tensor_file
from agents.policy.inputs import as_batch, read_usual, usual_shape
from agents.policy.model import Model
from replay_memory.records import Tree
from replay_memory.views import push_frame, where_rows, zero_where

POLICY_FILE = "policy.safetensors"


class Policy:
    """Acts on raw observations, one at a time or in a batch, in the environment's units.

    Only `act` advances what the policy keeps of an episode: a hidden state, or the stack of frames
    when it is given single frames. Call `reset` when an episode starts.

    Attributes:
        agent: The learning rule, with its hyperparameters and spaces.
        origin: Plain data on the run that trained it: its step and its environment's bindings.
    """

    def __init__(self, agent: Agent, params: Tree, origin: dict[str, Any] | None = None) -> None:
        self.agent = agent
        self.origin = origin or {}
        self.params = params
        self._greedy, self._sample = (
            jax.jit(functools.partial(_act, agent, mode)) for mode in (Mode.GREEDY, Mode.SAMPLE)
        )
        self._to_samples, self._reads_rewards = (
            spaces.to_samples(agent.action_space),
            agent.reads_rewards,
        )
        self._usual_shape = usual_shape(agent)
        self._compiled_readouts = jax.jit(agent.readouts)
        self._unknown_categories = UnknownCategories(agent.observation_space)
        self.reset(seed=0)

    @property
    def params(self) -> Tree:
        """A nested dict of arrays. Assign one of the same shape to replace it."""
        return self._params

    @params.setter
    def params(self, params: Tree) -> None:
        self._params = fit_params(self.agent, tensor_file.flatten(params), "The new parameters")

    def parts(self) -> dict[str, Any]:
        """Returns the paths of the parameters' parts, with an array's shape or a dict of those."""
        shapes = parts.shapes(self.params)

        def within(part: str) -> dict[str, Any]:
            inner = (path for path in shapes if parts.is_within(path, part))
            return {path.removeprefix(f"{part}/"): shapes[path] for path in inner}

        return {p: shapes[p] if p in shapes else within(p) for p in parts.every_part(shapes)}

    def reset(self, seed: int | None = None, rows: Any = None) -> None:
        """Forgets the episode so far, or those of a batch where the mask `rows` is true.

        A seed also restarts the random draws.
        """
        if seed is not None and np.ndim(seed):
            raise InputError("The seed must be one number. Pass a mask as policy.reset(rows=mask).")
        if rows is None:
            self._episode: tuple[int, Tree, Tree] | None = None
            self._awaits_reward = False
            self._fresh_rows: Any = None
        elif self._episode:
            size, mask = self._episode[0], np.asarray(rows)
            if mask.dtype != bool or mask.shape != (size,):
                raise InputError(
                    f"rows must be True or False for each of the last batch's {size} rows, such as "
                    f"terminated | truncated. It has the shape {mask.shape} and type {mask.dtype}."
                )
            self._fresh_rows = mask if self._fresh_rows is None else mask | self._fresh_rows
        if seed is not None:
            self._key, self._calls = jax.random.key(seed), 0

    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """Returns the best action, or a draw from the policy.

        Pass `action_mask` if the environment gives its mask in `info` or by `action_masks()`.
        """
        stack, carry, is_batch = self._prepare(observation, action_mask, only_to_act=True)
        act = self._greedy if deterministic else self._sample
        action, carry = act(self._params, carry, stack, self._key, self._calls)
        self._calls = (self._calls + 1) % 2**31
        self._episode = (spaces.batch_size(stack) if is_batch else 1, stack, carry)
        self._awaits_reward, self._fresh_rows = self._reads_rewards, None
        return _unbatch(self._to_samples(action), is_batch)

    def observe(self, reward: Any) -> None:
        """Takes the reward of the last action. Only a policy with `previous_reward` needs it."""
        if self._episode is None or not self.agent.reads_rewards:
            return
        size, stack, carry = self._episode
        if np.size(reward) not in (1, size):
            raise InputError(
                f"There are {np.size(reward)} rewards for {size} actions. Pass one each."
            )
        rewards = jnp.broadcast_to(jnp.asarray(reward, jnp.float32).ravel(), size)
        self._episode, self._awaits_reward = (
            (size, stack, self.agent.observe(carry, rewards)),
            False,
        )

    def q_values(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns the expected return of each action."""
        return self._read("q_values", observation, action_mask)

    def value(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns the expected return from the observation."""
        return self._read("value", observation, action_mask)

    def probabilities(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns the chance of each discrete action when acting is not deterministic."""
        return self._read("probabilities", observation, action_mask)

    def network(self, name: str) -> Model:
        """Returns a copy of the 'actor', the 'critic' or the 'q_network', to use or save alone."""
        networks = self.agent.networks(self.params)
        if name not in networks:
            cure = suggest(name, networks) if networks else "None works alone, so use policy.act."
            raise InputError(f"This policy has no network {name!r}. {cure}")
        return Model(*networks[name])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a policy file. Given a folder, it writes that folder's policy.safetensors."""
        params = fit_params(self.agent, tensor_file.flatten(self.params), "The parameters")
        path = policy_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_policy(path, self.agent, params, self.origin)

    def of_player(self, name: str | None) -> "Policy":
        """Returns the policy that a command's --player chooses."""
        if name is not None:
            raise InputError(
                "This policy is not a team's, so it has no players. Leave out --player."
            )
        return self

    def _read(self, name: str, observation: Any, action_mask: Any) -> Any:
        stack, carry, is_batch = self._prepare(observation, action_mask, name == "probabilities")
        carry = self.agent.init_carry(spaces.batch_size(stack)) if carry is None else carry
        readouts = self._compiled_readouts(self.params, carry, stack)
        if name not in readouts:
            raise InputError(
                f"This {type(self.agent).__name__} policy has no {name}. "
                f"It has: {', '.join(['act', *readouts])}."
            )
        return _unbatch(jax.tree.map(np.array, readouts[name]), is_batch)

    def _prepare(
        self, observation: Any, action_mask: Any, only_to_act: bool
    ) -> tuple[Tree, Tree, bool]:
        """Returns a batch of stacks, its carry or None at first, and whether a batch came in."""
        agent = self.agent
        if self._awaits_reward:
            raise InputError(
                "This policy reads the previous reward. Call policy.observe(reward) after each "
                "step, and policy.reset() when an episode starts."
            )
        size, stack, carry = self._episode or (0, None, None)
        if (rows := self._fresh_rows) is not None:
            stack = zero_where(rows, stack)
            if carry is not None:
                carry = where_rows(rows, agent.init_carry(size), carry)
        if (
            action_mask is None
            and (batch := read_usual(self._usual_shape, observation)) is not None
        ):
            return batch, carry if size == 1 else None, False
        batch, is_batch, is_stack = as_batch(agent, observation, action_mask, only_to_act)
        has_frames = is_stack and agent.stack_size > 1
        newest = jax.tree.map(lambda leaf: leaf[..., -1], batch) if has_frames else batch
        self._unknown_categories.check([newest])
        if size != spaces.batch_size(batch):
            size, carry = spaces.batch_size(batch), None
            stack = (
                None if is_stack else spaces.zeros(agent.observation_space, size, agent.stack_size)
            )
        return (
            batch if is_stack else push_frame(stack, batch, jnp.zeros(size, bool)),
            carry,
            is_batch,
        )


@functools.singledispatch
def create_policy(agent: Agent, params: Tree, origin: dict[str, Any]) -> Policy:
    """Returns the kind of policy that is registered for the agent's class."""
    return Policy(agent, params, origin)


def _act(
    agent: Agent, mode: Mode, params: Tree, carry: Tree, stack: Tree, key: jax.Array, call: int
) -> tuple[Tree, Tree]:
    """Each array costs time to pass. So it returns no key, and no carry that holds nothing."""
    act_key = jax.random.fold_in(key, call)
    is_first = jnp.zeros(spaces.batch_size(stack), bool)
    carry = agent.init_carry(len(is_first)) if carry is None else carry
    action, carry, _ = agent.act(params, carry, stack, is_first, act_key, jnp.zeros(()), mode)
    holds_any = agent.reads_rewards or any(leaf.size for leaf in jax.tree.leaves(carry))
    action = spaces.to_environment(agent.action_space, action)
    return action, carry if holds_any else None


def _unbatch(tree: Tree, is_batch: bool) -> Tree:
    if is_batch:
        return tree
    return tree[0] if isinstance(tree, np.ndarray) else jax.tree.map(lambda leaf: leaf[0], tree)


@functools.lru_cache(maxsize=8)
def params_template(agent: Agent) -> Tree:
    return jax.eval_shape(lambda: agent.init_params(jax.random.key(0)))


def fit_params(agent: Agent, arrays: dict[str, Any], source: str) -> Tree:
    """Returns arrays keyed by path as the agent's parameters, or names the layers that misfit."""
    template = params_template(agent)
    if misfits := tensor_file.misfits(template, arrays):
        listed = misfits if len(misfits) <= 8 else [*misfits[:8], f"and {len(misfits) - 8} more"]
        raise InputError(
            "\n  ".join([f"{source} do not fit this {type(agent).__name__}:", *listed])
        )
    params = tensor_file.unflatten(template, arrays)
    return jax.tree.map(lambda like, leaf: jnp.array(leaf, like.dtype), template, params)


def save_policy(path: Path, agent: Agent, params: Tree, origin: dict[str, Any]) -> None:
    header = {"agent": description.describe(agent), "origin": origin}
    header["layout"] = tensor_file.layout(params)
    tensor_file.write(path, "policy", header, tensor_file.flatten(params))


def policy_path(path: str | os.PathLike[str]) -> Path:
    """Returns the file that a policy file's or a run folder's path stands for."""
    path = Path(path).expanduser()
    return path / POLICY_FILE if path.is_dir() else path
