"""run.json: a run's spec, with the history of its settings and its code."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from agents.policy import tensor_file
from runners.run_spec.changes import Change
from runners.run_spec.code import Modules
from runners.run_spec.spec import INCIDENTAL, RunSpec
from runners.storage import folder, upgrade
from runners.storage.folder import CONFIG, RECORD, Claim

_KIND = "levodopa run"
_CONDITIONS = ("versions", "device", "conditions")


@dataclasses.dataclass(frozen=True)
class Record:
    """Each entry of `changes` and `code` has the `env_steps` from which it holds.

    Attributes:
        changes: The `setting`, with its `old` and its `new` value.
        code: The `git_commit`, `git_dirty`, and a checksum of each of the user's `modules`.
        conditions: The machine and the libraries.
    """

    spec: RunSpec
    changes: Sequence[dict[str, Any]] = ()
    code: Sequence[dict[str, Any]] = ()
    conditions: dict[str, Any] = dataclasses.field(default_factory=dict)
    format_version: int = tensor_file.FORMAT_VERSION
    first_format_version: int = tensor_file.FORMAT_VERSION

    @property
    def modules(self) -> Modules:
        """The user's code that trained it last."""
        return self.code[-1]["modules"] if self.code else {}

    @property
    def changes_of_method(self) -> list[str]:
        """What sets the run apart from one that had its present settings throughout."""
        found = (
            (own["env_steps"], Change(own["setting"], own["old"], own["new"]))
            for own in self.changes
        )
        return [f"{c} at step {step:,}" for step, c in found if step and not c.is_among(INCIDENTAL)]

    def going_on(self, step: int, changes: Sequence[Change], code: dict[str, Any]) -> Self:
        """Adds to the histories. A value under which no step was taken is forgotten."""
        history = {(own["env_steps"], own["setting"]): own for own in self.changes}
        for setting, old, new, _ in changes:
            old = history.pop((step, setting), {"old": old})["old"]
            if old != new:
                history[step, setting] = {
                    "env_steps": step,
                    "setting": setting,
                    "old": old,
                    "new": new,
                }
        earlier = self.code if step else ()
        is_same = earlier and code.items() <= earlier[-1].items()
        return dataclasses.replace(
            self,
            changes=list(history.values()),
            code=earlier if is_same else [*earlier, {"env_steps": step, **code}],
        )


def read(path: Path) -> Record | None:
    """Returns None if a new run may start in that folder."""
    if (data := folder.read_marker(path, RECORD, _KIND, {"settings", "changes"})) is None:
        return None
    try:
        return parse(data, path)
    except (KeyError, TypeError, AttributeError, SyntaxError):
        raise folder.damaged(path / RECORD) from None


def parse(data: dict[str, Any], path: Path) -> Record:
    data = upgrade.record(data, path)
    return Record(
        spec=upgrade.spec(data),
        changes=data["changes"],
        code=data["code"],
        conditions={key: data[key] for key in _CONDITIONS if key in data},
        format_version=data["format_version"],
        first_format_version=upgrade.first_version(data),
    )


def write(claim: Claim, record: Record) -> None:
    spec = record.spec
    data = {
        "kind": _KIND,
        "format_version": tensor_file.FORMAT_VERSION,
        "first_format_version": record.first_format_version,
        "settings": spec.as_json(),
        **({"preset": spec.preset} if spec.preset else {}),
        "changes": record.changes,
        **record.conditions,
        **{key: record.code[0][key] for key in ("git_commit", "git_dirty")},
        "code": record.code,
    }
    claim.write_text(RECORD, json.dumps(data, indent=2, allow_nan=False) + "\n")
    claim.write_text(CONFIG, spec.as_gin())
    with claim.writing():
        tensor_file.sync_folder(claim.path)
    claim.marker = RECORD
