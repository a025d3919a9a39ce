"""The table's rows. Each is a few bindings over `BASE`, and is tested through every door."""

from typing import NamedTuple

import gin
import jax
import jax.numpy as jnp

import agents
import replay_memory
from runners.hooks import Hook

BASE = (
    "Runner.create_environment_fn = @Strict",
    "Runner.num_envs = 2",
    "Runner.num_iterations = 3",
    "Runner.training_steps = 48",
    "Runner.evaluation_episodes = 2",
    "MLP.hidden_sizes = (8,)",
    "Adam.learning_rate = 0.01",
    "create_agent.agent_name = 'dqn'",
    "DQNAgent.optimizer = @Adam()",
    "DQNAgent.min_replay_history = 16",
    "DQNAgent.target_update_period = 20",
    "DQNAgent.epsilon_decay_period = 100",
    "ReplayBuffer.replay_capacity = 64",
    "ReplayBuffer.batch_size = 4",
)


class Feature(NamedTuple):
    """In a binding, DATASET is a dataset's folder, and POLICY the folder of a run of `BASE`."""

    bindings: tuple[str, ...]
    # Either of these proves that the feature had an effect.
    shows: str = ""  # Is part of the name of a saved array, or of a metric.
    unlike: str | None = None  # A row that must end with other weights.
    like: str | None = None  # A row that must end exactly as this one does.
    frozen: str | None = None  # A player whose weights stay.
    sweeps_refuse: str | None = None  # Their error, and that of searches.


def row(*bindings, **fields):
    return Feature(bindings, **fields)


@gin.configurable
class LogsASample(Hook):
    def on_iteration(self, run):
        run.log("sampled_reward", run.sample(4).reward.mean())


class VisitedReplay(agents.Replay):
    @property
    def annotations(self):
        return {"visits": jax.ShapeDtypeStruct((), jnp.int32)}

    def learn(self, agent, state, ring, ring_state, key, step, rewards=None):
        chosen = replay_memory.uniform(ring, ring_state, key, self.settings.batch_size)
        stored, ring_state = replay_memory.read_annotations(ring, ring_state, chosen)
        visits = {"visits": stored["visits"] + 1}
        ring_state = replay_memory.set_annotations(ring, ring_state, chosen, visits)
        batch = replay_memory.transitions(ring, ring_state, chosen, agent.gamma)
        state, _, metrics = agent.update(
            state, batch._replace(weight=1 / visits["visits"]), key, step
        )
        return self.output(state, ring_state, metrics)


@agents.register_agent("visiting_dqn")
class VisitingAgent(agents.DQNAgent):
    @property
    def memory(self):
        return VisitedReplay(**vars(super().memory))


def with_memory(owner, cell):
    sizes = f"{owner}.memory_size = 4", f"{owner}.sequence_length = 2"
    return f"{owner}.recurrent = {cell!r}", *sizes


JAX = "Runner.create_environment_fn = @StrictJax"
WRAPPED = "Runner.create_environment_fn = @StrictWrappedVector"
# With a large update at every step, it shows which parameters chose an action.
ONE = "Runner.num_envs = 1", "DQNAgent.update_period = 1", "Adam.learning_rate = 0.2"
PRIORITIZED = "DQNAgent.replay_scheme = 'prioritized'", "DQNAgent.update_horizon = 3"
OFFLINE = "create_runner.schedule = 'offline'", "OfflineRunner.dataset = DATASET", *PRIORITIZED
TWO_DEVICES, REFUSAL = "Runner.num_devices = 2", "gives each run one device"
SAC = "create_agent.agent_name = 'sac'", "SACAgent.min_replay_history = 16"
PPO = (
    "create_agent.agent_name = 'ppo'",
    "PPOAgent.optimizer = @Adam()",
    "PPOAgent.rollout_length = 12",
    "PPOAgent.minibatch_size = 12",
    "PPOAgent.num_epochs = 1",
)
IMITATION = (
    "Demonstrations.source = DATASET",
    "create_agent.reward_signals = [@Extrinsic(), @GAIL(), @Curiosity(), @RND()]",
    *(f"{name}.hidden_sizes = (4,)" for name in ("GAIL", "Curiosity", "RND")),
    "GAIL.variational = True",
    "create_agent.cloning = @Cloning()",
    "Cloning.steps = 120",
)
# A worker for evaluation would double the time that goes into starting processes.
NO_EVALUATION = "create_runner.schedule = 'continuous_train'"

FEATURES = {
    "host": row(*ONE),
    "several": row(shows="environments/1/"),
    "workers": row("Runner.worker_processes = True", "Runner.envs_per_worker = 2", NO_EVALUATION),
    "vector": row("Runner.create_environment_fn = @StrictVector"),
    "wrapped_vector": row(WRAPPED),
    "same_step_vector": row(WRAPPED, "StrictWrappedVector.mode = 'SAME_STEP'"),
    "jax": row(JAX, *PRIORITIZED),
    "prioritized": row(*PRIORITIZED, shows="priorities"),
    "falling_rate": row(
        JAX,
        *PRIORITIZED,
        "Adam.learning_rate = @LinearSchedule()",
        "LinearSchedule.start = 0.01",
        unlike="jax",
    ),
    "support": row(
        JAX,
        "create_agent.agent_name = 'rainbow'",
        "RainbowAgent.num_atoms = 5",
        shows="clipped_share",
    ),
    "frame_stacks": row("DQNAgent.stack_size = 3", unlike="several"),
    "recurrence": row(
        "DQNAgent.recurrent = 'gru'", "DQNAgent.sequence_length = 3", unlike="several"
    ),
    "rollouts": row(*PPO, shows="entropy"),
    "actor_critic": row(*SAC, shows="actor"),
    "masks": row("Runner.create_environment_fn = @StrictMasks", shows="action_mask"),
    "hindsight": row(
        "Runner.create_environment_fn = @StrictGoals", "ReplayBuffer.hindsight = @Hindsight()"
    ),
    "curricula": row(
        "environment_parameters.shortest = @Curriculum()",
        "Curriculum.lessons = [1, @Uniform(), 3]",
        "Curriculum.thresholds = [0.3, 0.8]",
        "Curriculum.measure = 'progress'",
        "Curriculum.steps = 144",
        "Curriculum.require_reset = True",
        "Uniform.low = 1",
        "Uniform.high = 3",
        shows="lesson/shortest",
    ),
    "imitation": row(*SAC, *IMITATION, "Demonstrations.prefill_replay = True", shows="gail_reward"),
    "imitation_on_policy": row(*PPO, *IMITATION, shows="cloning_loss"),
    "offline": row(*OFFLINE),
    "team": row(
        "Runner.create_environment_fn = @StrictGame",
        "second/Player.frozen_policy = POLICY",
        frozen="second",
    ),
    "central_critic": row(
        "Runner.create_environment_fn = @StrictJaxGame",
        *PPO,
        "PPOAgent.central_critic = True",
        "Player.shares_with = 'first'",
        shows="solo/first",
    ),
    "self_play": row(
        "Runner.create_environment_fn = @StrictGame",
        "Player.self_play = @SelfPlay()",
        "SelfPlay.save_period = 20",
        "SelfPlay.pool_size = 2",
        "Opponent.policy = POLICY",
        shows="pool_rating",
    ),
    "alpha_zero": row(
        "Runner.create_environment_fn = @StrictJaxTurns",
        "create_agent.agent_name = 'alpha_zero'",
        "AlphaZeroAgent.num_simulations = 2",
        "AlphaZeroAgent.reward_scale = 0.1",
        "AlphaZeroAgent.rollout_length = 4",
        "Player.self_play = @SelfPlay()",
        "SelfPlay.save_period = 20",
        "SelfPlay.pool_size = 2",
        shows="finished_share",
    ),
    "overlap": row(*ONE, "Runner.overlap = True", unlike="host"),
    "host_replay": row("Runner.replay_on_host = True", like="several"),
    "two_devices": row(JAX, *PRIORITIZED, TWO_DEVICES, sweeps_refuse=REFUSAL),
    "offline_on_two_devices": row(*OFFLINE, TWO_DEVICES, sweeps_refuse=REFUSAL),
    "hooks": row("Runner.hooks = [@LogsASample()]", shows="sampled_reward"),
    "task_name": row("Runner.task_name = 'Named'", like="several"),
    "credentials": row("Strict.api_key = 'hunter2'", like="several"),
    "initial_policy": row("Runner.initial_policy = POLICY", unlike="several"),
    "fine_tuning": row(
        "Runner.initial_policy = POLICY",
        "Runner.initial_parts = {'torso': 'torso'}",
        "DQNAgent.frozen = ['torso/dense_0/bias']",
        "DQNAgent.learning_rate_scales = {'head': 0.5}",
        "DQNAgent.reward_shift = -1",
        unlike="initial_policy",
    ),
    "watched": row("Runner.max_wall_seconds = 3600", "Runner.debug_nans = True", like="several"),
    "info_keys": row(
        "Runner.create_environment_fn = @StrictCosts",
        "DQNAgent.info_keys = ['cost', 'at/seen']",
        shows="eval_cost_sum",
    ),
    "value_heads_and_gtrxl": row(
        "Runner.create_environment_fn = @StrictJaxCosts",
        *PPO,
        "PPOAgent.info_keys = ['cost']",
        "PPOAgent.value_heads = ['cost']",
        "PPOAgent.share_features_extractor = True",
        *with_memory("PPOAgent", "gtrxl"),
        "GTrXL.context_length = 4",
        shows="cost_value_loss",
    ),
    "simba_v2_and_min_gru": row(
        "Runner.create_environment_fn = @StrictJaxReals",
        *SAC,
        "create_agent.agent_name = 'simba_v2'",
        "SACAgent.num_critics = 1",
        "SACAgent.share_features_extractor = True",
        "SimBaV2.width = 4",
        "SimBaV2.num_blocks = 0",
        *with_memory("SACAgent", "min_gru"),
        shows="running_statistics",
    ),
    "annotations": row(JAX, "create_agent.agent_name = 'visiting_dqn'", shows="annotations"),
    "dreamer": row(
        JAX,
        "create_agent.agent_name = 'dreamer'",
        "DreamerAgent.min_replay_history = 16",
        "DreamerAgent.optimizer = @Adam()",
        "DreamerAgent.width = 4",
        "DreamerAgent.num_layers = 1",
        "DreamerAgent.sequence_length = 2",
        "DreamerAgent.imagination_horizon = 2",
        shows="queued",
    ),
    "s5": row(JAX, *with_memory("DQNAgent", "s5"), shows="poles_real"),
    "redo": row(*SAC, "SACAgent.resets = @ReDo()", "ReDo.period = 20", unlike="actor_critic"),
    "resets": row(
        "DQNAgent.resets = @ShrinkAndPerturb()", "ShrinkAndPerturb.period = 7", unlike="several"
    ),
}
