"""The soft actor-critic with truncated quantile critics."""

from typing import Annotated, ClassVar

import jax

from agents.actor_critic.sac import SACAgent
from agents.agent import register_agent
from agents.errors import InputError
from agents.losses import midpoints, quantile_loss
from agents.settings import Fixed, Limit, Multiplier, Natural


@register_agent("tqc")
class TQCAgent(SACAgent):
    """TQC (Kuznetsov et al. 2020).

        z = the target critics' pooled quantiles at (s', a') without the top ones,  a' ~ pi(.|s')
        critic_loss = the mean quantile loss towards r + gamma (z - alpha log pi(a'|s'))
        actor_loss = alpha log pi(a|s) - the mean of all quantiles at (s, a),  a ~ pi(.|s)

    Targets drop the top `dropped_quantiles` for each critic.
    """

    num_quantiles: Fixed[Multiplier] = 25
    dropped_quantiles: Annotated[Natural, Limit(100_000)] = 2

    takes_discrete_actions: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.num_quantiles:
            raise InputError(
                f"TQCAgent.dropped_quantiles = {self.dropped_quantiles} must be less than "
                f"TQCAgent.num_quantiles = {self.num_quantiles}."
            )

    @property
    def critic_outputs(self) -> int:
        return self.num_quantiles

    def target_q(self, q: jax.Array) -> jax.Array:
        kept = self.num_critics * (self.num_quantiles - self.dropped_quantiles)
        return -jax.lax.top_k(-q.reshape(len(q), -1), kept)[0]

    def actor_q(self, q: jax.Array) -> jax.Array:
        return q.mean((1, 2))

    def critic_loss(self, q: jax.Array, target: jax.Array) -> jax.Array:
        fractions = midpoints(self.num_quantiles)
        losses = jax.vmap(lambda theta: quantile_loss(theta, fractions, target, kappa=1.0))(q)
        return losses.mean() / self.num_quantiles
