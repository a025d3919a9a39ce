"""Repeats the notices in the jobs' logs, such as that of an inexact resume, to the sweep's user."""

import contextlib
import sys
from collections.abc import Sequence

from runners.sweeps.jobs import Job


class Relay:
    """Says each new notice once, however many runs have it."""

    def __init__(self, jobs: Sequence[Job], said: set[str]) -> None:
        """What it says is added to `said`."""
        self._said = said
        self._read = dict.fromkeys((job.log for job in jobs), 0)
        for log in self._read:
            with contextlib.suppress(OSError):
                self._read[log] = log.stat().st_size

    def pass_on(self) -> None:
        for log in self._read:
            with contextlib.suppress(OSError), log.open("rb") as file:
                file.seek(self._read[log])
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._read[log] += len(line)
                    text = line.decode(errors="replace").rstrip()
                    if text.startswith("Notice: ") and text not in self._said:
                        self._said.add(text)
                        print(f"{text} (First in {log}.)", file=sys.stderr)
