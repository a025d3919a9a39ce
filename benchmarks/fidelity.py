"""Compares the Atari QR-DQN preset with Dopamine's agent on Pong, and prints a Markdown table.

Both play the same actions, without stickiness, and replay them. Both then make the same updates
from Dopamine's first weights. Dopamine is installed as for `benchmarks.speed`.

    python -m benchmarks.fidelity
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agents.policy import tensor_file
from benchmarks import speed
from benchmarks.peers.install import ensure_installed
from replay_memory import sampling, views
from replay_memory.records import Transitions
from runners import run_experiment
from runners.core.clock import stream_keys
from runners.drivers import HostDriver
from runners.support import command

_LAYERS = {
    **{f"torso/conv_{index}": f"Conv_{index}" for index in range(3)},
    "torso/dense_0": "Dense_0",
    "head": "Dense_1",
}
_NAMES = {
    f"{ours}/{part}": f"{theirs}/{part}"
    for ours, theirs in _LAYERS.items()
    for part in ("kernel", "bias")
}


def replayed(driver: HostDriver, params: Any, actions: np.ndarray, count: int) -> Transitions:
    """Plays the actions through the loop, and reads the first transitions back from its replay."""
    loop, game = driver.loop, driver.environments
    state, _ = loop.begin(params, stream_keys([0]), game.start([0], []))
    store, act = jax.jit(loop.store), jax.jit(loop.act)
    counters = loop.step_counters(0, len(actions))
    for action, counter in zip(actions[:, None].astype("i4"), counters, strict=True):
        state = state._replace(pending=state.pending._replace(action=action))
        timestep, _ = game.step(action)
        state = act(params, store(state, timestep, counter), timestep, counter)
    rows = sampling.Selection(np.arange(count), np.zeros(count, int), np.ones(count))
    return views.transitions(loop.buffer, state.buffer_state, rows, loop.agent.gamma)


def compared(theirs: Mapping[str, np.ndarray]) -> Iterator[tuple[str, Any, Any]]:
    """Yields each quantity's name, our values and Dopamine's."""
    bindings = [
        "create_atari_environment.sticky_actions = False",
        "ReplayBuffer.replay_capacity = 1000",
    ]
    run_experiment.load_gin_configs(["configs/atari/quantile.gin"], bindings)
    runner = run_experiment.create_runner()
    agent, fresh = runner.agent, runner.driver.loop.init_agent(jax.random.key(0)).params
    before, after = (
        {ours: theirs[f"{time}/{name}"] for ours, name in _NAMES.items()}
        for time in ("before", "after")
    )
    params, own = tensor_file.unflatten(fresh, before), tensor_file.flatten(fresh)
    yield (
        "First weights' deviation, by layer",
        *([leaves[n].std() for n in _NAMES] for leaves in (own, before)),
    )
    replay = replayed(runner.driver, params, theirs["actions"], len(theirs["action"]))
    yield "Frame stacks", replay.observation, theirs["state"]
    yield "Frame stacks, three steps on", replay.next_observation, theirs["next_state"]
    yield "Actions", replay.action, theirs["action"]
    yield "Three-step rewards", replay.reward, theirs["reward"]
    state, update, losses = agent.init_state(params), jax.jit(agent.update), []
    for rows in theirs["batches"]:
        batch = jax.tree.map(lambda leaf, rows=rows: leaf[rows], replay)
        state, loss, _ = update(state, batch, jax.random.key(0), np.float32(0))
        losses.append(loss)
    yield f"Each example's loss, over {len(losses)} updates", losses, theirs["losses"]
    learnt = tensor_file.flatten(state.params)
    yield (
        "The weights' change",
        *(
            np.concatenate([(leaves[name] - before[name]).ravel() for name in _NAMES])
            for leaves in (learnt, after)
        ),
    )


def print_table(theirs: Mapping[str, np.ndarray]) -> None:
    print("| Quantity | Norm of the difference, over Dopamine's |\n|---|--:|")
    for name, *pair in compared(theirs):
        ours, expected = (np.asarray(values, float) for values in pair)
        print(f"| {name} | {np.linalg.norm(ours - expected) / np.linalg.norm(expected):.1g} |")


def main() -> None:
    python = ensure_installed("dopamine", speed.ROOT / ".peers")
    with tempfile.TemporaryDirectory() as folder:
        recording = str(Path(folder, "recording.npz"))
        speed.run_module(python, "benchmarks.peers.record_dopamine", recording)
        print_table(dict(np.load(recording)))


if __name__ == "__main__":
    command.run(main, __doc__)
