"""The ways to start a run. Each takes a dict of gin's text by name, and a folder."""

import ast
import signal
from collections.abc import Callable
from typing import NamedTuple

import gin
import pytest

from runners.errors import Interrupted
from runners.run_experiment import JaxEnvironment, JaxGame
from runners.search import search
from runners.sweep import sweep
from runners.train import load_run, train
from tests.runners.gin_config.commands import run_train

MODULES = "tests.doors.strict", "tests.doors.features"


def _bindings(settings):
    imports = [f"import {module}" for module in MODULES]
    return [*imports, *(f"{name} = {value}" for name, value in settings.items())]


def _factory(settings):
    return gin.get_configurable(settings["Runner.create_environment_fn"].removeprefix("@"))


def is_compiled(settings):
    return "OfflineRunner.dataset" in settings or issubclass(
        _factory(settings), JaxEnvironment | JaxGame
    )


def by_command(settings, folder):
    outcome = run_train(f"--base_dir={folder}", *_bindings(settings))
    # A stopped command expects its process to end, and a later signal would get that killed.
    signal.set_wakeup_fd(-1)
    if outcome.status:
        raise SystemExit(f"Status {outcome.status}. {outcome.err}")


def by_train(settings, folder):
    """What has an argument of its own goes there, and the rest in a file in place of a preset."""
    rest = dict(settings)
    agent = ast.literal_eval(rest.pop("create_agent.agent_name"))
    del rest["Runner.create_environment_fn"]
    keywords = {
        name.partition(".")[2]: ast.literal_eval(rest.pop(name))
        for name in ("Runner.training_steps", "Runner.num_envs", "OfflineRunner.dataset")
        if name in rest
    }
    steps = keywords["training_steps"] * int(rest.pop("Runner.num_iterations"))
    (file := folder.with_suffix(".gin")).write_text("\n".join(_bindings(rest)))
    train(agent, _factory(settings), steps=steps, base_dir=folder, gin_files=[file], **keywords)


def by_load_run(settings, folder):
    load_run(folder, imports=MODULES).train()


def by_sweep(settings, folder):
    """Two seeds make a batch. With workers, a second would only be the same job again."""
    seeds = 1 if "Runner.worker_processes" in settings else 2
    sweep([], _bindings(settings), folder, seeds=seeds, processes=1)


def by_search(settings, folder):
    """Its one trial has the settings' own value. It pauses at the first rung, and goes on."""
    space = [f"Adam.learning_rate=[{settings['Adam.learning_rate']}]"]
    counts = dict.fromkeys(["trials", "seeds", "finalists", "fresh_seeds", "processes"], 1)
    search([], _bindings(settings), folder, space=space, **counts)


class Door(NamedTuple):
    call: Callable
    ending: Callable  # Returns a context that expects the way in which a stopped call ends.
    number: signal.Signals = signal.SIGTERM
    stopped_in: tuple[int, ...] = (1,)  # Iterations. A signal in the first comes in the warm-up.
    last_call: Callable | None = None  # Finishes the run, in place of `call`.
    run: str = "."  # The folder of the run that is stopped, below the door's.
    has_jobs: bool = False


def _interrupted():
    return pytest.raises(Interrupted, match="SIGTERM")


DOORS = {
    "command": Door(by_command, lambda: pytest.raises(SystemExit, match="Status 143")),
    "python": Door(
        by_train, lambda: pytest.raises(KeyboardInterrupt), signal.SIGINT, (0, 2), by_load_run
    ),
    "sweep": Door(by_sweep, _interrupted, run="base/seed_0", has_jobs=True),
    "search": Door(by_search, _interrupted, run="trial_000/seed_0", has_jobs=True),
}
