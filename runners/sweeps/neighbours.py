"""Decides whether runs whose environments are on the host may share a process and a program."""

import contextlib
import itertools
import pickle
import random
import statistics
from collections.abc import Callable

import jax
import numpy as np

from runners.drivers import compiler_options
from runners.drivers.host import HostDriver
from runners.environments.host.adapter import SeparateEnvironments
from runners.experiment.experiment import Experiment
from runners.support.errors import RunError

_TRIED_STEPS, _TIMED_STEPS = 100, 9
# Beyond this, a batch saves little, and its environments would wait for each other.
_SLOWEST_STEP_SECONDS = 1e-3


def may_share(experiment: Experiment) -> bool:
    """Goes by the settings. A simulator may hang if it is opened twice, so that must be known."""
    settings, driver = experiment.settings, experiment.driver
    assert isinstance(driver, HostDriver)
    if (
        settings.overlap
        or driver.goal_check
        or type(driver.environments) is not SeparateEnvironments
    ):
        return False
    if compiler_options.has_large_images(experiment.agent.observation_space):
        return False
    return bool(experiment.evaluation or settings.num_envs > 1 or driver.environments.is_gymnasiums)


def check(build: Callable[[], Experiment]) -> None:
    """Tries two runs that are built for the purpose, since an environment may count its steps."""
    with contextlib.closing(build()) as first:
        # After a draw, a generator's state differs from any that a seed gives.
        np.random.random(), random.random()
        before = _global_generators()
        with contextlib.closing(build()) as second:
            _play(first, second)
    if _global_generators() != before:
        raise RunError("Their environments share a global random generator.")


def _global_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _play(first: Experiment, second: Experiment) -> None:
    """Plays the first's environments alone, and then in turn with the second's."""
    assert isinstance(first.driver, HostDriver) and isinstance(second.driver, HostDriver)
    alone, seconds = [], []
    for step in itertools.islice(first.driver.random_steps(0), _TRIED_STEPS):
        alone.append(step.result)
        seconds.append(step.seconds)
        if len(seconds) == _TIMED_STEPS and statistics.median(seconds) > _SLOWEST_STEP_SECONDS:
            raise RunError("Their environments are too slow to gain from a batch.")
    in_turn = zip(alone, first.driver.random_steps(0), second.driver.random_steps(1), strict=False)
    if any(_as_bytes(before) != _as_bytes(now.result) for before, now, _ in in_turn):
        raise RunError("Their environments share something, such as a random generator.")


def _as_bytes(step: object) -> list[bytes]:
    return [leaf.tobytes() for leaf in jax.tree.leaves(step)]
