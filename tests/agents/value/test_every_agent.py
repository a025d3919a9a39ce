"""What must hold for each value agent: masks, importance weights and the switches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary

from agents.agent import AGENTS, Mode
from agents.components.optimizers import Adam
from agents.components.schedules import LinearSchedule
from agents.replay import ReplayBuffer
from agents.resets.redo import ReDo
from agents.value.dqn import DQNAgent
from replay_memory import Step, Transitions
from runners.core.loop import Loop
from tests.agents.value import parts

MASKED = Dict({"observation": Box(-1, 1, (2,)), "action_mask": MultiBinary(3)})
# Their batches and priorities differ, so test_modern.py has their updates.
RECENT = ["hl_gauss", "spr", "bbf", "r2d2"]
each_agent = pytest.mark.parametrize("name", parts.REPLAY_AGENTS)


def masked(observation, mask):
    masks = np.broadcast_to(np.int8(mask), (*observation.shape[:-1], 3))
    return {"observation": observation, "action_mask": masks}


def masked_batch(seed=0, next_mask=(0, 1, 1)):
    batch = parts.random_batch(2, seed)
    return batch._replace(
        observation=masked(batch.observation, (0, 1, 1)),
        action=np.int32([1, 2]),
        next_observation=masked(batch.next_observation, next_mask),
    )


def with_first_action_worth(agent, value):
    """Sets the bias of the first action's highest output, in both networks."""
    state = parts.random_state(agent)
    for params in filter(None, (state.params, state.target_params)):
        params["head"]["bias"].reshape(3, -1)[0, -1] = value
    return state


def test_these_tests_cover_every_agent_that_learns_values_from_a_replay():
    built_in = {name: cls for name, cls in AGENTS.items() if cls.__module__.startswith("agents.")}
    assert {name for name, cls in built_in.items() if issubclass(cls, DQNAgent)} == {
        *parts.SMALL,
        *RECENT,
    }


@each_agent
def test_an_example_of_weight_zero_gives_no_gradient(name):
    agent = parts.make(name, observation_space=MASKED)
    state, batch = parts.random_state(agent), masked_batch()
    replaced = jax.tree.map(lambda own, other: np.stack([own[0], other[1]]), batch, masked_batch(1))

    def gradient(batch, *weights):
        result = parts.update(agent, state, batch._replace(weight=np.float32(weights)))
        return parts.flat(result.gradients)

    first, second = gradient(batch, 1, 0), gradient(batch, 0, 1)
    assert min(np.abs(first).max(), np.abs(second).max()) > 0.01
    parts.assert_close(gradient(replaced, 1, 0), first)
    parts.assert_close(gradient(batch, 1, 0.5), first + 0.5 * second)


@pytest.mark.parametrize(
    ("name", "double"),
    [
        *((name, False) for name in parts.REPLAY_AGENTS),
        *((name, True) for name in ("dqn", "implicit_quantile", "munchausen")),
    ],
)
def test_an_illegal_action_is_never_used_in_a_target(name, double):
    agent = parts.make(name, observation_space=MASKED, double_dqn=double)

    def losses(value, next_mask):
        state = with_first_action_worth(agent, value)
        return parts.update(agent, state, masked_batch(next_mask=next_mask)).losses

    assert (losses(1e6, (1, 1, 1)) != losses(-1e6, (1, 1, 1))).all()
    for next_mask in [(0, 1, 1), (0, 0, 0)]:
        assert np.abs(losses(1e6, next_mask)).max() < 100
        parts.assert_close(losses(1e6, next_mask), losses(-1e6, next_mask))


def test_pqn_uses_no_illegal_action_in_a_target():
    """Each environment takes one step: to a live state, and to a time limit with no action left."""
    agent = parts.make("pqn", observation_space=MASKED, network=parts.TABLE, gamma=0.5)
    state, seen = parts.random_state(agent), np.zeros((1, 2, 2), np.float32)
    state.params["head"]["bias"][:] = 1e6, 2, 4
    rollout = Step(
        observation=masked(seen, (0, 1, 1)),
        action=np.int32([[1, 1]]),
        reward=np.float32([[1, 1]]),
        terminated=np.array([[False, False]]),
        truncated=np.array([[False, True]]),
        next_observation=masked(seen, [(0, 1, 1), (0, 0, 0)]),
        extras=np.float32([[4, 4]]),
    )
    assert jax.jit(agent.prepare)(state, rollout)[1].target.tolist() == [3, 1]


@pytest.mark.parametrize("name", ["dqn", "rainbow", "quantile", "implicit_quantile", "pqn"])
def test_an_illegal_action_is_never_explored_or_chosen(name):
    agent = parts.make(name, observation_space=MASKED, epsilon_eval=0.5)
    seen = masked(np.zeros((1000, 2), np.float32), (0, 1, 1))

    @jax.jit
    def act(params, seen):
        arguments = params, (), seen, None, jax.random.key(0), jnp.zeros(())
        return [agent.act(*arguments, mode) for mode in (Mode.TRAIN, Mode.EVALUATE, Mode.GREEDY)]

    results = jax.device_get(act(with_first_action_worth(agent, 1e6).params, seen))
    assert parts.flat([extras for *_, extras in results] + [0]).max() < 100
    for (action, *_), best_share in zip(results, (0.5, 0.75, 1), strict=True):
        shares = np.bincount(action, minlength=3) / 1000
        assert shares[0] == 0
        assert shares.max() == pytest.approx(best_share, abs=0.07)


def with_all_switches(name):
    switches = {"double_dqn": True, "dueling": True, "noisy": True, "replay_scheme": "prioritized"}
    replay = ReplayBuffer(replay_capacity=6, batch_size=1)
    return parts.make(name, **switches, update_horizon=3, gamma=0.5, replay=replay)


@each_agent
def test_a_learner_step_with_all_switches_on_traces(name):
    agent = with_all_switches(name)
    state, (ring, ring_state) = parts.random_state(agent), parts.stored_episode(agent, [1, 2, 4])
    assert ring.span == 3 and ring_state.priorities is not None
    output = jax.eval_shape(
        lambda *states: agent.memory.learn(
            agent, states[0], ring, states[1], jax.random.key(0), jnp.zeros(())
        ),
        state,
        ring_state,
    )
    before, after = (
        jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tuple(states))
        for states in [(state, ring_state), output[:2]]
    )
    assert after == before


@pytest.mark.parametrize("name", ["rainbow", "munchausen_iqn"])
def test_all_switches_work_together(name):
    """One transition is stored, of three steps, so the output's metrics are those of that one."""
    agent = with_all_switches(name)
    state, (ring, ring_state) = parts.random_state(agent), parts.stored_episode(agent, [1, 2, 4])
    batches = []

    class Witness(parts.StandIn):
        gamma = agent.gamma

        def update(self, state, batch, key, step):
            batches.append(batch)
            return agent.update(state, batch, key, step)

    @jax.jit
    def learn(state, ring_state, seed):
        key, step = jax.random.key(seed), jnp.zeros(())
        return agent.memory.learn(Witness(), state, ring, ring_state, key, step), batches[0]

    (output, batch), (other_noise, _) = jax.device_get(
        [learn(state, ring_state, s) for s in (0, 1)]
    )
    assert (batch.reward, batch.discount) == (3, 0.125)
    loss = output.metrics["loss"]
    assert output.buffer_state.priorities.levels[0][0, 0] == pytest.approx(
        abs(loss.value) ** 0.5, rel=1e-5
    )
    assert loss != other_noise.metrics["loss"]
    assert {"value_head", "head"} <= state.params.keys()
    assert "kernel_sigma" in state.params["value_head"]
    moved = jax.tree.map(lambda old, new: (old != new).any(), state.params, output.state.params)
    assert jax.tree.all(moved), moved


@pytest.mark.parametrize("name", [*parts.REPLAY_AGENTS, "pqn"])
def test_dueling_and_noisy_each_work_alone(name):
    def layers(**switch):
        params = parts.random_state(parts.make(name, **switch)).params
        return "value_head" in params, "kernel_sigma" in params["head"]

    assert layers(dueling=True) == (True, False)
    assert layers(noisy=True) == (False, True)


def test_noise_explores_in_training_only():
    settings = {"noisy": True, "epsilon_fn": "constant", "epsilon_train": 0, "epsilon_eval": 0}
    agent, seen = parts.make("dqn", **settings), parts.random_batch(64).observation

    @jax.jit
    def act(params, seed):
        arguments = params, (), seen, None, jax.random.key(seed), jnp.zeros(())
        return [agent.act(*arguments, mode)[0] for mode in (Mode.TRAIN, Mode.EVALUATE)]

    params = parts.random_state(agent).params
    trained, evaluated = np.swapaxes([act(params, seed) for seed in range(10)], 0, 1)
    assert (trained != trained[0]).any()
    assert (evaluated == evaluated[0]).all()


@pytest.mark.parametrize("name", ["quantile", "implicit_quantile"])
def test_quantiles_of_a_bandit_with_uniform_rewards(name):
    optimizer = Adam(learning_rate=LinearSchedule(start=0.05, steps=3000))
    own = {} if name == "quantile" else {"quantile_embedding_dim": 16}
    agent = parts.make(name, optimizer=optimizer, network=parts.MLP(hidden_sizes=(16,)), **own)
    seen, ones = np.ones((16, 2), np.float32), np.ones(16, np.float32)
    rewards = np.float32(np.random.default_rng(0).uniform(0, 100, (3000, 16)))

    def update(state, inputs):
        step, reward = inputs
        batch = Transitions(seen, np.zeros(16, np.int32), reward, 0 * ones, seen, ones)
        return agent.update(state, batch, jax.random.key(step), step)[0], None

    @jax.jit
    def train(params, rewards):
        state, _ = jax.lax.scan(update, agent.init_state(params), (jnp.arange(3000), rewards))
        return agent.predict(state.params, seen, None)

    quantiles = jax.tree.leaves(train(parts.random_state(agent).params, rewards))[0]
    assert quantiles[0, 0].tolist() == pytest.approx([10, 30, 50, 70, 90], abs=4)


@pytest.mark.parametrize("name", RECENT)
def test_the_switches_combine_with_the_recent_agents(name):
    switches = dict.fromkeys(["dueling", "noisy", "double_dqn", "normalize_observations"], True)
    own = {"replay_scheme": "prioritized", "resets": ReDo(), "cql_weight": 1.0, "tau": 0.1}
    agent = parts.make(name, observation_space=MASKED, act_with_target=True, **switches, **own)
    assert {"loss", "cql_loss", "dormant_fraction"} <= set(Loop(agent, 2, Mode.TRAIN).metric_names)
