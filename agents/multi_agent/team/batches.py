"""Turns rows of a whole game into each joint learner's view of them.

A row's action is every player's move, and its extras are their rewards.
"""

from typing import Any

import jax
import jax.numpy as jnp

from agents.agent import AgentState, Mode
from agents.multi_agent import game
from agents.multi_agent.learners import moves
from agents.multi_agent.learners.parts import Batch, flatten
from agents.multi_agent.team.players import Players, own_state
from replay_memory.records import Transitions, Tree

ByPlayer = dict[str, jax.Array]


def of_learner(
    players: Players, owner: str, rows: Transitions, next_moves: ByPlayer | None, gamma: Any
) -> Batch:
    """Players that share parameters add their views to one batch."""
    views = [_view(players, name, rows, next_moves, gamma) for name in players.sharers(owner)]
    batch: Batch = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *views)
    return batch


def target_moves(
    players: Players, state: AgentState, rows: Transitions, key: jax.Array, step: jax.Array
) -> ByPlayer | None:
    """Returns what each player's target policy does next, if any learner asks."""
    if not any(learner.sees_peers for learner in players.joint_learners.values()):
        return None
    after, size, result = rows.next_observation, len(rows.weight), {}
    is_present = after[game.ACTS] | after[game.TRUNCATED]
    keys = jax.random.split(key, len(players.names))
    for index, name in enumerate(players.names):
        agent, owner = players.agent(name), players.owner(name)
        is_frozen = players.is_frozen(name)
        action, _, extras = agent.act(
            state.params[owner] if is_frozen else agent.target_policy(own_state(state, owner)),
            agent.init_carry(size),
            after[game.PLAYERS][name],
            jnp.ones(size, bool),
            keys[index],
            step,
            Mode.EVALUATE if is_frozen else Mode.SAMPLE,
        )
        result[name] = is_present[:, index, None] * players.move(name, action, extras)
    return result


def _view(
    players: Players, name: str, rows: Transitions, next_moves: ByPlayer | None, gamma: Any
) -> Batch:
    learner, index = players.joint_learners[players.owner(name)], players.names.index(name)
    others = [other for other in players.names if other != name]
    now, after = rows.observation, rows.next_observation

    def moves_of_others(by_player: Any) -> jax.Array:
        return moves.join([players.layout(n) for n in others], [by_player[n] for n in others])

    def seen_by_others(observation: Tree) -> jax.Array:
        seen = observation[game.PLAYERS]
        return jnp.hstack([flatten(players.agent(n).observation_space, seen[n]) for n in others])

    discount = gamma * (1.0 - after[game.TERMINATED][:, index])
    batch = Batch(
        o=learner.see(now[game.PLAYERS][name]),
        a=rows.action[name],
        b=moves_of_others(rows.action),
        reward=rows.extras[:, index],
        discount=learner.zero_if_stuck(discount, after[game.PLAYERS][name]),
        next_o=learner.see(after[game.PLAYERS][name]),
        weight=now[game.ACTS][:, index].astype(jnp.float32),
    )
    if next_moves is None or not learner.sees_peers:
        return batch
    return batch._replace(
        x=seen_by_others(now), next_x=seen_by_others(after), next_b=moves_of_others(next_moves)
    )
