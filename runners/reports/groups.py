"""Groups the runs that differ only by seed and task, and names tasks and groups."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from runners.reports.logged_run import REPEAT, TRIAL, LoggedRun
from runners.run_spec.code import SCRIPT
from runners.run_spec.settings import Place, Setting

_QUOTED = re.compile(r"(?<=')[^']+(?=')")
Key = TypeVar("Key", bound=Hashable)


def with_labels(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Gives each run's task the arguments that differ among the runs on its environment."""
    runs = _with_short_paths(_with_files_named(_with_unused_alike(runs)))
    variants: dict[str, list[Mapping[str, str]]] = collections.defaultdict(list)
    for run in runs:
        if run.task_arguments is not None and run.task_arguments not in variants[run.task]:
            variants[run.task].append(run.task_arguments)

    def label(run: LoggedRun) -> str:
        rivals, own = variants[run.task], run.task_arguments
        if own is None:
            # Dopamine's baselines have sticky actions.
            sticky = [other for other in rivals if other.get("sticky_actions") != "False"]
            if len(sticky) != 1:
                return f"{run.task} (Dopamine's)" if rivals else run.task
            own = sticky[0]
        differing = [f"{k}={v}" for k, v in own.items() if any(o.get(k) != v for o in rivals)]
        return f"{run.task} ({', '.join(differing)})" if differing else run.task

    return [dataclasses.replace(run, task=label(run)) for run in runs]


def with_code_versions(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Sets apart the runs of each version of a module that differs among some task's runs.

    A script is also edited to add seeds or steps, so only its classes and functions count.
    """
    versions = {(run.task, name, own) for run in runs for name, own in run.code.items()}
    counts = collections.Counter((task, name) for task, name, _ in versions)
    edited = {name for (_, name), count in counts.items() if count > 1 and name != SCRIPT}

    def marks(run: LoggedRun) -> list[str]:
        return [f"{name} #{own[:6]}" for name, own in run.code.items() if name in edited]

    return [dataclasses.replace(run, changes=(*run.changes, *marks(run))) for run in runs]


def short_paths(paths: Collection[PurePath]) -> dict[PurePath, PurePath]:
    """Returns each absolute path's shortest ending that no other path has."""
    counts = collections.Counter(p.parts[i:] for p in set(paths) for i in range(len(p.parts)))

    def shortest(path: PurePath) -> PurePath:
        endings = (path.parts[i:] for i in reversed(range(1, len(path.parts))))
        return PurePath(*next((own for own in endings if counts[own] == 1), path.parts))

    return {path: shortest(path) if path.is_absolute() else path for path in paths}


def _with_unused_alike(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Earlier releases and a search's batches record no unused settings, but equal runs may."""
    defaults: dict[Hashable, dict[Place, Setting]] = collections.defaultdict(dict)
    for run in runs:
        bound = dict(run.as_bound)
        defaults[run.as_bound] |= {
            place: own
            for place, own in run.bindings.items()
            if place[0] == "agent" and bound.get(place, own) != own
        }
    return [
        dataclasses.replace(run, bindings=run.bindings | defaults[run.as_bound]) for run in runs
    ]


def _with_files_named(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Equal contents go by the first of their paths. Other contents there get their checksum."""
    paths = {checksum: path for run in reversed(runs) for checksum, path in run.paths.items()}
    uses = collections.Counter(paths.values())
    names = {own: path if uses[path] == 1 else f"{path} #{own[:8]}" for own, path in paths.items()}
    return [_with_texts(run, lambda text: names.get(text, text)) for run in runs]


def _with_short_paths(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    texts = {text for run in runs for text in _texts(run)}
    found = {own: PurePath(own) for text in texts for own in _QUOTED.findall(text)}
    short = short_paths([path for path in found.values() if path.is_absolute()])

    def shorten(match: re.Match[str]) -> str:
        return short[path].as_posix() if (path := found[match[0]]) in short else match[0]

    shortened = {text: _QUOTED.sub(shorten, text) for text in texts}
    return [_with_texts(run, shortened.__getitem__) for run in runs]


def _texts(run: LoggedRun) -> Iterable[str]:
    settings = (*run.bindings.values(), *run.incidental)
    return *(own.value for own in settings), *(run.task_arguments or {}).values(), *run.changes


def _with_texts(run: LoggedRun, new: Callable[[str], str]) -> LoggedRun:
    arguments = run.task_arguments
    return dataclasses.replace(
        run,
        bindings={place: Setting(name, new(text)) for place, (name, text) in run.bindings.items()},
        incidental=[Setting(name, new(text)) for name, text in run.incidental],
        task_arguments=arguments and {key: new(text) for key, text in arguments.items()},
        changes=tuple(map(new, run.changes)),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    label: str
    runs_by_task: dict[str, list[LoggedRun]]


def group_runs(runs: Sequence[LoggedRun]) -> list[Group]:
    """Settings that vary only between tasks split no group, so presets compare across tasks."""
    named = _split((r for r in runs if r.label), lambda r: ", ".join([str(r.label), *r.changes]))
    by_agent = _split((run for run in runs if not run.label), lambda run: run.agent)
    has_rivals = len(by_agent) > 1 or bool(named)
    return [
        *(_group(label, own) for label, own in named.items()),
        *(group for own in by_agent.values() for group in _group_agent(own, has_rivals)),
    ]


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
    return list(map(_group, _numbered(labels), groups.values()))


def _group(label: str, runs: list[LoggedRun]) -> Group:
    """Of the runs on one task with one seed, only the one that got furthest counts."""
    seeded = (run for run in runs if run.seed is not None and run.left_out != TRIAL)
    repeats = set[LoggedRun]()
    for alike in _split(seeded, lambda run: (run.task, run.seed)).values():
        repeats |= set(alike) - {max(alike, key=lambda run: run.steps.max(initial=0))}
    marked = (dataclasses.replace(run, left_out=REPEAT) if run in repeats else run for run in runs)
    return Group(label, _split(marked, lambda run: run.task))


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
