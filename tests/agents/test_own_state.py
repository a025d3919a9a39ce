"""What a subclass adds to its state outlasts the built-in `update`."""

import jax.numpy as jnp
import pytest

from agents import MADDPG, DQNAgent, PPOAgent, PQNAgent, TD3Agent, register_agent
from agents.agent import AGENTS, LEARNERS
from agents.policy import tensor_file
from agents.settings import annotations
from tests import support

CARTPOLE, PENDULUM = (
    f"create_gym_environment.environment_name = '{name}-v1'" for name in ("CartPole", "Pendulum")
)
GAME = "create_game.game_name = 'two_quadratics'"
WRAPPED = "create_agent.reward_signals = [@Extrinsic()]"
TINY = {"min_replay_history": 4, "rollout_length": 4, "num_epochs": 1}


@pytest.fixture
def counting(request):
    @register_agent("counting")
    class Counting(request.param):
        def init_state(self, params):
            state = super().init_state(params)
            return state._replace(counters={**state.counters, "calls": jnp.zeros((), jnp.int32)})

        def update(self, state, batch, key, step):
            counters = {**state.counters, "calls": state.counters["calls"] + 1}
            return super().update(state._replace(counters=counters), batch, key, step)

    yield Counting
    (LEARNERS if Counting.needs_others else AGENTS).pop("counting")


@pytest.mark.parametrize(
    ("counting", "bindings"),
    [
        pytest.param(DQNAgent, [CARTPOLE], id="dqn"),
        pytest.param(TD3Agent, [PENDULUM], id="td3"),
        pytest.param(PPOAgent, [CARTPOLE], id="ppo"),
        pytest.param(PQNAgent, [CARTPOLE], id="pqn"),
        pytest.param(DQNAgent, [CARTPOLE, WRAPPED], id="wrapped"),
        pytest.param(TD3Agent, [GAME], id="team"),
        pytest.param(MADDPG, [GAME], id="joint_learner"),
    ],
    indirect=["counting"],
)
def test_an_agents_own_counter_survives(counting, bindings, tmp_path):
    runner = support.train(
        tmp_path,
        *bindings,
        "create_agent.agent_name = 'counting'",
        "create_runner.schedule = 'continuous_train'",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 16",
        "MLP.hidden_sizes = ()",
        "ReplayBuffer.replay_capacity = 64",
        "ReplayBuffer.batch_size = 2",
        *(f"Counting.{name} = {TINY[name]}" for name in TINY if name in annotations(counting)),
    )
    counters = tensor_file.flatten(runner.driver.agent_state.counters)
    calls = sum(count for path, count in counters.items() if path.endswith("calls"))
    assert calls == support.read_log(tmp_path)[-1]["updates"] > 0
