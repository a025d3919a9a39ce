"""What a joint learner is made of: networks with a loss each, and the batch that they read.

The networks are dense layers on their concatenated inputs. Observations can be standardised first,
by the statistics of the batches that the learner draws.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents.components import statistics
from agents.components.actions import ActionLayout
from agents.components.statistics import OBSERVATIONS
from agents.multi_agent.learners.moves import Moves
from agents.networks import modes
from agents.networks.observations import preprocess
from agents.networks.torsos import side_by_side
from replay_memory import moments
from replay_memory.records import Tree


class Observations(NamedTuple):
    """A batch of observations as networks read them, and the actions that they allow."""

    features: jax.Array
    legal: jax.Array | None = None


class Nets(NamedTuple):
    """A learner's networks with their parameters. `inputs` follow the network's signature."""

    modules: dict[str, Any]
    signatures: dict[str, str]
    gumbel_temperature: float
    params: Tree
    target_params: Tree = None

    @property
    def target(self) -> "Nets":
        return self._replace(params=self.target_params)

    def q(self, name: str, o: Observations, *inputs: jax.Array) -> jax.Array:
        """Returns [batch] values."""
        q = modes.apply(self.modules[name], self.params, name, o.features, *inputs)
        return jnp.asarray(q)[:, 0]

    def moves(self, name: str, o: Observations, *inputs: jax.Array) -> Moves:
        module = self.modules[name]
        legal = o.legal if self.signatures[name].endswith("a") else None
        features = jnp.concatenate([o.features, *inputs], -1)
        policy = modes.apply(module, self.params, name, features, legal)
        layout = ActionLayout(module.action_space)
        return Moves(layout, policy, self.gumbel_temperature, module.std == "output")


def flatten(space: Space[Any], observation: Tree) -> jax.Array:
    return side_by_side(preprocess(space, 1, observation))


class Batch(NamedTuple):
    """Steps as one player saw them. `weight` is 0 where it was absent.

    `next_b` comes from the others' target policies. It and `x` are only for a learner that
    `sees_peers`.
    """

    o: Observations
    a: jax.Array
    b: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_o: Observations
    weight: jax.Array
    x: Any = None
    next_x: Any = None
    next_b: Any = None


class Part(NamedTuple):
    """One network. A signature such as 'oab->q' gives its inputs and its output.

    `loss` gives each example's. With `on_recent` those are the newest steps, not random ones.
    """

    signature: str
    loss: Callable[[Nets, Batch, jax.Array, jax.Array], jax.Array]
    on_recent: bool = False
    has_target: bool = False


def with_input_moments(params: Tree, widths: dict[str, int]) -> Tree:
    """Returns the parameters with the statistics of no `o` and no `x`."""
    first = {name: moments.no_moments((widths[name],)) for name in "ox"}
    return statistics.put(params, OBSERVATIONS, first)


def measure_inputs(params: Tree, batch: Batch) -> Tree:
    if (before := statistics.get(params, OBSERVATIONS)) is None:
        return params
    seen = {"o": batch.o.features, "x": batch.x}
    after = {
        name: moments.merge(before[name], moments.of_rows(rows, batch.weight > 0))
        for name, rows in seen.items()
        if rows is not None
    }
    return statistics.put(params, OBSERVATIONS, before | after)


def standardize_observations(params: Tree, o: Observations) -> Observations:
    return o._replace(features=_standardized(params, "o", o.features))


def standardize_batch(params: Tree, batch: Batch) -> Batch:
    return batch._replace(
        o=standardize_observations(params, batch.o),
        next_o=standardize_observations(params, batch.next_o),
        x=_standardized(params, "x", batch.x),
        next_x=_standardized(params, "x", batch.next_x),
    )


def _standardized(params: Tree, name: str, rows: Tree) -> Tree:
    if (known := statistics.get(params, OBSERVATIONS)) is None or rows is None:
        return rows
    return moments.scale(known[name], rows - known[name]["mean"])
