"""Lets a run keep the spaces that it began with."""

import contextlib
import json
from pathlib import Path

from agents.policy import description
from runners.environments.spec import EnvironmentSpec
from runners.storage.folder import RECORD


def as_begun(spec: EnvironmentSpec, folder: Path) -> EnvironmentSpec:
    """Returns the spec with the environment's declared spaces, if the stored run has those.

    Such a run began without the mask of `action_masks()`, or with huge bounds taken literally.
    """
    if spec.declared_spaces in (None, (spec.observation_space, spec.action_space)):
        return spec
    assert spec.declared_spaces is not None
    declared = dict(zip(("observation_space", "action_space"), spec.declared_spaces, strict=True))
    # In a sweep, the folder holds one run for each seed.
    file = next(folder.glob(f"seed_*/{RECORD}"), folder / RECORD)
    # A missing or damaged record is dealt with when the run opens.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        fields = json.loads(file.read_bytes())["settings"]["agent"]["fields"]
        fields = fields["agent"]["fields"] if "agent" in fields else fields
        if all(fields[role] == description.describe(space) for role, space in declared.items()):
            return spec._replace(**declared)  # type: ignore[arg-type]
    return spec
