"""Runs the loop from Python, around environments on the host."""

import functools
import operator
import time
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownCategories
from agents.errors import notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core.clock import LEARNER_STEPS, step_counters, stream_keys
from runners.core.loop import Loop
from runners.core.time_step import TimeStep
from runners.drivers.driver import Driver
from runners.drivers.endings import Endings
from runners.drivers.goal_checks import GoalCheck, GoalSteps
from runners.drivers.host_steps import DeferredSteps, OverlappedSteps, Programs, Steps
from runners.drivers.pacing import CHUNK_SECONDS
from runners.environments.curricula import Curricula, CurriculaState, Values
from runners.environments.host.protocol import HostEnvironments
from runners.environments.spec import Episode


class HostDriver(Driver):
    """Makes one compiled call for each vector step."""

    curricula_state: CurriculaState | None = None

    def __init__(
        self,
        loop: Loop,
        environments: HostEnvironments,
        curricula: Curricula | None = None,
        overlap: bool = False,
    ) -> None:
        super().__init__(loop, curricula)
        self.environments = environments
        self._unknown_categories = UnknownCategories(loop.agent.observation_space)
        goals = getattr(loop.buffer, "goals", None)
        self.goal_check = GoalCheck(goals, loop.clip_rewards) if goals else None
        if curricula:
            environments.check_parameters(curricula.names)
            self._draw = jax.jit(functools.partial(curricula.draw, num_envs=loop.num_envs))
            self._advance = jax.jit(curricula.advance)
        self._has_reset_steps = environments.took_step is not None
        self._programs = Programs(loop, self._has_reset_steps)
        is_deferred = loop.learns and self._programs.has_small_rows
        self._steps = OverlappedSteps if overlap else DeferredSteps if is_deferred else Steps

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self.curricula_state = self.curricula.init() if self.curricula else None
        frame = self.environments.start(seed, self._upcoming(stream_keys(seed), np.zeros(3, "u4")))
        self._unknown_categories.check([frame])
        self.agent_state, self.step, self._clock = agent_state, 0, UnevenClock(self.loop)
        self.state, self._action = self._programs.begin(
            agent_state.params, stream_keys(seed), frame
        )

    def _run(self, length: int, until_ending: bool, room: float) -> Endings:
        episodes, deadline = [], time.monotonic() + CHUNK_SECONDS
        pack, keys = self._programs.inputs.pack, np.array(self.state.keys)
        # Hindsight stacks no frames. The calls below take the state's arrays away.
        frame = jax.tree.map(np.array, self.state.pending.stack) if self.goal_check else None
        goal_steps = []
        steps = self._steps(self._programs, self.agent_state, self.state)
        seen, is_watched = [], len(self._unknown_categories) > 0
        try:
            for taken, counter in enumerate(self.loop.step_counters(self.step, length), 1):
                timestep, ended = self._step_environments(keys, counter)
                if (took_step := self.environments.took_step) is None:
                    self.step += self.loop.num_envs
                else:
                    self.step, counter = self._clock.advance(self.step, took_step)
                if is_watched:
                    seen.append(timestep.observation)
                if is_watched and ended:
                    # Nothing reads the last observation of an episode that has terminated.
                    is_read = operator.itemgetter(~timestep.terminated)
                    seen.append(jax.tree.map(is_read, timestep.next_observation))
                if frame is not None:
                    own, frame = GoalSteps.of(frame, timestep), timestep.observation
                    goal_steps.append(own if took_step is None else own.rows(took_step))
                inputs = pack((timestep, counter, took_step))
                self._action = steps.answer(inputs, counter, bool(counter[LEARNER_STEPS]))
                episodes += [episode._replace(step=self.step) for episode in ended]
                is_late = time.monotonic() > deadline and taken >= steps.fewest
                if (ended and until_ending) or is_late:
                    break
        finally:
            self.agent_state, self.state = steps.finish()
        self._unknown_categories.check(seen)
        self.environments.check_spaces()
        if self.goal_check:
            self.goal_check(goal_steps)
        return Endings(episodes)

    def _step_environments(self, keys: Tree, counter: Tree) -> tuple[TimeStep, list[Episode]]:
        if (curricula_state := self.curricula_state) is None:
            return self.environments.step(self._action)
        upcoming, cut = self._upcoming(keys, counter), bool(curricula_state.must_reset)
        timestep, episodes = self.environments.step(self._action, upcoming, cut)
        ended, returns = np.zeros(self.loop.num_envs, bool), np.zeros(self.loop.num_envs, "f4")
        for episode in episodes:
            ended[episode.env], returns[episode.env] = True, episode.total_reward
        self.curricula_state = self._advance(curricula_state, ended, returns, counter)
        return timestep, episodes

    def _upcoming(self, keys: Tree, counter: Tree) -> list[Values]:
        if self.curricula_state is None:
            return []
        drawn = jax.device_get(self._draw(self.curricula_state, keys, counter))
        # By way of text, 0.1 in float32 stays 0.1 in float64.
        return [
            {name: float(str(values[env])) for name, values in drawn.items()}
            for env in range(self.loop.num_envs)
        ]

    def _own_state(self, action: Tree) -> dict[str, Tree]:
        fresh_steps = self._clock.fresh_steps if self._has_reset_steps else None
        return {
            "next_action": action,
            "curricula_state": self.curricula_state,
            "fresh_steps": fresh_steps,
        }

    def _snapshot_environments(self) -> Arrays:
        # Another compiled program could round the action differently, so it is not derived again.
        own = jax.tree.map(np.array, self._own_state(self._action))
        return {**self.environments.snapshot(), **tensor_file.flatten(own)}

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        self.curricula_state = self.curricula.init() if self.curricula else None
        self._clock = UnevenClock(self.loop)
        own = tensor_file.unflatten(self._own_state(self.state.pending.action), saved)
        if self._has_reset_steps:
            self._clock.fresh_steps = np.array(own["fresh_steps"])
        self._action, self.curricula_state = own["next_action"], own["curricula_state"]
        frame, restarted = self.environments.restore(seed, saved)
        if restarted.any():
            notice(
                f"{restarted.sum()} of {restarted.size} environments did not repeat their episode "
                "from its seed and actions. Those episodes are stored as truncated, so the run "
                f"will differ from an undisturbed one. {self.environments.why_not_repeated}"
            )
            counter = step_counters(np.array(self.step), np.array(0))
            restart = jax.jit(self.loop.restart, donate_argnums=1)
            self.state = restart(self.agent_state.params, self.state, frame, restarted, counter)
            self._action = jax.jit(self.loop.action)(self.state)


class UnevenClock:
    """Counts only real steps, for a vector in which some steps only reset a member.

    A rollout is due once every member has filled it. One that fills it sooner goes on, and the
    rollout has its newest steps.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.fresh_steps = np.zeros(loop.num_envs, np.int64)

    def advance(self, step: int, took_step: NDArray[np.bool_]) -> tuple[int, NDArray[np.uint32]]:
        """Returns the step count after a vector step, and that step's counter."""
        loop, after, due = self._loop, step + int(took_step.sum()), 0
        if loop.learns and (needed := loop.agent.memory.fresh_steps):
            self.fresh_steps += took_step
            if self.fresh_steps.min() >= needed:
                self.fresh_steps[:], due = 0, 1
        elif loop.learns:
            (due,) = np.diff(loop.learner_steps_by(np.array([step, after])))
        return after, step_counters(np.array(after), np.array(due))
