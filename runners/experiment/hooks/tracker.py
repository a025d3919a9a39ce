"""What trackers share. metrics.jsonl is the record, and a tracker is filled from it.

So a line is sent only once a checkpoint holds it, and whatever a kill or an outage kept from the
tracker is sent later.
"""

import abc
import dataclasses
import time
import uuid
from pathlib import Path
from typing import Any

from agents.errors import notice
from agents.policy import tensor_file
from agents.settings import Settings, credentials
from runners.experiment.hooks import video
from runners.experiment.hooks.live_run import LiveRun, Outcome
from runners.experiment.run import Hook, Run
from runners.storage.logs import position

_ID_FILE = "tracker_id.txt"
_SECONDS_BETWEEN_TRIES = 60


class Connection(abc.ABC):
    """One run in a tracker. It has every line before `next_iteration` already."""

    next_iteration: int

    @abc.abstractmethod
    def send(self, line: dict[str, Any], films: list[Path]) -> None: ...

    @abc.abstractmethod
    def close(self, outcome: Outcome) -> None: ...


@dataclasses.dataclass
class _Link:
    connection: Connection | None = None
    failed_at: float | None = None


class Tracker(Hook, Settings, abc.ABC):
    """One instance may serve several runs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._library()
        self._links: dict[Run, _Link] = {}

    @abc.abstractmethod
    def _library(self) -> Any:
        """Imports the tracker's own module, or names the extra that has it."""

    @abc.abstractmethod
    def connect(self, run: Run, run_id: str, name: str) -> Connection:
        """Opens the tracker's run of that id, which may exist, and sends the settings."""

    def on_start(self, run: Run) -> None:
        self._links[run] = _Link()
        self._catch_up(run)

    def _on_saved(self, run: Run) -> None:
        failed_at = self._links[run].failed_at
        if failed_at is None or time.monotonic() - failed_at > _SECONDS_BETWEEN_TRIES:
            self._catch_up(run)

    def on_end(self, run: Run) -> None:
        self._catch_up(run)
        del self._links[run]

    def _catch_up(self, run: Run) -> None:
        assert isinstance(run, LiveRun)
        link = self._links[run]
        try:
            link.connection = link.connection or self.connect(run, _id_of(run), _name_of(run))
            for line in run.saved_lines:
                if line["iteration"] >= link.connection.next_iteration:
                    known = {name: value for name, value in line.items() if value is not None}
                    link.connection.send(known, video.films_at(run.base_dir, position(line)))
                    link.connection.next_iteration = line["iteration"] + 1
            if run.outcome:
                link.connection.close(run.outcome)
        except Exception as error:
            if link.failed_at is None or run.outcome:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                cause = credentials.removed_from(cause)
                later = "when the same command runs again" if run.outcome else "once it answers"
                notice(
                    f"{type(self).__name__} failed with {cause}. The run is unharmed, and the "
                    f"tracker gets the lines that it lacks {later}."
                )
            link.failed_at = time.monotonic()
        else:
            link.failed_at = None


def _id_of(run: Run) -> str:
    if not (file := run.base_dir / _ID_FILE).exists():
        tensor_file.write_atomically(file, uuid.uuid4().hex.encode())
    return file.read_text().strip()


def _name_of(run: Run) -> str:
    folder = run.base_dir.absolute()
    is_of_a_sweep = folder.name == f"seed_{run.seed}"
    return f"{folder.parent.name}/{folder.name}" if is_of_a_sweep else folder.name
