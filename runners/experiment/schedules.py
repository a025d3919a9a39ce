"""Chooses the kind of runner."""

from collections.abc import Callable
from typing import Any, Literal

import gin

from agents.settings import checked
from runners.experiment.offline_runner import OfflineRunner
from runners.experiment.runner import Runner, TrainRunner

Schedule = Literal["continuous_train_and_eval", "continuous_train", "offline"]
RUNNERS: dict[str, Callable[..., Runner]] = {
    cls.schedule: cls for cls in (Runner, TrainRunner, OfflineRunner)
}


@gin.configurable(allowlist=["schedule"])
@checked
def create_runner(
    base_dir: Any = None,
    create_agent_fn: Callable[..., Any] | None = None,
    schedule: Schedule = "continuous_train_and_eval",
) -> Runner:
    """Creates a `Runner`, a `TrainRunner` for 'continuous_train', or an `OfflineRunner`."""
    given = {"base_dir": base_dir, "create_agent_fn": create_agent_fn}
    return RUNNERS[schedule](**{name: value for name, value in given.items() if value is not None})
