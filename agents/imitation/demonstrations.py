"""Names the demonstrations to learn from. The runner reads them into a ring like the replay's."""

import os
from typing import Literal

from agents.settings import Count, Fixed, Settings, configurable

Alignment = Literal["auto", "same", "next"]


@configurable
class Demonstrations(Settings):
    """Recorded episodes, for `GAIL`, `Cloning` or the replay.

    Attributes:
        source: One or more of: a Minari dataset's id or folder, a Unity .demo file, and a folder
            of those files.
        max_episodes: Uses only this many, from the start.
        prefill_replay: Whether an off-policy agent's replay starts with these steps in it.
        alignment: Whether a Unity record holds the action chosen at its own observation ('same'),
            or the 'next' record does.
    """

    source: tuple[str | os.PathLike, ...] = ()  # type: ignore[type-arg]
    max_episodes: Count | None = None
    prefill_replay: Fixed[bool] = False
    alignment: Alignment = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_field("source", tuple(map(os.fspath, self.source)))
