"""Shows a run's progress: a bar on a terminal, and plain lines in a pipe."""

import datetime
import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_BETWEEN_LINES = 60.0
_LONGEST_WAIT_SECONDS = 9_999 * 86_400


class Display:
    def __init__(self, step: int, last_step: int) -> None:
        self._first_step, self._last_step = step, last_step
        self._began = self._last_line = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=10),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(force_terminal=sys.stdout.isatty(), soft_wrap=True),
            disable=not sys.stdout.isatty(),
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
            refresh_per_second=2,
        )
        self._text = "compiling"
        self._task = self._bar.add_task(self._text, total=last_step, completed=step)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def count_from(self, step: int) -> None:
        """Leaves the time so far out of the rate."""
        self._first_step, self._began = step, time.monotonic()

    def update(self, step: int, latest: float | None = None) -> None:
        """`latest` is the return of the last episode to end."""
        rate = (step - self._first_step) / (time.monotonic() - self._began)
        seconds = min((self._last_step - step) / rate, _LONGEST_WAIT_SECONDS)
        left = datetime.timedelta(seconds=round(seconds))
        self._text = f"step {step:,}  {rate:,.0f} steps/s  {left} left"
        if latest is not None:
            self._text += f"  return {_number(latest)}"
        self._bar.update(self._task, completed=step, description=self._text)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.say(self._text)

    def evaluating(self) -> None:
        self._bar.update(self._task, description=f"{self._text}  evaluating and saving")

    def iteration(self, metrics: dict[str, Any]) -> None:
        evaluation = f"  eval {_number(metrics['eval_return'])}" if metrics["eval_episodes"] else ""
        self.say(
            f"iteration {metrics['iteration']}  step {metrics['env_steps']:,}  "
            f"train {_number(metrics['train_return'])}{evaluation}  "
            f"{metrics['steps_per_second']:,.0f} steps/s"
        )

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._last_line = time.monotonic()


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
