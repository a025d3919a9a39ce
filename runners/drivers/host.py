"""Runs the loop around environments on the host."""

import copy
import functools
import operator
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownCategories
from agents.errors import notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core.clock import step_counters, stream_keys
from runners.core.layout import Layout
from runners.core.loop import Loop
from runners.core.time_step import TimeStep
from runners.drivers.driver import Driver
from runners.drivers.goal_checks import GoalCheck, GoalSteps
from runners.drivers.host_chunk import HostChunkRunner
from runners.drivers.host_curricula import HostCurricula
from runners.environments.curricula import Curricula, CurriculaState
from runners.environments.host.protocol import HostEnvironments, random_actions
from runners.environments.spec import Episode


class RandomStep(NamedTuple):
    observation: Tree
    result: TimeStep
    seconds: float


class HostDriver(Driver):
    """Is also its run's `HostRun`."""

    _seen: list[Tree]
    _goal_steps: list[GoalSteps]

    def __init__(
        self,
        loop: Loop,
        environments: HostEnvironments,
        curricula: Curricula | None = None,
        overlap: bool = False,
    ) -> None:
        super().__init__(loop, curricula)
        self.environments, self._overlap = environments, overlap
        self._unknown_categories = UnknownCategories(loop.agent.observation_space)
        goals = getattr(loop.buffer, "goals", None)
        self.goal_check = GoalCheck(goals, loop.clip_rewards) if goals else None
        if curricula:
            environments.check_parameters(curricula.names)
        self._lessons = HostCurricula(curricula, loop.num_envs) if curricula else None
        has_reset_steps = environments.took_step is not None
        self._clock = UnevenClock(loop, environments) if has_reset_steps else None
        # A curriculum calls JAX.
        self.on_any_thread = environments.is_gymnasiums and not curricula
        self._checks_steps = bool(goals or self._unknown_categories)

    @property
    def curricula_state(self) -> CurriculaState | None:
        return self._lessons.state if self._lessons else None

    def chunk_runner(self, num_runs: int | None) -> HostChunkRunner:
        return HostChunkRunner(self.loop, num_runs, self._overlap, self._clock)

    def shared_by(self, drivers: Sequence[Driver]) -> Tree:
        return drivers

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self._begin(seed)
        parameters = self._lessons.draw(np.zeros(3, "u4")) if self._lessons else []
        frame = self.environments.start(seed, parameters)
        self._unknown_categories.check([frame])
        begin = self.loop.kept(Loop.begin, lambda loop: loop.jit(Loop.begin))
        self.state, self.action = begin(self.loop.numbers, agent_state.params, self._keys, frame)
        self.agent_state, self.step, self._frame = agent_state, 0, frame

    def step_into(self, result: TimeStep, actions: Tree, counter: Tree) -> list[Episode]:
        if (lessons := self._lessons) is None:
            episodes = self.environments.step_into(result, actions)
        else:
            upcoming = functools.cache(lambda: lessons.draw(counter))
            episodes = self.environments.step_into(result, actions, upcoming, lessons.must_reset)
            lessons.note(episodes, counter)
        if self._checks_steps:
            self._keep_for_checks(result, episodes)
        return episodes

    def _keep_for_checks(self, result: TimeStep, episodes: list[Episode]) -> None:
        timestep = jax.tree.map(np.array, result)
        if self._unknown_categories:
            self._seen.append(timestep.observation)
        if self._unknown_categories and episodes:
            # Nothing reads the last observation of an episode that has terminated.
            is_read = operator.itemgetter(~timestep.terminated)
            self._seen.append(jax.tree.map(is_read, timestep.next_observation))
        if self.goal_check:
            own, self._frame = GoalSteps.of(self._frame, timestep), timestep.observation
            self._goal_steps.append(own.rows(self._clock.took_step) if self._clock else own)

    def check_steps(self) -> None:
        seen, goal_steps, self._seen, self._goal_steps = self._seen, self._goal_steps, [], []
        self._unknown_categories.check(seen)
        self.environments.check_spaces()
        if self.goal_check:
            self.goal_check(goal_steps)

    def random_steps(self, seed: int) -> Iterator[RandomStep]:
        """Starts the environments, and plays legal actions without end. Call it before `start`."""
        agent, frame = self.loop.agent, self.environments.start([seed])
        (space := copy.deepcopy(agent.action_space)).seed(seed)
        layout = Layout(jax.eval_shape(self.loop.first_timestep, frame))
        while True:
            actions, (_, result) = (
                random_actions(agent.observation_space, space, frame),
                layout.allocate(),
            )
            began = time.perf_counter()
            self.environments.step_into(result, actions)
            yield RandomStep(frame, result, time.perf_counter() - began)
            frame = result.observation

    def _begin(self, seed: Sequence[int]) -> None:
        self._keys, self._seen, self._goal_steps = stream_keys(seed), [], []
        if self._lessons and self.curricula:
            self._lessons.begin(self.curricula.init(), self._keys)
        if self._clock:
            self._clock.fresh_steps[:] = 0

    def _own_state(self, action: Tree) -> dict[str, Tree]:
        return {
            "next_action": action,
            "curricula_state": self.curricula_state,
            "fresh_steps": self._clock and self._clock.fresh_steps,
        }

    def _snapshot_environments(self) -> Arrays:
        # Another compiled program could round the action differently, so it is not derived again.
        own = jax.tree.map(np.array, self._own_state(self.action))
        return {**self.environments.snapshot(), **tensor_file.flatten(own)}

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        self._begin(seed)
        own = tensor_file.unflatten(self._own_state(self.state.pending.action), saved)
        if self._clock:
            self._clock.fresh_steps[:] = own["fresh_steps"]
        if self._lessons:
            self._lessons.begin(own["curricula_state"], self._keys)
        self.action = own["next_action"]
        self._frame, restarted = self.environments.restore(seed, saved)
        if restarted.any():
            notice(
                f"{restarted.sum()} of {restarted.size} environments did not repeat their episode "
                "from its seed and actions. Those episodes are stored as truncated, so the run "
                f"will differ from an undisturbed one. {self.environments.why_not_repeated}"
            )
            counter = step_counters(np.array(self.step), np.array(0))
            restart, params = jax.jit(self.loop.restart, donate_argnums=1), self.agent_state.params
            self.state = restart(params, self.state, self._frame, restarted, counter)
            self.action = jax.jit(self.loop.action)(self.state)


class UnevenClock:
    """Counts only real steps, for a vector in which some steps only reset a member.

    A rollout is due once every member has filled it. One that fills it sooner goes on, and the
    rollout has its newest steps.
    """

    def __init__(self, loop: Loop, environments: HostEnvironments) -> None:
        self._loop, self._environments = loop, environments
        self.fresh_steps = np.zeros(loop.num_envs, np.int64)

    @property
    def took_step(self) -> Tree:
        return self._environments.took_step

    def advance(self, step: int) -> tuple[int, NDArray[np.uint32]]:
        """Returns the step count after the latest vector step, and that step's counter."""
        loop, after, due = self._loop, step + int(self.took_step.sum()), 0
        if loop.learns and (needed := loop.agent.memory.fresh_steps):
            self.fresh_steps += self.took_step
            if self.fresh_steps.min() >= needed:
                self.fresh_steps[:], due = 0, 1
        elif loop.learns:
            (due,) = np.diff(loop.learner_steps_by(np.array([step, after])))
        return after, step_counters(np.array(after), np.array(due))
