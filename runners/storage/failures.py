"""failure.json, which says why a run ended in an error. It stays until the run is past that."""

import contextlib
import json
from pathlib import Path
from typing import Literal, NamedTuple

from runners.core.error_flags import Diverged
from runners.storage.folder import Claim
from runners.support.errors import RunError, WriteError

FAILURE = "failure.json"


class Failure(NamedTuple):
    """`iteration` is the one that did not end, counted from 0 as in metrics.jsonl."""

    kind: Literal["diverged", "write", "error"]
    iteration: int
    cause: str


def read(folder: Path) -> Failure | None:
    """Raises a ValueError, KeyError or TypeError if the file is damaged."""
    try:
        data = json.loads((folder / FAILURE).read_bytes())
    except FileNotFoundError:
        return None
    return Failure(data["kind"], int(data["iteration"]), data["cause"])


def record(claim: Claim, error: BaseException, iteration: int) -> None:
    """Does what it can, since the disk may be full, and `error` must not be hidden."""
    if isinstance(error, Diverged):
        failure = Failure("diverged", iteration, error.cause)
    elif _divergence_ahead(claim, iteration):
        return
    else:
        # Only the type is kept, because the message may hold a credential.
        kind: Literal["write", "error"] = "write" if isinstance(error, WriteError) else "error"
        failure = Failure(kind, iteration, type(error).__name__)
    with contextlib.suppress(RunError):
        claim.write_text(FAILURE, json.dumps(failure._asdict(), indent=2) + "\n")


def clear(claim: Claim, iterations_done: int) -> None:
    """A divergence stays until its iteration has ended, because a retry meets it again."""
    if (claim.path / FAILURE).exists() and not _divergence_ahead(claim, iterations_done):
        with claim.writing(FAILURE):
            (claim.path / FAILURE).unlink()


def _divergence_ahead(claim: Claim, iterations_done: int) -> bool:
    try:
        failure = read(claim.path)
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(failure and failure.kind == "diverged" and failure.iteration >= iterations_done)
