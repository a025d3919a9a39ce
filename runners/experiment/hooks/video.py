"""A hook that films the policy."""

import dataclasses
from pathlib import Path
from typing import Literal

import gin

from agents.settings import Count, Settings
from runners.experiment import playing
from runners.experiment.run import Hook, Run
from runners.formats import video
from runners.storage.logs import position


@gin.configurable
@dataclasses.dataclass(frozen=True, kw_only=True)
class Video(Hook, Settings):
    """Films the policy into the run's videos/ folder. Trackers get each film too.

    Attributes:
        every: Iterations between films.
        episodes: Episodes in a film. Each film starts from the same seeds.
    """

    every: Count = 1
    episodes: Count = 1
    format: Literal["mp4", "gif"] = "mp4"

    def __post_init__(self) -> None:
        super().__post_init__()
        video.require_libraries("The Video hook")

    def on_start(self, run: Run) -> None:
        with run.reopened(renders=True) as reopened:
            playing.check_camera(reopened)

    def on_iteration(self, run: Run) -> None:
        if (run.metrics[-1]["iteration"] + 1) % self.every:
            return
        path = run.base_dir / "videos" / f"step_{position(run.metrics[-1])}.{self.format}"
        mode = run.settings["evaluation_mode"]
        with run.reopened(renders=True) as reopened:
            playing.play(reopened, self.episodes, run.seed, mode, video.VideoFile(path))


def films_at(folder: Path, env_steps: int) -> list[Path]:
    paths = (folder / "videos" / f"step_{env_steps}.{suffix}" for suffix in ("mp4", "gif"))
    return [path for path in paths if path.exists()]
