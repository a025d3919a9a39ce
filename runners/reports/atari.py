"""Human and random scores on 57 Atari games.

atari_human_random.csv holds the figures listed in DeepMind's DQN Zoo (dqn_zoo/atari_data.py).
"""

import csv
import functools
from importlib import resources
from typing import NamedTuple


class Scale(NamedTuple):
    """The returns that a normalised score calls 0 and 1."""

    zero: float = 0.0
    one: float = 1.0

    def normalise(self, score: float) -> float:
        return (score - self.zero) / (self.one - self.zero)


@functools.cache
def human_scales() -> dict[str, Scale]:
    text = resources.files(__package__).joinpath("atari_human_random.csv").read_text("utf-8")
    rows = csv.DictReader(text.splitlines())
    return {row["game"]: Scale(float(row["random"]), float(row["human"])) for row in rows}


@functools.cache
def games() -> tuple[str, ...]:
    """Returns those with a human's score, and the others that Dopamine has curves for."""
    return *human_scales(), "AirRaid", "Carnival", "ElevatorAction", "JourneyEscape", "Pooyan"


def game_name(spelling: str) -> str:
    """Returns one name for 'SpaceInvaders', 'space_invaders' and 'spaceinvaders'."""
    letters = spelling.replace("_", "").lower()
    return next((name for name in games() if name.lower() == letters), letters.capitalize())
