"""Shows a run's progress: a bar on a terminal, and plain lines in a pipe."""

import datetime
import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_BETWEEN_LINES = 60.0


class Display:
    def __init__(self, step: int, last_step: int) -> None:
        self._first_step, self._last_step = step, last_step
        self._began = self._last_line = time.monotonic()
        self._bar = Progress(
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(force_terminal=sys.stdout.isatty()),
            disable=not sys.stdout.isatty(),
            transient=True,
        )
        self._task = self._bar.add_task("compiling", total=last_step, completed=step)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, step: int, latest_return: float | None) -> None:
        rate = (step - self._first_step) / (time.monotonic() - self._began)
        left = datetime.timedelta(seconds=round((self._last_step - step) / max(rate, 1e-3)))
        text = f"step {step:,}  {rate:,.0f} steps/s  {left} left  return {_number(latest_return)}"
        self._bar.update(self._task, completed=step, description=text)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.say(text)

    def iteration(self, metrics: dict[str, Any]) -> None:
        evaluation = f"  eval {_number(metrics['eval_return'])}" * bool(metrics["eval_episodes"])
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
