"""Reads the weights that a run starts from, if its agent computes the same with them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.agent import Agent, Mode
from agents.components import parts
from agents.errors import InputError, notice
from agents.policy import description, tensor_file, upgrade
from agents.policy.bounds import gains_bounds, rescaled
from agents.policy.loading import params_from
from agents.policy.policy import params_template, policy_path
from agents.policy.tensor_file import Arrays
from agents.settings import is_fixed
from replay_memory.records import Tree
from runners.environments.spec import fits_bounds
from runners.experiment import initial_parts, plain_weights
from runners.run_spec.changes import Change

# These change what a network computes, and not the shapes of its weights.
_UNSEEN_IN_SHAPES = ("activation", "norm_after_activation", "input_low", "input_high")


def read(
    path: str | os.PathLike[str], names: Mapping[str, str] | Sequence[str] | None, agent: Agent
) -> Arrays:
    """Returns the arrays of the parts with these `names`, or all, by the agent's own keys."""
    file = policy_path(path)
    is_plain = plain_weights.is_plain(file)
    if names is None and not is_plain:
        return tensor_file.flatten(_whole_policy(file, agent))
    wanted = tensor_file.flatten(params_template(agent))
    names = names or sorted({own.partition("/")[0] for own in parts.shapes(wanted)})
    pairs = names if isinstance(names, Mapping) else {name: name for name in names}
    saved = plain_weights.read(file) if is_plain else _of_another_agent(file, agent)
    picked = initial_parts.pick(pairs, wanted, saved, str(file), is_plain)
    if broken := [key for key, array in picked.items() if not np.isfinite(array).all()]:
        raise InputError(f"{file} has NaN or infinity for {broken[0]}. Start from another file.")
    return picked


def checksum(path: str | os.PathLike[str]) -> str:
    if plain_weights.is_plain(file := policy_path(path)):
        return plain_weights.checksum(file)
    return tensor_file.read(file, "policy", verify=False).checksum


def _of_another_agent(file: Path, agent: Agent) -> Arrays:
    """Nothing says which network a part is of, so a setting is compared across all of them."""
    contents = tensor_file.read(file, "policy")
    described = contents.header["agent"], description.describe(agent)
    for name in _UNSEEN_IN_SHAPES:
        theirs, ours = (
            {repr(own["fields"][name]) for own in objects if name in own["fields"]}
            for objects in map(description.objects_in, described)
        )
        if theirs and ours and theirs.isdisjoint(ours):
            raise InputError(
                f"The networks of {file} have {name} = {min(theirs)}, but this run's have "
                f"{min(ours)}. For its parts to compute the same here, bind the file's value."
            )
    return upgrade.parameters(contents, tensor_file.flatten(params_template(agent)))


def _whole_policy(file: Path, agent: Agent) -> Tree:
    contents = tensor_file.read(file, "policy")
    is_of_one_player = "seats" not in contents.header["agent"]["fields"]
    if is_of_one_player and agent.player_names and len(agent.learners) == 1:
        return {name: _whole_policy(file, learner) for name, learner in agent.learners.items()}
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
