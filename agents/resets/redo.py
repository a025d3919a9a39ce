"""Recycles the hidden units that have fallen silent."""

from typing import Any

import jax
import jax.numpy as jnp

from agents.agent import Agent, AgentState
from agents.components import statistics
from agents.errors import InputError
from agents.resets import layers
from agents.resets.layers import KeyPath, dict_keys
from agents.resets.resets import Resets
from agents.settings import Count32, NonNegative, Traced, configurable
from replay_memory.records import Tree


@configurable
class ReDo(Resets):
    """ReDo (Sokar et al. 2023, "The Dormant Neuron Phenomenon in Deep Reinforcement Learning").

        score = mean |activation| / (the layer's mean of that + 1e-9), over the update's batch

    A unit or channel that scores `threshold` or less gets fresh incoming weights, a bias of zero
    and outgoing weights of zero. The optimizer forgets those weights, but keeps its count of steps.
    The targets stay. A layer is recycled only if the layers that read it read nothing else.
    """

    period: Count32 = 1_000
    threshold: Traced[NonNegative] = 0.1

    def reset(
        self, agent: Agent, state: AgentState, batch: Any, key: jax.Array
    ) -> tuple[AgentState, dict[str, jax.Array]]:
        online = statistics.without(state.params, statistics.TARGET)
        watched = layers.watch(agent.run_networks, online, batch)
        if not (readers := layers.readers(agent.run_networks, online, batch, watched)):
            raise InputError(
                f"ReDo finds no layer to recycle in this {type(agent).__name__}. It needs a hidden "
                "dense or convolutional layer that is the only input of the next. Add one, or bind "
                "resets to @ShrinkAndPerturb()."
            )
        incoming, outgoing = {}, {}
        for layer, own in readers.items():
            units = watched.outputs[layer].shape[-1]
            # A flattened feature map has its channels last, so channel c is every `units`-th input.
            activity = jnp.abs(watched.inputs[own[0]]).reshape(-1, units).mean(0)
            incoming[layer] = activity / (activity.mean() + 1e-9) <= self.threshold
            for reader in own:
                repeats = watched.inputs[reader].shape[-1] // units
                outgoing[reader] = jnp.tile(incoming[layer], repeats)
        share = jnp.concatenate(list(incoming.values())).mean(dtype=jnp.float32)
        return _recycle(agent, state, incoming, outgoing, key), {"dormant_fraction": share}


def _recycle(
    agent: Agent,
    state: AgentState,
    incoming: dict[KeyPath, jax.Array],
    outgoing: dict[KeyPath, jax.Array],
    key: jax.Array,
) -> AgentState:
    """`incoming` marks the outputs of layers, and `outgoing` their inputs."""
    changed: dict[KeyPath, jax.Array] = {}

    def of_weights(path: Any, old: jax.Array, fresh: jax.Array) -> jax.Array:
        keys = dict_keys(path)
        layer, name = keys[:-1], keys[-1]
        redrawn, zeroed = incoming.get(layer, jnp.array(False)), jnp.array(False)
        if name == "bias":
            zeroed = redrawn
        elif name.startswith("kernel") and layer in outgoing:
            zeroed = outgoing[layer][:, None]
        changed[keys] = jnp.broadcast_to(redrawn | zeroed, old.shape)
        return jnp.where(zeroed, 0, jnp.where(redrawn, fresh, old))

    def of_optimizer(path: Any, old: jax.Array, fresh: jax.Array) -> jax.Array:
        keys = dict_keys(path)
        endings = (keys[start:] for start in range(len(keys)))
        mask = next((changed[ending] for ending in endings if ending in changed), None)
        return old if mask is None or mask.shape != old.shape else jnp.where(mask, fresh, old)

    weights: Tree = [statistics.weights_of(own) for own in (state.params, agent.init_params(key))]
    params = statistics.with_weights(state.params, jax.tree.map_with_path(of_weights, *weights))
    restarted = agent.init_state(params).optimizer_state
    optimizer_state = jax.tree.map_with_path(of_optimizer, state.optimizer_state, restarted)
    return state._replace(params=params, optimizer_state=optimizer_state)
