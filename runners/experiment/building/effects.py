"""Finds the settings that have no effect, by what agents read and by what they compute."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent, Mode
from agents.errors import notice
from agents.imitation.wrapper import Wrapper
from agents.multi_agent.team.players import Seat
from agents.off_policy import OffPolicyAgent
from agents.policy import description
from agents.replay import ReplayBuffer
from agents.settings import Settings, gin_internals, inheritance, settings
from agents.settings.traced import walk, with_numbers
from replay_memory.records import GoalFunctions, Tree
from runners.core import clock
from runners.core.loop import Loop, LoopState, Pending
from runners.run_spec import code
from runners.run_spec.spec import Described

# The steps at which two agents must have taken equally many learner steps.
_STEPS = np.unique(np.geomspace(1, 2**40, 4_096).astype(np.int64))
_CAPACITY_OF_ANY_DATASET = 1_000_000
# How a program calls Python, which may then read any setting.
_CALLBACK = re.compile(r"custom_call @\w*python_\w*callback")


def unused_settings(loop: Loop, names_them: bool) -> Described:
    """Returns, by path, the default of each setting that nothing reads, and names the user's own.

    Call it once the run has been built and traced under `recording_reads`.
    """
    agent = loop.agent
    if not settings.was_read(agent, "act") or not any(_unread(agent)):
        return {}
    with settings.recording_reads():
        loop.learner_steps_by(_STEPS[:1])
        loop.kept(_acting, _trace_acting)
    unread = list(_unread(agent))
    names = [f"{type(own).__name__}.{f.name}" for _, own, f in unread if _is_typed(own, f.name)]
    if names and names_them:
        notice(f"with this run's other settings, nothing uses {', '.join(dict.fromkeys(names))}.")
    return {prefix + field.name: description.describe(field.default) for prefix, _, field in unread}


def behaviour(agent: Agent, num_envs: int, is_offline: bool) -> str:
    """Is equal for agents that start, act and learn alike, given the same files."""
    modes = [mode for mode in Mode if not (is_offline and mode is Mode.TRAIN)]
    if is_offline:
        agent = with_numbers(agent, {"replay/replay_capacity": _CAPACITY_OF_ANY_DATASET})
    own = agent.unwrapped
    hindsight = own.replay.hindsight if isinstance(own, OffPolicyAgent) else None
    goals = hindsight.functions(GoalFunctions(_any_reward)) if hindsight else None
    loop = Loop(agent, num_envs, Mode.TRAIN, goals=goals)
    programs = (
        _program(agent.init, jax.eval_shape(jax.random.key, 0)),
        _program(functools.partial(_acting, agent, modes), *_of_acting(loop)),
        _program(loop.learner_step, *loop.learner_step_shapes()),
        _program(functools.partial(_storing, loop), loop.shapes[1]),
    )
    pace = loop.iteration_unit, loop.learner_steps_by(_STEPS).tolist()
    unseen = description.describe(agent) if any(map(_CALLBACK.search, programs)) else None
    return hashlib.sha256(str((programs, pace, unseen)).encode()).hexdigest()


def _program(function: Callable[..., Tree], *shapes: Tree) -> str:
    """JAX drops what no result needs. Arguments are results here, so that each keeps its place."""
    return jax.jit(lambda *own: (function(*own), own)).lower(*shapes).as_text()


def _storing(loop: Loop, state: LoopState) -> Tree:
    timestep = loop.first_timestep(spaces.zeros(loop.agent.observation_space, loop.num_envs))
    return loop.store(state, timestep, clock.at_start()).running_statistics


def _any_reward(achieved: Tree, desired: Tree) -> jax.Array:
    leaves = jax.tree.leaves((achieved, desired))
    return jnp.asarray(sum(leaf.reshape(len(leaf), -1).sum(1) for leaf in leaves), jnp.float32)


def _trace_acting(loop: Loop) -> None:
    jax.eval_shape(functools.partial(_acting, loop.agent, Mode), *_of_acting(loop))


def _of_acting(loop: Loop) -> tuple[Tree, ...]:
    agent_state, state = loop.shapes
    return agent_state.params, state.pending, jax.eval_shape(jax.random.key, 0)


def _acting(
    agent: Agent, modes: Iterable[Mode], params: Tree, pending: Pending, key: jax.Array
) -> Tree:
    size = spaces.batch_size(pending.stack)
    carry = agent.observe(pending.carry, jnp.zeros((size, *agent.reward_shape)))
    inputs = params, carry, pending.stack, jnp.ones(size, bool), key, jnp.zeros(())
    return agent.init_carry(size), [agent.act(*inputs, mode) for mode in modes]


def _unread(agent: Agent) -> Iterator[tuple[str, Settings, dataclasses.Field[Any]]]:
    """Yields each such field that differs from its default, after its owner's path and owner."""
    skipped: tuple[str, ...] = ()
    # The user's code may read a field where tracing does not show it, as in a callback.
    named = code.names_in(own for _, part in walk(agent) for _, own in code.members_of(type(part)))
    for prefix, own in walk(agent):
        if isinstance(own, Seat) and vars(own)["frozen_policy"]:
            skipped += (prefix,)
        # These also name files, which no program shows.
        if prefix.startswith((*skipped, "demonstrations/")) or isinstance(own, Wrapper | Seat):
            continue
        for field in _plain_fields(own):
            is_read = settings.was_read(own, field.name) or field.name in named
            if not is_read and vars(own)[field.name] != field.default:
                skipped += (f"{prefix}{field.name}/",)
                yield prefix, own, field


def _is_typed(own: Settings, name: str) -> bool:
    """Presets share their bindings among agents, and nobody typed a Dopamine file's defaults."""
    origins = [
        inheritance.origin_of(target, name)
        for target, values in gin_internals.BINDINGS.items()
        if name in values and gin_internals.CONFIGURABLES[target[1]].wrapped in type(own).__mro__
    ]
    # Other parts may have been given their values by an agent's own default.
    is_given = isinstance(own, Agent | ReplayBuffer) and name in settings.given_fields(own)
    return is_given or any(o.is_on_command_line or not (o.is_quiet or o.is_preset) for o in origins)


def _plain_fields(own: Settings) -> list[dataclasses.Field[Any]]:
    """A function, such as hindsight's, is called through what the runner makes of it."""
    fields = dataclasses.fields(own)  # type: ignore[arg-type]
    return [
        field
        for field in fields
        if field.init and isinstance(field.default, int | float | str | tuple | None)
        if isinstance(value := vars(own)[field.name], Settings) or not callable(value)
    ]
