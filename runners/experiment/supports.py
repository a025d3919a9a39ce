"""Stops a run whose returns do not fit between its agent's `vmin` and `vmax`, or in its tanh."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from agents.multi_agent import game
from agents.multi_agent.alpha_zero import LARGEST_OUTCOME, AlphaZeroAgent
from agents.value.hl_gauss import HLGaussAgent
from agents.value.rainbow import RainbowAgent
from agents.value.support import CLIPPED_SHARE
from replay_memory.records import Transitions
from runners.core.error_flags import Diverged
from runners.experiment.experiment import Experiment

# An untrained network spreads its mass evenly, which puts up to half outside a support that fits.
# So less than that counts only if the episodes' returns lie outside too.
_MOST_CLIPPED, _MOST_WITH_RETURNS_OUTSIDE = 0.55, 0.25
# With rewards clipped to ±1, the papers clip the returns on purpose at this size.
_PUBLISHED_END = 10.0
_MOST_OUTCOME = 1.01
_FEWEST_UPDATES, _SAMPLE_SIZE = 100, 4_096


def check(experiment: Experiment, line: Mapping[str, Any]) -> None:
    """`line` is that of an iteration which has just ended."""
    for player, learner in experiment.agent.learners.items():
        largest = line.get(game.keyed(LARGEST_OUTCOME, player)) or 0
        if isinstance(learner, AlphaZeroAgent) and largest > _MOST_OUTCOME:
            raise Diverged(
                f"AlphaZero's value lies between -1 and 1, but a game's return has reached "
                f"{largest:g} in size. Bind AlphaZeroAgent.reward_scale = "
                f"{learner.reward_scale / largest:.3g} or less, in a new --base_dir."
            )
    if line["updates"] < _FEWEST_UPDATES:
        return
    settings = experiment.settings
    for player, learner in experiment.agent.learners.items():
        names = CLIPPED_SHARE, "train_return", "eval_return"
        share, *returns = (line.get(game.keyed(name, player) if player else name) for name in names)
        if share is None or not isinstance(learner, RainbowAgent | HLGaussAgent):
            continue
        low, high = learner.vmin or 0.0, learner.vmax
        # The logged returns say nothing of shifted ones.
        known = [] if learner.reward_shift else [r for r in returns if r is not None]
        are_outside = any(not low <= (learner.reward_scale or 1) * r <= high for r in known)
        if share <= (_MOST_WITH_RETURNS_OUTSIDE if are_outside else _MOST_CLIPPED):
            continue
        is_published = settings.clip_rewards and min(-low, high) >= _PUBLISHED_END
        allows = settings.allow_clipped_returns
        if not (is_published if allows is None else allows):
            raise Diverged(_explained(experiment, player, learner, share))


def _explained(experiment: Experiment, player: str, learner: Any, share: float) -> str:
    driver = experiment.driver
    with experiment.hosts.asking("sample", 0, _SAMPLE_SIZE):
        batch = driver.loop.sample(driver.state.buffer_state, 0, _SAMPLE_SIZE)
    low, high = _range_of_returns(learner.for_targets(batch[player] if player else batch))
    name = "HLGaussAgent" if isinstance(learner, HLGaussAgent) else "RainbowAgent"
    name = f"{player}/{name}" if player else name
    cure = "Bind them to the range of the discounted returns"
    if low < learner.vmin or high > learner.vmax:
        cure = (
            f"The rewards so far allow {name}.vmin = {low:g} and {name}.vmax = {high:g}. Bind those"
        )
    return (
        f"The returns do not fit between vmin = {learner.vmin:g} and vmax = {learner.vmax:g}: by "
        f"step {driver.step:,}, clipping takes away {share:.0%} of the rewards, so the agent "
        f"cannot tell better actions from worse. {cure}, in a new --base_dir. To clip the "
        "returns on purpose, bind Runner.allow_clipped_returns = True."
    )


def _range_of_returns(batch: Transitions) -> tuple[float, float]:
    """A return is at most the best reward for ever, or a reward that ends an episode."""
    reward, discount = np.array(batch.reward, float), np.array(batch.discount, float)
    # With no discount nothing bounds it, so this assumes a thousand steps.
    for_ever = np.append(reward / np.maximum(1 - discount, 1e-3), 0.0)
    return -_rounded_up(-for_ever.min()) + 0.0, _rounded_up(for_ever.max())


def _rounded_up(size: float) -> float:
    """Keeps two digits, and allows for the rounding of float32."""
    unit = 10.0 ** (math.floor(math.log10(size)) - 1) if size else 1.0
    return math.ceil(size / unit - 0.05) * unit
