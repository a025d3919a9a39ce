"""The baselines that never see the other players, with the same heads and noise as the rest."""

from typing import ClassVar

import jax

from agents.agent import register_agent
from agents.components.schedules import Schedule, value_at
from agents.multi_agent.learners.joint_learner import Head, JointLearner
from agents.multi_agent.learners.parts import Batch, Nets, Part
from agents.settings import NonNegative


@register_agent("independent_ddpg")
class IndependentDDPG(JointLearner):
    """DDPG (Lillicrap et al. 2016).

    y = r + gamma Q_target(o', mu_target(o'))
    actor_loss = -Q(o, mu(o))
    """

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "critic": Part("oa->q", self.critic_loss, has_target=True),
            "actor": Part("o->a", self.actor_loss, has_target=True),
        }

    def critic_inputs(self, batch: Batch) -> tuple[jax.Array, ...]:
        return (batch.a,)

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return nets.target.q("critic", batch.next_o, self.choose(nets.target, batch.next_o, key))

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return -nets.q("critic", batch.o, self.choose(nets, batch.o, key))


@register_agent("independent_sac")
class IndependentSAC(JointLearner):
    """SAC (Haarnoja et al. 2018), with one critic and a set temperature.

    y = r + gamma (Q_target(o', a') - temperature log pi(a'|o')),  a' ~ pi(.|o')
    actor_loss = temperature log pi(a|o) - Q(o, a),  a ~ pi(.|o)
    """

    temperature: NonNegative | Schedule = 0.1

    continuous_heads: ClassVar[tuple[Head, ...]] = ("gaussian",)

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "critic": Part("oa->q", self.critic_loss, has_target=True),
            "actor": Part("o->a", self.actor_loss),
        }

    def critic_inputs(self, batch: Batch) -> tuple[jax.Array, ...]:
        return (batch.a,)

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        pi = nets.moves("actor", batch.next_o)
        a = pi.draw(key)
        q = nets.target.q("critic", batch.next_o, a.move)
        return q - value_at(self.temperature, step) * pi.log_density(a)

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        pi = nets.moves("actor", batch.o)
        a = pi.draw(key)
        q = nets.q("critic", batch.o, a.move)
        return value_at(self.temperature, step) * pi.log_density(a) - q
