"""Groups the runs that differ only by seed and task, and names each group by what sets it apart."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from runners.reports.runs import LoggedRun
from runners.run_spec.settings import Place

Key = TypeVar("Key", bound=Hashable)


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    label: str
    runs_by_task: dict[str, list[LoggedRun]]

    def scores(self, task: str) -> list[float]:
        return [run.score for run in self.runs_by_task.get(task, []) if run.score is not None]


def group_runs(runs: Sequence[LoggedRun]) -> list[Group]:
    """Settings that vary only between tasks split no group, so presets compare across tasks."""
    by_agent = _split(runs, lambda run: run.agent)
    return [group for own in by_agent.values() for group in _group_agent(own, len(by_agent) > 1)]


def differing_settings(groups: Sequence[Group], task: str) -> list[dict[str, Any]]:
    """Returns a row for each setting that differs on a task, with each group's value or None."""
    samples = {g.label: run for g in groups for run in g.runs_by_task.get(task, [])[:1]}
    samples = {label: run for label, run in samples.items() if run.bindings}
    rows = {}
    for place in _differing(list(samples.values())):
        values = {label: _value(run, place) for label, run in samples.items()}
        names = (run.bindings[place].name for run in samples.values() if place in run.bindings)
        name = " / ".join(dict.fromkeys(names))
        rows[name, *values.values()] = {"setting": name, "values": values}
    return sorted(rows.values(), key=lambda row: None in row["values"].values())


def _group_agent(runs: list[LoggedRun], has_rivals: bool) -> list[Group]:
    places = _distinguishing(runs)
    groups = _split(runs, lambda run: (run.changes, *(_value(run, place) for place in places)))
    labels = [_label(own[0], places, has_rivals) for own in groups.values()]
    return [
        Group(label, _split(own, lambda run: run.task))
        for label, own in zip(_numbered(labels), groups.values(), strict=True)
    ]


def _distinguishing(runs: list[LoggedRun]) -> list[Place]:
    """Picks few settings that tell apart all the runs of a task that any setting does."""
    cells = list(_split(runs, lambda run: (run.task, run.changes)).values())
    chosen = []
    while candidates := list(dict.fromkeys(place for cell in cells for place in _differing(cell))):
        best = max(candidates, key=lambda place: len(_refine(cells, place)))
        chosen.append(best)
        cells = _refine(cells, best)
    return chosen


def _refine(cells: list[list[LoggedRun]], place: Place) -> list[list[LoggedRun]]:
    return [part for cell in cells for part in _split(cell, lambda r: _value(r, place)).values()]


def _differing(runs: list[LoggedRun]) -> list[Place]:
    places = dict.fromkeys(place for run in runs for place in run.bindings)
    return [place for place in places if len({_value(run, place) for run in runs}) > 1]


def _label(run: LoggedRun, places: list[Place], has_rivals: bool) -> str:
    bindings = [run.bindings[place] for place in places if place in run.bindings]
    parts = [f"{name}={value}" for name, value in bindings]
    names_agent = any(part.startswith(f"{run.agent}.") for part in parts)
    if not parts or (has_rivals and not names_agent):
        parts.insert(0, run.agent)
    return ", ".join([*parts, *run.changes])


def _numbered(labels: list[str]) -> Iterable[str]:
    seen = collections.Counter[str]()
    for label in labels:
        seen[label] += 1
        yield label if seen[label] == 1 else f"{label} ({seen[label]})"


def _value(run: LoggedRun, place: Place) -> str | None:
    return run.bindings[place].value if place in run.bindings else None


def _split(
    runs: Iterable[LoggedRun], key: Callable[[LoggedRun], Key]
) -> dict[Key, list[LoggedRun]]:
    parts: dict[Key, list[LoggedRun]] = {}
    for run in runs:
        parts.setdefault(key(run), []).append(run)
    return parts
