"""What the rest of the runner knows of a driver."""

import abc
from collections.abc import Sequence

from agents.agent import AgentState
from agents.components.unknown_categories import UnknownCategories
from agents.policy.tensor_file import Arrays
from runners.core import error_flags
from runners.core.loop import Loop, LoopState
from runners.environments.curricula.curricula import Curricula, CurriculaState
from runners.environments.spec import Episode

# A driver hands back control about this often, for signals and the progress bar.
CHUNK_SECONDS = 0.25
LONGEST_CHUNK = 2048


class Driver(abc.ABC):
    """Holds the state of a loop and its environments, and moves it on a chunk at a time."""

    agent_state: AgentState
    state: LoopState
    step: int

    def __init__(self, loop: Loop, curricula: Curricula | None) -> None:
        self.loop, self.curricula = loop, curricula
        self._unknown_categories = UnknownCategories(loop.agent.observation_space)

    @property
    @abc.abstractmethod
    def curricula_state(self) -> CurriculaState | None: ...

    def lessons(self) -> dict[str, int]:
        """Returns the number of each curriculum's lesson."""
        return (
            self.curricula.lessons(self.curricula_state)
            if self.curricula and self.curricula_state
            else {}
        )

    @abc.abstractmethod
    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        """Resets the environments and the loop."""

    def run(self, steps: int, until_ending: bool = False) -> list[Episode]:
        """Takes up to `steps` steps, in whole vector_steps. Returns the episodes that ended."""
        vector_steps = min(-(-steps // self.loop.num_envs), LONGEST_CHUNK)
        try:
            return self._run(vector_steps, until_ending)
        finally:
            # A NaN action can make an environment raise, and the NaN is the better explanation.
            if not self.state.fault.is_deleted():
                phase = "training" if self.loop.learns else "evaluation"
                error_flags.report(self.state.fault, self.loop.error_names, phase)

    @abc.abstractmethod
    def _run(self, vector_steps: int, until_ending: bool) -> list[Episode]: ...

    @abc.abstractmethod
    def snapshot(self) -> Arrays:
        """Returns the state of the environments."""

    @abc.abstractmethod
    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        """Brings the environments back to a snapshot, once the driver's own state is restored."""

    def trace(self) -> None:
        """Finds the mistakes that only show when the code is traced. Nothing is allocated."""
        _ = self.loop.shapes, self.loop.metric_names
