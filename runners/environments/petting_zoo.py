"""PettingZoo's parallel and turn-based environments, each as one Gymnasium environment."""

import abc
import contextlib
import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gin
import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from agents import spaces
from agents.components.actions import ActionLayout
from agents.components.unknown_categories import blank
from agents.errors import InputError
from agents.multi_agent import game
from agents.settings import checked
from replay_memory.records import Tree
from runners.core.time_step import PLAYER_REWARDS
from runners.environments import conversions
from runners.environments.host import masks
from runners.environments.suites.arguments import check_name
from runners.gin_config import parsing
from runners.support import extras


class View(NamedTuple):
    """What a player sees after a step."""

    observation: Any
    info: dict[str, Any]
    terminated: bool = False
    truncated: bool = False


class PettingZooGame(gymnasium.Env[Any, Any], abc.ABC):
    """The reward is the mean over the players. One that is absent sees zeros, or first choices.

    With `against_random`, the agent plays one seat, drawn for each episode, and the reward is that
    seat's. The others take uniformly random legal actions.
    """

    takes_turns: bool

    def __init__(self, env: Any, against_random: bool) -> None:
        self.game, self.against_random = env, against_random
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        self._ids = dict(sorted({game.player_name(i): i for i in env.possible_agents}.items()))
        if not 2 <= len(self._ids) == len(env.possible_agents):
            raise InputError(
                "A game needs two or more possible_agents, whose names differ in their letters or "
                f"digits, but this one has {env.possible_agents}."
            )
        self._own_spaces = {id_: env.observation_space(id_) for id_ in self._ids.values()}
        self._action_spaces = {i: copy.deepcopy(env.action_space(i)) for i in self._ids.values()}
        for id_ in self._ids.values():
            spaces.check_supported(self._own_spaces[id_], "observation")
            spaces.check_supported(self._action_spaces[id_], "action")
        has_masks = any(spaces.MASK in view.info for view in self._start(0).values())
        self._spaces = dict(self._own_spaces)
        for id_, space in self._own_spaces.items():
            size = ActionLayout(self._action_spaces[id_]).num_logits
            if has_masks and size and not spaces.has_mask(space):
                self._spaces[id_] = masks.space_with_mask(space, np.ones(size))
        self._readers = {i: conversions.observation_reader(s) for i, s in self._spaces.items()}
        self.observation_space = game.observation_space(self._by_name(self._spaces))
        self.action_space = Dict(self._by_name(self._action_spaces))

    @abc.abstractmethod
    def _start(self, seed: int | None) -> dict[Any, View]: ...

    @abc.abstractmethod
    def _play(self, actions: dict[Any, Any]) -> tuple[dict[Any, View], dict[Any, Any]]:
        """Returns the views of those who are or were just present, and the rewards."""

    @abc.abstractmethod
    def _movers(self) -> list[Any]:
        """Returns who acts next. The episode is over if nobody does."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        super().reset(seed=seed)
        self._ours = list(self._ids.values())
        if self.against_random:
            self._ours = [self._ours[self.np_random.integers(len(self._ours))]]
            for space in self._action_spaces.values():
                space.seed(int(self.np_random.integers(2**31)))
        self._views = self._start(seed)
        self._returns = dict.fromkeys(self._ids.values(), 0.0)
        self._unreported = dict(self._returns)
        self._last_infos: dict[Any, dict[str, Any]] = {}
        self._advance({})
        return self._observe(), {}

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        self._views = {i: v for i, v in self._views.items() if not (v.terminated or v.truncated)}
        self._advance({id_: action[name] for name, id_ in self._ids.items() if id_ in self._ours})
        rewards, self._unreported = self._unreported, dict.fromkeys(self._unreported, 0.0)
        is_over = not self._movers()
        truncated = is_over and any(view.truncated for view in self._views.values())
        info: dict[str, Any] = {PLAYER_REWARDS: [rewards[id_] for id_ in self._ids.values()]}
        for name, id_ in self._ids.items():
            if id_ in self._ours:
                numbers = conversions.info_numbers(self._last_infos.get(id_, {})) if is_over else {}
                numbers["return"] = self._returns[id_]
                info.update({game.keyed(key, name): value for key, value in numbers.items()})
        reward = sum(rewards[id_] for id_ in self._ours) / len(self._ours)
        return self._observe(), reward, is_over and not truncated, truncated, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _advance(self, given: dict[Any, Any]) -> None:
        """Plays the given actions, and then any turns in which only random players move."""
        while (movers := self._movers()) and (given or not any(i in self._ours for i in movers)):
            views, rewards = self._play(
                {i: given[i] if i in given else self._draw(i) for i in movers}
            )
            given = {}
            self._views.update(views)
            self._last_infos.update({id_: view.info for id_, view in views.items()})
            for id_, value in rewards.items():
                reward = conversions.read_number("reward", value)
                self._unreported[id_] += reward
                self._returns[id_] += reward

    def _draw(self, id_: Any) -> Any:
        space = self._action_spaces[id_]
        if not spaces.has_mask(self._spaces[id_]):
            return space.sample()
        mask = np.ravel(self._read(id_)[spaces.MASK]).astype(np.int8)
        if isinstance(space, MultiDiscrete) and space.nvec.ndim == 1:
            return space.sample(tuple(np.split(mask, space.nvec.cumsum()[:-1])))
        if isinstance(space, Discrete):
            return space.sample(mask)
        raise InputError(
            f"A random player cannot follow a mask in {space}. Freeze a policy instead."
        )

    def _read(self, id_: Any) -> Tree:
        space, view = self._spaces[id_], self._views.get(id_)
        if view is None:
            return spaces.map_leaves(blank, space)
        observation = view.observation
        if space is not self._own_spaces[id_]:
            mask = view.info.get(spaces.MASK, np.ones(space[spaces.MASK].shape))
            observation = masks.with_mask(self._own_spaces[id_], observation, mask)
        return self._readers[id_](observation)

    def _observe(self) -> Tree:
        ids, movers = list(self._ids.values()), self._movers()
        views = [self._views.get(id_, View(None, {})) for id_ in ids]
        return {
            game.PLAYERS: {name: self._read(id_) for name, id_ in self._ids.items()},
            game.ACTS: [id_ in movers and id_ in self._ours for id_ in ids],
            game.TERMINATED: [view.terminated for view in views],
            game.TRUNCATED: [view.truncated for view in views],
        }

    def _by_name(self, by_id: dict[Any, Any]) -> dict[str, Any]:
        return {name: by_id[id_] for name, id_ in self._ids.items()}


class ParallelGame(PettingZooGame):
    takes_turns = False

    def _start(self, seed: int | None) -> dict[Any, View]:
        observations, infos = self.game.reset(seed=seed)
        return {id_: View(observations[id_], infos.get(id_, {})) for id_ in self.game.agents}

    def _play(self, actions: dict[Any, Any]) -> tuple[dict[Any, View], dict[Any, Any]]:
        observations, rewards, terminations, truncations, infos = self.game.step(actions)
        views = {}
        for id_ in dict.fromkeys([*actions, *self.game.agents]):
            truncated = bool(truncations.get(id_))
            # A player that is simply gone from the list has left for good.
            terminated = bool(terminations.get(id_)) or not (truncated or id_ in self.game.agents)
            seen = observations[id_] if id_ in observations else self._views[id_].observation
            views[id_] = View(seen, infos.get(id_, {}), terminated, truncated)
        return views, {id_: rewards[id_] for id_ in views if id_ in rewards}

    def _movers(self) -> list[Any]:
        return [i for i, view in self._views.items() if not (view.terminated or view.truncated)]


class TurnBasedGame(PettingZooGame):
    takes_turns = True

    def _start(self, seed: int | None) -> dict[Any, View]:
        self.game.reset(seed=seed)
        return {id_: self._view(id_) for id_ in self.game.agents}

    def _play(self, actions: dict[Any, Any]) -> tuple[dict[Any, View], dict[Any, Any]]:
        env, was_over = self.game, [id_ for id_ in self.game.agents if self._is_over(id_)]
        env.step(actions[env.agent_selection])
        rewards = dict(env.rewards)
        ended = {i: self._view(i) for i in env.agents if self._is_over(i) and i not in was_over}
        # PettingZoo gives a finished player one empty turn, in which it is removed.
        while env.agents and self._is_over(env.agent_selection):
            env.step(None)
        return {**{i: self._view(i) for i in env.agents if not self._is_over(i)}, **ended}, rewards

    def _movers(self) -> list[Any]:
        return [self.game.agent_selection] if self.game.agents else []

    def _is_over(self, id_: Any) -> bool:
        return bool(self.game.terminations[id_] or self.game.truncations[id_])

    def _view(self, id_: Any) -> View:
        env = self.game
        flags = bool(env.terminations[id_]), bool(env.truncations[id_])
        return View(copy.deepcopy(env.observe(id_)), dict(env.infos.get(id_, {})), *flags)


def adapt(env: Any, against_random: bool = False) -> Any:
    """Wraps a PettingZoo environment, and returns any other as it is."""
    if isinstance(env, type) or not hasattr(env, "possible_agents"):
        return env
    return (TurnBasedGame if hasattr(env, "agent_iter") else ParallelGame)(env, against_random)


@gin.configurable
@checked
def create_pettingzoo_environment(
    environment_name: str | None = None,
    against_random: bool = False,
    wrappers: tuple[Callable[..., Any], ...] = (),
    **kwargs: Any,
) -> Any:
    """Creates a registered PettingZoo environment: the parallel form, if it has one.

    Args:
        environment_name: An id such as 'classic/tictactoe-v3', or 'module:id' to import first.
        against_random: Whether all seats but one move at random. Bind it in the scope `eval/`.
        wrappers: Called on PettingZoo's environment in order.
        **kwargs: The environment's own arguments.
    """
    pettingzoo = extras.require("pettingzoo", "pettingzoo", "create_pettingzoo_environment")
    module, _, name = str(environment_name).rpartition(":")
    if module:
        parsing.import_module(module)
    # The particle worlds register themselves. Without them, their names are just unknown.
    with contextlib.suppress(ModuleNotFoundError):
        __import__("mpe2")
    name = re.sub(r"_v(\d+)$", r"-v\1", name)
    check_name("PettingZoo", name, [*pettingzoo.parallel_registry, *pettingzoo.aec_registry])
    kind = "parallel" if name in pettingzoo.parallel_registry else "aec"
    if kwargs.get("max_cycles") == -1:
        raise InputError("PettingZoo ignores max_cycles = -1. Bind a large number instead.")
    try:
        env = pettingzoo.make(kind, name, **kwargs)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise InputError(str(error)) from None
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not unknown or unknown[1] not in kwargs:
            raise
        raise InputError(
            f"create_pettingzoo_environment.{unknown[1]} is bound, but {name} has no such argument."
        ) from None
    for wrapper in wrappers:
        env = wrapper(env)
    return adapt(env, against_random)
