"""A critic that sees everything, and an actor that sees only its own observation."""

from typing import ClassVar

import jax

from agents.agent import register_agent
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.multi_agent.learners.parts import Batch, Nets, Part


@register_agent("maddpg")
class MADDPG(JointLearner):
    """MADDPG (Lowe et al. 2017).

        y = r + gamma Q_target(o', x', mu_target(o'), b')
        actor_loss = -Q(o, x, mu(o), b)

    Its target asks the other players' real target policies.
    """

    sees_peers: ClassVar[bool] = True

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "critic": Part("oxab->q", self.critic_loss, has_target=True),
            "actor": Part("o->a", self.actor_loss, has_target=True),
        }

    def critic_inputs(self, batch: Batch) -> tuple[jax.Array, ...]:
        return batch.x, batch.a, batch.b

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        a = self.choose(nets.target, batch.next_o, key)
        return nets.target.q("critic", batch.next_o, batch.next_x, a, batch.next_b)

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return -nets.q("critic", batch.o, batch.x, self.choose(nets, batch.o, key), batch.b)
