"""Runs the loop from Python, around environments on the host."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Space

from agents import spaces
from agents.agent import AgentState
from agents.errors import notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core.clock import LEARNER_STEPS, StepCounter, at_start, step_counters, stream_keys
from runners.core.loop import Loop
from runners.core.metric_sums import NOTHING, MetricSums
from runners.core.time_step import TimeStep
from runners.drivers.base import Driver
from runners.drivers.endings import Endings
from runners.drivers.pacing import CHUNK_SECONDS
from runners.drivers.packing import Packing
from runners.drivers.uneven_clock import UnevenClock
from runners.environments.curricula.curricula import Curricula, CurriculaState, Values
from runners.environments.host.adapter import HostEnvironments
from runners.environments.host.vector_adapter import VectorEnvironments
from runners.environments.spec import Episode

Leaves = list[jax.Array]
_LARGE_IMAGE_PIXELS = 36


def _shaped(like: Tree, leaves: Leaves) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


class Programs:
    """The compiled calls of one loop. States pass as flat lists, which are quicker to hand over."""

    def __init__(self, loop: Loop, has_reset_steps: bool = False) -> None:
        def example() -> tuple[TimeStep, StepCounter, jax.Array | None]:
            frame = spaces.zeros(loop.agent.observation_space, loop.num_envs)
            timestep = loop.first_timestep(frame)
            return timestep, at_start(), timestep.terminated if has_reset_steps else None

        self.packing = packing = Packing(jax.eval_shape(example))
        agent_like, state_like = loop.shapes
        if loop.learns:
            sums = jax.eval_shape(lambda: MetricSums.from_host(loop.reductions, NOTHING))
            state_like = state_like._replace(metric_sums=sums)

        def act(params: Leaves, own: Leaves, inputs: Tree) -> Tree:
            timestep, counter, took_step = packing.unpack(inputs)
            state = loop.store(_shaped(state_like, own), timestep, counter, took_step)
            state = loop.act(_shaped(agent_like.params, params), state, timestep, counter)
            return jax.tree.leaves(state), loop.action(state)

        def learn(learner: Leaves, own: Leaves, inputs: Tree) -> Tree:
            timestep, counter, took_step = packing.unpack(inputs)
            state = loop.store(_shaped(state_like, own), timestep, counter, took_step)
            agent_state, state = loop.learn(_shaped(agent_like, learner), state, counter)
            state = loop.act(agent_state.params, state, timestep, counter)
            return jax.tree.leaves(agent_state), jax.tree.leaves(state), loop.action(state)

        # A call costs time for each array that it is passed, so acting gets only the parameters.
        options = functools.partial(_compiler_options, loop.agent.observation_space)
        self.act = jax.jit(act, donate_argnums=1, compiler_options=options(learns=False))
        self.learn = jax.jit(learn, donate_argnums=(0, 1), compiler_options=options(learns=True))
        self.begin = jax.jit(loop.begin)


class HostDriver(Driver):
    """Makes one compiled call for each vector step."""

    def __init__(
        self,
        loop: Loop,
        environments: HostEnvironments | VectorEnvironments,
        curricula: Curricula | None = None,
    ) -> None:
        super().__init__(loop, curricula)
        self.environments = environments
        self._curricula_state: CurriculaState | None = None
        if curricula:
            environments.check_parameters(curricula.names)
            self._draw = jax.jit(functools.partial(curricula.draw, num_envs=loop.num_envs))
            self._advance = jax.jit(curricula.advance)
        self._has_reset_steps = environments.took_step is not None
        self._programs = Programs(loop, self._has_reset_steps)

    @property
    def curricula_state(self) -> CurriculaState | None:
        return self._curricula_state

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self._curricula_state = self.curricula.init() if self.curricula else None
        frame = self.environments.start(seed, self._upcoming(stream_keys(seed), np.zeros(3, "u4")))
        self.agent_state, self.step, self._clock = agent_state, 0, UnevenClock(self.loop)
        self.state, self._action = self._programs.begin(
            agent_state.params, stream_keys(seed), frame
        )

    def _run(self, length: int, until_ending: bool, room: float) -> Endings:
        episodes, deadline = [], time.monotonic() + CHUNK_SECONDS
        programs, keys = self._programs, np.array(self.state.keys)
        learner, own = jax.tree.leaves(self.agent_state), jax.tree.leaves(self.state)
        num_params = len(jax.tree.leaves(self.agent_state.params))
        seen, is_watched = [], self.loop.learns and len(self._unknown_categories) > 0
        try:
            for counter in self.loop.step_counters(self.step, length):
                timestep, ended = self._step_environments(keys, counter)
                if (took_step := self.environments.took_step) is None:
                    self.step += self.loop.num_envs
                else:
                    self.step, counter = self._clock.advance(self.step, took_step)
                if is_watched:
                    seen.append(timestep.observation)
                inputs = programs.packing.pack((timestep, counter, took_step))
                if counter[LEARNER_STEPS]:
                    learner, own, self._action = programs.learn(learner, own, inputs)
                else:
                    own, self._action = programs.act(learner[:num_params], own, inputs)
                episodes += [episode._replace(step=self.step) for episode in ended]
                if (ended and until_ending) or time.monotonic() > deadline:
                    break
        finally:
            self.agent_state = _shaped(self.agent_state, learner)
            self.state = _shaped(self.state, own)
        self._unknown_categories.check(seen)
        return Endings(episodes)

    def _step_environments(self, keys: Tree, counter: Tree) -> tuple[TimeStep, list[Episode]]:
        if (curricula_state := self._curricula_state) is None:
            return self.environments.step(self._action)
        upcoming, cut = self._upcoming(keys, counter), bool(curricula_state.must_reset)
        timestep, episodes = self.environments.step(self._action, upcoming, cut)
        ended, returns = np.zeros(self.loop.num_envs, bool), np.zeros(self.loop.num_envs, "f4")
        for episode in episodes:
            ended[episode.env], returns[episode.env] = True, episode.total_reward
        self._curricula_state = self._advance(curricula_state, ended, returns, counter)
        return timestep, episodes

    def _upcoming(self, keys: Tree, counter: Tree) -> list[Values]:
        if self._curricula_state is None:
            return []
        drawn = jax.device_get(self._draw(self._curricula_state, keys, counter))
        # By way of text, 0.1 in float32 stays 0.1 in float64.
        return [
            {name: float(str(values[env])) for name, values in drawn.items()}
            for env in range(self.loop.num_envs)
        ]

    def _own_state(self, action: Tree) -> dict[str, Tree]:
        fresh_steps = self._clock.fresh_steps if self._has_reset_steps else None
        return {"next_action": action, "course": self._curricula_state, "fresh_steps": fresh_steps}

    def _snapshot_environments(self) -> Arrays:
        # Another compiled program could round the action differently, so it is not derived again.
        own = jax.tree.map(np.array, self._own_state(self._action))
        return {**self.environments.snapshot(), **tensor_file.flatten(own)}

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        self._curricula_state = self.curricula.init() if self.curricula else None
        self._clock = UnevenClock(self.loop)
        own = tensor_file.unflatten(self._own_state(self.state.pending.action), saved)
        if self._has_reset_steps:
            self._clock.fresh_steps = np.array(own["fresh_steps"])
        self._action, self._curricula_state = own["next_action"], own["course"]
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


def _compiler_options(observation_space: Space[Any], learns: bool) -> dict[str, Any] | None:
    """Returns the compiler options under which the host driver's calls are fastest.

    On large images, updates leave products and convolutions to Eigen. On all else, kernels are too
    small to hand to other threads, and this scheduler runs them in turn. Both options may change,
    so only the JAX release that they were measured on gets them.
    """
    if jax.default_backend() != "cpu" or jax.__version__ != "0.10.2":
        return None
    sides = [spaces.image_size(leaf) or 0 for leaf in spaces.leaves(observation_space)]
    if max(sides) < _LARGE_IMAGE_PIXELS:
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return (
        {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"} if learns else None
    )
