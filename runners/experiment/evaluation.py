"""Measures a policy on whole episodes, with environments and random numbers of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from agents import spaces
from agents.agent import Agent, AgentState, Mode
from agents.errors import notice
from replay_memory.devices import on_device
from replay_memory.records import Step, Tree
from runners.core import trail
from runners.core.loop import Loop
from runners.drivers import sharing
from runners.drivers.batches import Alone, RunBatch
from runners.drivers.choosing import create_driver
from runners.environments.curricula import read_curricula
from runners.environments.factories import EnvironmentBuilder, find_info_shapes
from runners.environments.spec import Episode
from runners.experiment.building import opponents

# Half an hour of Atari, which few tasks with no limit of their own will reach.
DEFAULT_EPISODE_CAP = 27_000

EvaluationMode = Literal["greedy", "sample"]
_MODES = {"greedy": Mode.EVALUATE, "sample": Mode.SAMPLE}


class Evaluation:
    """Plays `episodes` episodes or, without that, all those that start within `steps` steps.

    Each environment has its own share of the episodes, because taking the first to finish would
    favour short ones. `info_keys` stand for the agent's own. A team may get an `Opponent`, and an
    episode's return is then that of the team's seat.
    """

    def __init__(
        self,
        agent: Agent,
        builder: EnvironmentBuilder,
        *,
        episodes: int | None,
        steps: int = 0,
        num_envs: int = 1,
        max_steps: int | None = None,
        watched: bool = False,
        mode: EvaluationMode = "greedy",
        traces: bool = True,
        info_keys: Sequence[str] | None = None,
    ) -> None:
        self.environment = builder.open()
        self.spec = spec = builder.spec_of(self.environment)
        spec.check_fit((agent.observation_space, agent.action_space), "evaluation environment")
        given, agent = agent, opponents.for_evaluation(agent, spec)
        self._has_opponent = agent is not given
        self._episodes, self._steps = episodes, steps
        self._is_capped = max_steps is None and spec.time_limit is None
        count = builder.count_for(self.environment, min(num_envs, episodes or num_envs))
        keys = agent.info_keys if info_keys is None else info_keys
        shapes = find_info_shapes(self.environment, keys, are_needed=False)
        loop = sharing.shared(Loop(agent, count, _MODES[mode], watched=watched, info_shapes=shapes))
        max_steps = DEFAULT_EPISODE_CAP if self._is_capped else max_steps
        curricula = read_curricula(is_evaluation=True)
        self.driver = create_driver(loop, builder, self.environment, max_steps, curricula)
        if traces:
            self.driver.trace()

    def watch(self, params: Tree, seed: Sequence[int]) -> Step:
        """Plays one episode, and returns its steps with the actions in the environment's units."""
        driver, steps = self.driver, list[Step]()
        driver.start(AgentState(params), seed)
        is_over, most = False, trail.LENGTH * driver.loop.num_envs
        while not is_over:
            episodes = driver.run(most, until_ending=True, room=1).episodes
            is_over = any(episode.env == 0 for episode in episodes)
            assert driver.state.trail is not None
            steps.append(driver.state.trail.since(sum(len(own.reward) for own in steps)))
        played: Step = jax.tree.map(lambda *parts: np.concatenate(parts), *steps)
        action = spaces.to_environment(driver.loop.agent.action_space, played.action)
        return played._replace(action=action)

    def run(
        self, params: Tree, seed: Sequence[int], pause: Callable[[], int | None] = lambda: None
    ) -> list[Episode]:
        """`pause` is called between chunks. It may raise, or return the most steps for the next."""
        params = self.driver.loop.agent.policy_params(params)
        # A run on several devices evaluates on the first.
        self.driver.start(AgentState(on_device(params)), seed)
        episodes = self.play(Alone(self.driver), [0], pause)[0]
        assert not isinstance(episodes, BaseException)  # A run alone raises it.
        return episodes

    def play(
        self, batch: RunBatch, places: Sequence[int], pause: Callable[[], int | None]
    ) -> dict[int, list[Episode] | BaseException]:
        """Plays the runs at these places of a batch that has just been started."""
        share = self.driver.loop.num_envs, self._episodes, self._steps
        playing, results = {place: _Played(*share) for place in places}, dict[int, Any]()
        while playing:
            rooms = [math.inf if place in playing else None for place in range(len(batch))]
            if isinstance(batch, Alone):
                rooms = [playing[0].fewest_left]
            outcomes = batch.run(pause() or 2**31, rooms)
            for place, played in list(playing.items()):
                if isinstance(outcome := outcomes[place], BaseException):
                    results[place] = outcome
                elif played.add(outcome.episodes):
                    results[place] = self._episodes_of(played)
            playing = {place: own for place, own in playing.items() if place not in results}
        return results

    def _episodes_of(self, played: "_Played") -> list[Episode]:
        episodes = sorted(played.episodes, key=lambda episode: (episode.step, episode.env))
        if self._has_opponent:
            episodes = opponents.from_own_seats(episodes, self.driver.loop.agent.player_names)
        if self._is_capped and any(episode.length == DEFAULT_EPISODE_CAP for episode in episodes):
            self._is_capped = False
            notice(
                f"an evaluation episode was cut at the default cap of {DEFAULT_EPISODE_CAP:,} "
                "steps, since the environment has no time limit. Bind Runner.max_steps_per_episode."
            )
        return episodes


class _Played:
    """Keeps each environment's episodes until it has played its share."""

    def __init__(self, num_envs: int, episodes: int | None, steps: int) -> None:
        self.episodes: list[Episode] = []
        self._steps = steps if episodes is None else math.inf
        self._left = {
            env: math.inf if episodes is None else (episodes + num_envs - 1 - env) // num_envs
            for env in range(min(num_envs, episodes or num_envs))
        }

    @property
    def fewest_left(self) -> float:
        """The episodes that must still end."""
        return sum(self._left.values()) if self._steps == math.inf else len(self._left)

    def add(self, episodes: Sequence[Episode]) -> bool:
        """Returns whether all have now played theirs."""
        for episode in episodes:
            if episode.env in self._left:
                self.episodes.append(episode)
                self._left[episode.env] -= 1
                if not self._left[episode.env] or episode.step >= self._steps:
                    del self._left[episode.env]
        return not self._left
