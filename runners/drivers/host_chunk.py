"""A chunk around environments on the host, for one run or for several that share a program."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any, Protocol

import jax
import numpy as np

from agents.components import control
from replay_memory.records import Tree
from runners.core import error_flags
from runners.core.clock import LEARNER_STEPS
from runners.core.layout import WORD, copy_into
from runners.core.loop import Loop
from runners.core.time_step import TimeStep
from runners.drivers import callbacks
from runners.drivers.driver import States
from runners.drivers.endings import ChunkResult, Endings
from runners.drivers.host_program import (
    COUNTER,
    HEADER,
    HostProgram,
    shaped,
)
from runners.drivers.pacing import CHUNK_SECONDS, LONGEST_CHUNK
from runners.environments.spec import Episode

# Nothing overlaps a chunk's first step or its last update.
_FEWEST_OVERLAPPED_STEPS = 16


class HostRun(Protocol):
    """One run's environments. `action` is what they are about to take."""

    action: Tree
    on_any_thread: bool

    def step_into(self, result: TimeStep, actions: Tree, counter: Tree) -> list[Episode]: ...

    def check_steps(self) -> None:
        """Makes the checks that are too costly for each step."""


class Clock(Protocol):
    """Counts steps where they are not the same at each vector step."""

    @property
    def took_step(self) -> Tree: ...

    def advance(self, step: int) -> tuple[int, Tree]: ...


class HostChunkRunner:
    """Has the members of a `ChunkRunner`. With `overlap`, it learns while the environments step."""

    def __init__(
        self,
        loop: Loop,
        num_runs: int | None = None,
        overlap: bool = False,
        clock: Clock | None = None,
    ) -> None:
        self._loop, self._overlap, self._clock = loop, overlap, clock
        kind = clock is not None, num_runs
        self._program = program = loop.kept(
            (HostProgram, kind), lambda own: HostProgram(own, *kind)
        )
        count = num_runs or 1
        self._words = np.zeros(HEADER + count * program.results.size, WORD)
        self._actions = np.zeros(count * program.actions.size, WORD)
        self._is_compiled = False
        self._views = [
            (*program.results.unpack(results), program.actions.unpack(actions))
            for results, actions in zip(
                np.split(self._words[HEADER:], count), np.split(self._actions, count), strict=True
            )
        ]

    def expect_iterations_of(self, steps: int) -> None:
        pass

    def run(
        self,
        states: States,
        step: int,
        steps: int,
        rooms: Sequence[float | None],
        runs: Sequence[HostRun],
        numbers: Mapping[str, Tree],
        until_ending: bool | None = None,
    ) -> tuple[States, int, list[ChunkResult]]:
        """Takes up to `steps` steps. The environments of a run whose room is None stand still.

        With `until_ending`, it stops once as many episodes have ended as there is room for.
        """
        loop, places = self._loop, [i for i, room in enumerate(rooms) if room is not None]
        began, length = time.perf_counter(), min(-(-steps // loop.num_envs), LONGEST_CHUNK)
        stepping = {place: (runs[place], *self._views[place]) for place in places}
        for run, _, _, actions in stepping.values():
            copy_into(actions, run.action)
        chunk = _Steps(self._words, self._actions, stepping, self._clock)
        wanted = (rooms[0] or 0) if until_ending else math.inf
        chunk.plan(loop, step, length, _FEWEST_OVERLAPPED_STEPS * self._overlap, wanted)
        agent_state, state, world = states
        learner, own = jax.tree.leaves(agent_state), jax.tree.leaves(state)
        if self._overlap or control.on_accelerator() or jax.config.values["jax_disable_jit"]:
            count = len(jax.tree.leaves(agent_state.params))
            learner, own = self._step_by_step(chunk, numbers, learner, own, count)
        else:
            learner, own = self._called_back(chunk, numbers, learner, own)
        seconds = {"environment": chunk.environment_seconds}
        if not self._overlap:
            seconds["learning"] = time.perf_counter() - began - chunk.environment_seconds
        outcomes: list[ChunkResult] = [Endings([])] * len(rooms)
        for place in places:
            runs[place].action = jax.tree.map(np.array, self._views[place][-1])
            if isinstance(outcome := chunk.outcome(place, seconds), BaseException):
                action, phase = runs[place].action, "training" if loop.learns else "evaluation"
                outcome = error_flags.blame_action(outcome, action, chunk.step, phase)
            outcomes[place] = outcome
        return (shaped(agent_state, learner), shaped(state, own), world), chunk.step, outcomes

    def _called_back(self, chunk: "_Steps", numbers: Tree, learner: Tree, own: Tree) -> Tree:
        def call(words: Tree) -> Tree:
            nonlocal learner, own
            learnt, own, actions = self._program.take_steps(numbers, learner, own, words)
            learner = learnt or learner
            return jax.block_until_ready(actions)

        if not self._is_compiled:
            # This takes no step. It traces on this thread, under its gin scope.
            call(np.zeros_like(self._words))
            self._is_compiled = True
        has_goals = bool(getattr(self._loop.buffer, "goals", None))
        callbacks.serve(call, chunk.answer, self._actions, chunk.on_any_thread, delegates=has_goals)
        return learner, own

    def _step_by_step(
        self, chunk: "_Steps", numbers: Tree, learner: Tree, own: Tree, num_params: int
    ) -> Tree:
        """The device waits for nothing here, so nothing can deadlock."""
        program, actions, learning = self._program, self._actions, None
        with futures.ThreadPoolExecutor(1) as thread:
            while (words := chunk.answer(actions)) is not None:
                if learning:
                    (learner, own), learning = learning.result(), None
                words = words.copy()
                is_due = words[COUNTER][LEARNER_STEPS] > 0
                if is_due and not self._overlap:
                    learner, own, done = program.learn_and_act(numbers, learner, own, words)
                else:
                    own, done = program.act(numbers, learner[:num_params], own, words)
                actions = np.asarray(done)
                if is_due and self._overlap:
                    learning = thread.submit(program.learn, numbers, learner, own, words[COUNTER])
        return learning.result() if learning else (learner, own)


class _Steps:
    """Steps the runs' environments until the chunk is over. An error ends it, and is kept."""

    def __init__(
        self, words: Tree, actions: Tree, runs: dict[int, Any], clock: Clock | None
    ) -> None:
        self._words, self._counter, self._actions = words, words[COUNTER], actions
        self._runs, self._clock = runs, clock
        self._episodes: dict[int, list[Episode]] = {place: [] for place in runs}
        self._errors: dict[int, BaseException] = {}
        self.environment_seconds = 0.0
        self.on_any_thread = all(run.on_any_thread for run, *_ in runs.values())

    def plan(self, loop: Loop, step: int, length: int, fewest: int, wanted: float) -> None:
        self.step, self._num_envs, self._wanted = step, loop.num_envs, wanted
        self._counters = loop.step_counters(step, length)
        self._taken, self._length, self._fewest = 0, length, max(fewest, 1)
        self._deadline = time.monotonic() + CHUNK_SECONDS

    def answer(self, actions: Tree) -> Tree:
        """Returns the words of the next step, or None once the chunk is over."""
        self._actions[:] = actions
        taken = self._taken
        is_late = time.monotonic() > self._deadline and taken >= self._fewest
        if taken >= self._length or is_late:
            return None
        counter, ended, began = self._counters[taken], [], time.perf_counter()
        for place, (run, result, _, own_actions) in self._runs.items():
            try:
                if episodes := run.step_into(result, own_actions, counter):
                    ended.append((place, episodes))
            except BaseException as error:
                self._errors[place], self._length = error, 0
        self.environment_seconds += time.perf_counter() - began
        if len(self._errors) == len(self._runs):
            return None
        if self._clock is None:
            self.step += self._num_envs
        else:
            self.step, counter = self._clock.advance(self.step)
            self._runs[0][2][:] = self._clock.took_step
        self._counter[:], self._taken = counter, taken + 1
        for place, episodes in ended:
            self._episodes[place] += [episode._replace(step=self.step) for episode in episodes]
            if len(self._episodes[place]) >= self._wanted:
                self._length = 0
        return self._words

    def outcome(self, place: int, seconds: Mapping[str, float]) -> ChunkResult:
        if place not in self._errors:
            try:
                self._runs[place][0].check_steps()
            except Exception as error:
                return error
        return self._errors.get(place) or Endings(self._episodes[place], seconds=seconds)
