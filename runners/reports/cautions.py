"""Says what would make a comparison mislead."""

import collections
from collections.abc import Iterable, Iterator

from runners.reports import comparisons, statistics
from runners.reports.runs import LoggedRun
from runners.reports.study import Study
from runners.storage.searches import FRESH

# Up to here, over 2.5% of resamples have the lowest score as their IQM, and as many the highest.
_MOST_SEEDS_FOR_A_RANGE = 4
_MOST_SEEDS_TO_DOUBT = 5


def of_study(study: Study) -> Iterator[str]:
    for folder in study.searches:
        yield (
            f"The trials in {folder} were chosen by their scores, so the best of those are too "
            f"high. For scores to quote, report on {folder / FRESH}."
        )
    yield from of_seed_counts(len(g.scores(task)) for g in study.groups for task in g.runs_by_task)
    if len(study.tasks) > 1 and (tied := comparisons.tied_tasks(study.groups, study.tasks)):
        yield (
            f"All runs tie on {', '.join(tied)}. Such a task has no scale, so it is left out of "
            "the min-max normalised scores."
        )
    for task in study.tasks:
        yield from of_task(task, [r for g in study.groups for r in g.runs_by_task.get(task, [])])
    for cell, runs in study.cells():
        seeds = [run.seed for run in runs if run.seed is not None]
        if len(set(seeds)) < len(seeds):
            yield (
                f"{cell['group']} on {cell['task']} repeats a seed, so its intervals are too "
                "narrow."
            )


def of_seed_counts(counts: Iterable[int]) -> Iterator[str]:
    fewest = min((count for count in counts if count >= statistics.MIN_SEEDS), default=None)
    if fewest is None or fewest > _MOST_SEEDS_TO_DOUBT:
        return
    is_range = fewest <= _MOST_SEEDS_FOR_A_RANGE
    flaw = "is just the range of their scores" if is_range else "is too narrow"
    yield (
        f"With {fewest} seeds, the interval of a task's score {flaw}, and holds the true value "
        "less often than 95% of the time. Run more seeds before you rely on it."
    )


def of_task(task: str, runs: Iterable[LoggedRun]) -> Iterator[str]:
    scored = [run for run in runs if run.score is not None]
    if len({run.score_key for run in scored}) > 1:
        yield f"On {task}, some scores are evaluation returns and some training returns."
    versions = collections.Counter(name for name, _ in {v for r in scored for v in r.code.items()})
    if edited := sorted(name for name, count in versions.items() if count > 1):
        yield f"On {task}, the runs differ in the code of {', '.join(edited)}."
    steps = [int(run.steps[-1]) for run in scored]
    if steps and min(steps) < 0.9 * max(steps):
        yield f"On {task}, final scores come from runs of {min(steps):,} to {max(steps):,} steps."
    for run, last in zip(scored, steps, strict=True):
        if run.has_stale_score:
            yield (
                f"{run.name} has no finite {run.score_key} after step {run.scored_at:,} of "
                f"{last:,}, so its score comes from earlier ones."
            )


def first_few(cautions: Iterable[str], most: int = 10) -> list[str]:
    """Shortens the list for a terminal."""
    every = list(cautions)
    rest = f"There are {len(every) - most} more cautions, which an .html report lists."
    return [*every[:most], rest] if len(every) > most + 1 else every
