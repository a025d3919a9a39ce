"""Lets a run keep the spaces and the layers that it began with, where a new run would differ."""

import contextlib
import json
from pathlib import Path
from typing import Any

from agents.agent import Agent
from agents.policy import description, upgrade
from runners.environments.spec import EnvironmentSpec
from runners.storage.folder import RECORD, first_version

# A missing or damaged record is dealt with when the run opens.
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)


def environment_spec(spec: EnvironmentSpec, folder: Path) -> EnvironmentSpec:
    """Returns the spec with the environment's declared spaces, if the stored run has those.

    Such a run began without the mask of `action_masks()`, or with huge bounds taken literally.
    """
    if spec.declared_spaces in (None, (spec.observation_space, spec.action_space)):
        return spec
    assert spec.declared_spaces is not None
    declared = dict(zip(("observation_space", "action_space"), spec.declared_spaces, strict=True))
    with contextlib.suppress(*_UNREADABLE):
        fields = _oldest_record(folder)["settings"]["agent"]["fields"]
        fields = fields["agent"]["fields"] if "agent" in fields else fields
        if all(fields[role] == description.describe(space) for role, space in declared.items()):
            return spec._replace(**declared)  # type: ignore[arg-type]
    return spec


def agent(built: Agent, folder: Path) -> Agent:
    """Returns the agent with the layers that format version 1 gave it, if its run began there."""
    try:
        if first_version(_oldest_record(folder)) > 1:
            return built
    except _UNREADABLE:
        return built
    described = description.describe(built)
    earlier = upgrade.agent(described)
    return built if earlier == described else description.rebuild(earlier)


def _oldest_record(folder: Path) -> Any:
    # In a sweep, the folder holds one run for each seed.
    files = sorted(folder.glob(f"seed_*/{RECORD}")) or [folder / RECORD]
    return min((json.loads(file.read_bytes()) for file in files), key=first_version)
