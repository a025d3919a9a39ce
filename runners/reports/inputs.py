"""Finds the runs and the published baselines under the user's paths, and those that are missing."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from agents.errors import InputError
from runners.reports import baselines
from runners.reports.logged_run import MISSING, REPEAT, TRIAL, LoggedRun
from runners.reports.runs import read_run
from runners.storage import searches, sweeps
from runners.storage.checkpoints import CHECKPOINTS
from runners.storage.folder import CONFIG, RECORD
from runners.storage.logs import METRICS

_MARKERS = sweeps.RECORD, searches.RECORD
_SEED_FOLDER = re.compile(r"seed_?(\d+)")


@dataclasses.dataclass
class Inputs:
    """`flaws` name what could not be read. Where its group is known, `runs` has a stand-in."""

    runs: list[LoggedRun] = dataclasses.field(default_factory=list)
    flaws: list[str] = dataclasses.field(default_factory=list)


def find_runs(paths: Iterable[Path]) -> Inputs:
    """Returns each run once, however many of the paths lead to it."""
    found: dict[Path, tuple[Path, Inputs]] = {}
    for path in paths:
        for source, own in _read(path).items():
            found.setdefault(source.resolve(), (source, own))
    if not found:
        raise InputError("Give at least one folder of runs, such as runs/first. See --help.")
    sources = dict(found.values())
    for source, own in sources.items():
        own.runs = own.runs or list(_stand_ins(source, sources))
    runs = [run for own in sources.values() for run in own.runs]
    runs = _with_trials_named(_with_one_code_a_point(runs))
    return Inputs(_without_copies(runs), [flaw for own in sources.values() for flaw in own.flaws])


def _read(path: Path) -> dict[Path, Inputs]:
    """One damaged run does not cost a sweep its report."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder of a run or a sweep.")
    if not path.is_dir():
        return {path: Inputs(*baselines.read_baselines(path))}
    found = {}
    for source in sorted(set(_sources(path)), key=_natural_order):
        try:
            is_file = source.is_file()
            own = baselines.read_baselines(source) if is_file else ([read_run(source)], [])
            found[source] = Inputs(*own)
        except baselines.OtherFileError:
            continue
        except InputError as error:
            found[source] = Inputs(flaws=[error.message])
    if not found:
        raise InputError(
            f"{path} holds no run: there is no {RECORD} at any depth. Give the --base_dir of a run "
            "or a sweep that has started."
        )
    if not any(own.runs for own in found.values()):
        raise InputError(next(iter(found.values())).flaws[0])
    return found


def _sources(top: Path) -> Iterator[Path]:
    """Yields the folders that are or should be runs, and the files that may be baselines."""
    visited = set[str]()
    for name, children, files in os.walk(top, followlinks=True):
        folder = Path(name)
        if (real := os.path.realpath(folder)) in visited:
            children.clear()
            continue
        visited.add(real)
        has_files = {RECORD, METRICS} & set(files) or (CONFIG in files and CHECKPOINTS in children)
        if has_files or (_SEED_FOLDER.fullmatch(folder.name) and not children and folder != top):
            yield folder
        elif sweeps.RECORD in files:
            with contextlib.suppress(InputError):
                yield from (folder / run for batch in sweeps.read_batches(folder) for run in batch)
        else:
            jsons = (folder / file for file in files if file.lower().endswith(".json"))
            yield from (file for file in jsons if _may_be_baselines(file))


def _may_be_baselines(file: Path) -> bool:
    if baselines.game_and_variant(file)[0]:
        return True
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return b'"Iteration"' in opened.read(200)
    return False


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def _stand_ins(source: Path, sources: dict[Path, Inputs]) -> Iterator[LoggedRun]:
    """A seed's folder belongs with those beside it. A game's file has the agents of the others."""
    beside = (
        (other, own.runs)
        for other, own in sources.items()
        if other.parent == source.parent and own.runs and not own.flaws
    )
    if source.is_file():
        game, variant = baselines.game_and_variant(source)
        alike = (
            r for p, r in beside if p.is_file() and baselines.game_and_variant(p)[1] == variant
        )
        for run in next(alike, []) if game else []:
            name = f"{source}: {run.name.rpartition(': ')[2]}"
            yield run.missing_sibling(name, task=game, game=game)
    elif seed := _SEED_FOLDER.fullmatch(source.name):
        for run in next((own for other, own in beside if _SEED_FOLDER.fullmatch(other.name)), []):
            yield run.missing_sibling(str(source), seed=int(seed[1]))


def _with_one_code_a_point(runs: list[LoggedRun]) -> list[LoggedRun]:
    """The seeds of a sweep's point differ in their code only by --allow_code_change."""
    firsts: dict[Path, LoggedRun] = {}

    def alike(run: LoggedRun) -> LoggedRun:
        point = Path(run.name).resolve().parent
        if not any((own / name).is_file() for own in point.parents for name in _MARKERS):
            return run
        return dataclasses.replace(run, code=firsts.setdefault(point, run).code)

    return [alike(run) if run.code else run for run in runs]


def _with_trials_named(runs: list[LoggedRun]) -> list[LoggedRun]:
    """One drawn number would tell a search's trials apart too, and would hide the others.

    Trials were chosen by their scores, so only their fresh seeds are scored.
    """

    @functools.cache
    def search_of(folder: Path) -> Path | None:
        if (folder / searches.RECORD).is_file():
            return folder
        return None if folder == folder.parent else search_of(folder.parent)

    paths = {run: Path(run.name).resolve() for run in runs if run.task_arguments is not None}
    owners = {run: search for run, path in paths.items() if (search := search_of(path.parent))}
    folders = list(dict.fromkeys(owners.values()))
    top = Path(os.path.commonpath(folders)) if folders else Path()

    def named(run: LoggedRun) -> LoggedRun:
        first, *rest = paths[run].relative_to(owners[run]).parts
        is_fresh = first == searches.FRESH and rest
        label = (owners[run].relative_to(top) / (rest[0] if is_fresh else first)).as_posix()
        return dataclasses.replace(run, label=label, left_out=run.left_out if is_fresh else TRIAL)

    return [named(run) if run in owners else run for run in runs]


def _without_copies(runs: list[LoggedRun]) -> list[LoggedRun]:
    """A published run has no seed, so a copy of its file is known by its values."""
    seen, kept = set(), []
    for run in runs:
        if run.task_arguments is None and run.left_out != MISSING:
            values = run.log.column(run.score_key).tobytes()
            identity = run.agent, run.task, run.name.rpartition("#")[2], values
            run = dataclasses.replace(run, left_out=REPEAT) if identity in seen else run
            seen.add(identity)
        kept.append(run)
    return kept
