"""What the rest of the runner knows of a driver."""

import abc
from collections.abc import Sequence

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownChoices
from agents.policy.tensor_file import Arrays
from runners.core import error_flags
from runners.core.loop import Loop, LoopState
from runners.environments.curricula.curricula import Course, CourseState
from runners.environments.spec import Episode

# A driver hands back control about this often, for signals and the progress bar.
CHUNK_SECONDS = 0.25
MOST_ROUNDS = 2048


class Driver(abc.ABC):
    """Holds the state of a loop and its environments, and moves it on a chunk at a time."""

    agent_state: AgentState
    state: LoopState
    step: int

    def __init__(self, loop: Loop, course: Course | None) -> None:
        self.loop, self.course = loop, course
        self._unknown_choices = UnknownChoices(loop.agent.observation_space)

    @property
    @abc.abstractmethod
    def course_state(self) -> CourseState | None: ...

    def lessons(self) -> dict[str, int]:
        """Returns the number of each curriculum's lesson."""
        return self.course.lessons(self.course_state) if self.course and self.course_state else {}

    @abc.abstractmethod
    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        """Resets the environments and the loop."""

    def run(self, steps: int, until_ending: bool = False) -> list[Episode]:
        """Takes up to `steps` steps, in whole rounds. Returns the episodes that ended."""
        rounds = min(-(-steps // self.loop.num_envs), MOST_ROUNDS)
        try:
            return self._run(rounds, until_ending)
        finally:
            # A NaN action can make an environment raise, and the NaN is the better explanation.
            if not self.state.fault.is_deleted():
                phase = "training" if self.loop.learns else "evaluation"
                error_flags.report(self.state.fault, self.loop.fault_names, phase)

    @abc.abstractmethod
    def _run(self, rounds: int, until_ending: bool) -> list[Episode]: ...

    @abc.abstractmethod
    def snapshot(self) -> Arrays:
        """Returns the state of the environments."""

    @abc.abstractmethod
    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        """Brings the environments back to a snapshot, once the driver's own state is restored."""

    def trace(self) -> None:
        """Finds the mistakes that only show when the code is traced. Nothing is allocated."""
        _ = self.loop.shapes, self.loop.metric_names
