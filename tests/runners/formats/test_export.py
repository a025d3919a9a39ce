import dataclasses
import json
import logging
import os
import runpy
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from agents import (
    MADDPG,
    MLP,
    DQNAgent,
    ImpalaCNN,
    ImplicitQuantileAgent,
    InputError,
    Policy,
    PPOAgent,
    RainbowAgent,
    SACAgent,
    SmallCNN,
    TeamPolicy,
    spaces,
)
from agents.multi_agent import game
from agents.multi_agent.team.players import Seat
from agents.multi_agent.team.team import Team
from agents.policy import tensor_file
from runners.export import export
from runners.formats import onnx_model

VECTOR = Box(-2.0, 2.0, (3,))
CHOICE = Discrete(4, start=-1)
TORQUES = Box(np.float32([-2, 0]), np.float32([2, 5]))
SMALL = MLP(hidden_sizes=(16,))
CUMSUM = jnp.cumsum


@dataclasses.dataclass(frozen=True, kw_only=True)
class Delayed(DQNAgent):
    """A user's agent, which acts on what it saw two steps ago."""

    def init_carry(self, num_envs):
        return {name: jnp.ones((num_envs, 3)) for name in ("last", "older", "unread")}

    def act(self, params, carry, observation, *rest):
        action, _, extras = super().act(params, (), carry["older"], *rest)
        return action, {"last": observation, "older": carry["last"], "unread": observation}, extras


@dataclasses.dataclass(frozen=True, kw_only=True)
class Restless(DQNAgent):
    def act(self, params, carry, observation, is_first, key, *rest):
        return jax.random.randint(key, (len(observation),), 0, 4), carry, ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clocked(DQNAgent):
    def init_carry(self, num_envs):
        return {"clock": jnp.zeros((), int)}

    def act(self, params, carry, observation, *rest):
        return jnp.full(len(observation), carry["clock"] % 4), {"clock": carry["clock"] + 1}, ()


class CallsNumPy(nn.Module):
    def __call__(self, x):
        return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


class MixesRows(nn.Module):
    def __call__(self, x):
        return x - x.mean(0)


def build(cls, observation_space=VECTOR, action_space=CHOICE, network=SMALL, **fields):
    return cls(
        observation_space=observation_space, action_space=action_space, network=network, **fields
    )


def random_params(agent):
    random = np.random.default_rng(0)

    def draw(path, leaf):
        if "variance" in str(path):
            return random.uniform(0.5, 2.0, leaf.shape)
        if leaf.ndim < 2:
            return random.normal(0, 0.02, leaf.shape) + ("scale" in str(path))
        # Centred weights keep the inputs' mean from deciding every action.
        weights = random.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape)
        return weights - weights.mean(tuple(range(leaf.ndim - 1)))

    return jax.tree.map_with_path(draw, jax.eval_shape(agent.init_params, jax.random.key(0)))


def random_policy(agent):
    return Policy(agent, random_params(agent))


def observations(agent, size):
    def draw(leaf):
        samples = [[leaf.sample() for _ in range(agent.stack_size)] for _ in range(size)]
        stacks = np.moveaxis(np.array(samples, spaces.dtype_of(leaf)), 1, -1)
        return stacks if agent.stack_size > 1 else stacks[..., 0]

    batch = spaces.map_leaves(draw, agent.observation_space)
    if spaces.has_mask(agent.observation_space):
        batch["action_mask"][:, [0, -1]] = 1
    return batch


def assert_acts_alike(path, policy, inputs, outputs):
    """Plays four steps at a batch of 32, and the first row's alone."""
    session = onnx_model.require("onnxruntime").InferenceSession(path)
    assert [port.name for port in session.get_inputs()] == inputs
    assert [port.name for port in session.get_outputs()] == outputs
    policy.agent.observation_space.seed(0)
    episode = [observations(policy.agent, 32) for _ in range(4)]
    actions = [tensor_file.flatten({"action": policy.act(seen)}) for seen in episode]
    assert all(len(np.unique(action, axis=0)) > 1 for action in actions[-1].values())
    first = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
    for size in (1, 32):
        state = {name: np.float32([row] * size) for name, row in first.items()}
        for seen, expected in zip(episode, actions, strict=True):
            fed = {n: x[:size] for n, x in tensor_file.flatten({"observation": seen}).items()}
            given = dict(zip(outputs, session.run(None, fed | state), strict=True))
            state = {name: given[f"next_{name}"] for name in state}
            for name, action in expected.items():
                assert given[name].shape == action[:size].shape
                np.testing.assert_allclose(given[name], action[:size], rtol=0, atol=1e-5)


CASES = {
    "rainbow on stacked bytes": (
        lambda: build(
            RainbowAgent,
            Box(0, 255, (16, 16), np.uint8),
            network=SmallCNN(convolutions=((8, 8, 8),), features_dim=16, layer_norm=True),
            stack_size=2,
            noisy=True,
            dueling=True,
        ),
        ["observation"],
        ["action"],
    ),
    "implicit quantiles with a mask": (
        lambda: build(ImplicitQuantileAgent, Dict(observation=VECTOR, action_mask=MultiBinary(4))),
        ["observation/action_mask", "observation/observation"],
        ["action"],
    ),
    "normalised hybrid ppo with an lstm": (
        lambda: build(
            PPOAgent,
            Dict(speed=VECTOR, gear=Discrete(3, start=1), action_mask=MultiBinary(5)),
            Dict(push=TORQUES, keys=MultiDiscrete([2, 3])),
            recurrent="lstm",
            memory_size=4,
            normalize_observations=True,
        ),
        [
            "observation/action_mask",
            "observation/gear",
            "observation/speed",
            "state/memories/actor_encoder",
        ],
        ["action/keys", "action/push", "next_state/memories/actor_encoder"],
    ),
    "sac with pooling and a gru": (
        lambda: build(
            SACAgent,
            Box(0.0, 1.0, (7, 6, 2)),
            TORQUES,
            ImpalaCNN(channels=(2,), pooled_size=2, features_dim=8),
            trunk=SMALL,
            recurrent="gru",
            memory_size=4,
        ),
        ["observation", "state/memories/actor_encoder"],
        ["action", "next_state/memories/actor_encoder"],
    ),
    "a user's agent with its own carry": (
        lambda: build(Delayed),
        ["observation", "state/last", "state/older"],
        ["action", "next_state/last", "next_state/older"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_onnx_runtime_acts_like_the_policy(case, tmp_path):
    make_agent, inputs, outputs = CASES[case]
    policy, handlers = random_policy(make_agent()), logging.root.handlers[:]
    export(policy, tmp_path / "new/policy.onnx")
    assert_acts_alike(tmp_path / "new/policy.onnx", policy, inputs, outputs)
    assert jnp.cumsum is CUMSUM and logging.root.handlers == handlers


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["export", *arguments])
        monkeypatch.delitem(sys.modules, "runners.export", raising=False)
        # Other tests import runners.train, which defines a flag of this name too.
        monkeypatch.delitem(vars(flags.FLAGS)["__flags"], "gin_bindings", raising=False)
        known = set(flags.FLAGS)
        try:
            with pytest.raises(SystemExit) as stop:
                runpy.run_module("runners.export", run_name="__main__")
        finally:
            for name in set(flags.FLAGS) - known:
                delattr(flags.FLAGS, name)
            flags.FLAGS.unparse_flags()
        return stop.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


def test_the_command_exports_one_player_of_a_team(run_command, monkeypatch):
    others = {"others_observation_space": Tuple([VECTOR]), "others_action_space": Tuple([TORQUES])}
    names, learner = ("blue", "red"), build(MADDPG, action_space=TORQUES, **others)
    team = Team(
        observation_space=game.observation_space(dict.fromkeys(names, VECTOR)),
        action_space=Dict(dict.fromkeys(names, TORQUES)),
        seats=tuple(Seat(name=name, agent=learner) for name in names),
    )
    policy = TeamPolicy(team, random_params(team))
    policy.save("team.safetensors")
    given = ("--policy=team.safetensors", "--output=red.onnx")
    for mistake, cure in {
        given: "--player, one of: blue, red",
        (*given, "--player=green"): "no player 'green'",
        (*given, "--imports=absent"): "no module 'absent'",
        (given[0], "--output=team.safetensors"): "must name an .onnx file",
        given[:1]: "Give --output",
    }.items():
        status, printed = run_command(*mistake)
        assert status == 2 and cure in printed
    assert os.listdir() == ["team.safetensors"]
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "")
    status, printed = run_command(*given, "--player=red")
    assert status == 0 and "action: tensor(float) [batch, 2]" in printed
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert_acts_alike("red.onnx", policy["red"], ["observation"], ["action"])


@pytest.mark.parametrize(
    ("make_agent", "cause"),
    [
        (lambda: build(DQNAgent, network=CallsNumPy()), "DQNAgent .* exported.*'pure_callback'"),
        (lambda: build(DQNAgent, network=MixesRows()), "its action differs"),
        (lambda: build(Restless), "Restless .* greedy action is random"),
        (lambda: build(Clocked), "state/clock has no batch axis"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(make_agent, cause, tmp_path):
    (tmp_path / "policy.onnx").write_text("older")
    with pytest.raises(InputError, match=cause):
        export(random_policy(make_agent()), tmp_path / "policy.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_other_mistakes_name_their_cure(tmp_path, monkeypatch):
    policy, path = random_policy(build(DQNAgent)), tmp_path / "policy.onnx"
    with pytest.raises(InputError, match="Leave out --player"):
        export(policy, path, player="red")
    policy.params = jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan), policy.params)
    with pytest.raises(InputError, match="head/bias holds a NaN"):
        export(policy, path)
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(InputError, match=r"pip install -c constraints.txt -e \".\[onnx\]\""):
        export(policy, path)
    assert not path.exists()
