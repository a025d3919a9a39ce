"""Trains an actor to repeat the expert's actions."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from agents.actor_critic.actor_critic import ActorCritic
from agents.components.optimizers import PlainAdam
from agents.components.schedules import remaining, value_at
from agents.gradient_step import descend
from agents.settings import Count, Multiplier, Natural, NonNegative, Settings, Size, configurable
from replay_memory import Ring, RingState, Transitions, sampling, views
from replay_memory.records import Tree


@configurable
class Cloning(Settings):
    """Behavioural cloning (Pomerleau 1991) after each learner step, by a second Adam.

        loss = (a - a_expert)^2 for a continuous a ~ pi(.|s), and -log pi(a_expert|s) if discrete

    Attributes:
        strength: Its learning rate, as a multiple of the actor's initial one.
        steps: The environment steps over which that rate falls to 0. With 0 it stays.
        num_epochs: Passes over the demonstrations in each learner step.
        samples_per_update: Caps the examples in a pass.
        batch_size: By default, the agent's.
    """

    strength: NonNegative = 1.0
    steps: Natural = 0
    num_epochs: Multiplier = 3
    samples_per_update: Count | None = None
    batch_size: Size | None = None

    def init(self, agent: ActorCritic, params: Tree) -> optax.OptState:
        return PlainAdam().init(_actor(agent, params))

    def rate(self, agent: ActorCritic, step: jax.Array) -> jax.Array:
        optimizer = agent.actor_optimizer or agent.optimizer
        first = self.strength * value_at(optimizer.learning_rate, jnp.zeros(()))
        return jnp.asarray(first * (remaining(step, 0, self.steps) if self.steps else 1.0))

    def loss(
        self, agent: ActorCritic, params: Tree, batch: Transitions, key: jax.Array
    ) -> jax.Array:
        """`batch` is sequences, each of which starts from a hidden state of zeros."""
        assert batch.history is not None
        observation, is_first = batch.history.observation, batch.history.is_first
        features, _ = agent.encode(params, "actor", observation, None, is_first)
        policy = agent.distribution(params, jax.lax.collapse(features, 0, 2), batch.observation)
        continuous, discrete = agent.layout.split(batch.action)
        loss = jnp.zeros(())
        if continuous.size:
            loss += jnp.square(agent.squash(policy.sample(key).continuous) - continuous).mean()
        if discrete.size:
            # A recorded choice that its own mask forbids teaches nothing.
            chosen = jax.nn.one_hot(discrete, policy.log_p.shape[-1], dtype=bool) & policy.legal
            loss -= jnp.where(chosen, policy.log_p, 0.0).sum(-1).mean()
        return loss

    def learn(
        self,
        agent: ActorCritic,
        params: Tree,
        state: optax.OptState,
        expert: tuple[Ring, RingState, int],
        batch_size: int,
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[Tree, optax.OptState, jax.Array, jax.Array]:
        """`expert` is a ring and its length. Also returns the mean loss and the updates."""
        ring, rows, size = expert
        length = min(agent.sequence_length if agent.recurrent else 1, size)
        ring, batch_size = dataclasses.replace(ring, span=length), self.batch_size or batch_size
        each_pass = -(-min(size, self.samples_per_update or size) // batch_size)
        rate = self.rate(agent, step)

        def update(index: jax.Array, carry: Tree) -> Tree:
            params, state, total = carry
            draw_key, loss_key = jax.random.split(jax.random.fold_in(key, index))
            selection = sampling.uniform(ring, rows, draw_key, max(batch_size // length, 1))
            batch = views.sequences(ring, rows, selection, 1.0, length, 0)

            def objective(params: Tree) -> tuple[jax.Array, jax.Array]:
                loss = self.loss(agent, params, batch, loss_key)
                return loss, loss

            params, state, loss, _ = descend(
                *(objective, params, PlainAdam(rate), state, loss_key, step),
                names=list(_actor(agent, params)),
                rules=agent.weight_rules(params),
            )
            return params, state, total + loss

        count = jnp.where(rate > 0, self.num_epochs * each_pass, 0)
        params, state, total = jax.lax.fori_loop(0, count, update, (params, state, jnp.zeros(())))
        return params, state, total / jnp.maximum(count, 1), count


def _actor(agent: ActorCritic, params: Tree) -> Tree:
    return {name: params[name] for name in ("actor", agent.encoder_of("actor"))}
