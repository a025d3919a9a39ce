"""Times rejax's compiled training loop on a workload."""

from typing import Any

import jax
import rejax

from benchmarks.peers import timing
from benchmarks.workloads import Settings


def create(settings: Settings, steps: int, steps_between_evaluations: int) -> Any:
    return getattr(rejax, settings["agent_name"].upper()).create(
        env=settings["environment_name"],
        num_envs=settings["num_envs"],
        learning_rate=settings["learning_rate"],
        total_timesteps=steps,
        eval_freq=steps_between_evaluations,
        skip_initial_evaluation=True,
        **_agent_arguments(settings),
    )


def start(settings: Settings) -> timing.Advance:
    name = settings["agent_name"]
    # A call copies the whole state once; a quarter of our iteration makes that negligible.
    steps = settings["training_steps"] // 4
    algorithm = create(settings, steps, steps).replace(eval_callback=lambda *_: 0)
    train = jax.jit(lambda state: algorithm.train(train_state=state)[0])
    state = algorithm.init_state(jax.random.PRNGKey(0))

    def advance() -> tuple[int, int]:
        nonlocal state
        state = jax.block_until_ready(train(state))
        critic = state.q_ts if name == "dqn" else state.critic_ts
        return int(state.global_step), int(critic.step)

    return advance


def _agent_arguments(settings: Settings) -> dict[str, Any]:
    activation = {"activation": settings["activation"]}
    layers = {"hidden_layer_sizes": settings["hidden_sizes"]}
    if settings["agent_name"] == "ppo":
        rollout_size = settings["num_envs"] * settings["rollout_length"]
        return {
            "agent_kwargs": activation | layers,
            "num_steps": settings["rollout_length"],
            "num_minibatches": rollout_size // settings["minibatch_size"],
            "num_epochs": settings["num_epochs"],
        }
    if settings["update_period"] != settings["num_envs"]:
        raise ValueError("rejax updates once a round, so update_period must equal num_envs.")
    arguments = {
        "agent_kwargs": activation,
        "buffer_size": settings["replay_capacity"],
        "batch_size": settings["batch_size"],
        "fill_buffer": settings["min_replay_history"],
    }
    if settings["agent_name"] == "sac":
        return arguments | layers
    if settings["hidden_sizes"] != (64, 64):
        raise ValueError("rejax's DQN always has hidden sizes (64, 64).")
    return arguments | {
        "ddqn": False,
        "polyak": 0.0,
        "target_update_freq": settings["target_update_period"],
        "eps_start": settings["epsilon_train"],
        "eps_end": settings["epsilon_train"],
    }


if __name__ == "__main__":
    timing.main(start)
