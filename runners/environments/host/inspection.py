"""Reads a Gymnasium environment's spec, by resetting it and looking at its wrappers."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from agents import spaces
from agents.components.actions import ActionLayout
from agents.components.unknown_categories import UnknownCategories
from agents.errors import InputError
from replay_memory.records import Tree
from runners.environments import conversions
from runners.environments.host import conventions, masks, reward_aids, statistics, wrappers
from runners.environments.host.vector_view import Vector
from runners.environments.spec import (
    EnvironmentSpec,
    constructor_arguments,
    identity_of,
)

_LIKE_A_MASK = re.compile(r"(?i).*(action.?mask|(legal|valid|avail\w*).?actions).*")

_CHECKING_WRAPPERS = (OrderEnforcing, PassiveEnvChecker)


def is_environment(env: Any) -> bool:
    names = ("observation_space", "action_space", "reset", "step")
    return not isinstance(env, type) and all(hasattr(env, name) for name in names)


def read_spec(env: Any) -> EnvironmentSpec:
    """Resets `env`, which may define its spaces anew, and shows any mask."""
    first, info = _first_reset(env)
    space = declared = env.observation_space
    action_space, notices = env.action_space, list[str]()
    refusals = [*filter(None, [UnknownCategories(space).explain([first])])]
    if spaces.has_mask(declared):
        pass
    elif info.get(spaces.MASK) is not None:
        space = declared = masks.space_with_mask(declared, info[spaces.MASK])
    elif (mask := masks.of_method(env)) is None:
        notices += _unused_masks(declared, info)
    elif (given := masks.flags(mask).size) == (wanted := ActionLayout(action_space).num_logits):
        space = masks.space_with_mask(declared, mask)
    else:
        refusals.append(
            f"The environment's action_masks() gives {given} flags, but {action_space} has "
            f"{wanted} choices. Give one flag for each choice, or give the method another name."
        )
    if isinstance(env, Vector) and env.is_opaque:
        refusals.append(
            "The AsyncVectorEnv was built before the factory was called, so its members' wrappers "
            "cannot be checked. Build it inside the factory."
        )
    limit = wrappers.known_limit(env)
    return EnvironmentSpec(
        observation_space=space,
        action_space=spaces.without_huge_bounds(action_space),
        stack_size=wrappers.attribute(env, "default_stack_size") or 1,
        time_limit=(env.time_limit if isinstance(env, Vector) else limit) or _ale_limit(env),
        takes_turns=bool(wrappers.attribute(env, "takes_turns")),
        has_opponents=bool(wrappers.attribute(env, "against_random")),
        declared_spaces=(declared, action_space),
        wrapper_hiding_bounds=wrappers.hiding_bounds(env),
        identity=_identity(env, limit),
        notices=tuple(notices),
        refusals=tuple(refusals),
        arguments=tuple(_arguments(env).items()),
    )


def _identity(env: Any, time_limit: int | None) -> tuple[tuple[str, str], ...]:
    *outer, core = wrappers.layers(env)
    added = [type(own).__name__ for own in outer if not isinstance(own, _CHECKING_WRAPPERS)]
    around = {"wrappers": added, "max_episode_steps": time_limit}
    if isinstance(registered := getattr(core, "spec", None), EnvSpec):
        return identity_of(registered.id, {**registered.kwargs, **around})
    # A PettingZoo game has its name there.
    metadata = getattr(core, "metadata", None) or {}
    return identity_of(str(metadata.get("name") or type(core).__name__), around)


def _arguments(env: Any) -> dict[str, Any]:
    *outer, core = wrappers.layers(env)
    is_registered = isinstance(getattr(core, "spec", None), EnvSpec)
    found = {} if is_registered else constructor_arguments(getattr(core, "game", core))
    for own in outer:
        if not isinstance(own, (*_CHECKING_WRAPPERS, TimeLimit)):
            found |= constructor_arguments(own, f"{type(own).__name__}.")
    return found


def with_seed_checked(env: Any, found: EnvironmentSpec) -> EnvironmentSpec:
    """Adds what decides an episode beside its seed: running statistics, or something unknown."""
    each = [_learning(env)]
    if isinstance(env, Vector):
        each = [_learning(env.vector), *env.ask(_learning)]
    scalers = [name for own, _ in each for name in own]
    refusals = [*found.refusals, *(text for _, own in each for text in own)]
    notices = found.notices
    if not (refusals or wrappers.with_snapshot(env) or _repeats(env)):
        holders = env.ask(_normalisers) if isinstance(env, Vector) else [_normalisers(env)]
        refusals += [_hides_statistics(name) for own in holders for name in own]
        notices += (
            "the same seed gave the environment two different first observations, so this run "
            "cannot be repeated or resumed exactly. `python -m runners.check_env` tells whether "
            "the seed is ignored or earlier episodes matter.",
        )
    return found._replace(reward_scalers=tuple(scalers), notices=notices, refusals=tuple(refusals))


def _learning(env: Any) -> tuple[list[str], list[str]]:
    """Names the wrappers that scale rewards, and says why any statistics cannot be used."""
    of_observations, of_rewards = statistics.of_observations(env), reward_aids.scaling(env)
    refusals = [_hides_statistics(name) for name in of_observations] + [
        f"The wrapper {type(own).__name__} scales the rewards by statistics that no checkpoint can "
        "hold. Keep them as numbers or arrays in its attributes, or use Gymnasium's "
        "NormalizeReward, or the agent's normalize_rewards (PPO and A2C)."
        for own in of_rewards
        if not statistics.can_be_saved(own)
    ]
    refusals += [
        f"The environment holds a {name} that is not one of its Gymnasium wrappers, so logged "
        "returns would be scaled ones. Remove it, and put Gymnasium's NormalizeReward around the "
        "whole environment."
        for name in statistics.out_of_reach(env)
    ]
    return [type(own).__name__ for own in of_rewards], refusals


def names_of_layers(env: Any) -> list[str]:
    return [type(own).__name__ for own in wrappers.layers(env)]


def check_beside(first: Any, env: Any) -> None:
    """Refuses the statistics of a further environment. Wrappers like the first's were tried."""
    if any(of(env) != of(first) for of in (names_of_layers, statistics.declared)):
        for refusal in _learning(env)[1]:
            raise InputError(refusal)


def _normalisers(env: Any) -> list[str]:
    """Call it where first observations differ. A wrapper is to blame if they do not beneath it."""
    *outer, core = wrappers.layers(env)
    holders = filter(statistics.has_running_mean, [*outer, core])
    return [type(own).__name__ for own in holders if own is core or _repeats(own.env)]


def _hides_statistics(name: str) -> str:
    return (
        f"{name} changes the observations by running statistics, which no policy file would hold. "
        "So evaluation and a loaded policy would see other inputs than training did. Remove it, "
        "and bind the agent's normalize_observations (PPO, A2C and PQN)."
    )


def _first_reset(env: Any) -> tuple[Tree, Mapping[str, Any]]:
    """Checks how `reset` is called, what it returns, and the spaces. Returns a batch of one."""
    own = next(o for o in wrappers.layers(env) if not isinstance(o, wrappers.ADDED_BY_MAKE))
    try:
        inspect.signature(own.reset).bind(seed=0, **({} if own is env else {"options": None}))
    except TypeError:
        if normalisers := statistics.declared(env):
            raise InputError(_hides_statistics(normalisers[0])) from None
        raise InputError(
            "The environment's reset must take seed and options, as in Gymnasium. Write "
            "`def reset(self, *, seed=None, options=None)`, and call `super().reset(seed=seed)`."
        ) from None
    try:
        observation, info = reset(env, 0)
    finally:
        # A space that cannot be used is also the likeliest cause of a failed reset.
        spaces.check_supported(env.observation_space, "observation")
        spaces.check_supported(env.action_space, "action")
    return jax.tree.map(lambda leaf: leaf[None], _read(env, observation)), info


def _read(env: Any, observation: Any) -> Tree:
    return conversions.observation_reader(env.observation_space)(observation)


def reset(env: Any, seed: int) -> tuple[Any, Mapping[str, Any]]:
    wrappers.renew_physics(getattr(env, "unwrapped", env))
    try:
        return conversions.read_reset(env.reset(seed=seed))
    except Exception as error:
        conventions.explain(error)
        raise


def _repeats(env: Any) -> bool:
    """Another seed comes between, since a running mean of one observation would repeat."""

    def first(seed: int) -> list[bytes]:
        return [leaf.tobytes() for leaf in jax.tree.leaves(_read(env, reset(env, seed)[0]))]

    before, _, after = first(0), first(1), first(0)
    return before == after


def _unused_masks(space: Space[Any], info: Mapping[str, Any]) -> Iterator[str]:
    for key in [*info, *(space.keys() if isinstance(space, Dict) else ())]:
        if key != spaces.MASK and _LIKE_A_MASK.fullmatch(str(key)):
            yield (
                f"the environment gives {key!r}, which does not restrict the actions. If it "
                "should, give one flag for each choice under the key 'action_mask'."
            )


def _ale_limit(env: Any) -> int | None:
    """ALE's own environments count frames, of which a step takes one or more."""
    return getattr(getattr(env, "spec", None), "kwargs", {}).get("max_num_frames_per_episode")
