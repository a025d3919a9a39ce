"""HL-Gauss, SPR, BBF and R2D2 against values worked by hand, and recurrence in any value agent."""

import ast
import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

import agents
import replay_memory
from agents import MLP, InputError, Mode, Policy, ReplayBuffer, load_policy
from agents.value import dqn, pqn
from replay_memory import Future, Ring, Selection, Step, sequences, views
from runners.evaluate import evaluate
from runners.export import export
from tests import support
from tests.agents.value import parts

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["CrossQ", "HLGauss", "SPR", "BBF", "R2D2", "SimbaV2", "TQC"])
def test_the_agent_imports_only_public_names_and_types(name):
    source = inspect.getsource(inspect.getmodule(getattr(agents, f"{name}Agent")))
    imported = {
        alias.name
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("agents", "replay_memory"))
        for alias in node.names
    }
    types = {"Tree", "Metrics", "Limit", "Count", "Count32", "Natural", "Size", "Multiplier"}
    types |= {"Real", "Positive", "NonNegative", "Fraction", "CellName", "Range", "Network"}
    assert imported - types <= {*agents.__all__, *replay_memory.__all__}


def test_hl_gauss_labels():
    agent = parts.make("hl_gauss")
    assert agent.label(0.0)[24:27].tolist() == pytest.approx([0.230, 0.495, 0.230], abs=1e-3)
    for far in (10.0, 1e6):
        assert agent.expectation(jnp.log(agent.label(far))) == pytest.approx(9.73, abs=0.01)


def test_hl_gauss_learns_dqns_target_and_prioritizes_by_its_error():
    agent, batch = parts.make("hl_gauss", num_atoms=9), parts.random_batch(6)
    state = parts.random_state(agent)
    y = batch.reward + batch.discount * agent.q_values(
        state.target_params, batch.next_observation
    ).max(1)
    logits = agent.predict(state.params, batch.observation, None)[np.arange(6), batch.action]
    entropies = -(jax.vmap(agent.label)(y) * jax.nn.log_softmax(logits)).sum(1)
    result = parts.update(agent, state, batch)
    parts.assert_close(result.metrics["loss"], (batch.weight * entropies).mean())
    parts.assert_close(result.losses, np.abs(agent.expectation(logits) - y))


def test_sprs_loss_by_hand():
    agent = parts.make("spr", future_steps=2, projection_size=5, num_atoms=5, noisy=False)
    state, random = parts.random_state(agent), np.random.default_rng(1)
    later, actions = random.random((4, 2, 2), "f"), random.integers(3, size=(4, 2))
    valid = np.array([[1, 1], [1, 0], [1, 1], [1, 0]], bool)
    batch = parts.random_batch(4)._replace(future=Future(later, actions, valid * 0.0, valid))

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def rescaled(x):
        x = np.maximum(x, 0)
        return (x - x.min(1, keepdims=True)) / (np.ptp(x, 1, keepdims=True) + 1e-5)

    def unit(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    online, target, total = state.params, state.target_params, 0
    z = rescaled(dense(online["torso"]["network"]["dense_0"], batch.observation))
    for k in range(2):
        first, second = online["transition"].values()
        z = rescaled(
            dense(second, np.maximum(dense(first, np.hstack([z, np.eye(3)[actions[:, k]]])), 0))
        )
        y = dense(
            target["hidden"], rescaled(dense(target["torso"]["network"]["dense_0"], later[:, k]))
        )
        guess = dense(online["predictor"], dense(online["hidden"], z))
        total += valid[:, k] * np.square(unit(guess) - unit(y)).sum(1)

    result = parts.update(agent, state, batch)
    parts.assert_close(result.metrics["auxiliary_loss"], (batch.weight * 5 * total / 2).mean())
    alone = parts.update(dataclasses.replace(agent, spr_weight=0.0), state, batch)
    parts.assert_close(result.losses, alone.losses)
    assert parts.flat(result.gradients["transition"]).any()
    assert support.trees_equal(result.state.target_params, result.state.params)


@pytest.mark.parametrize(
    ("updates", "n", "gamma"), [(0, 10, 0.97), (5_000, 5, 0.9905), (30_000, 3, 0.997)]
)
def test_bbf_anneals_from_each_reset(updates, n, gamma):
    agent = parts.make("bbf")
    state = agents.AgentState({}, counters={"updates_since_reset": jnp.int32(updates)})
    assert agent.lookahead(state, 0) == (pytest.approx(gamma, abs=1e-4), n)
    without_resets = dataclasses.replace(agent, resets=None)
    assert without_resets.lookahead(None, 2_000 + updates / 2) == agent.lookahead(state, 0)
    assert agent.memory.span == 10


@pytest.mark.parametrize("tau", [0.25, None])
def test_the_target_network_acts(tau):
    agent = parts.make("dqn", act_with_target=True, tau=tau)
    state, batch = agent.init(KEY), parts.random_batch(4)
    after = parts.update(agent, state, batch).state
    policy, seen = Policy(agent, after.params), batch.observation
    parts.assert_close(policy.q_values(seen), agent.q_values(after.target_params, seen))
    parts.assert_close(policy.network("q_network")(seen), policy.q_values(seen))
    assert not np.allclose(policy.q_values(seen), agent.q_values(after.params, seen))
    assert support.trees_equal(agent.init_state(after.params).target_params, after.target_params)


def test_r2d2s_rescaling_and_epsilons():
    agent, x = parts.make("r2d2", min_replay_history=10), jnp.array([-300.0, -1, 0, 0.5, 8, 1e4])
    parts.assert_close(agent.rescale(x), rlax.signed_hyperbolic(x, 1e-3))
    parts.assert_close(agent.unscale(agent.rescale(x)), x)
    parts.assert_close(agent.epsilons(jnp.float32(50), 3), [0.4, 0.4**4.5, 0.4**8])
    assert agent.epsilons(jnp.float32(5), 3).tolist() == [1, 1, 1]


def play(agent, params, length):
    """Returns [time, env] steps whose episodes end in both ways, and the Q-values acted on."""
    random, carry, rows, values = np.random.default_rng(0), agent.init_carry(1), [], []
    act, is_first = jax.jit(agent.act, static_argnums=6), np.ones(1, bool)
    readouts, seen = jax.jit(agent.readouts), random.random((1, 2), "f")
    for time in range(length):
        values.append(readouts(params, views.zero_where(is_first, carry), seen)["q_values"][0])
        action, carry, extras = act(
            params, carry, seen, is_first, jax.random.key(time), 0.0, Mode.TRAIN
        )
        reward, after = random.random(1, "f"), random.random((1, 2), "f")
        rows.append(
            Step(seen, action, reward, np.array([time == 3]), np.array([time == 7]), after, extras)
        )
        carry, is_first = agent.observe(carry, reward), rows[-1].ended
        seen = random.random((1, 2), "f") if is_first else after
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows), np.array(values)


MEMORY = {"memory_size": 3, "sequence_length": 4, "previous_action": True, "previous_reward": True}


@pytest.mark.parametrize(("name", "cell"), [("r2d2", "lstm"), ("implicit_quantile", "gru")])
def test_replayed_q_values_are_those_that_were_acted_on(name, cell):
    own = {"head_size": 4} if name == "r2d2" else {}
    agent = parts.make(name, **MEMORY, **own, recurrent=cell, burn_in=2, update_horizon=2)
    state = parts.random_state(agent)
    steps, acted = play(agent, state.params, 14)
    ring = Ring(length=20, span=agent.memory.span)
    rows = ring.extend(
        ring.init(jax.tree.map(lambda x: x[0], steps)), steps, np.ones((14, 1), bool)
    )
    starts = Selection(jnp.array([1, 6]), jnp.zeros(2, int), jnp.ones(2))
    batch = dqn.with_history(sequences(ring, rows, starts, agent.gamma, 4, 2))
    q_values = jax.jit(lambda params: [agent.q_values(params, batch[i]) for i in (0, 4)])
    now, after = q_values(state.params)
    parts.assert_close(now, acted[[3, 4, 5, 6, 8, 9, 10, 11]])
    # The others' last step ends an episode, after which nothing was acted on.
    parts.assert_close(after[np.array([1, 2, 4, 5, 6, 7])], acted[[6, 7, 10, 11, 12, 13]])
    if name == "r2d2":
        best = q_values(state.target_params)[1][np.arange(8), after.argmax(1)]
        y = rlax.signed_hyperbolic(batch.reward + batch.discount * rlax.signed_parabolic(best))
        errors = now[np.arange(8), batch.action] - y
        result = parts.update(agent, state, sequences(ring, rows, starts, agent.gamma, 4, 2))
        np.testing.assert_allclose(result.losses, np.abs(errors), atol=1e-3)
        assert result.metrics["loss"] == pytest.approx(float((errors**2).sum()) / 2 / 2, rel=1e-3)


def test_pqn_replays_the_q_values_that_it_acted_on():
    agent = parts.make("pqn", **MEMORY, recurrent="lstm", rollout_length=12, q_lambda=0.0)
    state = parts.random_state(agent)
    steps, acted = play(agent, state.params, 13)
    _, examples = jax.jit(agent.prepare)(state, jax.tree.map(lambda x: x[:12], steps))
    batch = pqn.with_history(examples)
    parts.assert_close(agent.q_values(state.params, batch.observation), acted[:12])
    parts.assert_close(batch.target[-1], steps.reward[11] + agent.gamma * acted[12].max())


def test_a_sequence_has_one_priority_and_starts_only_every_period():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Echo(agents.DQNAgent):
        def update(self, state, batch, key, step):
            return state, batch.reward, {}

    sizes = {"replay_capacity": 12, "batch_size": 64, "sequence_period": 3}
    agent = Echo(
        **{
            name: getattr(parts.make("dqn"), name) for name in ("observation_space", "action_space")
        },
        replay=ReplayBuffer(**sizes, priority_exponent=1.0, max_priority_weight=0.9),
        **{"replay_scheme": "prioritized", "recurrent": "gru", "sequence_length": 4},
    )
    # The ring has 15 rows, so these steps go round it twice.
    ring, rows = parts.stored_episode(agent, np.arange(40))
    priorities = agent.memory.learn(agent, None, ring, rows, KEY, 0.0).buffer_state.priorities
    found = np.sort(priorities.levels[0].ravel())
    parts.assert_close(found[found > 0], [start + 0.9 * 3 + 0.1 * 1.5 for start in (30, 33, 36)])


def test_a_policy_that_reads_rewards_gets_them_in_evaluation_and_asks_a_user(tmp_path):
    own = [f"DQNAgent.{name} = {value}" for name, value in MEMORY.items()]
    bindings = *support.TINY_DQN, *own, "DQNAgent.recurrent = 'gru'"
    runner = support.train(tmp_path / "run", *bindings)
    loop = runner.evaluation.driver.loop
    state, _ = loop.begin(
        runner.driver.agent_state.params, jnp.zeros((4, 2), "uint32"), jnp.zeros((1, 4))
    )
    paid = loop.first_timestep(jnp.zeros((1, 4)))._replace(reward=jnp.full(1, 7.0))
    assert loop.store(state, paid, jnp.zeros(3, "uint32")).pending.carry.previous_reward == 7
    assert evaluate(tmp_path / "run", episodes=1)["returns"]
    policy, values = load_policy(tmp_path / "run"), []
    for reward in (0.0, 1.0):
        policy.reset()
        policy.act(np.zeros(4))
        with pytest.raises(InputError, match=r"Call policy\.observe\(reward\)"):
            policy.act(np.zeros(4))
        policy.observe(reward)
        values.append(policy.value(np.zeros(4)))
    assert values[0] != values[1]
    export(tmp_path / "run", tmp_path / "model.onnx")
    with pytest.raises(InputError, match="would read clipped rewards"):
        support.train(tmp_path / "clipped", *bindings, "Runner.clip_rewards = True")


@pytest.mark.parametrize(
    ("name", "settings", "cure"),
    [
        ("spr", {"recurrent": "gru"}, "SPRAgent.recurrent must be None"),
        ("r2d2", {"recurrent": None}, "previous_action is an input of the recurrent cell"),
        ("hl_gauss", {"vmin": 10}, "vmin below vmax"),
        ("pqn", {"recurrent": "gru", "sequence_length": 5}, "must be a multiple of"),
    ],
)
def test_what_does_not_combine_is_refused_by_name(name, settings, cure):
    with pytest.raises(InputError, match=cure):
        parts.make(name, network=MLP(), **settings)
