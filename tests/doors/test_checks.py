"""Each of the table's checks fails when something is broken on purpose."""

import gin
import numpy as np
import pytest

from tests.doors import folders, strict
from tests.doors.doors import DOORS
from tests.doors.features import row
from tests.doors.table import Table

ACTIONS = {
    strict.Strict: 0,
    strict.StrictVector: np.zeros(2, int),
    strict.StrictWrappedVector: np.zeros(2, int),
    strict.StrictGame: {"first": 0, "second": 0},
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return Table(tmp_path_factory)


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv(strict.LEDGER, str(tmp_path / "ledger"))
    return tmp_path / "ledger"


@pytest.mark.parametrize("method", ["step", "reset", "close"])
@pytest.mark.parametrize("cls", ACTIONS)
def test_an_environment_is_closed_once_and_then_left_alone(cls, method, ledger):
    env = cls()
    env.reset(seed=0)
    with pytest.raises(AssertionError, match="left open"):
        strict.check_ledger(ledger)
    env.close()
    assert strict.check_ledger(ledger)

    with pytest.raises(strict.Misuse, match=f"{cls.__name__}.*{method} after close"):
        getattr(env, method)(*[ACTIONS[cls]] * (method == "step"))
    with pytest.raises(AssertionError, match=f"{method} after close"):
        strict.check_ledger(ledger)


def test_an_illegal_action_is_noticed(ledger):
    env = strict.StrictMasks()
    env.reset(seed=0)
    with pytest.raises(strict.Misuse, match="illegal action"):
        env.step(env.action_masks().argmin())


@gin.configurable
class SwapsRewards(strict.StrictVector):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, rewards[::-1], *rest


@gin.configurable
class SwapsPlayers(strict.StrictGame):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, dict(zip(rewards, reversed(rewards.values()), strict=True)), *rest


@gin.configurable
class PaysLate(strict.StrictJax):
    def step(self, key, state, action):
        seen, state, _, *rest = super().step(key, state, action)
        return seen, state, strict.pay(seen, action), *rest


@gin.configurable
class LosesItsLastObservation(strict.Strict):
    def step(self, action):
        seen, reward, terminated, truncated, info = super().step(action)
        return seen * (not truncated), reward, terminated, truncated, info


@gin.configurable
class NeverCloses(strict.Strict):
    def close(self):
        pass


@gin.configurable
class CountsEpisodes(strict.Strict):
    """No checkpoint holds its count."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=(seed or 0) + (self.episodes > 8))


def on(name):
    return f"Runner.create_environment_fn = @{name}"


@pytest.mark.parametrize("name", ["SwapsRewards", "SwapsPlayers", "PaysLate"])
def test_a_reward_in_the_wrong_row_shows_in_the_replay_and_the_log(table, name):
    folder = table.reference(row(on(name)))
    with pytest.raises(AssertionError, match="another's reward"):
        folders.check_rows(folder)
    with pytest.raises(AssertionError, match="not what was paid"):
        folders.check_returns(folder)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (row(on("LosesItsLastObservation")), "another's successor"),
        (row(on("NeverCloses")), "left open"),
        (row(on("CountsEpisodes")), "differs .*buffer_state/steps.*metrics.*policy"),
        (row("DQNAgent.min_replay_history = 60"), "made no updates"),
        (row("Adam.learning_rate = 0"), "No weights moved"),
        (row(on("StrictGame"), frozen="second"), "frozen player's weights moved"),
        (row(shows="priorities"), "no effect"),
        (row(unlike="several"), "no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_fails(table, feature, message, tmp_path):
    with pytest.raises(AssertionError, match=message):
        table.check(feature, DOORS["command"], tmp_path / "run")
