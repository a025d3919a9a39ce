"""Fills in flags such as `eval_is_success`, which a run logs only once some episode has set them.

Otherwise a seed that never succeeds would be missing from a success rate.
"""

import collections
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from runners.reports.logged_run import LoggedRun
from runners.reports.statistics import Floats

_OF_INFO = re.compile(r"(train|eval)_(?!(return|length|episodes)(/|$))")


def with_unset_flags(runs: Sequence[LoggedRun]) -> list[LoggedRun]:
    """A flag is a key whose every value on a task is a share of its line's episodes."""
    is_flag = collections.defaultdict[str, dict[str, bool]](dict)
    for run in runs:
        known = is_flag[run.task]
        for key in filter(_OF_INFO.match, run.log.columns):
            known[key] = known.get(key, True) and _is_share(run, key)
    return [_filled(run, [key for key, own in is_flag[run.task].items() if own]) for run in runs]


def _episodes(run: LoggedRun, key: str) -> Floats:
    return run.log.column(f"{key.partition('_')[0]}_episodes")


def _is_share(run: LoggedRun, key: str) -> bool:
    if f"{key}/episodes" in run.log.columns or key.endswith("/episodes"):
        return False
    has_value = ~np.isnan(values := run.log.column(key))
    shares, counts = values[has_value], (values * _episodes(run, key))[has_value]
    return bool(((shares >= 0) & (shares <= 1)).all() and np.allclose(counts, counts.round()))


def _filled(run: LoggedRun, flags: Sequence[str]) -> LoggedRun:
    columns = {}
    for key in flags:
        values = run.log.column(key)
        if (is_unset := np.isnan(values) & (_episodes(run, key) > 0)).any():
            columns[key] = np.where(is_unset, 0.0, values)
    return dataclasses.replace(run, log=run.log._replace(columns=run.log.columns | columns))
