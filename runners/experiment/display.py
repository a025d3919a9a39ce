"""Shows a run's progress: a bar on a terminal or in a notebook, and plain lines in a pipe."""

import datetime
import html
import sys
import threading
import time
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 5.0, 60.0
_LONGEST_WAIT_SECONDS = 9_999 * 86_400
_LOSSES = ("loss", "critic_loss")
_SUCCESSES = ("eval_is_success", "eval_success", "train_is_success", "train_success")


def is_in_notebook() -> bool:
    return Console().is_jupyter


class _NotebookBar:
    """A bar in plain HTML, which needs no widget extension."""

    def __init__(self, total: int) -> None:
        from IPython import display

        self._total, self._html = total, display.HTML
        self._handle: Any = display.display(display.HTML(""), display_id=True)

    def show(self, step: int, text: str) -> None:
        bar = f'<progress value="{step}" max="{self._total}"></progress>'
        self._handle.update(self._html(f"{bar} <code>{html.escape(text)}</code>"))

    def close(self) -> None:
        self._handle.update(self._html(""))


class Rate:
    """Steps a second, over the intervals in which JAX compiled nothing."""

    _compilations = 0

    def __init__(self, step: int) -> None:
        self.restart(step)

    @classmethod
    def note_event(cls, event: str, duration_secs: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            cls._compilations += 1

    def restart(self, step: int) -> None:
        self._steps, self._seconds = 0, 0.0
        self._last = step, time.monotonic(), Rate._compilations

    def update(self, step: int) -> float | None:
        """Returns the rate, or None until there is one."""
        last_step, last_time, compilations = self._last
        self._last = step, time.monotonic(), Rate._compilations
        if compilations == Rate._compilations:
            self._steps += step - last_step
            self._seconds += time.monotonic() - last_time
        return self._steps / self._seconds if self._steps and self._seconds else None


jax.monitoring.register_event_duration_secs_listener(Rate.note_event)


class _TerminalBar:
    def __init__(self, total: int) -> None:
        self._bar = Progress(
            BarColumn(bar_width=10),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(file=sys.stdout, force_terminal=True, soft_wrap=True),
            transient=True,
            redirect_stderr=sys.stderr.isatty(),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total)
        self._bar.start()

    def show(self, step: int, text: str) -> None:
        self._bar.update(self._task, completed=step, description=text)

    def close(self) -> None:
        self._bar.stop()


class Display:
    def __init__(self, step: int, last_step: int, unit: str = "step") -> None:
        self._unit = unit
        self._step, self._last_step, self._rate = step, last_step, Rate(step)
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._text, self._phase, self._was_warm = "starting", "", True
        self._next_line: float | None = None

    def __enter__(self) -> "Display":
        if is_in_notebook():
            self._bar = _NotebookBar(self._last_step)
        elif sys.stdout.isatty() and threading.current_thread() is threading.main_thread():
            self._bar = _TerminalBar(self._last_step)
        self._show(self._text)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.close()

    def phase(self, name: str) -> None:
        """Says what the run is doing before it learns."""
        if name != self._phase and not self._bar:
            print(f"{name.capitalize()}.", flush=True)
        self._phase = self._text = name
        self._show(name)

    def count_from(self, step: int) -> None:
        """Leaves the time so far out of the rate."""
        self._rate.restart(step)

    def update(
        self, step: int, numbers: dict[str, Any] | None = None, is_warm: bool = True
    ) -> None:
        """`numbers` are the agent's metrics so far, and the last episode's 'return'."""
        self._step, numbers = step, numbers or {}
        if not is_warm:
            self.phase("warming up")
        elif not self._was_warm:
            # The speed of the warm-up says nothing about that of learning.
            self._rate.restart(step)
        self._was_warm, rate = is_warm, self._rate.update(step)
        parts = [f"{self._unit} {step:,}"]
        if not is_warm:
            parts.append("warming up")
        elif rate:
            seconds = min((self._last_step - step) / rate, _LONGEST_WAIT_SECONDS)
            left = datetime.timedelta(seconds=round(seconds))
            parts += [f"{rate:,.0f} {self._unit}s/s", f"{left} left"]
        if numbers.get("return") is not None:
            parts.append(f"return {_number(numbers['return'])}")
        self._text = "  ".join([*parts, *_loss(numbers)])
        self._show(self._text)
        if self._next_line is None:
            self._next_line = time.monotonic() + _SECONDS_TO_FIRST_LINE
        elif not self._bar and time.monotonic() > self._next_line:
            self.say(self._text)

    def evaluating(self) -> None:
        self._show(f"{self._text}  evaluating and saving")

    def iteration(self, metrics: dict[str, Any]) -> None:
        parts = [f"iteration {metrics['iteration']}"]
        if metrics["env_steps"]:
            parts += [f"step {metrics['env_steps']:,}", f"train {_number(metrics['train_return'])}"]
        else:
            parts.append(f"update {metrics['updates']:,}")
        if metrics["eval_episodes"]:
            parts.append(f"eval {_number(metrics['eval_return'])}")
        if successes := [metrics[key] for key in _SUCCESSES if metrics.get(key) is not None]:
            parts.append(f"success {successes[0]:.0%}")
        rate = f"{metrics['steps_per_second']:,.0f} {self._unit}s/s"
        self.say("  ".join([*parts, *_loss(metrics), rate]))

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def _show(self, text: str) -> None:
        if self._bar:
            self._bar.show(self._step, text)


def _loss(metrics: dict[str, Any]) -> list[str]:
    """Returns the text of the main loss, if there is one."""
    names = [*_LOSSES, *(name for name in metrics if "loss" in name)]
    known = [name for name in names if isinstance(metrics.get(name), float)]
    return [f"{name} {metrics[name]:.3g}" for name in known[:1]]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
