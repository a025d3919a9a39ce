"""Lets a run keep the spaces that it began with."""

import contextlib
import json
from pathlib import Path

from agents.policy import description
from runners.environments.spec import Traits
from runners.storage.folder import RECORD


def as_begun(traits: Traits, folder: Path) -> Traits:
    """Returns the traits with the environment's declared spaces, if the stored run has those.

    Such a run began without the mask of `action_masks()`, or with huge bounds taken literally.
    """
    if traits.declared_spaces in (None, (traits.observation_space, traits.action_space)):
        return traits
    assert traits.declared_spaces is not None
    declared = dict(zip(("observation_space", "action_space"), traits.declared_spaces, strict=True))
    # In a sweep, the folder holds one run for each seed.
    file = next(folder.glob(f"seed_*/{RECORD}"), folder / RECORD)
    # A missing or damaged record is dealt with when the run opens.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        fields = json.loads(file.read_bytes())["settings"]["agent"]["fields"]
        fields = fields["agent"]["fields"] if "agent" in fields else fields
        if all(fields[role] == description.describe(space) for role, space in declared.items()):
            return traits._replace(**declared)  # type: ignore[arg-type]
    return traits
