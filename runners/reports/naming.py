"""Names tasks and files by just enough to tell them apart, and by no path of the user's machine."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import PurePath

from runners.reports.runs import LoggedRun
from runners.run_spec.settings import Setting

_QUOTED = re.compile(r"(?<=')[^']+(?=')")


def named(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """Gives each run's task the arguments that differ among the runs on its environment."""
    runs = _with_short_paths(_with_files_named(runs))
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


def short_paths(paths: Collection[PurePath]) -> dict[PurePath, PurePath]:
    """Returns each absolute path's shortest ending that no other path has."""
    counts = collections.Counter(p.parts[i:] for p in set(paths) for i in range(len(p.parts)))

    def shortest(path: PurePath) -> PurePath:
        endings = (path.parts[i:] for i in reversed(range(1, len(path.parts))))
        return PurePath(*next((own for own in endings if counts[own] == 1), path.parts))

    return {path: shortest(path) if path.is_absolute() else path for path in paths}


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
