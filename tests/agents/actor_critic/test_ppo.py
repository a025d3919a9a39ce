import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from gymnasium.spaces import Box, Discrete

from agents import MLP, A2CAgent, PPOAgent, load_policy
from agents.actor_critic.ppo import PPOCarry, PPOExamples, PPOExtras
from replay_memory import Step
from replay_memory.moments import add_samples, no_moments
from tests import support

STEP = np.float32(0)
TINY_PPO = (
    "create_runner.schedule = 'continuous_train'",
    "create_agent.agent_name = 'ppo'",
    "create_gym_environment.environment_name = 'CartPole-v1'",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 130",
    "MLP.hidden_sizes = (8,)",
    "PPOAgent.rollout_length = 65",
    "PPOAgent.minibatch_size = 64",
)


def linear(cls=PPOAgent, **fields):
    """Returns an agent whose value is its observation, and whose two actions are equally likely."""
    agent = cls(
        observation_space=Box(-99.0, 99.0, (1,)),
        action_space=Discrete(2),
        network=MLP(hidden_sizes=()),
        **fields,
    )
    params = jax.tree.map(jnp.zeros_like, jax.jit(agent.init_params)(jax.random.key(0)))
    params["critic"]["output"]["kernel"] += 1
    return agent, params


def rollout_of(agent, values, after, reward, terminated, truncated, discounted_return=0.0):
    zeros = np.zeros(reward.shape, np.float32)
    extras = PPOExtras(
        PPOCarry(agent.initial_hidden_states(1), zeros + discounted_return), zeros, values
    )
    action = zeros.astype(int)
    return Step(values[..., None], action, reward, terminated, truncated, after[..., None], extras)


def test_gae_matches_rlax_within_each_episode():
    agent, params = linear(gamma=0.9, gae_lambda=0.8)
    random = np.random.default_rng(0)
    values, reward, final = random.standard_normal((3, 30, 4), np.float32)
    terminated, truncated = random.random((2, 30, 4)) < 0.15
    ends = terminated | truncated
    ends[-1] = True
    after = np.where(ends, final, np.roll(values, -1, 0))
    rollout = rollout_of(agent, values, after, reward, terminated, truncated)
    _, examples = jax.jit(agent.prepare)(agent.init_state(params), rollout)

    # λ = 0 cuts the trace after a step.
    expected = jax.vmap(rlax.lambda_returns, 1)(reward, 0.9 * ~terminated, after, 0.8 * ~ends)
    np.testing.assert_allclose(examples.target.reshape(4, 30), expected, atol=1e-5)


@pytest.mark.parametrize(("terminated", "targets"), [(False, [4.5, 7, 14]), (True, [2, 2, 14])])
def test_a_time_limit_bootstraps_from_the_final_observation(terminated, targets):
    agent, params = linear(gamma=0.5, gae_lambda=1.0)
    values, after, reward = np.float32([[0, 3, -50], [3, 10, 20], [1, 2, 4]])[..., None]
    truncated = np.array([[False], [True], [False]])
    rollout = rollout_of(agent, values, after, reward, truncated & terminated, truncated)
    _, examples = jax.jit(agent.prepare)(agent.init_state(params), rollout)
    np.testing.assert_allclose(examples.target[:, 0], targets)


def examples_of(agent, ratio, advantage, values):
    ratio, advantage, values = np.float32([ratio, advantage, values])[..., None]
    extras = PPOExtras(
        PPOCarry(agent.initial_hidden_states(1), 0 * values), np.log(0.5 / ratio), values
    )
    action = np.zeros(values.shape, int)
    return PPOExamples(values[..., None], action > 0, action, extras, values + advantage)


def test_the_loss_and_its_metrics_by_hand():
    agent, params = linear(normalize_advantages=False, entropy_coefficient=0.1)
    batch = examples_of(agent, [1.5, 0.5, 1.5, 1.1], [2, 2, -2, -2], [3, -3, 3, -3])
    gradients, metrics = jax.jit(jax.grad(agent.loss, has_aux=True))(params, batch, STEP)
    policy_loss = -(1.2 * 2 + 0.5 * 2 - 1.5 * 2 - 1.1 * 2) / 4
    assert {name: float(value) for name, value in metrics.items()} == pytest.approx(
        {
            "policy_loss": policy_loss,
            "value_loss": 4,
            "entropy": np.log(2),
            "loss": policy_loss + 0.5 * 4 - 0.1 * np.log(2),
            "kl": (0.6 - np.log(1.5 * 0.5 * 1.5 * 1.1)) / 4,
            "clip_fraction": 0.75,
            "explained_variance": 1 - 4 / 13,
        },
        rel=1e-5,
    )
    # The first example is clipped, so it gives no gradient.
    slope = -0.5 * (0.5 * 2 - 1.5 * 2 - 1.1 * 2) / 4
    np.testing.assert_allclose(gradients["actor"]["mlp"]["output"]["bias"], [slope, -slope], 1e-5)


def test_the_clipped_objective_matches_rlax_on_standardised_advantages():
    agent, params = linear(clip_range=0.3)
    ratio, advantage = np.random.default_rng(0).uniform(0.3, 2, (2, 32)).astype(np.float32)
    _, metrics = jax.jit(agent.loss)(params, examples_of(agent, ratio, advantage, ratio), STEP)
    standardised = (advantage - advantage.mean()) / advantage.std()
    expected = rlax.clipped_surrogate_pg_loss(ratio, standardised, 0.3)
    assert metrics["policy_loss"] == pytest.approx(float(expected), abs=1e-5)


def test_a2c_follows_the_plain_policy_gradient():
    agent, params = linear(A2CAgent)
    batch = examples_of(agent, [1, 1], [3, 1], [0, 0])
    gradients, _ = jax.jit(jax.grad(agent.loss, has_aux=True))(params, batch, STEP)
    np.testing.assert_allclose(gradients["actor"]["mlp"]["output"]["bias"], [-1, 1])


def test_running_moments_equal_those_of_all_samples():
    samples = np.random.default_rng(0).normal(1000, [1, 5], (50, 2)).astype(np.float32)
    moments = no_moments((2,))
    for part in np.split(samples, [10, 20]):
        moments = add_samples(moments, part)
    np.testing.assert_allclose(moments["mean"], samples.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments["variance"], samples.var(0), rtol=1e-3)


def test_rewards_are_divided_by_the_deviation_of_the_discounted_return():
    agent, params = linear(gamma=0.5, normalize_rewards=True)
    zeros, ends = np.zeros((2, 1), np.float32), np.ones((2, 1), bool)
    earlier, reward = np.float32([[0, 8], [2, 6]])[..., None]
    rollout = rollout_of(agent, zeros, zeros, reward, ends, ~ends, earlier)
    _, examples = jax.jit(agent.prepare)(agent.init_state(params), rollout)
    # The returns are 2 and 10.
    np.testing.assert_allclose(examples.target[:, 0], [2 / 4, 6 / 4])


@pytest.mark.parametrize("is_shared", [False, True])
def test_both_losses_train_a_shared_encoder(is_shared):
    agent = PPOAgent(
        observation_space=Box(-9.0, 9.0, (1,)),
        action_space=Discrete(2),
        network=MLP(hidden_sizes=(4,), activation="tanh"),
        share_features_extractor=is_shared,
    )
    batch = examples_of(agent, [1, 1], [3, 1], [1, 2])

    @jax.jit
    def reach(key):
        terms = jax.jacrev(lambda p: agent.loss(p, batch, STEP)[1])(agent.init_params(key))
        return {
            term: {name: jnp.any(jax.tree.leaves(part)[0] != 0) for name, part in own.items()}
            for term, own in terms.items()
        }

    reached = reach(jax.random.key(0))
    for term, role in (("policy_loss", "actor"), ("value_loss", "critic")):
        encoder = "encoder" if is_shared else f"{role}_encoder"
        assert {name for name, moves in reached[term].items() if moves} == {role, encoder}


def test_a_rollout_that_does_not_fill_its_minibatches(tmp_path):
    support.train(tmp_path, *TINY_PPO)
    (line,) = support.read_log(tmp_path)
    assert line["updates"] == 20
    for name in ("loss", "kl", "clip_fraction", "entropy", "explained_variance"):
        assert np.isfinite(line[name])


def test_each_epoch_deals_every_step_once_and_evenly():
    agent = PPOAgent(
        observation_space=Box(0, 1, (1,)),
        action_space=Discrete(2),
        rollout_length=12,
        minibatch_size=4,
        num_epochs=900,
    )
    memory = agent.memory
    dealt = memory._minibatches(agent, memory.buffer(1, 1), np.zeros(12), jax.random.key(0))
    assert (np.sort(dealt.reshape(900, 12)) == np.arange(12)).all()
    np.testing.assert_allclose(np.bincount(dealt[::3].ravel()), 300, atol=50)


def test_target_kl_ends_a_rollouts_updates(tmp_path):
    support.train(tmp_path, *TINY_PPO, "Adam.learning_rate = 0.1", "PPOAgent.target_kl = 1e-6")
    # Only each rollout's first update starts from the policy that acted.
    assert support.read_log(tmp_path)[0]["updates"] == 2


class Recall(gymnasium.Env):
    """Shows a cue, and pays for repeating it five steps later. The third action is masked."""

    observation_space = gymnasium.spaces.Dict(
        cue=Box(-1.0, 1.0, (1,)), action_mask=gymnasium.spaces.MultiBinary(3)
    )
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return self._observe(2 * self.cue - 1), {}

    def step(self, action):
        assert action != 2
        self.time += 1
        is_last = self.time == 6
        return self._observe(0), float(is_last and action == self.cue), is_last, False, {}

    def _observe(self, cue):
        return {"cue": np.float32([cue]), "action_mask": np.int8([1, 1, 0])}


gymnasium.register("Recall-v0", Recall)


def test_recurrent_ppo_recalls_a_cue_and_never_plays_the_masked_action(tmp_path):
    support.train(
        tmp_path,
        *TINY_PPO,
        "create_gym_environment.environment_name = 'Recall-v0'",
        "Runner.num_envs = 16",
        "Runner.training_steps = 24_000",
        "PPOAgent.rollout_length = 24",
        "PPOAgent.sequence_length = 12",
        "PPOAgent.minibatch_size = 192",
        "PPOAgent.recurrent = 'lstm'",
        "PPOAgent.memory_size = 8",
        "Adam.learning_rate = 5e-3",
    )
    policy, env, total = load_policy(tmp_path), Recall(), 0
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for time in range(6):
            assert policy.probabilities(observation)[2] == 0
            observation, reward, *_ = env.step(policy.act(observation, deterministic=time == 5))
        total += reward
    assert total == 20
