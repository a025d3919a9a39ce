"""What the rest of the runner knows of a driver."""

import abc
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

from agents.agent import AgentState
from agents.policy.tensor_file import Arrays
from replay_memory.devices import on_device
from replay_memory.records import Step, Tree
from runners.core import metric_sums
from runners.core.loop import Loop, LoopState
from runners.core.metric_sums import MetricSums
from runners.drivers import placement
from runners.drivers.endings import ChunkResult, Endings
from runners.environments.curricula import Curricula, CurriculaState

# The agent's, the loop's, and that of any environments inside the compiled code.
States = tuple[AgentState, LoopState, Tree]


class Chunks(Protocol):
    """Moves the states of one run, or of a batch of runs, on by a chunk."""

    def expect_iterations_of(self, steps: int) -> None:
        """Lets it shape its programs for them."""

    def run(
        self,
        states: States,
        step: int,
        steps: int,
        rooms: Sequence[float | None],
        shared: Tree,
        numbers: Tree,
        until_ending: bool | None = None,
        /,
    ) -> tuple[States, int, Sequence[ChunkResult]]:
        """Takes up to `steps` steps. Returns the new states and step, and each run's result."""


class Snapshot(NamedTuple):
    """A driver's state, apart from the arrays of fixed shape that `Driver.states` gives."""

    step: int
    metric_sums: metric_sums.Saved
    environments: Arrays


class Driver(abc.ABC):
    """Holds the state of a loop and its environments, and moves it on a chunk at a time.

    Others may read that state, but only the driver's own methods change it.
    """

    agent_state: AgentState
    state: LoopState
    world: Tree = ()
    step: int

    def __init__(self, loop: Loop, curricula: Curricula | None) -> None:
        self.loop, self.curricula = loop, curricula

    @property
    def env_steps(self) -> int:
        return 0 if self.loop.is_offline else self.step

    @property
    def params(self) -> Tree:
        """On one device, so that work with them concerns no other."""
        params = self.agent_state.params
        return params if self.loop.devices.count == 1 else on_device(params)

    def for_another_run(self) -> Self:
        """Returns a driver that shares its programs and environments, and has states of its own."""
        return copy.copy(self)

    def trace(self) -> None:
        """Finds the mistakes that only show when the code is traced. Nothing is allocated."""
        _ = self.loop.shapes, self.loop.reductions

    @abc.abstractmethod
    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        """Resets the environments and the loop."""

    @abc.abstractmethod
    def chunk_runner(self, num_runs: int | None) -> Chunks:
        """Returns one for this run alone, or for `num_runs` like it under `vmap`."""

    def shared_by(self, drivers: Sequence["Driver"]) -> Tree:
        """Returns what the chunks of these runs work with, beside their states."""
        return ()

    @functools.cached_property
    def chunks(self) -> Chunks:
        return self.chunk_runner(None)

    def hand_over(self) -> States:
        """Gives up the states, for a batch of runs to hold."""
        states = self.agent_state, self.state, self.world
        del self.agent_state, self.state
        self.world = ()
        return states

    def take_over(self, states: States, step: int) -> None:
        (self.agent_state, self.state, self.world), self.step = states, step

    def prefill(self, steps: Step) -> None:
        self.state = self.loop.prefill(self.state, steps)
        self._place()

    def run(self, steps: int, until_ending: bool = False, room: float = math.inf) -> Endings:
        """Takes up to `steps` steps, in whole vector steps. Returns the episodes that ended.

        Of those beyond the first `room`, it may return only sums.
        """
        states, stops = (self.agent_state, self.state, self.world), until_ending
        inputs = self.shared_by([self]), self.loop.numbers, None if self.loop.learns else stops
        states, step, (result,) = self.chunks.run(states, self.step, steps, [room], *inputs)
        self.take_over(states, step)
        # A NaN action can make an environment raise, and the NaN is the better explanation.
        self.loop.check_error_flag(self.state.error_flag)
        if isinstance(result, BaseException):
            raise result
        return result

    def metrics(self) -> tuple[dict[str, Any], int]:
        """Returns the metrics and the number of updates since `clear_metrics`."""
        sums = self._metric_sums()
        return sums.results(self.loop.reductions), sums.updates

    def clear_metrics(self) -> None:
        self._set_metric_sums(metric_sums.NOTHING)

    def lessons(self) -> dict[str, int]:
        """Returns the number of each curriculum's lesson."""
        state = on_device(self.curricula_state)
        return self.curricula.lessons(state) if self.curricula and state else {}

    def states(self) -> Tree:
        """Returns the agent's and the loop's arrays, under the names that a checkpoint has."""
        return {"agent": self.agent_state, "loop": self.state._replace(metric_sums=None)}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.step, self._metric_sums(), self._snapshot_environments())

    def restore(
        self, seed: Sequence[int], snapshot: Snapshot, load: Callable[[Tree], Tree]
    ) -> None:
        """`load` takes the shapes of `states`, and returns the saved arrays."""
        # A driver that has run before lets go of its replay here, before it loads another.
        self.agent_state, self.state = placement.shapes(self.loop)
        loaded = load(self.states())
        self.agent_state, self.state, self.step = loaded["agent"], loaded["loop"], snapshot.step
        self._set_metric_sums(snapshot.metric_sums)
        self._restore_environments(seed, snapshot.environments)
        self._place()

    @property
    @abc.abstractmethod
    def curricula_state(self) -> CurriculaState | None: ...

    @abc.abstractmethod
    def _snapshot_environments(self) -> Arrays: ...

    @abc.abstractmethod
    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None: ...

    def _place(self) -> None:
        """A checkpoint goes by where the arrays lie."""
        states = self.agent_state, self.state, self.world
        self.take_over(placement.place(self.loop, states), self.step)

    def _metric_sums(self) -> metric_sums.Saved:
        assert self.state.metric_sums is not None
        return self.state.metric_sums.to_host(self.loop.reductions)

    def _set_metric_sums(self, saved: metric_sums.Saved) -> None:
        sums = MetricSums.from_host(self.loop.reductions, saved)
        self.state = self.state._replace(metric_sums=sums)
