"""sweep.json, which marks a sweep's folder and lists its runs."""

import json
from pathlib import Path

from runners.storage import folder

RECORD, _KIND = "sweep.json", "levodopa sweep"


def read_batches(base_dir: Path) -> list[list[str]]:
    """Returns the names of the runs that have shared each batch."""
    record = folder.read_marker(base_dir, RECORD, _KIND, {"batches"})
    return record["batches"] if record else []


def write_batches(claim: folder.Claim, batches: list[list[str]]) -> None:
    claim.write_text(RECORD, json.dumps(folder.marked(_KIND, batches=batches), indent=2))
    claim.marker = RECORD
