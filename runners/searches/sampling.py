"""Asks Optuna for a batch of trials.

Each batch has a new study in memory, filled from the search's record, and a sampler seeded by the
number of trials. So nothing of Optuna's is stored, and a resumed search asks for the same trials.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from runners.searches import halving
from runners.searches.spaces import Space
from runners.storage.searches import Search, Trial
from runners.support import extras

# Among few values, the model may go on proposing those that have been tried.
_REPEATS_BEFORE_RANDOM = 3


def require_optuna() -> Any:
    return extras.require("optuna", "search", "A search")


def ask(search: Search, space: Space, count: int) -> list[Trial]:
    """Returns trials whose values no other has. The space must have that many left."""
    optuna = require_optuna()
    seed = int(np.random.SeedSequence([search.seeds[0], len(search.trials)]).generate_state(1)[0])
    model, at_random = (
        optuna.samplers.TPESampler(seed=seed),
        optuna.samplers.RandomSampler(seed ^ 1),
    )
    distributions = {name: space[name].distribution(optuna) for name in sorted(space)}
    tried = {tuple(trial.values[name] for name in space) for trial in search.trials}
    new: list[Trial] = []
    with _quiet(optuna):
        study = optuna.create_study(direction="minimize", sampler=model)
        for number, share in sorted(halving.shares_ahead(search).items()):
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
