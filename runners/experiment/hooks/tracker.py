"""What trackers share. metrics.jsonl is the record, and a tracker is filled from it.

So a line is sent only once a checkpoint holds it, and whatever a kill or an outage kept from the
tracker is sent later. Another thread does the sending, and only a run's end waits for it.
"""

import abc
import contextlib
import dataclasses
import math
import os
import re
import threading
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from agents.errors import notice
from agents.policy import tensor_file
from agents.settings import Positive, Settings, credentials
from runners.experiment.hooks import video
from runners.experiment.hooks.live_run import LiveRun, Outcome
from runners.experiment.run import Hook, Run
from runners.storage.logs import position

_ID_FILE = "tracker_id.txt"
_SECONDS_BETWEEN_TRIES = 60
_WRITING_AN_ID = threading.Lock()  # A run's trackers share one.
# By tracker and folder. A call that a run's end gave up on may still be going as that run resumes.
_LOCKS = weakref.WeakValueDictionary[tuple[type, Path], Any]()

Line = dict[str, Any]
Films = Mapping[int, Sequence[Path]]  # By iteration.


class Connection(abc.ABC):
    """One run in a tracker.

    Attributes:
        next_iteration: The tracker has every line before it already.
        left_out: Why the tracker lacks some part, such as a film, by the part's name.
    """

    def __init__(self, next_iteration: int) -> None:
        self.next_iteration, self.left_out = next_iteration, dict[str, Exception]()

    @abc.abstractmethod
    def send(self, lines: Sequence[Line], films: Films) -> None:
        """Gets the lines from `next_iteration` on, which it advances, and all the run's films."""

    @abc.abstractmethod
    def close(self, outcome: Outcome) -> None: ...

    @contextlib.contextmanager
    def _optional(self, name: str) -> Iterator[None]:
        """Surrounds the sending of a part whose failure must not hold up the lines."""
        try:
            yield
            self.left_out.pop(name, None)
        except Exception as error:
            self.left_out[name] = error


@dataclasses.dataclass(eq=False, kw_only=True)
class Tracker(Hook, Settings, abc.ABC):
    """One instance may serve several runs."""

    seconds_at_end: Positive = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._library()
        self._links: dict[Run, tuple[_Link, _Sender]] = {}

    @abc.abstractmethod
    def _library(self) -> Any:
        """Imports the tracker's own module, or names the extra that has it."""

    @abc.abstractmethod
    def connect(self, run: Run, run_id: str, name: str) -> Connection:
        """Opens the tracker's run of that id, which may exist, and sends the settings."""

    def on_start(self, run: Run) -> None:
        assert isinstance(run, LiveRun)
        link = _Link(self, run)
        self._links[run] = link, _Sender.taking_on(link)

    def _on_saved(self, run: Run) -> None:
        link, sender = self._links[run]
        if (error := link.error) and not link.has_told_of_outage:
            link.has_told_of_outage = True
            self._tell_of_outage(f"failed with {_cause(error)}", "once it answers")
        link.tell_what_is_left_out()
        if time.monotonic() > link.next_try:
            sender.ask(link)

    def on_end(self, run: Run) -> None:
        link, sender = self._links.pop(run)
        has_ended = sender.finish(link)
        if (error := link.error) or not has_ended:
            late = f"took more than {type(self).__name__}.seconds_at_end = {self.seconds_at_end:g}"
            what = f"failed with {_cause(error)}" if error else late
            self._tell_of_outage(what, "when the same command runs again")
        if error or not has_ended or (link.connection and link.connection.left_out):
            link.run.has_work_left = True
        link.tell_what_is_left_out()

    def _tell_of_outage(self, what: str, later: str) -> None:
        notice(
            f"{type(self).__name__} {what}. The run is unharmed, and the tracker gets the lines "
            f"that it lacks {later}."
        )


class _Link:
    """Joins a run to a tracker. Only a sender's thread calls `catch_up`."""

    def __init__(self, tracker: Tracker, run: LiveRun) -> None:
        self.tracker, self.run = tracker, run
        self.connection: Connection | None = None
        self.error: Exception | None = None
        self.next_try, self.has_ended, self.has_told_of_outage = -math.inf, threading.Event(), False
        self._lock = _LOCKS.setdefault((type(tracker), run.base_dir), threading.Lock())
        self._films: dict[int, list[Path]] = {}
        self._told: set[str] = set()

    def catch_up(self) -> None:
        outcome = self.run.outcome  # It is set after the last line.
        try:
            with self._lock:
                self._send(outcome)
            self.error, self.next_try = None, -math.inf
        except Exception as error:
            self.error, self.next_try = error, time.monotonic() + _SECONDS_BETWEEN_TRIES
        if outcome:
            self.has_ended.set()

    def tell_what_is_left_out(self) -> None:
        for name, error in self.connection.left_out.copy().items() if self.connection else ():
            # Films differ only in their numbers, and the first stands for all.
            if (kind := re.sub(r"\d", "", name)) not in self._told:
                self._told.add(kind)
                tracker = type(self.tracker).__name__
                notice(f"{tracker} did not take {name}: {_cause(error)}. It gets the rest.")

    def _send(self, outcome: Outcome | None) -> None:
        run = self.run
        self.connection = own = self.connection or self.tracker.connect(
            run, _id_of(run), _name(run)
        )
        new = []
        for line in list(run.saved_lines):
            if line["iteration"] not in self._films:
                self._films[line["iteration"]] = video.films_at(run.base_dir, position(line))
            if line["iteration"] >= own.next_iteration:
                new.append({name: value for name, value in line.items() if value is not None})
        own.send(new, self._films)
        if outcome:
            own.close(outcome)


class _Sender:
    """A thread that serves in turn the open runs whose trackers have equal settings.

    Those runs share one allowance for waiting in vain, or a batch would wait once for each run.
    """

    _changed = threading.Condition()
    _by_settings: ClassVar[dict[str, "_Sender"]] = {}

    def __init__(self, tracker: Tracker) -> None:
        self._settings, self._allowance = repr(tracker), tracker.seconds_at_end
        self._open: set[_Link] = set()
        self._due: dict[_Link, None] = {}
        self._seconds_in_vain = 0.0
        # A daemon, so that a call that hangs does not keep the process from ending.
        threading.Thread(target=self._serve, daemon=True).start()

    @classmethod
    def taking_on(cls, link: _Link) -> "_Sender":
        with cls._changed:
            sender = cls._by_settings.get(repr(link.tracker)) or cls(link.tracker)
            cls._by_settings[sender._settings] = sender
            sender._open.add(link)
            sender.ask(link)
        return sender

    def ask(self, link: _Link) -> None:
        with self._changed:
            self._due[link] = None
            self._changed.notify_all()

    def finish(self, link: _Link) -> bool:
        """Returns whether the link's last try has ended in time."""
        began = time.monotonic()
        try:
            self.ask(link)
            return link.has_ended.wait(max(self._allowance - self._seconds_in_vain, 0))
        finally:
            with self._changed:
                if link.error or not link.has_ended.is_set():
                    self._seconds_in_vain += time.monotonic() - began
                if link.connection is None:
                    self._due.pop(link, None)
                self._open.remove(link)
                if not self._open:
                    del self._by_settings[self._settings]
                self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or not self._open)
                if not self._due:
                    return
                link = min(self._due, key=lambda own: own.run.outcome is None)
                del self._due[link]
            # It may have been asked for while an earlier try was still going.
            is_resting = link.run.outcome is None and time.monotonic() < link.next_try
            if not (is_resting or link.has_ended.is_set()):
                link.catch_up()
                self._seconds_in_vain = self._seconds_in_vain if link.error else 0.0


def _cause(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    return str(credentials.removed_from(text)).removesuffix(".")


def _id_of(run: Run) -> str:
    """A moved folder keeps its id. A copy gets another, or the two would mix their lines."""
    here = run.base_dir.resolve()
    with _WRITING_AN_ID:
        run_id, home = _read_id(here)
        if home != here:
            is_copy = home is not None and _read_id(home)[0] == run_id
            run_id = uuid.uuid4().hex if is_copy or not run_id else run_id
            tensor_file.write_atomically(here / _ID_FILE, os.fsencode(f"{run_id}\n{here}"))
    return run_id


def _read_id(folder: Path) -> tuple[str, Path | None]:
    """Returns the id, and the folder in which it was last used."""
    try:
        run_id, _, home = os.fsdecode((folder / _ID_FILE).read_bytes()).strip().partition("\n")
    except OSError:
        return "", None
    return run_id.strip(), Path(home).resolve() if home else None


def _name(run: Run) -> str:
    folder = run.base_dir.absolute()
    is_of_a_sweep = folder.name == f"seed_{run.seed}"
    return f"{folder.parent.name}/{folder.name}" if is_of_a_sweep else folder.name
