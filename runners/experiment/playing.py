"""Plays a policy in its own environment, apart from any run, and can film it."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from typing import Any

from agents import Policy
from agents.multi_agent import game
from agents.settings import Count, Seed, normalise
from runners.environments.factories import Factory
from runners.experiment import cameras, policy_environment
from runners.experiment.evaluation import Evaluation, EvaluationMode
from runners.formats.video import VideoFile
from runners.support.process_settings import tune_process

# A run's own seeds have other second words, so these episodes are new ones.
_STREAM = 3


def play(
    policy: Policy | str | os.PathLike[str],
    episodes: int,
    seed: int,
    *,
    mode: EvaluationMode,
    video: str | os.PathLike[str] | None = None,
    gin_bindings: Sequence[str] = (),
    imports: Sequence[str] = (),
    factory: Factory | None = None,
) -> dict[str, Any]:
    mode = normalise("--evaluation_mode", EvaluationMode, mode)
    episodes, seed = normalise("--episodes", Count, episodes), normalise("--seed", Seed, seed)
    film = None if video is None else VideoFile(video)
    tune_process()
    with policy_environment.reopen(
        policy, gin_bindings, imports, film is not None, factory
    ) as reopened:
        loaded, builder, max_steps = reopened
        evaluation = Evaluation(
            loaded.agent, builder, episodes=episodes, max_steps=max_steps, mode=mode
        )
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


def check_camera(policy: Policy, factory: Factory | None) -> None:
    """Refuses an environment that cannot be filmed."""
    with policy_environment.reopen(policy, renders=True, factory=factory) as (
        _,
        builder,
        max_steps,
    ):
        evaluation = Evaluation(policy.agent, builder, episodes=1, max_steps=max_steps)
        cameras.choose(evaluation.environment, evaluation.driver)
