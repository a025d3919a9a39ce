"""Reads the weights that a run starts from, if its agent computes the same with them."""

import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from agents.agent import Agent, Mode
from agents.errors import InputError, notice
from agents.policy import description, tensor_file, upgrade
from agents.policy.bounds import gains_bounds, rescaled
from agents.policy.loading import params_from
from agents.policy.policy import params_template, policy_path
from agents.settings import is_fixed
from replay_memory.records import Tree
from runners.environments.spec import fits_bounds
from runners.run_spec.changes import Change


def read(path: str | os.PathLike[str], agent: Agent) -> Tree:
    file = policy_path(path)
    contents = tensor_file.read(file, "policy")
    params = params_from(contents, agent, f"The layers of Runner.initial_policy, {file},")
    theirs = upgrade.with_later_fields(upgrade.agent(contents.header["agent"], contents.version))
    ours = description.describe(agent)
    bounds = description.rebuild(theirs["fields"]["action_space"])
    if gains_bounds(bounds, agent, agent.action_space):
        params = rescaled(params, agent.action_space)
    elif not fits_bounds(bounds, agent.action_space):
        raise InputError(
            f"Runner.initial_policy, {file}, acts in {bounds}, but this run would scale its "
            f"actions to {agent.action_space}. Give the environment the policy's bounds, with "
            "Gymnasium's RescaleAction if need be."
        )
    variants = list(_variants(ours, theirs, agent))
    program = _program(ours) if variants else None
    for change, variant in variants:
        if _program(variant) != program:
            raise InputError(
                f"The weights of Runner.initial_policy, {file}, would compute something else after "
                f"a change of {change}. Bind the policy's value."
            )
    scale = theirs["fields"].get("reward_scale")
    if scale not in (None, getattr(agent, "reward_scale", scale)):
        notice(
            f"the critics of {file} have learnt rewards times {scale!r}. To keep their values "
            f"right, bind {type(agent).__name__}.reward_scale to that."
        )
    return params


def _variants(
    ours: Any, theirs: Any, live: Any, fixed: bool = False
) -> Iterator[tuple[Change, Any]]:
    """Yields our description with each of the file's fixed settings in turn, where they differ."""
    for name in sorted(ours["fields"].keys() & theirs["fields"].keys()):
        own, other, part = ours["fields"][name], theirs["fields"][name], getattr(live, name)
        if own == other or name.endswith("_space"):
            continue
        is_of_layers, found = fixed or is_fixed(type(live), name), list[tuple[Change, Any]]()
        own_class, other_class = _class_of(own), _class_of(other)
        if name == "seats":
            for i, seats in enumerate(zip(own, other, part, strict=False)):
                found += [(c, [*own[:i], seat, *own[i + 1 :]]) for c, seat in _variants(*seats)]
        elif own_class and other_class and (own_class == other_class or not is_of_layers):
            found += _variants(own, other, part, is_of_layers)
        elif is_of_layers:
            found.append((Change(f"{ours['class']}.{name}", other, own), other))
        for change, value in found:
            yield change, {**ours, "fields": {**ours["fields"], name: value}}


def _class_of(described: Any) -> str | None:
    return described.get("class") if isinstance(described, dict) else None


def _program(described: Any) -> str | None:
    """Returns what an agent computes from its weights, as text, if there can be such an agent."""

    def compute(params: Tree) -> Tree:
        observation, carry, key = agent.blank_observation(), agent.init_carry(1), jax.random.key(0)
        inputs = params, carry, observation
        acted = agent.act(*inputs, jnp.ones(1, bool), key, jnp.zeros(()), Mode.SAMPLE)
        return acted[:2], agent.readouts(*inputs)

    try:
        agent = description.rebuild(described)
    except InputError:
        return None
    return jax.jit(compute).lower(params_template(agent)).as_text()
