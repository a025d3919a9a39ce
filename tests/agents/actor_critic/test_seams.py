"""The documented ways into SAC, TD3 and PPO, and the agents that are built on them."""

import ast
import dataclasses
import inspect
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from gymnasium.spaces import Box, Discrete

import agents
from agents import (
    MLP,
    Adam,
    InputError,
    Policy,
    PPOAgent,
    SACAgent,
    SimBaV2,
    SimbaV2Agent,
    TD3Agent,
)
from agents.agent import RUNNING_STATISTICS
from agents.settings import annotations
from replay_memory import Selection, Step, transitions
from tests import support
from tests.agents.actor_critic import test_ppo
from tests.agents.actor_critic.test_off_policy import KEY, REAL, STEP, batch_of, update
from tests.agents.value import parts

VARIANTS = [
    *("TQCAgent", "CrossQAgent", "SimbaV2Agent", "TD3BCAgent", "DDPGAgent", "A2CAgent"),
    *("RainbowAgent", "QuantileAgent", "HLGaussAgent", "MunchausenAgent", "DQNRegAgent"),
]
MANUAL = "".join(
    (support.ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    for page in ("extending", "actor_critics", "step_data", "architecture")
)
DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))
subclass = dataclasses.dataclass(frozen=True, kw_only=True)


def undocumented_names(cls):
    """Returns what a class overrides or uses of its bases, and calls of the library's insides."""
    (definition,) = ast.parse(inspect.getsource(cls)).body
    bodies = [node.body for node in definition.body if isinstance(node, ast.FunctionDef)]
    nodes = [node for body in bodies for line in body for node in ast.walk(line)]
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "super()")
    }
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("agents.")]
    inherited = {name for name in used | vars(cls).keys() for base in bases if name in vars(base)}
    known = vars(inspect.getmodule(cls))
    imported = {
        node.id
        for node in nodes
        if isinstance(node, ast.Name)
        and (module := getattr(known.get(node.id), "__module__", "")).startswith("agents.")
        and module != cls.__module__
    }
    private = (inherited - DOCUMENTED - annotations(cls).keys()) | (imported - {*agents.__all__})
    return {name for name in private if not name.startswith("__") and name != "_abc_impl"}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_built_in_variant_uses_only_what_the_manual_documents(name):
    assert undocumented_names(getattr(agents, name)) == set()


def test_an_agent_that_reaches_inside_is_found_out():
    assert {"critic_step", "critics_squared_error"} <= undocumented_names(SACAgent)


class Doubling(nn.Module):
    size: int

    @nn.compact
    def __call__(self, x):
        return 2 * nn.Dense(self.size, name="inner")(x)


@pytest.mark.parametrize("base", [SACAgent, TD3Agent])
def test_a_head_a_target_and_a_step_after_the_optimizer(base):
    @subclass
    class Own(base):
        critic_outputs = 3

        def critic_head(self, size):
            return Doubling(size)

        def expectation(self, q):
            return q[..., 2]

        def target(self, state, batch, next_value):
            return {"mine": batch.reward}

        def critic_loss(self, q, target):
            return jnp.square(q - target["mine"]).sum()

        def after_optimizer(self, weights):
            return jax.tree.map(lambda x: x + (1 if "actor" in weights else 10), weights)

    fields = {"observation_space": REAL, "network": MLP(hidden_sizes=()), "policy_delay": 1}
    agent = Own(**fields, action_space=REAL, optimizer=Adam(learning_rate=0), reward_scale=3.0)
    params = jax.tree.map(np.zeros_like, parts.random_state(agent).params)
    for critic in params["critic"].values():
        critic["output"]["inner"]["bias"][:] = 1, 2, 3
    state, losses, metrics = update(agent, params, batch_of(np.zeros((1, 1), "f")))
    assert (losses.tolist(), metrics["mean_q"]) == ([2 * (1 + 1 + 9)], 6)
    for name, shift in (("critic", 10), ("actor", 1)):
        parts.assert_close(state.params[name], parts.flat(params[name]) + shift)
    policy, zero = Policy(agent, params), np.zeros((1, 1), "f")
    assert policy.value(zero) == 6 and policy.network("critic")(zero, zero).shape == (1, 2, 3)
    with pytest.raises(InputError, match="Box actions"):
        Own(**fields, action_space=Discrete(2))


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        ("critic_outputs", 3, "critic_outputs is 3. Override critic_loss too"),
        ("target", lambda _, state, batch, after: batch.reward + after, r"`target` gave \(4,\)"),
    ],
)
def test_what_the_built_in_critic_loss_would_misread_is_refused(name, own, message):
    agent = type("Own", (SACAgent,), {name: own})(observation_space=REAL, action_space=REAL)
    with pytest.raises(InputError, match=message):
        jax.eval_shape(
            agent.update, parts.random_state(agent), batch_of(np.zeros((4, 1))), KEY, STEP
        )


def simba_v2():
    network = SimBaV2(width=4, num_blocks=2)
    agent = SimbaV2Agent(
        observation_space=Box(-1, 1, (2,)),
        action_space=REAL,
        actor_network=network,
        critic_network=network,
        num_atoms=11,
        optimizer=Adam(learning_rate=0.1),
        gamma=0.5,
    )
    return agent, parts.random_batch(6)._replace(action=np.zeros((6, 1), "f"))


@pytest.mark.parametrize(("variance", "lowest", "scale"), [(9.0, -10.0, 3), (9.0, -20.0, 4)])
def test_simba_v2s_loss_is_c51s_towards_the_lower_critic(variance, lowest, scale, monkeypatch):
    agent, batch = simba_v2()
    random, support = np.random.default_rng(0), np.linspace(-5, 5, 11, dtype="f")
    logits, next_logits = random.standard_normal((2, 6, 2, 11), "f")
    entropy_cost = random.standard_normal(6, "f")
    vars(agent)["next_prediction"] = lambda *_: (jnp.array(next_logits), entropy_cost)
    returns = {"variance": variance, "min": lowest, "max": 1.0}
    state = agents.AgentState({}, counters={RUNNING_STATISTICS: {"return": returns}})

    def critics_part(agent, state, batch, key, step):
        target = agent.target(state, batch, agent.next_value(state, batch, key))
        return state, jax.vmap(agent.critic_loss)(jnp.array(logits), target), {}

    monkeypatch.setattr(SACAgent, "update", critics_part)
    monkeypatch.setattr(SACAgent, "readouts", lambda *_: {"value": 2.0})
    state, losses, _ = jax.jit(agent.update)(state, batch, KEY, STEP)
    assert agent.readouts(state.params, None, None) == {"value": 2 * scale}

    lower = (np.exp(next_logits) @ support / np.exp(next_logits).sum(-1)).argmin(1)
    assert set(lower) == {0, 1}
    reward = batch.reward / scale - batch.discount * entropy_cost
    of_one = jax.vmap(rlax.categorical_td_learning, (None, 0, 0, 0, None, 0))
    inputs = reward, batch.discount, support, next_logits[np.arange(6), lower]
    expected = sum(jax.jit(of_one)(support, logits[:, i], *inputs) for i in range(2))
    parts.assert_close(losses, expected)
    step = Step(None, None, np.float32([3]), None, None, None)
    assert agent.measure({"return": np.float32([4])}, step)["return"] == 5


def test_simba_v2_keeps_its_online_weights_at_length_one_and_follows_its_equations():
    agent, batch = simba_v2()
    first = jax.jit(agent.init)(KEY)
    returns = {"variance": 1.0, "min": -1.0, "max": 1.0}
    counters = {**first.counters, RUNNING_STATISTICS: {"return": returns}}
    state = parts.update(agent, first._replace(counters=counters), batch).state

    def lengths(params):
        matrices = (leaf for leaf in jax.tree.leaves(params) if leaf.ndim == 2)
        return np.hstack([np.linalg.norm(matrix, axis=0) for matrix in matrices])

    np.testing.assert_allclose(lengths([first.params, state.params]), 1, atol=1e-6)
    assert np.abs(lengths(state.target_params) - 1).max() > 1e-5

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    layers, head = (state.params["critic"]["q_0"][name] for name in ("trunk", "output"))
    x = np.hstack([batch.observation, batch.action, np.full((6, 1), 3)])
    h = unit(layers["input_scale"]["scale"] * (unit(x) @ layers["input"]["kernel"]))
    for name in ("block_0", "block_1"):
        u = layers[f"{name}_scale"]["scale"] * (h @ layers[f"{name}_0"]["kernel"])
        u = unit((np.maximum(u, 0) + 1e-8) @ layers[f"{name}_1"]["kernel"])
        h = unit(h + layers[f"{name}_share"]["scale"] * (1 / 3) / (1 / 2) * (u - h))
    h = head["scale_0"]["scale"] * (h @ head["hidden_0"]["kernel"])
    expected = h @ head["output_0"]["kernel"] + head["output_0"]["bias"]
    parts.assert_close(jax.jit(agent.critic_q)(state.params, batch)[:, 0], expected)


@subclass
class Constrained(PPOAgent):
    def head_gamma(self, name):
        return 0.5

    def advantage(self, state, rollout, advantages):
        return advantages["reward"] - 2 * advantages["cost"]

    def example_fields(self, state, rollout):
        return {"place": rollout.observation}

    def extra_loss(self, params, batch, policy, values, step):
        return 100.0, {"mix_up": jnp.abs(batch.fields["place"] - batch.observation).max()}


def with_a_cost(cls=Constrained, **fields):
    """The value is the observation, and the cost's value is three times that."""
    fields = {"value_heads": ["cost"], "info_keys": ["cost"], "gamma": 0.9, **fields}
    agent, params = test_ppo.linear(cls, gae_lambda=0.8, **fields)
    params["critic"]["output"]["kernel"] *= np.float32([1, 3])
    random = np.random.default_rng(0)
    values, reward, cost, final = random.standard_normal((4, 12, 3), np.float32)
    terminated, truncated = random.random((2, 12, 3)) < 0.15
    ends = (terminated | truncated) | (np.arange(12) == 11)[:, None]
    after = np.where(ends, final, np.roll(values, -1, 0))
    rollout = test_ppo.rollout_of(agent, values, after, reward, terminated, truncated)
    extras = rollout.extras._replace(head_values={"cost": 3 * values})
    return agent, params, rollout._replace(extras=extras, info={"cost": cost}), ends


def test_a_value_head_learns_its_own_return_and_the_policy_follows_the_advantage():
    agent, params, rollout, ends = with_a_cost()
    _, batch = jax.jit(agent.prepare)(agent.init_state(params), rollout)
    values, after = rollout.extras.value.T, rollout.next_observation[..., 0]
    returns, alive = jax.vmap(rlax.lambda_returns, 1), ~rollout.terminated
    of_reward = returns(rollout.reward, 0.9 * alive, after, 0.8 * ~ends)
    of_cost = returns(rollout.info["cost"], 0.5 * alive, 3 * after, 0.8 * ~ends)
    parts.assert_close([batch.target, batch.head_targets], [of_reward, of_cost])
    parts.assert_close(batch.advantage, of_reward - values - 2 * (of_cost - 3 * values))

    loss, metrics = jax.jit(agent.loss)(params, batch, STEP)
    errors = [np.square(error).mean() for error in (of_reward - values, of_cost - 3 * values)]
    parts.assert_close([metrics["value_loss"], metrics["cost_value_loss"]], errors)
    parts.assert_close(loss, metrics["policy_loss"] + 0.5 * sum(errors) + 100)
    assert metrics["mix_up"] == 0
    assert Policy(agent, params).network("critic")(np.ones((1, 1))).tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("advantage", jnp.zeros(3), r"advantage gave the shape \(3,\)"),
        ("head_reward", jnp.zeros((12, 3, 1)), "head_reward of 'cost' gave the shape"),
        ("example_fields", {"mine": jnp.zeros(())}, r"example_fields gave the shape \(\)"),
        ("info_keys", (), "'cost', which has no rewards. Add it to info_keys"),
    ],
)
def test_a_seam_of_ppo_refuses_what_would_mix_up_the_steps(method, result, message):
    agent, params, rollout, _ = with_a_cost(PPOAgent)
    vars(agent)[method] = result if method == "info_keys" else lambda *_: result
    with pytest.raises(InputError, match=message):
        jax.eval_shape(agent.prepare, agent.init_state(params), rollout)


@pytest.mark.parametrize("name", ["dqn", "td3"])
def test_each_of_n_rewards_is_scaled_and_shifted_and_none_after_the_end(name):
    settings = {"gamma": 0.5, "update_horizon": 3, "reward_scale": 2.0, "reward_shift": -8.0}
    agent = parts.make(name, **settings, **({"action_space": REAL} if name == "td3" else {}))
    ring, rows = parts.stored_episode(agent, [1.0, 2.0, 4.0])
    rows = ring.truncate(rows, np.array([True]))
    drawn = Selection(np.arange(3), np.zeros(3, int), np.ones(3))
    batch = jax.jit(lambda: transitions(ring, rows, drawn, 0.5))()
    assert agent.for_targets(batch).reward.tolist() == [-6 - 4 / 2, -4, 0]

    plain = dataclasses.replace(agent, reward_scale=1.0, reward_shift=None)
    batch = batch._replace(action=batch.action[:, None] * 0.0) if name == "td3" else batch
    state, by_hand = parts.random_state(agent), batch._replace(reward=np.float32([-8, -4, 0]))
    parts.assert_close(parts.update(agent, state, batch), parts.update(plain, state, by_hand))
