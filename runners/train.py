"""Trains an agent. The same command on the same folder resumes.

  python -m runners.train --gin_files=configs/classic/dqn_cartpole.gin \\
      --gin_bindings='DQNAgent.gamma=0.995' --base_dir=runs/first
"""

import contextlib
import os
import sys

if __name__ == "__main__" and not {"-h", "--help", "--dry_run"} & set(sys.argv):
    # The imports below take seconds.
    with contextlib.suppress(OSError, AttributeError):
        os.write(sys.stdout.fileno(), b"Starting: loading JAX and building the run.\n")

from collections.abc import Callable
from typing import Any

from absl import flags

from runners import run_experiment
from runners.experiment.python.new_run import train
from runners.experiment.python.stored_run import load_run
from runners.experiment.run import Run
from runners.support import command, coordinator

__all__ = ["Run", "launch_experiment", "load_run", "train"]

_GIN_FILES = flags.DEFINE_multi_string("gin_files", [], "A gin file. Repeatable; later wins.")
_GIN_BINDINGS = flags.DEFINE_multi_string("gin_bindings", [], "A binding, over files. Repeatable.")
_BASE_DIR = flags.DEFINE_string(
    "base_dir", None, "The folder to write. Default: a new one in runs/."
)
_AGENT_NAME = flags.DEFINE_string("agent_name", None, "Short for binding create_agent.agent_name.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Check and print the setup; write nothing.")


def bindings_in_flags() -> list[str]:
    name = _AGENT_NAME.value
    chosen = [] if name is None else [f"create_agent.agent_name = {name!r}"]
    return [*_GIN_BINDINGS.value, *chosen]


def launch_experiment(
    create_runner_fn: Callable[..., Any] = run_experiment.create_runner,
    create_agent_fn: Callable[..., Any] | None = None,
) -> None:
    """Loads the flags' configs, and runs `create_runner_fn(base_dir[, create_agent_fn])`."""
    # A notebook or a test may set the flags by assignment, and never parse a command line.
    flags.FLAGS.mark_as_parsed()
    run_experiment.load_gin_configs(_GIN_FILES.value, bindings_in_flags())
    if create_agent_fn is None:
        runner = create_runner_fn(_BASE_DIR.value)
    else:
        runner = create_runner_fn(_BASE_DIR.value, create_agent_fn)
    if _DRY_RUN.value:
        print(runner.dry_run())
    else:
        runner.run_experiment()


def _main() -> None:
    with command.call_with_flags(coordinator.joined):
        launch_experiment()


if __name__ == "__main__":
    # A user's module may import this one, which would define the flags again.
    sys.modules.setdefault("runners.train", sys.modules[__name__])
    coordinator.define_flags()
    command.run(_main, __doc__)
