"""Successive halving (Jamieson and Talwalkar, 2016): of the trials at a rung, a third go on.

Trials wait at a rung until a third of them fill a batch. So the runs of a round share a clock,
as a vmapped program needs, and no place idles for a trial that was stopped.
"""

from runners.storage.searches import Search, Trial

FACTOR = 3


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
