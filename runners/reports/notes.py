"""Says how a study's numbers came about, wherever that is not plain from a table."""

from collections.abc import Iterable, Iterator

from runners.reports import comparisons, scoring
from runners.reports.logged_run import DIVERGED, REPEAT, TRIAL
from runners.reports.scoring import NO_SCORE, Scoring
from runners.reports.study import Study
from runners.run_spec.code import SCRIPT


def bases(study: Study) -> Iterator[str]:
    """Yields the kind of return, the step and the window, once for the tasks that share them."""
    tasks: dict[str, list[str]] = {}
    for task, own in study.scorings.items():
        if own.basis:
            tasks.setdefault(str(own.basis), []).append(task)
    for basis, own_tasks in tasks.items():
        yield basis if len(tasks) == 1 else f"{', '.join(own_tasks)}: {basis}"


def of_study(study: Study) -> Iterator[str]:
    yield from study.flaws
    yield from of_scores(study)


def of_scores(study: Study) -> Iterator[str]:
    if any(run.left_out == TRIAL for run in study.runs()):
        yield "A search's trials were chosen by their scores, so only its fresh seeds are scored."
    for own in study.scorings.values():
        yield from _of_task(own)
    if len(study.tasks) > 1 and (tied := comparisons.tied_tasks(study.scorings)):
        yield (
            f"All runs tie on {', '.join(tied)}. Such a task has no scale, so it is left out of "
            "the min-max normalised scores."
        )


def shortfall(task: Scoring, label: str) -> str | None:
    """Says why a group has fewer scores than runs."""
    causes, count = task.shortfall(label), task.count(label)
    if not count.is_short or causes[NO_SCORE] == count.total:
        return None
    listed = ", ".join(
        f"{n} {cause}" for cause, n in causes.items() if cause not in (REPEAT, TRIAL)
    )
    text = f"{label} on {task.task} has {count} runs ({listed})."
    if causes[DIVERGED] and (worst := task.worst(task.key)) is not None:
        text += f" A diverged run counts as {worst:.4g}, the worst value logged on the task."
    return text


def early_stops(task: Scoring, label: str) -> str | None:
    runs = [run for run in task.runs[label] if not run.left_out]
    if not (stopped := sum(run.has_stopped_early for run in runs)):
        return None
    return (
        f"{stopped} of the {len(runs)} runs of {label} on {task.task} stopped early. Such a run "
        "keeps its last score, or the return that reached its target."
    )


def _of_task(task: Scoring) -> Iterator[str]:
    for label in task.runs:
        yield from filter(None, [shortfall(task, label)])
        yield from filter(None, [early_stops(task, label)])
        if repeats := task.shortfall(label)[REPEAT]:
            yield f"{label} on {task.task} counts each seed once. Repeats left out: {repeats}."
    if run := task.holding_back():
        yield f"On {task.task}, all runs are scored where the shortest ends: {run.name}."
    runs = [run for own in task.runs.values() for run in own if not run.left_out]
    if (
        task.metric == scoring.RETURN
        and len({r.score_key for r in runs if r.score is not None}) > 1
    ):
        name = scoring.name_of(task.key).lower()
        yield f"On {task.task}, some runs have no evaluation. All are scored by their {name}."
    for label, own in task.runs.items():
        if len({run.code[SCRIPT] for run in own if SCRIPT in run.code}) > 1:
            yield f"{label} on {task.task} has runs from different versions of your script."


def first_few(notes: Iterable[str], most: int = 10) -> list[str]:
    """Shortens the list for a terminal."""
    every = list(notes)
    rest = f"There are {len(every) - most} more notes, which an .html report lists."
    return [*every[:most], rest] if len(every) > most + 1 else every
