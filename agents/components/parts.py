"""Names the parts of an agent's parameters by their paths, such as 'torso' or 'actor/encoder'."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import jax

from agents.components.statistics import BATCH_STATS, STATISTICS, TARGET
from agents.errors import InputError, nearest
from replay_memory.records import Tree

# These statistics are laid out as the weights are, and belong to the same parts.
_OF_A_PART = re.compile(rf"(^|(?<=/)){STATISTICS}/({BATCH_STATS}|{TARGET})/")
_OF_A_ROLE = re.compile(r"(?:^|(?<=/))(actor|critic)_encoder(?=/|$)")
_MOST_LISTED = 40


def path_of(key: str) -> str:
    """Returns the path of the array that a file keeps under this key."""
    return _OF_A_ROLE.sub(r"\1/encoder", _OF_A_PART.sub("", key))


def map_with_path(function: Callable[..., Any], params: Tree, *others: Tree) -> Tree:
    """Is `jax.tree.map`, with each array's path as the first argument."""

    def call(keys: Any, *leaves: Any) -> Any:
        return function(path_of(jax.tree_util.keystr(keys, simple=True, separator="/")), *leaves)

    return jax.tree.map_with_path(call, params, *others)


def shapes(params: Tree) -> dict[str, tuple[int, ...]]:
    """Returns each array's shape, by path. It leaves out the statistics that belong to no part."""
    found: dict[str, tuple[int, ...]] = {}
    map_with_path(lambda path, leaf: found.update({path: tuple(leaf.shape)}), params)
    return {path: shape for path, shape in found.items() if STATISTICS not in path.split("/")}


def is_within(path: str, part: str) -> bool:
    return f"{path}/".startswith(f"{part}/")


def every_part(paths: Iterable[str]) -> list[str]:
    """Returns these arrays' paths, and those of the parts that hold them."""
    split = [path.split("/") for path in paths]
    return sorted({"/".join(names[: i + 1]) for names in split for i in range(len(names))})


def find(setting: str, name: str, paths: Iterable[str]) -> list[str]:
    """Returns the part whose path is `name` or, if there is none, all whose paths end in it."""
    paths, wanted = set(paths), path_of(name)
    known = every_part(paths)
    found = [wanted] if wanted in known else [own for own in known if own.endswith(f"/{wanted}")]
    if found:
        return found
    listed = [own for own in known if own not in paths or "/" not in own]
    shown = sorted(sorted(listed, key=lambda own: own.count("/"))[:_MOST_LISTED])
    guess = f" Did you mean {match!r}?" if (match := nearest(wanted, known)) else ""
    raise InputError(
        f"{setting} has {name!r}, which is no part of the parameters.{guess} The parts are: "
        f"{', '.join(shown)}{', ...' if len(listed) > len(shown) else '.'}"
    )
