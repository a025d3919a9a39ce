"""A hook that films the policy."""

import abc
import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from agents.settings import Count, Settings, configurable
from runners.experiment import playing
from runners.experiment.run import Hook, Run
from runners.formats import video
from runners.storage.logs import position


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filming(Hook, Settings, abc.ABC):
    """A hook that writes a film after `every` iterations, under a name with its `prefix`."""

    every: Count = 1
    format: Literal["mp4", "gif"] = "mp4"

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        video.require_libraries(f"The {type(self).__name__} hook")

    @abc.abstractmethod
    def film(self, run: Run, file: video.VideoFile) -> None: ...

    def on_iteration(self, run: Run) -> None:
        if (run.metrics[-1]["iteration"] + 1) % self.every == 0:
            name = f"{self.prefix}step_{position(run.metrics[-1])}.{self.format}"
            self.film(run, video.VideoFile(run.base_dir / "videos" / name))


@configurable
class Video(Filming):
    """Films the policy into the run's videos/ folder. Trackers get each film too.

    Attributes:
        every: Iterations between films.
        episodes: Episodes in a film. Each film starts from the same seeds.
    """

    episodes: Count = 1

    def on_start(self, run: Run) -> None:
        with run.reopened(renders=True) as reopened:
            playing.check_camera(reopened)

    def film(self, run: Run, file: video.VideoFile) -> None:
        with run.reopened(renders=True) as reopened:
            playing.play(reopened, self.episodes, run.seed, run.settings["evaluation_mode"], file)


def films_at(folder: Path, env_steps: int) -> list[Path]:
    found = (folder / "videos").glob(f"*step_{env_steps}.*")
    return sorted(path for path in found if path.suffix in (".mp4", ".gif"))


def series_of(film: Path) -> str:
    """Returns the name under which a tracker shows it, such as 'video' or 'model_video'."""
    return f"{film.name.partition('step_')[0]}video"
