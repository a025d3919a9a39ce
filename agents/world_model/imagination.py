"""DreamerV3's actor and critic, and their losses on imagined and on replayed trajectories."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from agents.components.actions import ActionDistribution
from agents.components.two_hot import TwoHot
from agents.losses import lambda_returns
from agents.networks import Network
from agents.world_model.layers import Layers
from agents.world_model.model import Latent, WorldModel
from replay_memory.records import Trajectories, Tree

_LEAST_STD, _MOST_STD = 0.1, 1.0
_PERCENTILES, _RANGE_RATE = (5, 95), 0.01


class Imagined(NamedTuple):
    """[time, start] arrays of states, each with the reward and the continuation on reaching it.

    The first three have a row for the last state too. Only the last three have a gradient.
    """

    reward: jax.Array
    continuation: jax.Array
    value: jax.Array
    slow_value: jax.Array
    value_logits: jax.Array
    log_prob: jax.Array
    entropy: jax.Array

    def returns(self, lambda_: jax.Array | float) -> jax.Array:
        """R_t = r_t+1 + c_t+1 * ((1 - lambda) * v_t+1 + lambda * R_t+1), for all but the last."""
        never = jnp.zeros(len(self.reward) - 1, bool)
        return lambda_returns(
            self.reward[1:], self.value[1:], never, self.continuation[1:], lambda_
        )

    @property
    def weight(self) -> jax.Array:
        """w_t = c_0 * ... * c_t, for all but the last."""
        return jnp.cumprod(self.continuation[:-1], 0)


@dataclasses.dataclass(frozen=True)
class Behaviour:
    """The actor and the critic. Both read the features of the model's latent state."""

    model: WorldModel

    @functools.cached_property
    def networks(self) -> Mapping[str, Network]:
        model, layout = self.model, self.model.layout
        sizes = model.width, model.num_layers
        return {
            "actor": Layers(*sizes, 2 * layout.num_continuous + layout.num_logits, 0.01),
            "critic": Layers(*sizes, model.two_hot.num_bins, output_scale=0.0),
        }

    def init(self, key: jax.Array) -> dict[str, Tree]:
        features = self.model.start(1)[0].features
        return {
            name: network.init(key, features)["params"]
            for key, (name, network) in zip(
                jax.random.split(key), self.networks.items(), strict=True
            )
        }

    def policy(
        self, params: Tree, features: jax.Array, legal: jax.Array | None
    ) -> ActionDistribution:
        output: Tree = self.networks["actor"].apply({"params": params["actor"]}, features)
        size = self.model.layout.num_continuous
        mean, std, logits = jnp.split(output, [size, 2 * size], -1)
        std = _LEAST_STD + (_MOST_STD - _LEAST_STD) * jax.nn.sigmoid(std + 2)
        return self.model.layout.distribution(jnp.tanh(mean), jnp.log(std), logits, legal)

    def value_logits(self, params: Tree, features: jax.Array) -> jax.Array:
        return jnp.asarray(self.networks["critic"].apply({"params": params["critic"]}, features))

    def value(self, params: Tree, features: jax.Array) -> jax.Array:
        return self.model.two_hot.mean(self.value_logits(params, features))

    def imagine(
        self, params: Tree, slow_params: Tree, start: Latent, horizon: int, key: jax.Array
    ) -> Imagined:
        """Lets the actor take `horizon` steps in the model, to which no gradient goes."""
        model, fixed = self.model, stop_gradient(params)

        def arrival(features: jax.Array, value_logits: jax.Array) -> tuple[jax.Array, ...]:
            value = model.two_hot.mean(stop_gradient(value_logits))
            return model.reward(fixed, features), model.continuation(fixed, features), value

        def step(latent: Latent, keys: jax.Array) -> tuple[Latent, Tree]:
            features = latent.features
            policy = self.policy(params, features, model.legal_actions(fixed, features))
            action = stop_gradient(policy.sample(keys[0]))
            value_logits = self.value_logits(params, features)
            slow_value = self.value(slow_params, features)
            own = slow_value, value_logits, policy.log_prob(action), policy.entropy()
            after = model.imagine(fixed, latent, model.as_vector(action), keys[1])
            return after, (arrival(features, value_logits), own)

        keys = jax.random.split(key, (horizon, 2))
        end, (arrivals, own) = jax.lax.scan(step, stop_gradient(start), keys)
        last = arrival(end.features, self.value_logits(fixed, end.features))
        return Imagined(*map(jnp.vstack, zip(arrivals, last, strict=True)), *own)


def moved_range(before: jax.Array, returns: jax.Array) -> jax.Array:
    """Moves the averages of the returns' 5th and 95th percentiles."""
    return before + _RANGE_RATE * (jnp.percentile(returns, jnp.array(_PERCENTILES)) - before)


def actor_loss(
    imagined: Imagined, returns: jax.Array, return_range: jax.Array, entropy_weight: float
) -> jax.Array:
    """-w_t * (log pi(a_t) * (R_t - v_t) / max(1, high - low) + entropy_weight * entropy_t)"""
    low, high = return_range
    advantage = (returns - imagined.value[:-1]) / jnp.maximum(high - low, 1)
    gain = imagined.log_prob * advantage + entropy_weight * imagined.entropy
    return -imagined.weight * gain


def critic_loss(two_hot: TwoHot, imagined: Imagined, returns: jax.Array) -> jax.Array:
    """w_t * (CE(R_t) + CE(slow v_t))"""
    return imagined.weight * two_hot.loss(imagined.value_logits, returns, imagined.slow_value)


def replay_returns(
    rows: Trajectories, imagined_return: jax.Array, gamma: Tree, lambda_: jax.Array | float
) -> jax.Array:
    """G_t = r_t+1 + gamma * (1 - terminal_t+1) * ((1 - k) * B_t+1 + k * G_t+1)

    B is the return that is imagined from a row, and k is lambda, or 0 where t + 1 is a last row.
    Arrays are [batch, time], and the last time has no result.
    """
    arrivals = rows.reward, imagined_return, rows.is_last, gamma * ~rows.is_terminal
    reward, bootstrap, is_last, discount = (x.T[1:] for x in arrivals)
    return lambda_returns(reward, bootstrap, is_last, discount, lambda_).T
