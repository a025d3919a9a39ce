"""Says which parts of a run's state are divided among its devices, and which each has whole."""

import jax

from replay_memory.devices import BY_ROW, WHOLE
from replay_memory.records import Tree
from runners.core.loop import Loop
from runners.environments.compiled.vector import World


def place(loop: Loop, states: Tree) -> Tree:
    """`states` are those of the agent, the loop and the environments."""
    if loop.devices.count == 1:
        return states
    return loop.devices.place(tuple(states), _specs(loop, *states))


def shapes(loop: Loop) -> Tree:
    """Returns the loop's `shapes`, each with the sharding in which to allocate it."""
    if loop.devices.count == 1:
        return loop.shapes
    shardings = loop.devices.shardings(loop.shapes, _specs(loop, *loop.shapes, None)[:2])
    return jax.tree.map(lambda like, own: like.update(sharding=own), loop.shapes, shardings)


def _specs(loop: Loop, agent_state: Tree, state: Tree, world: Tree) -> Tree:
    def by_environment(leaf: jax.Array) -> Tree:
        return BY_ROW if leaf.shape[:1] == (loop.num_envs,) and not loop.is_offline else WHOLE

    own = {
        "pending": jax.tree.map(by_environment, state.pending),
        "buffer_state": state.buffer_state.specs,
    }
    if statistics := state.running_statistics:
        own["running_statistics"] = {
            owner: part._make((jax.tree.map(by_environment, part.latest), WHOLE))
            for owner, part in statistics.items()
        }
    of_loop = state._make(own.get(name, WHOLE) for name in state._fields)
    return WHOLE, of_loop, World._make((BY_ROW, WHOLE, BY_ROW, BY_ROW)) if world else WHOLE
