"""What an agent and an environment may report, and how it reaches metrics.jsonl."""

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import agents
from agents import Histogram, InputError, Max, Min
from agents.components.metrics import collect, merge
from runners.environments.conversions import info_numbers
from runners.evaluate import evaluate
from runners.report import table
from tests import support
from tests.runners import disturbances

KINDS = {
    "extremes": lambda step: Max(jnp.array([-step, -2 * step])),
    "histogram": lambda step: Histogram(jnp.array([-3.0, 2.0, 2.0, jnp.nan])),
    "nan": lambda step: jnp.nan,
    "array": lambda step: jnp.ones(3),
    "dict": lambda step: {"a": step},
}


@agents.configurable
class Reporting(agents.DQNAgent):
    name: str = "own"
    kind: str = "nan"

    def update(self, state, batch, key, step):
        state, priorities, metrics = super().update(state, batch, key, step)
        own = {self.name: KINDS[self.kind](step), "first": Min(step), "last": Max(step)}
        return state, priorities, {**metrics, **own}


@agents.configurable
class ReportingPPO(agents.PPOAgent):
    def loss(self, params, batch, step):
        loss, metrics = super().loss(params, batch, step)
        return loss, {**metrics, "first": Min(step), "actions": Histogram(batch.action)}


@agents.configurable
class ReportingTD3(agents.TD3Agent):
    def actor_loss(self, params, policy, features, key):
        losses, _ = super().actor_loss(params, policy, features, key)
        return losses, {"highest": Max(-7.0), "ones": Histogram(jnp.ones(1)), "one": 1.0}


def reporting(name, kind):
    own = f"Reporting.name = {name!r}", f"Reporting.kind = {kind!r}"
    return *support.TINY_DQN, "create_agent.agent_name = @Reporting", *own


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_extremes_are_over_an_iteration_and_survive_a_resume(tmp_path, driver):
    bindings = *reporting("own", "extremes"), *driver
    disturbances.interrupt(support.build(tmp_path, *bindings), 72)
    support.train(tmp_path, *bindings)
    found = [(line["own"], line["first"], line["last"]) for line in support.read_log(tmp_path)]
    assert found == [(-20, 20, 48), (-52, 52, 96)]


def test_a_histogram_counts_every_finite_value(tmp_path):
    support.train(tmp_path, *reporting("own", "histogram"))
    histogram = support.read_log(tmp_path)[-1]["own"]
    a, b, c, d = histogram["edges"]
    assert histogram["counts"] == [12, 0, 24]
    assert -3.3 < a < -3 < b < -2.7 and 1.8 < c < 2 < d < 2.2
    assert table(tmp_path)[0]["env_steps"] == 96


def test_a_histogram_agrees_with_numpy():
    values = np.float32([0, 1e-9, *np.random.default_rng(0).standard_cauchy(200)])
    halves = [collect({"x": Histogram(half)}) for half in np.split(values, 2)]
    merged = jax.device_get(merge(*halves))["x"].result()
    assert merged["counts"] == np.histogram(values, merged["edges"])[0].tolist()


def test_they_merge_over_a_rollouts_epochs(tmp_path):
    own = "PPOAgent.rollout_length = 16", "PPOAgent.minibatch_size = 8", "PPOAgent.num_epochs = 2"
    support.train(tmp_path, *support.TINY_DQN, "create_agent.agent_name = @ReportingPPO", *own)
    line = support.read_log(tmp_path)[-1]
    assert (line["first"], sum(line["actions"]["counts"])) == (64, 2 * 48)


def test_a_skipped_actor_update_adds_nothing(tmp_path):
    pendulum = "create_gym_environment.environment_name = 'Pendulum-v1'"
    own = "create_agent.agent_name = @ReportingTD3", "TD3Agent.min_replay_history = 16"
    support.train(tmp_path, *support.TINY_DQN, pendulum, *own, disturbances.NO_EVALUATION)
    line = support.read_log(tmp_path)[-1]
    assert (line["highest"], line["ones"]["counts"], line["one"]) == (-7, [24], 1)


def test_a_nan_diagnostic_logs_null_also_across_a_resume(tmp_path):
    disturbances.interrupt(support.build(tmp_path, *reporting("own", "nan")), 72)
    support.train(tmp_path, *reporting("own", "nan"))
    assert [(line["own"], line["loss"] > 0) for line in support.read_log(tmp_path)] == [
        (None, True)
    ] * 2


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("q", "array", r"metric 'q' is an array of shape \(3,\)"),
        ("q", "dict", "metric 'q' must be a number"),
        ("updates", "nan", "'updates' has the name of one that every run logs"),
    ],
)
def test_a_bad_metric_is_named(tmp_path, name, kind, message):
    with pytest.raises(InputError, match=message):
        support.build(tmp_path, *reporting(name, kind))


@gin.configurable
class Nesting(gymnasium.Wrapper):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"costs": {"fuel": 2, "note": "x"}, "length": -1, "is_success": True}


def test_nested_info_and_lengths_are_logged_and_shown(tmp_path, capsys):
    support.train(tmp_path, *support.TINY_DQN, "create_gym_environment.wrappers = [@Nesting]")
    line = support.read_log(tmp_path)[-1]
    assert (line["eval_costs/fuel"], line["eval_info/length"]) == (2, -1)
    assert (line["eval_length"], line["train_length"]) == (
        line["eval_return"],
        line["train_return"],
    )
    assert f"success 100%  loss {line['loss']:.3g}" in capsys.readouterr().out


def test_an_info_that_holds_itself_ends():
    info = {"a": 1}
    info["again"] = info
    assert len(info_numbers(info)) == 4


def test_evaluation_can_sample(tmp_path):
    greedy = "DQNAgent.epsilon_eval = 0.0", "Runner.num_iterations = 1"
    ppo = (
        *support.TINY_DQN,
        *greedy,
        "create_agent.agent_name = 'ppo'",
        "PPOAgent.rollout_length = 48",
    )
    returns = {}
    for mode in ("greedy", "sample"):
        support.train(tmp_path / mode, *ppo, f"Runner.evaluation_mode = {mode!r}")
        (line,) = support.read_log(tmp_path / mode)
        played = evaluate(tmp_path / "greedy", episodes=3, evaluation_mode=mode)["returns"]
        returns[mode] = line["loss"], line["eval_return"], played
    same = [a == b for a, b in zip(*returns.values(), strict=True)]
    assert same == [True, False, False]
