"""The names and silent defaults of Dopamine 1.0 to 4.1.2, each with its meaning here."""

import math
from typing import Any, NamedTuple

Defaults = dict[str, Any]

PACKAGE = "dopamine"
NEEDLESS_IMPORTS = {"flax", "tensorflow", "gin.tf", "gin.tf.external_configurables"}
ATARI_100K = "atari_100k"
# What may stand in front of a name, as in `tf.train.AdamOptimizer`.
MODULE_WORDS = {
    *("dopamine", "jax", "tf", "compat", "v1", "train", "labs", "agents", "discrete_domains"),
    *("dqn", "rainbow", "full_rainbow", "quantile", "implicit_quantile", ATARI_100K),
    *("dqn_agent", "rainbow_agent", "full_rainbow_agent", "quantile_agent"),
    *("implicit_quantile_agent", "atari_100k_rainbow_agent", "eval_run_experiment"),
    *("atari_lib", "gym_lib", "run_experiment", "checkpointer"),
    *("atari", "preprocessing", "common"),
    *("networks", "jax_networks", "legacy_networks", "replay_memory", "replay_buffer", "samplers"),
    *("circular_replay_buffer", "prioritized_replay_buffer", "subsequence_replay_buffer"),
    *("continuous_domains", "continuous_networks", "sac", "sac_agent", "ppo", "ppo_agent"),
    *("spr_agent", "spr_networks", "atari_100k_runner"),
}
CONTINUOUS, SPR = "continuous_domains", "spr_agent"
OUT_OF_SCOPE_MESSAGE = (
    "Dopamine's labs other than Atari 100k are out of scope. Start from a preset under configs/, "
    "and see docs/agents.md for switches such as resets = @ReDo()."
)
_MUJOCO_TASKS = (
    "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum "
    "Pusher Reacher Swimmer Walker2d"
)
RETIRED_ENVIRONMENTS = {"LunarLander-v2": "v3", "LunarLanderContinuous-v2": "v3"}
# Scores differ much between these versions, so only Dopamine's own files get the new ones.
RETIRED_MUJOCO = {f"{task}-{old}": "v5" for task in _MUJOCO_TASKS.split() for old in ("v2", "v3")}

# Configurables, and the ones here that take their parameters.

AGENT_CLASSES = {
    "DQNAgent": "DQNAgent",
    "RainbowAgent": "RainbowAgent",
    "ImplicitQuantileAgent": "ImplicitQuantileAgent",
    "JaxDQNAgent": "DQNAgent",
    "JaxRainbowAgent": "RainbowAgent",
    "JaxQuantileAgent": "QuantileAgent",
    "JaxImplicitQuantileAgent": "ImplicitQuantileAgent",
    "JaxFullRainbowAgent": "RainbowAgent",
    "Atari100kRainbowAgent": "RainbowAgent",
}
# These have our names, and some parameters of their own.
NAMESAKES = ("SACAgent", "PPOAgent", "SPRAgent")
# These differ from their discrete twins only in their defaults.
TWINS = {
    "create_continuous_agent": "create_agent",
    "create_continuous_runner": "create_runner",
    "ContinuousRunner": "Runner",
    "ContinuousTrainRunner": "TrainRunner",
}
FULL_RAINBOW_CLASSES = ("JaxFullRainbowAgent", "Atari100kRainbowAgent")
# The JAX agents used these two until they got `ReplayBuffer`.
FORMER_REPLAYS = ("OutOfGraphReplayBuffer", "OutOfGraphPrioritizedReplayBuffer")
_SPR_REPLAYS = (
    "JaxSubsequenceParallelEnvReplayBuffer",
    "PrioritizedJaxSubsequenceParallelEnvReplayBuffer",
)
REPLAYS = ("WrappedReplayBuffer", "WrappedPrioritizedReplayBuffer", *FORMER_REPLAYS, *_SPR_REPLAYS)
EVALUATING_RUNNERS = ("MaxEpisodeEvalRunner", "DataEfficientAtariRunner")
_FOURIER_NETWORKS = ("JaxFourierDQNNetwork", "FourierDQNNetwork", "fourier_dqn_network")
OWNERS = {
    **AGENT_CLASSES,
    **{name: name for name in NAMESAKES},
    **dict.fromkeys([*REPLAYS, "ReplayBuffer", "PrioritizedSamplingDistribution"], "ReplayBuffer"),
    **dict.fromkeys(["Runner", *EVALUATING_RUNNERS, "Checkpointer"], "Runner"),
    **dict.fromkeys(["ClassicControlDQNNetwork", "ClassicControlRainbowNetwork"], "MLP"),
    **dict.fromkeys(["create_atari_environment", "AtariPreprocessing"], "create_atari_environment"),
    **dict.fromkeys(["AdamOptimizer", "create_optimizer"], "Adam"),
    **{name: name for name in ("TrainRunner", "create_runner", "create_agent")},
    "create_gym_environment": "create_gym_environment",
    "RMSPropOptimizer": "RMSProp",
    **dict.fromkeys(_FOURIER_NETWORKS, "FourierBasis"),
}

# Parameters that are not simply called the same here. Those that map to nothing have no effect.


def _no_effect(names: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(names.split(), ())


_AGENT = {
    **_no_effect("tf_device observation_shape observation_dtype use_staging use_new_replay_buffer"),
    **_no_effect("summary_writing_frequency allow_partial_reload max_tf_checkpoints_to_keep"),
    **_no_effect("collector_allowlist eval_mode"),
}
_JAX_AGENT = {**_AGENT, "seed": ("Runner.seed",)}
_FULL_RAINBOW = {
    **_JAX_AGENT,
    "num_updates_per_train_step": ("updates_per_period",),
    "mse_loss": ("loss_type",),
}
_BOUNDS: dict[str, tuple[str, ...]] = {"min_vals": ("input_low",), "max_vals": ("input_high",)}
_DENSE = {**_BOUNDS, "hidden_units": ("hidden_sizes",), "num_layers": ("hidden_sizes",)}
_FOURIER = {**_BOUNDS, "fourier_basis_order": ("order",)}
_ACTOR_CRITIC = {
    **_JAX_AGENT,
    **dict.fromkeys(["num_layers", "hidden_units"], ("MLP.hidden_sizes",)),
}
_EVALUATION: dict[str, tuple[str, ...]] = {
    "num_eval_episodes": ("evaluation_episodes",),
    "max_noops": ("create_atari_environment.max_noops",),
}
# In 2018 the runner made the Atari environment.
_GAME: dict[str, tuple[str, ...]] = {
    name: (f"create_atari_environment.{name}",) for name in ("game_name", "sticky_actions")
}
PARAMETERS: dict[str, dict[str, tuple[str, ...]]] = {
    **{name: _JAX_AGENT if name.startswith("Jax") else _AGENT for name in AGENT_CLASSES},
    **dict.fromkeys(FULL_RAINBOW_CLASSES, _FULL_RAINBOW),
    "SACAgent": {
        **_ACTOR_CRITIC,
        "reward_scale_factor": ("reward_scale",),
        "target_smoothing_coefficient": ("tau",),
        **_no_effect("target_update_type target_update_period action_dtype"),
    },
    "PPOAgent": {
        **_ACTOR_CRITIC,
        "activation": ("MLP.activation",),
        "update_period": ("rollout_length",),
        "batch_size": ("minibatch_size",),
        "lambda_": ("gae_lambda",),
        "epsilon": ("clip_range",),
        "vf_coefficient": ("value_coefficient",),
        **_no_effect("clip_critic_loss update_horizon"),
    },
    "SPRAgent": {"seed": ("Runner.seed",), "jumps": ("future_steps",)},
    **dict.fromkeys(REPLAYS, _no_effect("use_staging max_sample_attempts")),
    "ReplayBuffer": {
        "max_capacity": ("replay_capacity",),
        **_no_effect("checkpoint_duration compress"),
    },
    "PrioritizedSamplingDistribution": _no_effect("max_capacity"),
    "TrainRunner": _GAME,
    "Runner": {
        **_GAME,
        **_no_effect("checkpoint_file_prefix logging_file_prefix use_legacy_logger"),
        **_no_effect("fine_grained_print_to_console"),
    },
    "MaxEpisodeEvalRunner": _EVALUATION,
    "DataEfficientAtariRunner": {
        **_EVALUATION,
        "game_name": _GAME["game_name"],
        "num_train_envs": ("num_envs",),
        **_no_effect("parallel_eval num_eval_envs eval_one_to_one log_normalized_scores"),
    },
    "Checkpointer": _no_effect("keep_every checkpoint_frequency checkpoint_duration"),
    "create_agent": _no_effect("debug_mode"),
    "create_gym_environment": _no_effect("use_legacy_gym use_ppo_preprocessing"),
    "create_atari_environment": _no_effect("use_legacy_gym use_ppo_preprocessing"),
    "create_optimizer": {
        "learning_rate": ("Adam.learning_rate", "RMSProp.learning_rate"),
        "eps": ("Adam.epsilon", "RMSProp.epsilon"),
        "beta2": ("Adam.beta2", "RMSProp.decay"),
        "centered": ("RMSProp.centered",),
        **_no_effect("name anneal_learning_rate anneal_steps"),
    },
    "ClassicControlDQNNetwork": _DENSE,
    "ClassicControlRainbowNetwork": _DENSE,
    **dict.fromkeys(_FOURIER_NETWORKS, _FOURIER),
}
# Only PPO takes these switches. Each has the cure for any other agent.
PPO_SWITCHES = {
    "use_ppo_preprocessing": (
        "Only PPO takes use_ppo_preprocessing. For another agent, bind its normalize_observations, "
        "or create_atari_environment.terminal_on_life_loss and max_noops."
    ),
    "anneal_learning_rate": "Anneal the rate with Adam.learning_rate = @LinearSchedule() instead.",
}
# These change the defaults of PPO, and so have an effect though they map to nothing.
READ_FOR_PPO = {*PPO_SWITCHES, "anneal_steps", "clip_critic_loss", "use_legacy_gym"}
# Three TensorFlow classes are named as ours. Any parameter of theirs outside this set is ours too.
TENSORFLOW_AGENT_PARAMETERS = {
    *("stack_size", "network", "optimizer", "gamma", "update_horizon", "min_replay_history"),
    *("update_period", "target_update_period", "replay_scheme", "num_atoms", "vmin", "vmax"),
    *("epsilon_fn", "epsilon_train", "epsilon_eval", "epsilon_decay_period"),
}
FRAMES_PER_STEP = 4

# Values.

_BOUNDED_TASKS = {
    "CARTPOLE": ((-2.4, -5.0, -math.pi / 12, -2 * math.pi), (2.4, 5.0, math.pi / 12, 2 * math.pi)),
    "ACROBOT": ((-1.0, -1.0, -1.0, -1.0, -5.0, -5.0), (1.0, 1.0, 1.0, 1.0, 5.0, 5.0)),
    "MOUNTAINCAR": ((-1.2, -0.07), (0.6, 0.07)),
}
_TASK_SIZES = {"CARTPOLE": 4, "ACROBOT": 6, "LUNAR": 8, "MOUNTAINCAR": 2}
CONSTANTS: dict[str, Any] = {
    **{f"{task}_OBSERVATION_SHAPE": (size, 1) for task, size in _TASK_SIZES.items()},
    **{f"{task}_OBSERVATION_DTYPE": "float64" for task in _TASK_SIZES},
    **{f"{task}_STACK_SIZE": 1 for task in _TASK_SIZES},
    **{"STATE_DTYPE": "float32", "IMAGE_DTYPE": "uint8"},
    **{f"{task}_MIN_VALS": low for task, (low, _) in _BOUNDED_TASKS.items()},
    **{f"{task}_MAX_VALS": high for task, (_, high) in _BOUNDED_TASKS.items()},
}
DENSE_WIDTH, DENSE_DEPTH = 512, 2
OTHER_WIDTHS = {"SACAgent": 256, "PPOAgent": 64}
EPSILON_FUNCTIONS = {"identity_epsilon": "constant", "linearly_decaying_epsilon": "linear"}


class Built(NamedTuple):
    """A reference to one of our configurables, and what holds for it unless it is bound."""

    owner: str
    defaults: Defaults
    is_called: bool = True


def _built(owner: str, **defaults: Any) -> Built:
    return Built(owner, {f"{owner}.{name}": value for name, value in defaults.items()})


def _dense(task: str | None = None) -> Built:
    low, high = _BOUNDED_TASKS[task] if task else ((), ())
    return _built("MLP", hidden_sizes=(DENSE_WIDTH,) * DENSE_DEPTH, input_low=low, input_high=high)


def _fourier(task: str) -> Built:
    low, high = _BOUNDED_TASKS[task]
    return _built("FourierBasis", input_low=low, input_high=high)


_XAVIER_CNN = _built("NatureCNN", padding="SAME", initializer="xavier_uniform")
_FAN_IN_CNN = _built("NatureCNN", padding="SAME", initializer="fan_in_uniform")
_SAC_MLP = _built("MLP", hidden_sizes=(256, 256), initializer="xavier_uniform")
REFERENCES = {
    "ActorCriticNetwork": _SAC_MLP,
    "SACNetwork": _SAC_MLP,
    "PPOActorCriticNetwork": _built(
        "MLP", hidden_sizes=(64, 64), activation="tanh", initializer="orthogonal"
    ),
    "PPODiscreteActorCriticNetwork": _built("NatureCNN", padding="VALID", initializer="orthogonal"),
    "SPRNetwork": _XAVIER_CNN,
    "AdamOptimizer": _built("Adam", learning_rate=1e-3, epsilon=1e-8),
    "RMSPropOptimizer": _built(
        "RMSProp", decay=0.9, epsilon=1e-10, centered=False, initial_scale=1
    ),
    "ClassicControlDQNNetwork": _dense(),
    "ClassicControlRainbowNetwork": _dense(),
    **dict.fromkeys(_FOURIER_NETWORKS, _built("FourierBasis")),
    "CartpoleDQNNetwork": _dense("CARTPOLE"),
    "CartpoleRainbowNetwork": _dense("CARTPOLE"),
    "CartpoleFourierDQNNetwork": _fourier("CARTPOLE"),
    "AcrobotDQNNetwork": _dense("ACROBOT"),
    "AcrobotRainbowNetwork": _dense("ACROBOT"),
    "AcrobotFourierDQNNetwork": _fourier("ACROBOT"),
    "LunarLanderDQNNetwork": _dense(),
    "MountainCarDQNNetwork": _dense("MOUNTAINCAR"),
    "NatureDQNNetwork": _XAVIER_CNN,
    "FullRainbowNetwork": _XAVIER_CNN,
    "RainbowNetwork": _FAN_IN_CNN,
    "QuantileNetwork": _FAN_IN_CNN,
    "ImplicitQuantileNetwork": _FAN_IN_CNN,
    # In 2019 networks were functions.
    "cartpole_dqn_network": _dense("CARTPOLE"),
    "cartpole_rainbow_network": _dense("CARTPOLE"),
    "cartpole_fourier_dqn_network": _fourier("CARTPOLE"),
    "acrobot_dqn_network": _dense("ACROBOT"),
    "acrobot_rainbow_network": _dense("ACROBOT"),
    "acrobot_fourier_dqn_network": _fourier("ACROBOT"),
    "nature_dqn_network": _XAVIER_CNN,
    "rainbow_network": _FAN_IN_CNN,
    "implicit_quantile_network": _FAN_IN_CNN,
    "create_gym_environment": Built("create_gym_environment", {}, is_called=False),
    "create_atari_environment": Built("create_atari_environment", {}, is_called=False),
}
JAX_OPTIMIZERS = {
    "adam": _built("Adam", learning_rate=6.25e-5, epsilon=1.5e-4),
    "rmsprop": _built(
        "RMSProp",
        learning_rate=6.25e-5,
        decay=0.999,
        epsilon=1.5e-4,
        centered=False,
        initial_scale=0,
    ),
}

# What holds where a file is silent, as far as it differs from the defaults here.

EXPERIMENT_DEFAULTS: Defaults = {
    "Runner.clip_rewards": True,
    "Runner.allow_clipped_returns": True,
    "Runner.max_steps_per_episode": 27_000,
    "create_gym_environment.version": "v0",
    "create_gym_environment.max_episode_steps": -1,
}
CONTINUOUS_DEFAULTS: Defaults = {
    "Runner.clip_rewards": False,
    "Runner.max_steps_per_episode": 1_000,
}
NOISY_DEFAULTS: Defaults = {"DQNAgent.epsilon_fn": "constant", "DQNAgent.epsilon_train": 0.0}


class Kind(NamedTuple):
    """One of Dopamine's agents. In its files, only the bindings on `classes` reach it."""

    agent_name: str
    classes: tuple[str, ...]
    defaults: Defaults
    unreached: tuple[str, ...] = ()


def _agent(network: Built, optimizer: Built, **fields: Any) -> Defaults:
    own = {"update_horizon": 1, "optimizer": optimizer, **fields}
    return {**network.defaults, **optimizer.defaults, **{f"DQNAgent.{k}": own[k] for k in own}}


_JAX_ADAM = JAX_OPTIMIZERS["adam"]
_TF_ADAM = _built("Adam", learning_rate=2.5e-4, epsilon=3.125e-4)
_TAU_SAMPLES = {
    "ImplicitQuantileAgent.num_tau_samples": 32,
    "ImplicitQuantileAgent.num_tau_prime_samples": 32,
}
_FULL = Kind(
    "rainbow",
    ("JaxFullRainbowAgent", "JaxDQNAgent", "OutOfGraphPrioritizedReplayBuffer"),
    _agent(
        _XAVIER_CNN,
        _JAX_ADAM,
        noisy=True,
        noise_scale=0.1,
        dueling=True,
        double_dqn=True,
        replay_scheme="prioritized",
    ),
    unreached=("JaxDQNAgent.epsilon_fn", "JaxDQNAgent.network", "JaxDQNAgent.loss_type"),
)
KINDS = {
    "dqn": Kind("dqn", ("DQNAgent", "WrappedReplayBuffer"), _agent(_XAVIER_CNN, _built("RMSProp"))),
    "rainbow": Kind(
        "rainbow", ("RainbowAgent", "WrappedPrioritizedReplayBuffer"), _agent(_FAN_IN_CNN, _TF_ADAM)
    ),
    "implicit_quantile": Kind(
        "implicit_quantile",
        ("ImplicitQuantileAgent", "RainbowAgent", "WrappedPrioritizedReplayBuffer"),
        {**_agent(_FAN_IN_CNN, _TF_ADAM), **_TAU_SAMPLES},
    ),
    "jax_dqn": Kind(
        "dqn",
        ("JaxDQNAgent", "OutOfGraphReplayBuffer"),
        _agent(_XAVIER_CNN, _JAX_ADAM, loss_type="mse"),
    ),
    "jax_rainbow": Kind(
        "rainbow",
        ("JaxRainbowAgent", "OutOfGraphPrioritizedReplayBuffer"),
        _agent(_FAN_IN_CNN, _JAX_ADAM),
    ),
    "jax_quantile": Kind(
        "quantile",
        ("JaxQuantileAgent", "OutOfGraphPrioritizedReplayBuffer"),
        _agent(
            _FAN_IN_CNN,
            _JAX_ADAM,
            min_replay_history=50_000,
            target_update_period=10_000,
            epsilon_train=0.1,
            epsilon_eval=0.05,
            epsilon_decay_period=1_000_000,
        ),
    ),
    "jax_implicit_quantile": Kind(
        "implicit_quantile",
        ("JaxImplicitQuantileAgent", "OutOfGraphReplayBuffer"),
        {**_agent(_FAN_IN_CNN, _JAX_ADAM), **_TAU_SAMPLES},
    ),
    "full_rainbow": _FULL,
    "sac": Kind(
        "sac",
        (),
        {
            **_SAC_MLP.defaults,
            **_JAX_ADAM.defaults,
            "SACAgent.min_replay_history": 20_000,
            "SACAgent.target_entropy_per_dimension": -0.5,
        },
    ),
    "ppo": Kind(
        "ppo",
        (),
        {
            **_JAX_ADAM.defaults,
            "PPOAgent.value_coefficient": 0.25,
            "Runner.evaluation_mode": "sample",
        },
        unreached=("ReplayBuffer.max_capacity", "ReplayBuffer.batch_size"),
    ),
}
ATARI_100K_KIND = _FULL._replace(
    classes=("Atari100kRainbowAgent", *_FULL.classes),
    defaults={
        **_FULL.defaults,
        "Runner.evaluation_episodes": 100,
        "create_atari_environment.max_noops": 30 * FRAMES_PER_STEP,
    },
)
SPR_KIND = Kind(
    "spr",
    ("Atari100kRainbowAgent", "JaxFullRainbowAgent", "JaxDQNAgent", *_SPR_REPLAYS),
    {
        **ATARI_100K_KIND.defaults,
        "DQNAgent.noise_scale": 0.5,
        "DQNAgent.tau": None,
        "DQNAgent.min_replay_history": 20_000,
        "DQNAgent.update_period": 4,
        "DQNAgent.updates_per_period": 1,
        "DQNAgent.epsilon_train": 0.01,
        "DQNAgent.epsilon_decay_period": 250_000,
    },
    unreached=(*_FULL.unreached, "JaxFullRainbowAgent.epsilon_fn"),
)
