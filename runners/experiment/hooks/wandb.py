"""Sends runs to Weights & Biases."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from typing import Any, Literal

import gin

from runners.experiment.hooks.live_run import Outcome
from runners.experiment.hooks.tracker import Connection, Films, Line, Tracker
from runners.experiment.hooks.video import series_of
from runners.experiment.run import Run
from runners.support import extras

# The most that wandb takes in a histogram.
_MOST_BINS = 512


@gin.configurable
@dataclasses.dataclass(eq=False, kw_only=True)
class WandB(Tracker):
    """Sends the settings, each line of metrics.jsonl and any films to Weights & Biases.

    Attributes:
        entity: The user or team. By default, wandb's own.
        mode: 'offline' only writes the run's wandb/ folder, for `wandb sync`. By default,
            WANDB_MODE decides.
        seconds_at_end: The longest that a run's end waits for wandb to take what it lacks.
    """

    project: str = "levodopa"
    entity: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["online", "offline"] | None = None

    def _library(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # Otherwise it would ask for a missing key at the terminal, from under the progress bar.
        os.environ.setdefault("WANDB_SILENT", "true")
        return extras.require("wandb", "wandb", "The WandB hook")

    def connect(self, run: Run, run_id: str, name: str) -> Connection:
        wandb = self._library()
        earlier = list(run.base_dir.glob(f"wandb/offline-run-*-{run_id}"))
        is_offline = (self.mode or os.environ.get("WANDB_MODE")) in ("offline", "dryrun")
        # Offline, wandb cannot resume, and a kill loses rows. So the run is written again, whole.
        for folder in earlier if is_offline else ():
            shutil.rmtree(folder)
        settings = wandb.Settings(
            # As the process exits, wandb waits for these itself.
            init_timeout=self.seconds_at_end,
            finish_timeout=self.seconds_at_end,
            finish_timeout_raises=True,
            silent=True,
            console="off",
            disable_git=True,
            disable_code=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        own = wandb.init(
            id=run_id,
            name=name,
            project=self.project,
            entity=self.entity,
            group=self.group,
            tags=list(self.tags),
            mode=self.mode,
            dir=run.base_dir.absolute(),
            config=run.settings,
            allow_val_change=True,
            resume=None if is_offline else "allow",
            reinit="create_new",
            settings=settings,
        )
        own.define_metric("*", step_metric="updates" if "dataset" in run.settings else "env_steps")
        return _WandBRun(wandb, own)


class _WandBRun(Connection):
    def __init__(self, wandb: Any, run: Any) -> None:
        super().__init__(run.step)
        self._wandb, self._run = wandb, run

    def send(self, lines: Sequence[Line], films: Films) -> None:
        for line in lines:
            row, iteration = {}, line["iteration"]
            for name, value in line.items():
                with self._optional(f"the metric {name!r}"):
                    row[name] = self._value(value)
            for film in films[iteration]:
                with self._optional(f"the film {film.name}"):
                    own = self._wandb.Video(str(film), format=film.suffix.removeprefix("."))
                    self._run.log({series_of(film): own}, step=iteration, commit=False)
            self._run.log(row, step=iteration, commit=True)
            self.next_iteration = iteration + 1

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "failed"))

    def _value(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        counts, edges = value["counts"], value["edges"]
        if len(counts) > _MOST_BINS:
            counts = [sum(counts[i : i + 2]) for i in range(0, len(counts), 2)]
            edges = [*edges[:-1:2], edges[-1]]
        return self._wandb.Histogram(np_histogram=(counts, edges))
