"""metrics.jsonl, episodes.jsonl and TensorBoard.

A line reaches its file only after a checkpoint holds it. A checkpoint also counts the lines
before those, so a resumed run neither drops nor repeats a line.
"""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from agents.errors import notice
from agents.policy.tensor_file import Arrays
from runners.storage.folder import Claim
from runners.support.errors import RunError

METRICS, EPISODES = "metrics.jsonl", "episodes.jsonl"
_BOARD, _EVENTS_SUFFIX = "tensorboard", ".levodopa"


class Log:
    """One file of JSON lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = self._length = 0  # Of the part of the file that is settled.
        self._waiting, self._saved = bytearray(), 0

    def add(self, record: dict[str, Any]) -> None:
        self._waiting += json.dumps(record, allow_nan=False).encode() + b"\n"

    def snapshot(self) -> Arrays:
        waiting = np.frombuffer(bytes(self._waiting), np.uint8)
        return {"lines": np.array(self._lines, np.int64), "waiting": waiting}

    def mark_saved(self) -> None:
        self._saved = len(self._waiting)

    def restore(self, saved: Arrays) -> None:
        self._waiting = bytearray(saved["waiting"].tobytes())
        self.mark_saved()
        # If earlier lines were deleted, this one has moved up, and must not be written twice.
        first_waiting = self._waiting.partition(b"\n")[0]
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in itertools.islice(file, int(saved["lines"])):
                if first_waiting and line.rstrip() == first_waiting:
                    break
                if line.endswith(b"\n"):
                    self._lines, self._length = self._lines + 1, self._length + len(line)
        if self._lines < saved["lines"]:
            notice(f"{self.path} has lost lines since the checkpoint. New ones are appended.")

    def flush(self) -> bytes:
        """Writes the lines that a checkpoint holds, over any that none does, and returns them."""
        lines = bytes(self._waiting[: self._saved])
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self._length)
            file.write(lines)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        del self._waiting[: self._saved]
        self._lines += lines.count(b"\n")
        self._length, self._saved = self._length + len(lines), 0
        return lines


class Logs:
    def __init__(self, claim: Claim) -> None:
        self._claim, folder = claim, claim.path
        self.metrics, self.episodes = Log(folder / METRICS), Log(folder / EPISODES)
        self._logs = {"metrics": self.metrics, "episodes": self.episodes}
        self._board_folder = folder / _BOARD
        self._board: Any = None
        self.began = time.time()  # When the run would have begun, had it never paused.

    def snapshot(self) -> dict[str, Arrays]:
        return {name: log.snapshot() for name, log in self._logs.items()}

    def mark_saved(self) -> None:
        for log in self._logs.values():
            log.mark_saved()

    def restore(self, saved: Arrays) -> None:
        for name, log in self._logs.items():
            with self._claim.writing(log.path.name):
                log.restore({part: saved[f"{name}/{part}"] for part in ("lines", "waiting")})

    def flush(self) -> None:
        with self._claim.writing(EPISODES):
            self.episodes.flush()
        with self._claim.writing(METRICS):
            lines = self.metrics.flush()
        with self._claim.writing(_BOARD):
            if self._board is None:
                self._open_board()
                lines = self.metrics.path.read_bytes()
            self._write_board(lines.splitlines())

    def close(self) -> None:
        """Writes what it still can. It also runs after a failure, which it must not hide."""
        with contextlib.suppress(RunError):
            self.flush()
        if self._board is not None:
            with contextlib.suppress(OSError):
                self._board.close()

    def _open_board(self) -> None:
        """Starts the events afresh, so that they always match the metrics."""
        from tensorboardX.event_file_writer import EventsWriter

        self._board_folder.mkdir(exist_ok=True)
        for stale in self._board_folder.glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
            stale.unlink()
        # The writer would take a relative path that starts with 's3:' for a bucket.
        self._board = EventsWriter(str(self._board_folder.absolute() / "events"), _EVENTS_SUFFIX)

    def _write_board(self, lines: Iterable[bytes]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                notice(f"a line of {self.metrics.path} is damaged, and left out of TensorBoard.")
                continue
            values = [_board_value(name, own) for name, own in record.items() if own is not None]
            when, summary = self.began + record["wall_seconds"], Summary(value=values)
            self._board.write_event(Event(wall_time=when, step=position(record), summary=summary))
        self._board.flush()


def _board_value(name: str, value: Any) -> Any:
    from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

    if not isinstance(value, dict):
        return Summary.Value(tag=name, simple_value=value)
    edges, counts = value["edges"], value["counts"]
    histogram = HistogramProto(
        min=edges[0], max=edges[-1], num=sum(counts), bucket_limit=edges, bucket=[0, *counts]
    )
    return Summary.Value(tag=name, histo=histogram)


def position(line: Mapping[str, Any]) -> int:
    """Returns a line's environment steps or, since an offline run takes none, its updates."""
    return int(line["env_steps"] or line.get("updates") or 0)


def read_lines(path: Path, as_of: Arrays | None = None) -> list[dict[str, Any]]:
    """Returns a log's whole lines, or those of a checkpoint that holds this `Log.snapshot`.

    A running process may be writing the last.
    """
    texts, lines = path.read_bytes().splitlines() if path.exists() else [], []
    if as_of:
        texts = texts[: int(as_of["lines"])] + as_of["waiting"].tobytes().splitlines()
    for text in texts:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(text))
    return lines
