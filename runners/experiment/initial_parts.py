"""Picks the arrays that `Runner.initial_parts` asks for, from any agent's or a plain file's."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from agents.components import parts
from agents.components.statistics import OBSERVATIONS, STATISTICS, TARGET
from agents.errors import InputError, notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays

_SETTING = "Runner.initial_parts"
_MOMENTS = f"{STATISTICS}/{OBSERVATIONS}"
_MOST_LISTED = 8


def pick(
    names: Mapping[str, str], wanted: Mapping[str, Any], saved: Arrays, file: str, is_plain: bool
) -> Arrays:
    """Returns arrays for some keys of `wanted`. `names` lead from our parts to the file's.

    A plain file need not say whether its network read standardised observations.
    """
    # A target network starts as a copy of the online one, so the file's own is not read.
    online = {key: array for key, array in saved.items() if f"{STATISTICS}/{TARGET}/" not in key}
    ours, theirs = ({parts.path_of(k): a for k, a in own.items()} for own in (wanted, online))
    picked: Arrays = {}
    for own, other in sorted(_pairs(names, parts.shapes(ours), parts.shapes(theirs), file)):
        given = {own + p.removeprefix(other): a for p, a in _within(theirs, other).items()}
        if misfits := tensor_file.misfits(_within(ours, own), given):
            listed = [*misfits[:_MOST_LISTED], *(["..."] if misfits[_MOST_LISTED:] else [])]
            problem = f"{other!r} in {file} does not fit this agent's {own!r}:"
            cure = f"\nBind the file's network, or name only the layers that fit in {_SETTING}."
            raise InputError("\n  ".join([problem, *listed]) + cure)
        picked |= given | _moments_for(own, other, ours, theirs, file, is_plain)
    found = {key: picked.get(parts.path_of(key)) for key in wanted}
    return {k: np.asarray(a, wanted[k].dtype) for k, a in found.items() if a is not None}


def _pairs(
    names: Mapping[str, str], ours: Collection[str], theirs: Collection[str], file: str
) -> Iterator[tuple[str, str]]:
    """One part of the file may serve several of ours, such as an actor's and a critic's torso."""
    for name, in_file in names.items():
        own_parts = parts.find(_SETTING, name, ours)
        others = parts.find(f"For {file}, {_SETTING}", in_file, theirs)
        for own in own_parts:
            if own not in others and len(others) > 1:
                raise InputError(
                    f"In {file}, {in_file!r} could be {' or '.join(others)}. Say which, as in "
                    f"{_SETTING} = {{{name!r}: {others[0]!r}}}."
                )
            yield own, own if own in others else others[0]


def _moments_for(
    own: str, other: str, ours: Mapping[str, Any], theirs: Arrays, file: str, is_plain: bool
) -> Arrays:
    """Returns the statistics by which the file's part had its observations standardised."""
    (prefix, wanted), (_, saved) = _moments_of(own, ours), _moments_of(other, theirs)
    if bool(wanted) != bool(saved) and (saved or not is_plain):
        learnt, gets = ("standardised", "raw") if saved else ("raw", "standardised")
        raise InputError(
            f"{other!r} in {file} has learnt from {learnt} observations, but would get {gets} "
            f"ones. Bind the agent's normalize_observations = {bool(saved)}."
        )
    sizes = {path: array.size for path, array in saved.items()}
    unfit = {path.rpartition("/")[0] for path in wanted if sizes.get(path) != wanted[path].size}
    if saved and unfit:
        notice(f"{file} saw other observations, so the statistics of the new ones start afresh.")
    return {
        prefix + path: saved[path].reshape(like.shape)
        for path, like in wanted.items()
        if path.rpartition("/")[0] not in unfit
    }


def _moments_of(part: str, arrays: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns where they lie, and each by the rest of its path. In a team, a player has its own."""
    for prefix in (f"{part.partition('/')[0]}/{_MOMENTS}", _MOMENTS):
        if found := _within(arrays, prefix):
            return prefix, {path.removeprefix(prefix): array for path, array in found.items()}
    return "", {}


def _within(arrays: Mapping[str, Any], part: str) -> dict[str, Any]:
    return {path: array for path, array in arrays.items() if parts.is_within(path, part)}
