"""Auxiliary losses, schedules of the returns, and observations that a replay agent standardises."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

from agents import (
    Adam,
    Dense,
    DQNAgent,
    InputError,
    LinearSchedule,
    Max,
    PPOAgent,
    PQNAgent,
    SACAgent,
    Schedule,
    configurable,
)
from agents.components.metrics import Mean
from replay_memory import Step, views
from runners.train import train
from tests import support
from tests.agents.value import parts

KEY = jax.random.key(0)
TINY = {"evaluation_episodes": 0, "num_envs": 2, "gin_bindings": ["MLP.hidden_sizes = (8,)"]}


class PredictsTheFuture:
    """Learns the observation two steps on, plus 3. Reports where the batch breaks the physics."""

    def init_params(self, key):
        params = super().init_params(key)
        features = self.embed(params, self.blank_observation())
        return {**params, "auxiliary": Dense(4).init(key, features)["params"]}

    def auxiliary_loss(self, params, state, batch, key):
        guess = Dense(4).apply(
            {"params": params["auxiliary"]}, self.embed(params, batch.observation)
        )
        later, valid = batch.future.observation, batch.future.valid
        path = jnp.concatenate([batch.observation[:, None], later], 1)
        # The cart moves by 0.02 of its speed, and the action decides which way that changes.
        drift = jnp.diff(path[..., 0]) - 0.02 * path[:, :-1, 1]
        is_wrong = (jnp.diff(path[..., 1]) > 0) != batch.future.action
        metrics = {"misfit": Max(valid * (jnp.abs(drift) + is_wrong)), "valid": valid.mean()}
        return valid[:, 1] * jnp.square(guess - later[:, 1] - 3).sum(-1), metrics


@pytest.mark.parametrize("base", [DQNAgent, SACAgent, PPOAgent, PQNAgent], ids=lambda c: c.__name__)
def test_an_auxiliary_loss_trains_its_own_parameters_on_the_true_future(base, tmp_path):
    cls = configurable(type(f"Predicting{base.__name__}", (PredictsTheFuture, base), {}))
    has_replay = base in (DQNAgent, SACAgent)
    own = {"min_replay_history": 16, "update_horizon": 1} if has_replay else {"rollout_length": 16}
    settings = {**TINY, **own, "future_steps": 3, "training_steps": 320, "backend": "gymnax"}
    settings["optimizer"] = Adam(learning_rate=0.01)
    run = train(cls, "CartPole-v1", steps=960, base_dir=tmp_path, **settings)
    first, _, last = run.metrics
    assert last["auxiliary_loss"] < first["auxiliary_loss"]
    assert run.state.params["auxiliary"]["bias"].all()
    assert max(line["misfit"] for line in run.metrics) < 1e-5
    assert 0.7 < first["valid"] < 1


def test_the_gradient_of_a_loss_for_each_example_is_weighted():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Shrinking(DQNAgent):
        def auxiliary_loss(self, params, state, batch, key):
            return self.embed(params, batch.observation).sum(-1), {}

    plain, batch = parts.make("dqn"), parts.random_batch(5)
    own = Shrinking(
        **{field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
    )
    state = parts.random_state(plain)
    with_it, without = (parts.update(agent, state, batch) for agent in (own, plain))
    layer = state.params["torso"]["dense_0"]
    is_on = batch.observation @ layer["kernel"] + layer["bias"] > 0
    added = jax.tree.map(np.subtract, with_it.gradients, without.gradients)
    parts.assert_close(added["torso"]["dense_0"]["bias"], (batch.weight[:, None] * is_on).mean(0))
    parts.assert_close(with_it.losses, without.losses)


@pytest.mark.parametrize(
    ("result", "cure"),
    [(1.0, "return loss, {}"), ((jnp.ones((5, 2)), {}), "each of the 5 examples")],
)
def test_a_malformed_auxiliary_loss(result, cure):
    cls = type("Malformed", (DQNAgent,), {"auxiliary_loss": lambda *_: result})
    agent = cls(observation_space=Box(-1, 1, (2,)), action_space=parts.make("dqn").action_space)
    with pytest.raises(InputError, match=cure):
        agent.weighted_auxiliary_loss({}, None, parts.random_batch(5), KEY)


def test_a_rollouts_future_ends_with_its_episode_and_with_the_rollout():
    time, ended = np.arange(4.0)[:, None], np.array([[False], [True], [False], [False]])
    batch = views.of_rollout(
        Step(*map(jnp.array, (time, time, time, ended, ended, time + 1))), 0.5, 3
    )
    assert batch.future.valid[:, 0].sum(-1).tolist() == [2, 1, 2, 1]
    assert batch.future.observation[2, 0, :2].tolist() == [3, 4]
    assert batch.discount[:, 0].tolist() == [0.5, 0, 0.5, 0.5]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Echo(DQNAgent):
    def update(self, state, batch, key, step):
        shown = {"reward": batch.reward, "discount": batch.discount, "gamma": self.gamma}
        return state, None, {name: Mean(value) for name, value in shown.items()}


@pytest.mark.parametrize(("step", "gamma", "n"), [(0, 0.5, 4), (60, 0.8, 2), (500, 1.0, 1)])
def test_returns_follow_their_schedules_when_they_are_drawn(step, gamma, n):
    base = parts.make("dqn")
    agent = Echo(
        observation_space=base.observation_space,
        action_space=base.action_space,
        replay=dataclasses.replace(base.replay, replay_capacity=16, batch_size=1),
        gamma=LinearSchedule(start=0.5, end=1.0, steps=100),
        update_horizon=LinearSchedule(start=4, end=1, steps=100),
    )
    ring, rows = parts.stored_episode(agent, [1, 2, 4, 8])
    drawn = agent.memory.learn(agent, None, ring, rows, KEY, jnp.float32(step)).metrics
    expected = {"discount": gamma**n, "gamma": gamma, "reward": sum((2 * gamma) ** np.arange(n))}
    parts.assert_close({name: mean.value for name, mean in drawn.items()}, expected)


def test_a_rollout_agent_follows_a_schedule_of_gamma(tmp_path):
    """In its first rollout, a schedule that is at 0.5 then gives the run of that number."""
    settings = {**TINY, "rollout_length": 8, "steps": 16, "normalize_rewards": False}
    states = [
        train("ppo", "CartPole-v1", base_dir=tmp_path / str(index), gamma=gamma, **settings).state
        for index, gamma in enumerate([LinearSchedule(start=0, end=1, steps=32), 0.5, 1.0])
    ]
    parts.assert_close(states[0].params, states[1].params)
    assert not np.allclose(parts.flat(states[0].params), parts.flat(states[2].params), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"gamma": LinearSchedule(start=0.9, end=2, steps=5)}, "must stay from 0 to 1"),
        ({"update_horizon": LinearSchedule(start=5, steps=5)}, "must stay from 1 to 100,000"),
        (
            {"update_horizon": configurable(type("Own", (Schedule,), {"__call__": abs}))()},
            "extremes",
        ),
    ],
)
def test_a_schedule_must_stay_in_range(settings, cure):
    with pytest.raises(InputError, match=cure):
        parts.make("dqn", **settings)


@pytest.mark.parametrize("name", ["rainbow", "sac"])
def test_a_replay_agent_standardises_by_all_that_it_saw(name, tmp_path):
    def run(folder, *more):
        return support.train(
            tmp_path / folder,
            *(*support.TINY_DQN, f"create_agent.agent_name = {name!r}", *more),
            *("ReplayBuffer.replay_capacity = 200", "SACAgent.min_replay_history = 16"),
            *(f"{owner}.normalize_observations = True" for owner in ("DQNAgent", "SACAgent")),
            *(f"{owner}.stack_size = 2" for owner in ("DQNAgent", "SACAgent")),
        ).driver

    first = run("first")
    seen = views.newest(first.loop.buffer, first.state.buffer_state, 96).observation[:, 0, :, -1]
    for params in first.agent_state[:2]:
        moments = params["statistics"]["observations"]
        parts.assert_close(moments, [96, seen.mean(0).repeat(2), seen.var(0).repeat(2)])
    second = run("second", f"Runner.initial_policy = {str(tmp_path / 'first')!r}")
    assert second.agent_state.params["statistics"]["observations"]["count"] == 192
