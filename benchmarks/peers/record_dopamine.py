"""Saves what Dopamine's QR-DQN sees, replays and learns in the first steps of a game of Pong."""

import sys
from typing import Any

import gin
import numpy as np
from flax.traverse_util import flatten_dict

from benchmarks.peers.time_dopamine import repair_imports

_STEPS, _BATCH, _UPDATES = 330, 32, 10
_FIELDS = ("state", "action", "next_state", "reward", "is_terminal")
_BINDINGS = f"""
create_optimizer.learning_rate = 5e-5
create_optimizer.eps = 3.125e-4
ReplayBuffer.batch_size = {_BATCH}
ReplayBuffer.max_capacity = {_STEPS}
PrioritizedSamplingDistribution.max_capacity = {_STEPS}
"""


def record() -> dict[str, Any]:
    repair_imports()
    from dopamine.discrete_domains import atari_lib
    from dopamine.jax.agents.quantile import quantile_agent
    from dopamine.jax.replay_memory import accumulator, elements

    gin.parse_config(_BINDINGS)
    game = atari_lib.create_atari_environment("Pong", sticky_actions=False)
    agent = quantile_agent.JaxQuantileAgent(int(game.action_space.n), update_horizon=3, seed=0)
    steps = accumulator.TransitionAccumulator(agent.stack_size, agent.update_horizon, agent.gamma)
    actions = np.random.default_rng(0).integers(agent.num_actions, size=_STEPS)
    frame, transitions = game.reset(), []
    for action in actions:
        following, reward, *_ = game.step(action)
        step = elements.TransitionElement(frame[..., 0], action, reward, False, False)
        transitions += steps.accumulate(step)
        frame = following
    replay = {name: np.array([getattr(each, name) for each in transitions]) for name in _FIELDS}
    batches = np.arange(_BATCH * _UPDATES).reshape(_BATCH, _UPDATES).T
    params, optimizer_state, losses = agent.online_params, agent.optimizer_state, []
    for rows in batches:
        optimizer_state, params, loss, _ = quantile_agent.train(
            *(agent.network_def, params, agent.online_params, agent.optimizer, optimizer_state),
            *(replay[name][rows] for name in _FIELDS),
            *(agent._kappa, agent._num_atoms, agent.cumulative_gamma),
        )
        losses.append(loss)
    weights = flatten_dict({"before": agent.online_params["params"], "after": params["params"]})
    weights = {"/".join(path): leaf for path, leaf in weights.items()}
    return {"actions": actions, "batches": batches, "losses": losses, **replay, **weights}


if __name__ == "__main__":
    np.savez(sys.argv[1], **record())
