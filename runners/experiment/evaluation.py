"""Measures a policy on whole episodes, with environments and random numbers of its own."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np

from agents import spaces
from agents.agent import Agent, AgentState, Mode
from agents.errors import notice
from replay_memory.records import Step, Tree
from runners.core.loop import Loop
from runners.drivers.choosing import create_driver
from runners.environments.builder import EnvironmentBuilder
from runners.environments.curricula import parameters
from runners.environments.spec import Episode
from runners.experiment import tracing

# Half an hour of Atari, which few tasks with no limit of their own will reach.
DEFAULT_EPISODE_CAP = 27_000

EvaluationMode = Literal["greedy", "sample"]
_MODES = {"greedy": Mode.EVALUATE, "sample": Mode.SAMPLE}


class Evaluation:
    """Plays `episodes` episodes or, without that, all those that start within `steps` steps.

    Each environment has its own share of the episodes, because taking the first to finish would
    favour short ones.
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
    ) -> None:
        self.environment = builder.open()
        self.spec = spec = builder.spec_of(self.environment)
        spec.check_fit((agent.observation_space, agent.action_space), "evaluation environment")
        self._episodes, self._steps = episodes, steps
        self._is_capped = max_steps is None and spec.time_limit is None
        count = builder.count_for(self.environment, min(num_envs, episodes or num_envs))
        loop = Loop(agent, count, _MODES[mode], watched=watched)
        max_steps = DEFAULT_EPISODE_CAP if self._is_capped else max_steps
        self.driver = create_driver(
            loop,
            builder,
            self.environment,
            max_steps,
            parameters.read_curricula(is_evaluation=True),
        )
        if tracing.is_wanted():
            self.driver.trace()

    def watch(self, params: Tree, seed: Sequence[int]) -> Step:
        """Plays one episode, and returns its steps with the actions in the environment's units."""
        driver, steps = self.driver, list[Step]()
        driver.start(AgentState(params), seed)
        is_over = False
        while not is_over:
            before, pending = jax.tree.map(
                np.array, (driver.state.last_result, driver.state.pending)
            )
            is_over = any(episode.env == 0 for episode in driver.run(1).episodes)
            after = jax.tree.map(np.array, driver.state.last_result)
            outcome = after.reward, after.terminated, after.truncated
            steps.append(Step(before.observation, pending.action, *outcome, after.next_observation))
        played: Step = jax.tree.map(lambda *rows: np.stack(rows)[:, 0], *steps)
        action = spaces.to_environment(driver.loop.agent.action_space, played.action)
        return played._replace(action=action)

    def run(
        self, params: Tree, seed: Sequence[int], pause: Callable[[], int | None] = lambda: None
    ) -> list[Episode]:
        """`pause` is called between chunks. It may raise, or return the most steps for the next."""
        driver, count = self.driver, self.driver.loop.num_envs
        driver.start(AgentState(params), seed)
        played: list[list[Episode]] = [[] for _ in range(count)]

        def is_done(env: int) -> bool:
            if self._episodes is None:
                return bool(played[env]) and played[env][-1].step >= self._steps
            return len(played[env]) >= (self._episodes + count - 1 - env) // count

        while not all(map(is_done, range(count))):
            for episode in driver.run(pause() or 2**31, until_ending=True).episodes:
                if not is_done(episode.env):
                    played[episode.env].append(episode)
        episodes = sorted((e for own in played for e in own), key=lambda e: (e.step, e.env))
        if self._is_capped and any(episode.length == DEFAULT_EPISODE_CAP for episode in episodes):
            self._is_capped = False
            notice(
                f"an evaluation episode was cut at the default cap of {DEFAULT_EPISODE_CAP:,} "
                "steps, since the environment has no time limit. Bind Runner.max_steps_per_episode."
            )
        return episodes
