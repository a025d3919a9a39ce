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

from agents.multi_agent import game
from agents.settings import Count, Seed, normalise
from runners.experiment import cameras, policy_environment
from runners.experiment.evaluation import Evaluation
from runners.formats.video import Video
from runners.support import command
from runners.support.process_settings import tune_process

__all__ = ["evaluate"]

# A run's own seeds have other second words, so these episodes are new ones.
_STREAM = 3


def evaluate(
    policy: str | os.PathLike[str],
    episodes: int = 10,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    gin_bindings: Sequence[str] = (),
    imports: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns what `--json` prints. It replaces gin's config."""
    episodes, seed = normalise("--episodes", Count, episodes), normalise("--seed", Seed, seed)
    film = None if video is None else Video(video)
    tune_process()
    with policy_environment.reopen(policy, gin_bindings, imports, film is not None) as reopened:
        loaded, builder, max_steps = reopened
        evaluation = Evaluation(loaded.agent, builder, episodes=episodes, max_steps=max_steps)
        with contextlib.ExitStack() as filming:
            if film is not None:
                camera = cameras.choose(evaluation.environment, evaluation.driver)
                add_frame = filming.enter_context(film.writing(camera.frames_per_second))

            def before_steps() -> int | None:
                if film is None:
                    return None
                add_frame(camera.shoot())
                return 1

            played = evaluation.run(loaded.params, [seed, _STREAM], before_steps)
    returns = [episode.total_reward for episode in played]
    by_player = game.by_player("return", (episode.info for episode in played))
    return {
        **({"player_returns": by_player} if by_player else {}),
        "returns": returns,
        "lengths": [episode.length for episode in played],
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.stdev(returns) if len(returns) > 1 else None,
    }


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
        result = evaluate(
            policy, given.episodes, given.seed, given.video, given.gin_bindings, imports
        )
    print(json.dumps(result) if given.json else describe(result))


if __name__ == "__main__":
    # Defined here, so that a script can import this module beside another command.
    command.define_policy_flags()
    flags.DEFINE_integer("episodes", 10, "How many to play. Default: 10.")
    flags.DEFINE_integer("seed", 0, "Decides the episodes. Default: 0.")
    flags.DEFINE_string("video", None, "An .mp4 or .gif file to write, of all the episodes.")
    flags.DEFINE_bool("json", False, "Print one JSON object.")
    command.run(_main, __doc__)
