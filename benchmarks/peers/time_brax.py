"""Times Brax's own PPO on a task of MuJoCo Playground."""

import functools
import queue
import threading
from typing import Any

import jax
import mujoco_playground
import numpy as np
from brax.training.agents.ppo import networks, train

from benchmarks.peers import timing
from benchmarks.workloads import Settings

_MOST_ITERATIONS = 1_000


def _replicate(tree: Any, devices: list[Any]) -> Any:
    by_device = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("i",)), jax.P("i"))
    stacked = jax.tree.map(lambda leaf: np.stack([leaf] * len(devices)), tree)
    return jax.device_put(stacked, by_device)


def learn(settings: Settings, iterations: int, **options: Any) -> Any:
    """Trains with the workload's networks, rollouts and updates. Returns the last evaluation."""
    # Brax still calls this, which JAX has removed.
    jax.device_put_replicated = _replicate
    env = mujoco_playground.registry.load(
        settings["environment_name"], config_overrides={"impl": "jax"}
    )
    rollouts = settings["minibatch_size"] // settings["rollout_length"]
    *_, metrics = train.train(
        env,
        num_timesteps=iterations * settings["training_steps"],
        num_evals=iterations + 1,
        wrap_env_fn=mujoco_playground.wrapper.wrap_for_brax_training,
        episode_length=env._config.episode_length,
        num_envs=settings["num_envs"],
        unroll_length=settings["rollout_length"],
        batch_size=rollouts,
        num_minibatches=settings["num_envs"] // rollouts,
        num_updates_per_batch=settings["num_epochs"],
        learning_rate=settings["learning_rate"],
        discounting=settings["gamma"],
        clipping_epsilon=settings["clip_range"],
        entropy_cost=settings["entropy_coefficient"],
        max_grad_norm=settings["max_gradient_norm"],
        normalize_observations=settings["normalize_observations"],
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=settings["hidden_sizes"],
            value_hidden_layer_sizes=settings["hidden_sizes"],
            activation=getattr(jax.nn, settings["activation"]),
        ),
        **options,
    )
    return metrics


def start(settings: Settings) -> timing.Advance:
    """Brax has only a blocking `train`, so that runs in a thread, an iteration at a time."""
    reached: queue.Queue[int | None] = queue.Queue()
    may_go_on = threading.Semaphore(0)

    def pause(steps: int, _: Any) -> None:
        reached.put(steps)
        may_go_on.acquire()

    def run() -> None:
        try:
            learn(settings, _MOST_ITERATIONS, run_evals=False, progress_fn=pause)
        finally:
            reached.put(None)

    thread = threading.Thread(target=run, daemon=True)

    def advance() -> tuple[int, int]:
        if thread.ident is None:
            thread.start()
        else:
            may_go_on.release()
        if (steps := reached.get()) is None:
            raise RuntimeError("Brax's training has ended.")
        return steps, steps * settings["num_epochs"] // settings["minibatch_size"]

    return advance


if __name__ == "__main__":
    timing.main(start)
