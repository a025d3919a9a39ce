"""DDPG with a deterministic model of the other players, fitted to their newest moves."""

import jax

from agents.agent import register_agent
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.multi_agent.learners.parts import Batch, Nets, Observations, Part


@register_agent("ddpg_om")
class DDPGOM(JointLearner):
    """DDPG-OM (a baseline in Wen et al. 2019).

        opponent_loss = (rho(o) - b)^2 / 2
        y = r + gamma Q_target(o', mu_target(o'), rho(o'))
        actor_loss = -Q(o, mu(o), b)

    Only the critic's target uses the model.
    """

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "opponent": Part("o->b", self.opponent_loss, on_recent=True),
            "critic": Part("oab->q", self.critic_loss, has_target=True),
            "actor": Part("o->a", self.actor_loss, has_target=True),
        }

    def predict(self, nets: Nets, o: Observations) -> jax.Array:
        return nets.moves("opponent", o).greedy()

    def opponent_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return 0.5 * ((self.predict(nets, batch.o) - batch.b) ** 2).mean(-1)

    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        o = batch.next_o
        slow = nets._replace(params={**nets.params, **nets.target_params})
        return slow.q("critic", o, self.choose(slow, o, key), self.predict(nets, o))

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return -nets.q("critic", batch.o, self.choose(nets, batch.o, key), batch.b)


@register_agent("ddpg_tom")
class DDPGToM(DDPGOM):
    """DDPG-ToM (a baseline in Wen et al. 2020).

        y = r + gamma Q_target(o', mu_target(o', rho(o')), rho(o'))
        actor_loss = -Q(o, mu(o, rho(o)), rho(o))

    The actor answers the model's prediction.
    """

    @property
    def parts(self) -> dict[str, Part]:
        return {**super().parts, "actor": Part("ob->a", self.actor_loss, has_target=True)}

    def choose(self, nets: Nets, o: Observations, key: jax.Array | None) -> jax.Array:
        return nets.moves("actor", o, self.predict(nets, o)).pick(key)

    def actor_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        o = batch.o
        return -nets.q("critic", o, self.choose(nets, o, key), self.predict(nets, o))
