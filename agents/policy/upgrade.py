"""Reads the agents, policies and models of older releases as those of today.

Format version 2 keeps running statistics under "statistics", and a game's rewards outside its
observation. It also runs the code of an `MLP` subclass in places where version 1 took only its
layers' sizes. In version 3, a policy file has its parameters' layout.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from agents.actor_critic.replay_actor_critic import ReplayActorCritic
from agents.components import statistics
from agents.errors import InputError, notice
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.networks import MLP
from agents.networks.torsos import has_own_code, has_own_layers
from agents.policy import description
from agents.policy.tensor_file import Arrays, Contents
from agents.settings import annotations, credentials, dropped_settings
from replay_memory.records import Tree

Described = dict[str, Any]

_STATISTICS = {
    "input_moments": statistics.OBSERVATIONS,
    "observation_moments": statistics.OBSERVATIONS,
    "return_moments": statistics.RETURNS,
}
# Each is a pattern and its replacement.
MOVED_PARAMETERS = [(rf"\b{old}/", f"statistics/{new}/") for old, new in _STATISTICS.items()]
_OBSERVATION_OF_A_GAME = {"players", "acts", "rewards", "terminated", "truncated"}


def moved(
    saved: Mapping[str, Any], wanted: Iterable[str], moves: Iterable[tuple[str, str]]
) -> dict[str, Any]:
    """Returns the entries by their new paths. A move counts only if it leads to a wanted path."""
    wanted, moves = set(wanted), list(moves)

    def new_path(path: str) -> str:
        candidates = [path, *(re.sub(old, new, path) for old, new in moves)]
        return next((candidate for candidate in candidates if candidate in wanted), path)

    return {new_path(path): entry for path, entry in saved.items()}


def model(saved: Contents, params: Tree) -> tuple[Described, Tree]:
    """Returns a saved model's description and parameters."""
    network = _with_cells(saved.header["network"])
    if saved.version > 1:
        return network, params
    if network["class"] in ("QNetwork", "Standalone") and "module" not in network:
        for old in _STATISTICS.keys() & params.keys():
            params = statistics.put(params, _STATISTICS[old], params[old])
            del params[old]
    return _from_version_1(network, set()), params


def parameters(saved: Contents, wanted: Iterable[str]) -> Arrays:
    """Returns a policy's arrays, given the paths that its agent has today."""
    return moved(saved.arrays, wanted, MOVED_PARAMETERS) if saved.version == 1 else saved.arrays


def layout(policy: Contents) -> Tree:
    """Returns the structure of a policy's parameters. Before version 3, paths alone tell it."""
    if policy.version >= 3:
        return policy.header["layout"]
    tree: dict[str, Any] = {}
    for *parents, name in (path.split("/") for path in policy.arrays):
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = 0
    return tree


def agent(data: Described, version: int) -> Described:
    """Returns the description of the same agent, and tells of any own code that stays left out."""
    left_out: set[str] = set()
    result: Described = _from_version_1(data, left_out) if version == 1 else data
    for name in sorted(left_out):
        notice(
            f"this agent comes from a release that built plain layers in place of {name}'s own "
            "code, so it keeps them. A new run uses that code."
        )
    return result


def with_later_fields(data: Any) -> Any:
    """Adds the default of each field that a class has gained since `data`, and drops the lost."""
    if isinstance(data, list):
        return [with_later_fields(item) for item in data]
    if not (isinstance(data, dict) and "class" in data):
        return data
    fields = {name: with_later_fields(value) for name, value in data["fields"].items()}
    # Nothing is known of a class that is not imported.
    with contextlib.suppress(InputError):
        cls = description.find_class(data["class"], data.get("module"))
        fields = {
            name: value for name, value in fields.items() if name not in dropped_settings(cls)
        }
        fields |= {name: v for name, v in _described_defaults(cls).items() if name not in fields}
    return {**data, "fields": fields}


@functools.cache
def _described_defaults(cls: type) -> Described:
    defaults = {}
    for name in annotations(cls):
        with contextlib.suppress(InputError):
            default = getattr(cls, name, dataclasses.MISSING)
            if not credentials.is_credential(name, default):
                defaults[name] = description.describe(default)
    return defaults


def _with_cells(data: Any) -> Any:
    """An encoder used to name its cell, and to hold that cell's size."""
    if not (isinstance(data, dict) and "class" in data):
        return data
    fields = {name: _with_cells(value) for name, value in data["fields"].items()}
    if data["class"] in ("Encoder", "QNetwork") and "memory_size" in fields:
        size, name = fields.pop("memory_size"), fields["cell"]
        fields["cell"] = name and {"class": name.upper(), "fields": {"size": size}}
    return {**data, "fields": fields}


def _from_version_1(data: Any, left_out: set[str]) -> Any:
    """It may be given its own result. Adds to `left_out` the classes whose code is left out."""
    if isinstance(data, list):
        return [_from_version_1(item, left_out) for item in data]
    if not (isinstance(data, dict) and "fields" in data):
        return data
    fields = {name: _from_version_1(value, left_out) for name, value in data["fields"].items()}
    if data.get("space") == "Dict" and set(fields) == _OBSERVATION_OF_A_GAME:
        del fields["rewards"]
    if "class" in data and "module" not in data:
        _rename_fields(data["class"], fields)
    if "class" in data and "network" in fields:
        _leave_out_own_code(data, fields, left_out)
    return {**data, "fields": fields}


def _rename_fields(name: str, fields: Described) -> None:
    if name == "PolicyHead" and "spread" in fields:
        fields["std"] = fields.pop("spread")
    if name == "QNetwork" and fields.pop("normalize_observations", False):
        fields["normalizer"] = {"class": "RecentNormalizer", "fields": {}}
    if name == "Standalone" and "observation_clip" in fields:
        normalizer = {
            "class": "VectorNormalizer",
            "fields": {"clip": fields.pop("observation_clip")},
        }
        fields["encoder"]["fields"]["normalizer"] = normalizer


def _leave_out_own_code(owner: Described, fields: Described, left_out: set[str]) -> None:
    """Describes the plain layers that version 1 built for a subclass of `MLP`."""

    def as_plain_mlp(mlp: Any) -> Described:
        left_out.add(mlp["class"])
        fields = {name: own for name, own in mlp["fields"].items() if name in annotations(MLP)}
        return {"class": "MLP", "fields": fields}

    network, trunk = fields["network"], fields.get("trunk")
    if _class_name(network) == "MultiInputWithTrunk":
        plain = as_plain_mlp(network["fields"]["trunk"])["fields"]
        image_network = network["fields"]["image_network"]
        network = {"class": "MultiInput", "fields": {**plain, "image_network": image_network}}
    if _is_own_mlp(network) or _is_own_mlp(trunk):
        cls = description.find_class(owner["class"], owner.get("module"))
        if issubclass(cls, JointLearner) and _has(has_own_code, network):
            network = as_plain_mlp(network)
        elif issubclass(cls, ReplayActorCritic) and _has(has_own_code, trunk):
            fields["trunk"] = as_plain_mlp(trunk)
        elif issubclass(cls, ReplayActorCritic) and not trunk and _has(has_own_layers, network):
            fields["trunk"] = as_plain_mlp(network)
            network = {**network, "fields": {**network["fields"], "hidden_sizes": []}}
    fields["network"] = network


def _class_name(data: Any) -> str | None:
    return data.get("class") if isinstance(data, dict) else None


def _is_own_mlp(data: Any) -> bool:
    if not (_class_name(data) and "module" in data):
        return False
    return issubclass(description.find_class(data["class"], data["module"]), MLP)


def _has(test: Any, data: Any) -> bool:
    return _is_own_mlp(data) and bool(test(description.rebuild(data)))
