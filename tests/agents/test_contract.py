"""What every registered agent must do. A new agent joins these tests by a row in `CELLS_OF`."""

import operator
import shutil
import types

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from agents import BCAgent, DreamerAgent, PPOAgent, SPRAgent, load_policy
from agents.agent import AGENTS
from agents.settings import annotations
from agents.spaces import zeros
from tests import support


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


VECTOR = spaces.Box(-1.0, 1.0, (3,))
OBSERVATIONS = {
    "vector": VECTOR,
    "one_channel_last": picture(40, 40, 1),
    "two_channels_last": picture(40, 40, 2),
    "one_channel_first": picture(1, 40, 40),
    "two_channels_first": picture(2, 40, 40),
    "dict": spaces.Dict(image=picture(8, 8, 1), vector=VECTOR),
}
CHOICE, REALS = spaces.Discrete(5), spaces.Box(-2.0, 3.0, (2,))
HYBRID = spaces.Dict(reals=REALS, rest=spaces.Tuple([CHOICE, spaces.MultiBinary(2)]))
# Two more cells on vectors: the compiled driver, and a recurrent cell where the agent has one.
CELLS = [*OBSERVATIONS, "compiled", "recurrent"]
# What each agent is tested on without --full-matrix. The first of each family gets every cell.
CELLS_OF = {
    "ppo": CELLS,
    "a2c": ["compiled"],
    "sac": CELLS,
    "crossq": ["dict"],
    "td3": ["two_channels_first"],
    "ddpg": ["one_channel_first"],
    "tqc": ["two_channels_last"],
    "simba_v2": ["compiled"],
    "bc": ["one_channel_last"],
    "iql": ["vector"],
    "td3_bc": ["compiled"],
    "rebrac": ["dict"],
    "dreamer": ["dict"],
    "dqn": CELLS,
    "rainbow": ["two_channels_first"],
    "spr": ["one_channel_first"],
    "bbf": ["two_channels_last"],
    "hl_gauss": ["one_channel_last"],
    "quantile": ["vector"],
    "implicit_quantile": ["compiled"],
    "munchausen": ["dict"],
    "munchausen_iqn": ["two_channels_first"],
    "pqn": ["one_channel_first"],
    "r2d2": ["two_channels_last"],
    "dqn_reg": ["one_channel_last"],
    "dqn_clipped": ["vector"],
}
BUILT_IN = [name for name, cls in AGENTS.items() if cls.__module__.startswith("agents.")]
TINY = {
    "min_replay_history": 16,
    "update_period": 4,
    "target_update_period": 16,
    "rollout_length": 8,
    "sequence_length": 4,
    "memory_size": 4,
    "burn_in": 2,
    "minibatch_size": 8,
    "num_epochs": 2,
    "num_atoms": 5,
    "head_size": 4,
    "projection_size": 4,
    "future_steps": 2,
    "num_tau_samples": 4,
    "num_tau_prime_samples": 3,
    "num_quantile_samples": 2,
    "width": 4,
    "num_layers": 1,
    "num_blocks": 2,
    "num_latents": 3,
    "num_bins": 9,
    "free_nats": 0.0,
    "imagination_horizon": 2,
    "normalize_observations": True,
    "normalize_rewards": True,
}


def action_space_for(cls, cell):
    candidates = [HYBRID] * (cell in ("dict", "recurrent")) + [CHOICE, REALS]
    return next(space for space in candidates if cls.unmet_need(space) is None)


class Noise(gymnasium.Env):
    """Random observations, in episodes that end both ways. The reward depends on the action."""

    def __init__(self, agent_name, cell):
        self.observation_space = OBSERVATIONS.get(cell, VECTOR)
        self.action_space = action_space_for(AGENTS[agent_name], cell)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = np.cos(spaces.flatten(self.action_space, action).cumsum().sum())
        return self._observe(), reward, self.np_random.random() < 0.1, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()


gymnasium.register("ContractNoise-v0", Noise, max_episode_steps=7)


def bindings_for(name, cell):
    cls = AGENTS[name]
    environment = {"environment_name": "ContractNoise-v0", "agent_name": name, "cell": cell}
    if cell == "compiled":
        task = "CartPole-v1" if cls.unmet_need(CHOICE) is None else "Pendulum-v1"
        environment = {"environment_name": task, "backend": "gymnax"}
    fields = {field: value for field, value in TINY.items() if field in annotations(cls)}
    if cell == "recurrent":
        fields["recurrent"] = "lstm" if "rollout_length" in fields else "gru"
    return [
        f"create_agent.agent_name = {name!r}",
        "create_runner.schedule = 'continuous_train'",
        "Runner.num_envs = 2",
        "Runner.training_steps = 32",
        "MLP.hidden_sizes = (8,)",
        "NatureCNN.features_dim = 8",
        "SmallCNN.features_dim = 8",
        "ReplayBuffer.replay_capacity = 48",
        "ReplayBuffer.batch_size = 8",
        "ReplayBuffer.sequence_period = 2",
        "ImpalaCNN.channels = (2,)",
        "SimBaV2.width = 4",
        "SimBaV2.num_blocks = 1",
        *(f"create_gym_environment.{key} = {value!r}" for key, value in environment.items()),
        *(f"{cls.__name__}.{field} = {value!r}" for field, value in fields.items()),
    ]


def possible_cells(name):
    refuses_recurrence = issubclass(AGENTS[name], SPRAgent | DreamerAgent)
    return [cell for cell in CELLS if not (refuses_recurrence and cell == "recurrent")]


def pytest_generate_tests(metafunc):
    if "run" not in metafunc.fixturenames:
        return
    cells_of = CELLS_OF
    if metafunc.config.getoption("--full-matrix"):
        cells_of = {name: possible_cells(name) for name in BUILT_IN}
    matrix = [(name, cell) for name, cells in cells_of.items() for cell in cells]
    metafunc.parametrize("run", matrix, indirect=True, scope="module", ids="-".join)


def test_every_built_in_agent_has_a_row_of_cells():
    assert set(CELLS_OF) == set(BUILT_IN)
    for name, cells in CELLS_OF.items():
        assert cells and set(cells) <= set(possible_cells(name)), name


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """Two iterations, and a copy of the folder as it was after the first."""
    root, bindings = tmp_path_factory.mktemp("contract"), bindings_for(*request.param)

    def copy_once(metrics):
        if not (root / "half").exists():
            shutil.copytree(root / "whole", root / "half")

    bindings.append("Runner.num_iterations = 2")
    runner = support.build(root / "whole", *bindings, callbacks=[copy_once])
    runner.run_experiment()
    space = runner.agent.observation_space
    space.seed(0)
    observations = jax.tree.map(lambda *x: np.stack(x), *(space.sample() for _ in range(16)))
    # Gymnax bounds CartPole's speeds by the largest float, which overflows in a network.
    observations = jax.tree.map(lambda x: x.clip(-1e3, 1e3).astype(x.dtype), observations)
    yield types.SimpleNamespace(
        root=root,
        bindings=bindings,
        runner=runner,
        policy=load_policy(root / "whole"),
        observations=observations,
    )
    jax.clear_caches()


def behaviour(policy, observations):
    policy.reset()
    read = policy.probabilities if isinstance(policy.agent, BCAgent) else policy.value
    return policy.act(observations, deterministic=True), read(observations)


def test_training_moves_every_network(run):
    first, second = support.read_log(run.root / "whole")
    assert 0 < first["updates"] < second["updates"]
    assert 0 < second["gradient_norm"] < np.inf
    earlier = load_policy(run.root / "half").params
    for name, part in run.policy.params.items():
        assert not jax.tree.leaves(part) or not support.trees_equal(part, earlier[name]), name


def test_a_resumed_run_equals_an_undisturbed_one(run, tmp_path):
    folder = shutil.copytree(run.root / "half", tmp_path / "run")
    resumed, whole = support.train(folder, *run.bindings).driver, run.runner.driver
    assert support.trees_equal(resumed.agent_state, whole.agent_state)
    assert support.trees_equal(resumed.state, whole.state)
    for log in ("metrics", "episodes"):
        assert support.read_log(folder, log) == support.read_log(run.root / "whole", log)


def test_a_policy_is_the_same_after_save_and_load(run, tmp_path):
    policy = run.policy
    assert policy.agent == run.runner.agent
    assert support.trees_equal(policy.params, run.runner.driver.agent_state.params)
    trained, before = policy.params, behaviour(policy, run.observations)
    policy.save(tmp_path / "copy")
    loaded = load_policy(tmp_path / "copy")
    assert support.trees_equal(behaviour(loaded, run.observations), before)

    random = np.random.default_rng(0)
    loaded.params = jax.tree.map(lambda x: x + 0.1 * random.random(x.shape), trained)
    after = behaviour(loaded, run.observations)
    assert not support.trees_equal(after, before)
    loaded.save(tmp_path / "replaced")
    policy.params = load_policy(tmp_path / "replaced").params
    try:
        assert support.trees_equal(behaviour(policy, run.observations), after)
    finally:
        policy.params = trained


def test_training_goes_on_from_a_policy_file(run, tmp_path):
    source = f"Runner.initial_policy = {str(run.root / 'whole')!r}"
    runner = support.train(tmp_path, *run.bindings, source, "Runner.num_iterations = 1")

    def distance(first, second):
        leaves = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
        return np.median([np.abs(np.asarray(a) - b).mean() for a, b in leaves])

    # The same seed without the file gives "half".
    params = runner.driver.agent_state.params
    assert not support.trees_equal(params, load_policy(run.root / "half").params)
    assert 0 < distance(params, run.policy.params) < 0.05


def methods_that_change_their_arguments(runner, monkeypatch):
    """Arrays are immutable, but the dicts that hold them are not."""
    agent, driver, changed, called = runner.agent, runner.driver, set(), set()

    def watch(name):
        method = getattr(type(agent), name)

        # `jit` hands a function copies of its dicts, so the comparison has to be made inside.
        def watched(self, *arguments):
            leaves, structure = jax.tree.flatten(arguments)
            result = method(self, *arguments)
            leaves_after, structure_after = jax.tree.flatten(arguments)
            called.add(name)
            if structure != structure_after or any(map(operator.is_not, leaves, leaves_after)):
                changed.add(name)
            return result

        monkeypatch.setattr(type(agent), name, watched)

    def act_and_learn(state, ring_state, key):
        seen, step = zeros(agent.observation_space, 2, agent.stack_size), np.float32(100)
        agent.act(state.params, agent.init_carry(2), seen, np.ones(2, bool), key, step)
        agent.memory.learn(agent, state, driver.loop.buffer, ring_state, key, step)

    names = {name for name in ("act", "prepare", "update") if hasattr(agent, name)}
    for name in names:
        watch(name)
    state = driver.state.lend_statistics(driver.agent_state)
    jax.eval_shape(act_and_learn, state, driver.state.buffer_state, jax.random.key(0))
    assert called == names
    return changed


def test_acting_and_learning_leave_their_arguments_unchanged(run, monkeypatch):
    assert not methods_that_change_their_arguments(run.runner, monkeypatch)


def test_an_agent_that_changes_its_arguments_is_found_out(tmp_path, monkeypatch):
    runner = support.train(tmp_path, *bindings_for("ppo", "vector"), "Runner.num_iterations = 1")
    for name in ("act", "prepare", "update"):
        pure = getattr(PPOAgent, name)

        def impure(self, first, *arguments, pure=pure):
            output = getattr(first, "params", first)["critic"]["output"]
            output["bias"] += 1
            return pure(self, first, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(PPOAgent, name, impure)
            assert methods_that_change_their_arguments(runner, patch) == {name}
