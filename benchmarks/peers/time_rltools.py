"""Times RLtools on a workload. It compiles with g++ the first time that it meets the settings."""

from typing import Any

import gymnasium
import rltools

from benchmarks.peers import timing
from benchmarks.workloads import Settings

_NO_END = 10**9


def start(settings: Settings) -> timing.Advance:
    def create_environment() -> Any:
        env = gymnasium.make(settings["environment_name"], disable_env_checker=True)
        # It needs actions in [-1, 1]. A wrapper that scales them would slow it down.
        env.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape)
        return env

    width, depth = settings["hidden_sizes"][0], len(settings["hidden_sizes"]) + 1
    shared = {
        "enable_evaluation": False,
        "interface_name": f"{settings['agent_name']}_{width}",
        "N_ENVIRONMENTS": settings["num_envs"],
        "EPISODE_STEP_LIMIT": create_environment().spec.max_episode_steps,
        "OPTIMIZER_ALPHA": settings["learning_rate"],
        "STEP_LIMIT": _NO_END,
    }
    for part in ("ACTOR", "CRITIC"):
        shared |= {f"{part}_HIDDEN_DIM": width, f"{part}_NUM_LAYERS": depth}
        shared[f"{part}_ACTIVATION_FUNCTION"] = settings["activation"].upper()
    if settings["agent_name"] == "ppo":
        steps = settings["num_envs"] * settings["rollout_length"]
        updates, warm_up = settings["num_epochs"] * (steps // settings["minibatch_size"]), 0
        module = rltools.PPO(
            create_environment,
            ON_POLICY_RUNNER_STEPS_PER_ENV=settings["rollout_length"],
            BATCH_SIZE=settings["minibatch_size"],
            N_EPOCHS=settings["num_epochs"],
            **shared,
        )
    else:
        steps, updates = settings["num_envs"], 1
        # It refuses a warm-up that is shorter than a batch.
        warm_up = max(settings["min_replay_history"], settings["batch_size"])
        module = rltools.SAC(
            create_environment,
            ACTOR_BATCH_SIZE=settings["batch_size"],
            CRITIC_BATCH_SIZE=settings["batch_size"],
            N_WARMUP_STEPS=warm_up,
            REPLAY_BUFFER_CAP=settings["replay_capacity"],
            **shared,
        )
    state, taken = module.State(0), 0
    at_once = max(timing.chunk_steps(settings) // steps, 1, warm_up)

    def advance() -> tuple[int, int]:
        nonlocal taken
        for _ in range(at_once):
            state.step()
        taken += at_once
        return taken * steps, taken * updates

    return advance


if __name__ == "__main__":
    timing.main(start)
