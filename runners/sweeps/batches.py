"""sweep.json, which marks a sweep's folder and holds the runs that share each batch."""

import json
from collections.abc import Sequence
from pathlib import Path

from agents.policy import tensor_file
from runners.storage import folder
from runners.sweeps.jobs import Job

RECORD = "sweep.json"
_KIND = "levodopa sweep"


def read_batches(base_dir: Path) -> list[list[str]]:
    record = folder.read_marker(base_dir, RECORD, _KIND, {"batches"})
    return record["batches"] if record else []


def write_batches(base_dir: Path, stored: Sequence[list[str]], jobs: Sequence[Job]) -> None:
    """Keeps the stored batches, since a later command may name all their runs again."""
    known = {name for batch in stored for name in batch}
    new = [[run.name for run in job.runs] for job in jobs if job.runs[0].name not in known]
    record = {
        "kind": _KIND,
        "format_version": tensor_file.FORMAT_VERSION,
        "batches": [*stored, *new],
    }
    tensor_file.write_atomically(base_dir / RECORD, json.dumps(record, indent=2).encode())
