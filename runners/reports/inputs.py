"""Finds the runs and the published baselines under the user's paths, and those that are missing."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from agents.errors import InputError
from runners.reports import baselines, trials
from runners.reports.logged_run import MISSING, REPEAT, LoggedRun
from runners.reports.runs import read_run
from runners.storage import sweeps
from runners.storage.checkpoints import CHECKPOINTS
from runners.storage.folder import CONFIG, RECORD
from runners.storage.logs import METRICS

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
    whole = collections.defaultdict[Path, dict[Path, list[LoggedRun]]](dict)
    for source, own in sources.items():
        if not own.flaws:
            whole[source.parent][source] = own.runs
    runs = [
        run
        for source, own in sources.items()
        for run in own.runs or _stand_ins(source, whole[source.parent])
    ]
    runs = trials.named(_with_one_code_a_sweep(runs))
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


def _stand_ins(source: Path, beside: dict[Path, list[LoggedRun]]) -> Iterator[LoggedRun]:
    """A seed's folder belongs with those beside it. A game's file has the agents of the others."""
    if seed := _SEED_FOLDER.fullmatch(source.name):
        for run in next((beside[own] for own in beside if _SEED_FOLDER.fullmatch(own.name)), []):
            yield run.missing_sibling(str(source), seed=int(seed[1]))
    elif source.is_file():
        game, variant = baselines.game_and_variant(source)
        files = (own for own in beside if own.is_file())
        alike = (beside[own] for own in files if baselines.game_and_variant(own)[1] == variant)
        for run in next(alike, []) if game else []:
            name = f"{source}: {run.name.rpartition(': ')[2]}"
            yield run.missing_sibling(name, task=game, game=game)


def _with_one_code_a_sweep(runs: list[LoggedRun]) -> list[LoggedRun]:
    """A sweep's runs differ in their code only by --allow_code_change."""
    firsts: dict[tuple[Path, str], str] = {}

    def alike(run: LoggedRun) -> LoggedRun:
        sweep = Path(run.name).resolve().parent.parent
        if not (sweep / sweeps.RECORD).is_file():
            return run
        code = {name: firsts.setdefault((sweep, name), own) for name, own in run.code.items()}
        return dataclasses.replace(run, code=code)

    return [alike(run) if run.code else run for run in runs]


def _without_copies(runs: list[LoggedRun]) -> list[LoggedRun]:
    """A published run has no seed, so a copy of its file is known by its values."""
    seen, kept = set(), []
    for run in runs:
        if run.is_published and run.left_out != MISSING:
            values = run.log.column(run.score_key).tobytes()
            identity = run.agent, run.task, run.name.rpartition("#")[2], values
            run = dataclasses.replace(run, left_out=REPEAT) if identity in seen else run
            seen.add(identity)
        kept.append(run)
    return kept
