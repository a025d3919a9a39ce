"""metrics.jsonl, episodes.jsonl and TensorBoard.

A line reaches its file only after a checkpoint holds it. A checkpoint also holds each file's
length, so a resumed run neither drops nor repeats a line.
"""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from agents.tensor_file import Arrays
from runners.notices import notice

METRICS, EPISODES = "metrics.jsonl", "episodes.jsonl"


class Log:
    """One file of JSON lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._length, self._waiting, self._saved = 0, bytearray(), 0

    def add(self, record: dict[str, Any]) -> None:
        self._waiting += json.dumps(record, allow_nan=False).encode() + b"\n"

    def snapshot(self) -> Arrays:
        waiting = np.frombuffer(bytes(self._waiting), np.uint8)
        return {"length": np.array(self._length, np.int64), "waiting": waiting}

    def mark_saved(self) -> None:
        self._saved = len(self._waiting)

    def restore(self, saved: Arrays) -> None:
        self._length, self._waiting = int(saved["length"]), bytearray(saved["waiting"].tobytes())
        self.mark_saved()
        if (size := self.path.stat().st_size if self.path.exists() else 0) < self._length:
            notice(f"{self.path} has lost lines since the checkpoint. New ones are appended.")
            self._length = self.path.read_bytes().rfind(b"\n") + 1 if size else 0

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
        self._length, self._saved = self._length + len(lines), 0
        return lines


class Logs:
    def __init__(self, folder: Path) -> None:
        self.metrics, self.episodes = Log(folder / METRICS), Log(folder / EPISODES)
        self._logs = {"metrics": self.metrics, "episodes": self.episodes}
        self._board_folder = folder / "tensorboard"
        self._board: Any = None

    def snapshot(self) -> dict[str, Arrays]:
        return {name: log.snapshot() for name, log in self._logs.items()}

    def mark_saved(self) -> None:
        for log in self._logs.values():
            log.mark_saved()

    def restore(self, saved: Arrays) -> None:
        for name, log in self._logs.items():
            log.restore({part: saved[f"{name}/{part}"] for part in ("length", "waiting")})

    def flush(self) -> None:
        self.episodes.flush()
        lines = self.metrics.flush()
        if self._board is None:
            self._open_board()
            lines = self.metrics.path.read_bytes()
        self._write_board(map(json.loads, lines.splitlines()))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _open_board(self) -> None:
        """Starts the events afresh, so that they always match the metrics."""
        from tensorboardX.event_file_writer import EventsWriter

        self._board_folder.mkdir(exist_ok=True)
        for stale in self._board_folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self._board = EventsWriter(str(self._board_folder / "events"))

    def _write_board(self, records: Iterable[dict[str, Any]]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        for record in records:
            values = [
                Summary.Value(tag=k, simple_value=v) for k, v in record.items() if v is not None
            ]
            summary = Summary(value=values)
            self._board.write_event(
                Event(wall_time=time.time(), step=record["env_steps"], summary=summary)
            )
        self._board.flush()
