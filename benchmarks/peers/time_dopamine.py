"""Times one of Dopamine's JAX agents, under Dopamine's own runner, on a workload."""

import functools
import sys
import tempfile
import types
from typing import Any

import gin
import jax

from benchmarks.peers import timing
from benchmarks.workloads import Settings

_AGENT_SETTINGS = (
    *("min_replay_history", "update_period", "target_update_period", "epsilon_train"),
    *("update_horizon", "replay_scheme", "num_atoms"),
    *("num_tau_samples", "num_tau_prime_samples", "num_quantile_samples"),
)


def start(base_dir: str, settings: Settings) -> timing.Advance:
    repair_imports()
    from dopamine.discrete_domains import iteration_statistics, run_experiment

    for name, value in _bindings(settings).items():
        gin.bind_parameter(name, value)
    runner = run_experiment.Runner(base_dir, run_experiment.create_agent)
    steps = 0

    def advance() -> tuple[int, int]:
        nonlocal steps
        # The loop of a training phase, without the checkpoint that ends an iteration.
        statistics = iteration_statistics.IterationStatistics()
        steps += runner._run_one_phase(timing.chunk_steps(settings), statistics, "train")[0]
        adam_state = jax.block_until_ready(runner._agent.optimizer_state)[0]
        return steps, int(adam_state.count)

    return advance


def repair_imports() -> None:
    """Supplies two things that Dopamine imports but does not use here, and pip does not bring."""
    common = types.ModuleType("baselines.common")
    vars(common)["atari_wrappers"] = None
    sys.modules.update({"baselines": types.ModuleType("baselines"), "baselines.common": common})
    vars(jax.interpreters.xla)["pytype_aval_mappings"] = jax.core.pytype_aval_mappings


def _bindings(settings: Settings) -> dict[str, Any]:
    from dopamine.jax.agents.dqn import dqn_agent

    agent = f"Jax{settings['agent_name'].title().replace('_', '')}Agent".replace("Dqn", "DQN")
    return {
        "create_agent.agent_name": f"jax_{settings['agent_name']}",
        "Runner.clip_rewards": settings["clip_rewards"],
        "Runner.use_legacy_logger": False,
        "Runner.fine_grained_print_to_console": False,
        **{f"{agent}.{name}": settings[name] for name in _AGENT_SETTINGS if name in settings},
        f"{agent}.epsilon_fn": dqn_agent.identity_epsilon,
        f"{agent}.seed": 0,
        "create_optimizer.learning_rate": settings["learning_rate"],
        "ReplayBuffer.max_capacity": settings["replay_capacity"],
        "PrioritizedSamplingDistribution.max_capacity": settings["replay_capacity"],
        "ReplayBuffer.batch_size": settings["batch_size"],
        **(_atari_bindings(settings) if "game_name" in settings else _gym_bindings(settings)),
    }


def _atari_bindings(settings: Settings) -> dict[str, Any]:
    return {
        "create_atari_environment.game_name": settings["game_name"],
        "create_atari_environment.sticky_actions": settings["sticky_actions"],
        # With no limit, a phase may stop in mid-episode; a whole game would overrun the clock.
        "Runner.max_steps_per_episode": None,
    }


def _gym_bindings(settings: Settings) -> dict[str, Any]:
    import gymnasium
    from dopamine.discrete_domains import gym_lib
    from dopamine.jax import networks

    environment = gymnasium.make(settings["environment_name"])
    (width,) = set(settings["hidden_sizes"])
    return {
        "Runner.create_environment_fn": gym_lib.create_gym_environment,
        "Runner.max_steps_per_episode": environment.spec.max_episode_steps,
        "create_gym_environment.environment_name": environment.spec.name,
        "create_gym_environment.version": f"v{environment.spec.version}",
        "JaxDQNAgent.observation_shape": (*environment.observation_space.shape, 1),
        "JaxDQNAgent.observation_dtype": environment.observation_space.dtype,
        "JaxDQNAgent.stack_size": 1,
        "JaxDQNAgent.network": networks.ClassicControlDQNNetwork,
        "ClassicControlDQNNetwork.num_layers": len(settings["hidden_sizes"]),
        "ClassicControlDQNNetwork.hidden_units": width,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        timing.main(functools.partial(start, folder))
