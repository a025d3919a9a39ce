"""The `Run` that hooks get while it trains, and the calls to them."""

import contextlib
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np

from agents import Agent, AgentState, InputError, Policy
from agents.policy.policy import create_policy
from replay_memory.devices import on_device
from replay_memory.records import Tree
from replay_memory.ring import BufferState
from runners.core.loop import Loop
from runners.experiment.experiment import Experiment
from runners.experiment.progress import check_metric_names
from runners.experiment.run import Hook, Run
from runners.run_spec.spec import RunSpec
from runners.storage.folder import Claim
from runners.storage.logs import METRICS, read_lines

Outcome = Literal["finished", "stopped", "failed"]
# It lies in a run's folder from before `on_start` until after `on_end`.
UNFINISHED = ".hooks_unfinished"


def has_unfinished_hooks(folder: Path) -> bool:
    return (folder / UNFINISHED).exists()


class LiveRun(Run):
    """It exists only if the run has hooks."""

    def __init__(self, experiment: Experiment, claim: Claim) -> None:
        super().__init__(experiment.folder)
        self._experiment, self._claim, self._driver = experiment, claim, experiment.driver
        self._started: list[Hook] = []
        self.saved_lines = read_lines(claim.path / METRICS)
        self._line: dict[str, Any] | None = None
        self._logged: dict[str, float | None] = {}
        self.wants_to_stop = False
        self.has_work_left = False  # A hook sets it, so that a repeated sweep opens the run again.
        self.outcome: Outcome | None = None

    def call_on_start(self) -> None:
        with self._claim.writing(UNFINISHED):
            (self._claim.path / UNFINISHED).touch()
        for hook in self._experiment.settings.hooks:
            hook.on_start(self)
            self._started.append(hook)

    def call_on_iteration(self, line: dict[str, Any]) -> None:
        """Adds what the hooks log to `line`, even if one of them fails."""
        self._line = line
        try:
            for name in self._logged:
                self._check_name(name)
            for hook in self._started:
                hook.on_iteration(self)
        finally:
            line.update({name: own for name, own in self._logged.items() if name not in line})
            self._line, self._logged = None, {}

    def call_on_saved(self, line: dict[str, Any]) -> None:
        self.saved_lines.append(line)
        for hook in self._started:
            hook._on_saved(self)

    def call_on_end(self, outcome: Outcome) -> None:
        """Every hook that started gets its call, once, whatever the others raise."""
        self.outcome, started, self._started = outcome, self._started, []
        with contextlib.ExitStack() as calls:
            for hook in reversed(started):
                calls.callback(hook.on_end, self)
        if outcome == "finished" and not self.has_work_left:
            with self._claim.writing(UNFINISHED):
                (self._claim.path / UNFINISHED).unlink(missing_ok=True)

    @property
    def _clock(self) -> int:
        return self._driver.step

    @property
    def metrics(self) -> list[dict[str, Any]]:
        present = [] if self._line is None else [{**self._line, **self._logged}]
        return [*map(dict, self.saved_lines), *present]

    @property
    def agent(self) -> Agent:
        return self._experiment.agent

    @property
    def policy(self) -> Policy:
        origin = self._experiment.policy_origin(self.env_steps)
        return create_policy(self.agent.unwrapped, self._states()[1].params, origin)

    def log(self, name: str, value: float) -> None:
        if self.outcome is not None:
            raise InputError(f"run.log({name!r}) has no line left to add to, as the run has ended.")
        number = np.asarray(value)
        if not isinstance(name, str) or number.size != 1 or number.dtype.kind not in "biuf":
            raise InputError(f"run.log takes a name and one number, but {name!r} has {value!r}.")
        self._check_name(name)
        self._logged[name] = float(number.item()) if math.isfinite(number.item()) else None

    def stop(self) -> None:
        self.wants_to_stop = True

    def _check_name(self, name: str) -> None:
        if name in (self._line or ()):
            raise InputError(f"run.log({name!r}) names a metric that the run logs. Rename it.")
        check_metric_names([name])

    @property
    def spec(self) -> RunSpec:
        return self._experiment.spec

    def _sample(self, seed: int, size: int) -> Tree:
        with self._experiment.hosts.asking("sample", seed, size):
            return super()._sample(seed, size)

    def _states(self) -> tuple[Loop, AgentState, BufferState]:
        if not hasattr(self._driver, "agent_state"):
            raise InputError(
                "A run in a vmapped batch has its weights only during its own hooks' calls. Keep "
                f"run.policy from such a call, or use load_run({str(self.base_dir)!r})."
            )
        driver = self._driver
        return driver.loop, on_device(driver.agent_state), driver.state.buffer_state
