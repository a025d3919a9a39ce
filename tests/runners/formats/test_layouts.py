"""Each layout of arrays is read as the plain one is, or refused, offline and as demonstrations."""

import json

import gin
import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from minari.data_collector import EpisodeBuffer

from agents import InputError
from replay_memory.devices import Devices
from runners.formats import datasets
from runners.train import train
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
SEEN = Dict(grid=Box(-9, 9, (2, 3)), room=Discrete(4))
STEPS = np.arange(6)
GRID, ROOM = np.arange(42, dtype="f4").reshape(7, 2, 3) / 9, np.arange(7) % 4
PLAIN = {
    "observations": {"grid": GRID, "room": ROOM},
    "actions": np.linspace(-2, 2, 6, dtype="f4")[:, None],
    "rewards": STEPS * 0.5,
    "terminations": STEPS < 0,
    "truncations": STEPS == 5,
}


@gin.configurable(module="layouts")
class Rooms(gymnasium.Env):
    observation_space, action_space = SEEN, Box(-2, 2, (1,))

    def reset(self, **_):
        return {"grid": GRID[0], "room": 0}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def save(name, action_space=Rooms.action_space, **fields):
    episodes = [EpisodeBuffer(**PLAIN | fields)]
    minari.create_dataset_from_buffers(
        name, episodes, observation_space=SEEN, action_space=action_space
    )
    return name


def bindings(use, source):
    shared = (
        *("Runner.create_environment_fn = @Rooms", "create_agent.agent_name = 'td3'"),
        *("MLP.hidden_sizes = ()", "ReplayBuffer.batch_size = 4", "Runner.evaluation_episodes = 0"),
        *("ReplayBuffer.replay_capacity = 32", "Runner.num_iterations = 1"),
        "Runner.training_steps = 1",
    )
    if use == "offline":
        return *shared, "create_runner.schedule = 'offline'", f"OfflineRunner.dataset = {source!r}"
    return *shared, "Demonstrations.prefill_replay = True", f"Demonstrations.source = {source!r}"


def replay(folder, use, source):
    return support.train(folder / f"run_{source}", *bindings(use, source)).driver.state.buffer_state


USES = pytest.mark.parametrize("use", ["offline", "demonstrations"])


@USES
def test_columns_flattened_values_and_numbers_for_flags_are_read(use, tmp_path):
    other = save(
        "other-v0",
        observations={"grid": GRID.reshape(7, 6).astype(float), "room": 1.0 * ROOM[:, None]},
        # Demonstrations may hold what a policy gave before it was clipped.
        actions=PLAIN["actions"][:, 0] + (use != "offline") * np.float32(STEPS == 5),
        rewards=PLAIN["rewards"][:, None],
        terminations=np.zeros((6, 1)),
        truncations=1 * PLAIN["truncations"][:, None],
    )
    assert support.trees_equal(replay(tmp_path, use, other), replay(tmp_path, use, save("a-v0")))


def test_an_action_at_a_64_bit_bound_and_a_terminal_observation_outside_are_read():
    source = save(
        "edges-v0",
        Box(-0.4, 0.4, (1,), float),
        observations={"grid": GRID, "room": np.append(ROOM[:-1], 4)},
        actions=np.full((6, 1), 0.4),
        terminations=STEPS == 5,
    )
    readers = datasets.open_readers([source])
    loaded = datasets.load(readers, datasets.spaces_of(readers[0]), False, Devices(1))
    assert loaded.num_steps == 6


REFUSED = {
    "is truncated before its last step, at step 2": {"truncations": STEPS % 3 == 2},
    "5 truncations for 6 rewards": {"truncations": STEPS[1:] == 5},
    "terminations other than 0 and 1": {"terminations": 0.99 * (STEPS == 5)},
    r"rewards of shape \(6, 2\)": {"rewards": np.ones((6, 2))},
    "NaN or infinite": {"rewards": np.full(6, 1e300)},
    r"stored with shape \(3, 2\)": {"observations": {"grid": GRID.swapaxes(1, 2), "room": ROOM}},
    "discrete values of observations outside": {"observations": {"grid": GRID, "room": ROOM + 1}},
    "the same bounds": {"action_space": Box(-1, 1, (1,)), "actions": PLAIN["actions"] / 2},
}


@USES
@pytest.mark.parametrize("cause", REFUSED)
def test_a_layout_that_would_be_misread_is_refused(cause, use, tmp_path):
    with pytest.raises(InputError, match=cause):
        support.build(tmp_path / "run", *bindings(use, save("bad-v0", **REFUSED[cause])))
    assert not (tmp_path / "run").exists()


@USES
@pytest.mark.parametrize(("listed", "cause"), [(12, "but holds 6"), (3, "but has more")])
def test_a_dataset_that_lists_other_steps_than_it_holds_is_refused(listed, cause, use, tmp_path):
    file = tmp_path / save("cut-v0") / "data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"total_steps": listed}))
    with pytest.raises(InputError, match=f"lists {listed} steps, {cause}"):
        support.build(tmp_path / "run", *bindings(use, "cut-v0"))


@USES
def test_bare_arrays_are_refused_by_name(use, tmp_path):
    np.savez(file := tmp_path / "steps.npz", rewards=PLAIN["rewards"])
    with pytest.raises(InputError, match=r"steps\.npz.*from your own arrays"):
        support.build(tmp_path / "run", *bindings(use, str(file)))
    with pytest.raises(InputError, match="dataset must be"):
        train("iql", dataset=PLAIN, steps=1, base_dir=tmp_path / "run")
