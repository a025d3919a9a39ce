"""Chooses a search's trials: new ones by Optuna, and those that go on by successive halving.

Trials wait at a rung until a third of them fill a batch. So the runs of a round share a clock,
as a vmapped program needs, and no place idles for a trial that was stopped.

Each batch has a new study in memory, filled from the search's record, and a sampler seeded by the
number of trials. So nothing of Optuna's is stored, and a resumed search asks for the same trials.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from runners.searches.spaces import Space
from runners.storage.searches import Search, Trial
from runners.support import extras

FACTOR = 3
# Among few values, the model may go on proposing those that have been tried.
_REPEATS_BEFORE_RANDOM = 3


def rungs(num_iterations: int, first: int | None) -> list[int]:
    """By default the first is a ninth of a run. None after it lies in the run's second half."""
    found = [first or max(round(num_iterations / FACTOR**2), 1)]
    while 2 * FACTOR * found[-1] <= num_iterations:
        found.append(FACTOR * found[-1])
    return [*(rung for rung in found if rung < num_iterations), num_iterations]


def promote(search: Search, batch_size: int, at_least: int, expects_more: bool) -> bool:
    """Sets the best trials of one rung running, and stops its others. Returns whether it did."""
    waiting: dict[int, list[Trial]] = {}
    for trial in search.having("waiting"):
        waiting.setdefault(len(trial.results) - 1, []).append(trial)
    ready = [rung for rung, own in waiting.items() if len(own) >= FACTOR * batch_size]
    if not ready and (expects_more or not waiting):
        return False
    rung = max(ready) if ready else min(waiting)
    count = max(-(-len(waiting[rung]) // FACTOR), at_least)
    for place, trial in enumerate(search.ranked(waiting[rung], rung)):
        trial.state = "running" if place < count else "stopped"
    return True


def shares_ahead(search: Search) -> dict[int, float]:
    """Estimates, for each trial by number, the share of all trials that are better.

    Scores of different rungs cannot be compared, but places can: the middle of a rung that only
    the best third have reached has a sixth of all trials ahead of it. A failure is behind them all.
    """
    shares = {}
    for rung in range(len(search.rungs)):
        reached = search.ranked([own for own in search.trials if len(own.results) > rung], rung)
        for place, trial in enumerate(reached):
            shares[trial.number] = (place + 0.5) / len(reached) / FACTOR**rung
    return shares | {trial.number: 1.0 for trial in search.having("failed")}


def require_optuna() -> Any:
    return extras.require("optuna", "search", "A search")


def ask(search: Search, space: Space, count: int) -> list[Trial]:
    """Returns trials whose values no other has. The space must have that many left."""
    optuna = require_optuna()
    seed = int(np.random.SeedSequence([search.seeds[0], len(search.trials)]).generate_state(1)[0])
    model = optuna.samplers.TPESampler(seed=seed)
    at_random = optuna.samplers.RandomSampler(seed ^ 1)
    distributions = {name: space[name].distribution(optuna) for name in sorted(space)}
    tried = {tuple(trial.values[name] for name in space) for trial in search.trials}
    new: list[Trial] = []
    with _quiet(optuna):
        study = optuna.create_study(direction="minimize", sampler=model)
        for number, share in sorted(shares_ahead(search).items()):
            values = search.trials[number].values
            params = {name: space[name].value(values[name]) for name in distributions}
            told = optuna.trial.create_trial(
                params=params, distributions=distributions, value=share
            )
            study.add_trial(told)
        for number in range(len(search.trials), len(search.trials) + count):
            for repeats in itertools.count():
                study.sampler = model if repeats < _REPEATS_BEFORE_RANDOM else at_random
                asked = study.ask(distributions)
                texts = tuple(own.text(asked.params[name]) for name, own in space.items())
                if texts not in tried:
                    break
                study.tell(asked, state=optuna.trial.TrialState.FAIL)
            tried.add(texts)
            new.append(Trial(number, dict(zip(space, texts, strict=True))))
    return new


@contextlib.contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
