"""Plays a trained policy in the environment that it was trained on.

python -m runners.evaluate --policy=runs/first --episodes=5 --video=first.mp4
"""

import contextlib
import json
import os
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from absl import flags

import runners.run_experiment  # noqa: F401 (It registers what a policy's bindings name.)
from runners.experiment import playing
from runners.experiment.building import opponents
from runners.experiment.evaluation import EvaluationMode
from runners.formats.video import VideoFile
from runners.support import command

__all__ = ["evaluate"]


def evaluate(
    policy: str | os.PathLike[str],
    episodes: int = 10,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    gin_bindings: Sequence[str] = (),
    imports: Sequence[str] = (),
    evaluation_mode: EvaluationMode = "greedy",
    simulations: int = 0,
) -> dict[str, Any]:
    """Returns what `--json` prints. It leaves gin's config as it is."""
    film = None if video is None else VideoFile(video)
    with playing.reopen(policy, gin_bindings, imports, renders=film is not None) as reopened:
        (searching,) = opponents.give_simulations({str(policy): reopened.policy}, [simulations])
        reopened = reopened._replace(policy=searching)
        return playing.play(reopened, episodes, seed, evaluation_mode, film)


def describe(result: dict[str, Any]) -> str:
    returns, std = result["returns"], result["std_return"]
    lines = [
        f"episode {index}  return {total:.2f}  length {length:,}"
        for index, (total, length) in enumerate(zip(returns, result["lengths"], strict=True))
    ]
    summary = f"Mean return {result['mean_return']:.2f}"
    if std is not None:
        summary += (
            f" over {len(returns)} episodes: standard deviation {std:.2f}, "
            f"lowest {min(returns):.2f}, highest {max(returns):.2f}"
        )
    players = [
        f"{name}: mean return {statistics.fmean(own):.2f} over {len(own)} episodes."
        for name, own in result.get("player_returns", {}).items()
    ]
    return "\n".join([*lines, summary + ".", *players])


def _main() -> None:
    given = flags.FLAGS
    policy, imports = command.policy_flags()
    # An environment's own prints would spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr if given.json else sys.stdout):
        result = command.call_with_flags(evaluate, policy=policy, imports=imports)
    print(json.dumps(result) if given.json else describe(result))


if __name__ == "__main__":
    # Defined here, so that a script can import this module beside another command.
    command.define_policy_flags()
    flags.DEFINE_integer("episodes", 10, "How many to play. Default: 10.")
    flags.DEFINE_integer("seed", 0, "Decides the episodes. Default: 0.")
    flags.DEFINE_string("video", None, "An .mp4 or .gif file to write, of all the episodes.")
    flags.DEFINE_string("evaluation_mode", "greedy", "'sample' draws actions from the policy.")
    flags.DEFINE_integer("simulations", 0, "For each move of a policy that searches. Default: 0.")
    flags.DEFINE_bool("json", False, "Print one JSON object.")
    command.run(_main, __doc__)
