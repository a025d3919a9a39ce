"""Reads the runs of older format versions as those of today. No other file knows their formats.

Agents' descriptions and parameters are upgraded by `agents.policy.upgrade`.
"""

import contextlib
import dataclasses
import json
import re
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from agents.agent import Agent
from agents.errors import InputError, notices_to
from agents.policy import description, tensor_file, upgrade
from agents.policy.tensor_file import Arrays, Contents
from agents.settings import credentials
from runners.environments.spec import EnvironmentSpec
from runners.gin_config import frozen
from runners.gin_config.frozen import FrozenConfig, Texts
from runners.run_spec import settings
from runners.run_spec.changes import UNSET
from runners.run_spec.spec import Described, RunSpec
from runners.storage.folder import CONFIG, RECORD

# A run from before one of these had what is now its default.
_LATER_RUNNER_FIELDS: Described = {
    "envs_per_worker": 1,
    "replay_on_host": None,
    "num_devices": 1,
    "overlap": False,
    "evaluation_mode": "greedy",
    "hooks": [],
    "task_name": None,
    "schedule_steps": None,
    "allow_clipped_returns": None,
    "max_wall_seconds": None,
    "debug_nans": False,
    "initial_parts": None,
}
_LATER_GYM_PARAMETERS = ("reset_options", "seed_range", "reset_pool_period")
# A missing or damaged record is dealt with when the run opens.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)

# Each is a pattern and its replacement.
_RENAMED_IN_3 = [
    (r"^(state/)?loop/fault$", r"\1loop/error_flag"),
    (r"^(state/)?loop/ring\b", r"\1loop/buffer_state"),
    (r"^environments/course\b", "environments/curricula_state"),
]
_MOVED_IN_2 = [
    *upgrade.MOVED_PARAMETERS,
    # What lay among the counters of an agent with reward signals or cloning.
    (r"^agent/counters/agent/", "agent/counters/"),
    (r"^agent/counters/signals/", "agent/signals/"),
    (r"^agent/counters/cloning/", "agent/cloning_optimizer/"),
    (r"^agent/counters/expert/", "agent/demonstrations/"),
]
# An optimizer's state for statistics, which was always zero, and a copy of the last rewards.
_DROPPED_IN_2 = re.compile(r"agent/optimizer_state/.*\binput_moments/.*|loop/pending/stack/rewards")


def record(data: Described, folder: Path) -> Described:
    """Upgrades the contents of a folder's run.json."""
    if data["format_version"] >= 3:
        return data
    old, config = data["settings"], FrozenConfig()
    with contextlib.suppress(OSError, SyntaxError, tokenize.TokenError):
        config = frozen.read_file((folder / CONFIG).read_text("utf-8-sig", errors="replace"))
    agent = old["agent"]
    # The user's classes may not be imported, as in a report.
    with contextlib.suppress(InputError), notices_to(lambda message: None):
        agent = upgrade.agent(agent, data["format_version"])
    environment, evaluation = _environment(old["environment"]), _environment(old["evaluation"])
    made = {
        key: text
        for key, text in old.get("made_by_factory", {}).items()
        if not credentials.is_credential(key, text if '"' in text else None)
    }
    trains_only = old["runner"]["fields"].get("evaluates") is False
    schedule = "continuous_train" if trains_only else "continuous_train_and_eval"
    new = {
        "schedule": "offline" if "dataset" in old else schedule,
        "agent": credentials.removed_from(agent),
        "environment": environment,
        "evaluation": evaluation,
        "made_by_factory": credentials.removed_from(made),
        "factory_arguments": {} if _knows_its_environment(old, environment | evaluation) else None,
        "own_bindings": settings.own_bindings(config, agent, [*environment, *evaluation]),
        "checksums": {},
        "gin": {"bindings": config.texts, "imports": config.imports, "left_out": {}},
    }
    code: Described = {
        "env_steps": 0,
        "git_commit": data.get("git_commit"),
        "git_dirty": None,
        "modules": {},
    }
    return {
        **data,
        "settings": {"dataset": None, "reference_scores": None, **old, **new},
        "changes": _changes(data.get("changes", [])),
        "code": [code],
    }


def spec(data: Described) -> RunSpec:
    """Returns the spec of an upgraded record, with the default of each field that came later."""
    stored = RunSpec.from_json(data["settings"])
    return dataclasses.replace(
        stored,
        # An old config.gin tells only in comments what it lacks, so `build` resolves it anew.
        config=dataclasses.replace(
            stored.config, origins=None if data["format_version"] >= 3 else {}
        ),
        runner={**_LATER_RUNNER_FIELDS, **stored.runner},
        agent=upgrade.with_later_fields(stored.agent),
        preset=data.get("preset"),
    )


def completed(old: RunSpec, version: int, new: RunSpec) -> RunSpec:
    """Whoever resumes an old run vouches for what it did not record, so `new` supplies that."""
    if version >= 3:
        return old

    def with_constants(before: Texts, now: Texts) -> Texts:
        return {**before, **{key: now[key] for key in _with_constants(before) if key in now}}

    return dataclasses.replace(
        old,
        environment=with_constants(old.environment, new.environment),
        evaluation=with_constants(old.evaluation, new.evaluation),
        made_by_factory=old.made_by_factory or new.made_by_factory,
        factory_arguments=new.factory_arguments,
        own_bindings=new.own_bindings,
        checksums=new.checksums,
    )


def first_version(data: Described) -> int:
    """Returns the format version in which a run began."""
    return int(data.get("first_format_version") or data["format_version"])


def spaces_it_began_with(present: EnvironmentSpec, folder: Path) -> EnvironmentSpec:
    """Returns the spec with the environment's declared spaces, if the stored run has those.

    Such a run began without the mask of `action_masks()`, or with huge bounds taken literally.
    """
    if present.declared_spaces in (None, (present.observation_space, present.action_space)):
        return present
    assert present.declared_spaces is not None
    declared = dict(
        zip(("observation_space", "action_space"), present.declared_spaces, strict=True)
    )
    with contextlib.suppress(*_UNREADABLE):
        fields = _oldest_record(folder)["settings"]["agent"]["fields"]
        fields = fields["agent"]["fields"] if "agent" in fields else fields
        if all(fields[role] == description.describe(space) for role, space in declared.items()):
            return present._replace(**declared)  # type: ignore[arg-type]
    return present


def layers_it_began_with(agent: Agent, folder: Path) -> Agent:
    """Returns the agent with the layers that format version 1 gave it, if its run began there."""
    try:
        version = first_version(_oldest_record(folder))
    except _UNREADABLE:
        return agent
    described = description.describe(agent)
    earlier = upgrade.agent(described, version)
    return agent if earlier == described else description.rebuild(earlier)


def agent_it_began_with(folder: Path) -> Described | None:
    """Returns the description of a stored run's agent, whose schedules have their `steps`.

    Before version 3, presets gave those. So a new point or trial takes them from an older one.
    """
    with contextlib.suppress(*_UNREADABLE):
        return dict(_oldest_record(folder)["settings"]["agent"])
    with contextlib.suppress(StopIteration, *_UNREADABLE):
        whole = next(own for own in folder.parents if any(map(Path.exists, _markers(own))))
        other = json.loads(next(whole.glob(f"**/seed_*/{RECORD}")).read_bytes())
        return other["settings"]["agent"] if first_version(other) < 3 else None
    return None


def _markers(folder: Path) -> list[Path]:
    return [folder / "sweep.json", folder / "search.json"]


def checkpoint(saved: Contents) -> Contents:
    """Upgrades all that does not depend on the agent. `state` does the rest."""
    saved = saved._replace(arrays=_with_game_state(saved.arrays))
    if saved.version >= 3:
        return saved
    header = {**saved.header, "tracks": _renamed(saved.header["tracks"])}
    sums = header.pop("tally")
    header["metric_sums"] = _with_counts(*sums) if saved.version == 1 else sums
    if evaluated_on := header["progress"].get("evaluated_on"):
        own = {"Runner.evaluation_mode": "greedy"} | evaluated_on
        mode = {"Runner.evaluation_mode": repr(own.pop("Runner.evaluation_mode"))}
        header["progress"] = {**header["progress"], "evaluated_on": _environment(own) | mode}
    return saved._replace(header=header, arrays=_renamed(saved.arrays))


def state(
    saved: Contents, paths: Iterable[str], track_paths: Iterable[str]
) -> tuple[Arrays, dict[str, Any]]:
    """Returns a checkpoint's arrays and its tracks' chunks, given the paths that are wanted."""
    arrays, tracks = tensor_file.section(saved.arrays, "state"), saved.header["tracks"]
    if saved.version > 1:
        return arrays, tracks
    arrays = upgrade.moved(arrays, paths := set(paths), _MOVED_IN_2)
    kept = {p: array for p, array in arrays.items() if p in paths or not _DROPPED_IN_2.fullmatch(p)}
    return kept, upgrade.moved(tracks, track_paths, _MOVED_IN_2)


def _environment(texts: Texts) -> dict[str, str]:
    later = {
        key.replace("backend", name): "None"
        for key in texts
        if key.endswith("create_gym_environment.backend")
        for name in _LATER_GYM_PARAMETERS
    }
    return frozen.comparable_texts({**later, **texts})


def _knows_its_environment(old: Described, texts: Texts) -> bool:
    """A factory's arguments were recorded only by Gymnasium, and a constant's value never."""
    factory, made = old["runner"]["fields"].get("create_environment_fn"), old.get("made_by_factory")
    if not factory or factory.startswith("@"):
        return not _with_constants(texts)
    if not made:
        return False
    is_registered = re.search(r"-v\d+$", made["name"])
    is_bare = made.get("argument wrappers") in ("[]", '["TimeLimit"]')
    return factory.strip("'") == made["name"] or bool(is_registered and is_bare)


def _with_constants(texts: Texts) -> list[str]:
    return [key for key, text in texts.items() if frozen.macros_in(text) - texts.keys()]


def _changes(changes: list[Described]) -> list[Described]:
    """Turning evaluation on or off was listed as a change of each of its bindings."""
    switched = {
        own["env_steps"]
        for own in changes
        if own["setting"].endswith("_name") and UNSET in (own["old"], own["new"])
    }
    return [
        credentials.removed_from(own)
        for own in changes
        if not (own["setting"].startswith("eval/") and own["env_steps"] in switched)
        and not credentials.is_credential(own["setting"], own["new"])
    ]


def _oldest_record(folder: Path) -> Any:
    # In a sweep, the folder holds one run for each seed.
    files = sorted(folder.glob(f"seed_*/{RECORD}")) or [folder / RECORD]
    return min((json.loads(file.read_bytes()) for file in files), key=first_version)


def _renamed(by_path: Mapping[str, Any]) -> dict[str, Any]:
    for old, new in _RENAMED_IN_3:
        by_path = {re.sub(old, new, path): entry for path, entry in by_path.items()}
    return dict(by_path)


def _with_game_state(arrays: Arrays) -> Arrays:
    """A `Game` kept its round beside the players' returns, where now any game's own state lies."""
    old, new = (f"environments/episodes/env/{name}" for name in ("round", "game"))
    if old not in arrays or "state/loop/pending/stack/acts" not in arrays:
        return arrays
    return {new if path == old else path: array for path, array in arrays.items()}


def _with_counts(totals: dict[str, float], updates: int) -> list[Any]:
    """Adds each metric's count: the updates, or for 'loss/a' those that 'new_updates/a' counts."""
    counts = {
        name: int(totals.get(f"new_updates/{name.partition('/')[2]}", updates)) for name in totals
    }
    return [totals, updates, counts]
