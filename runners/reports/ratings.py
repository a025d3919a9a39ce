"""Elo ratings from the results of pairs, by the model of Bradley and Terry (1952)."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

_ELO_PER_LOGIT = 400 / np.log(10)
_NUM_DRAWS, _NEWTON_STEPS = 2_000, 50
# Jeffreys' prior. It keeps the rating of a player who never loses finite.
_PRIOR = np.array([0.5, 0.0, 0.5])


def fit(results: Mapping[tuple[int, int], Sequence[int]], anchor: int) -> NDArray[np.float64]:
    """Returns each player's rating above the `anchor`'s, and the two ends of its 95% interval.

    `results` has the wins, draws and losses of the first of each pair. A draw is half a win. The
    interval comes from fitting again to draws of the results from their Dirichlet posterior.
    """
    counts = np.array(list(results.values())) + _PRIOR
    drawn = np.random.default_rng(0).gamma(counts, size=(_NUM_DRAWS, *counts.shape))
    shares = np.concatenate([counts[None], drawn])
    scores = shares @ [1, 0.5, 0] / shares.sum(-1)
    first, second = np.array(list(results)).T
    players = np.eye(max(first.max(), second.max()) + 1)
    design, games = np.delete(players[first] - players[second], anchor, 1), counts.sum(1)
    logits = np.zeros((len(scores), design.shape[1]))
    for _ in range(_NEWTON_STEPS):
        expected = expit(logits @ design.T)
        gradient = games * (scores - expected) @ design
        curvature = design.T * (games * expected * (1 - expected))[:, None] @ design
        logits += np.linalg.solve(curvature, gradient[..., None])[..., 0].clip(-1, 1)
    ratings = np.insert(_ELO_PER_LOGIT * logits, anchor, 0, 1)
    return np.column_stack([ratings[0], *np.quantile(ratings[1:], [0.025, 0.975], axis=0)])
