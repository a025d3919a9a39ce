"""Numbers in `info` that only some episodes give, or only some steps."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from runners import run_experiment
from runners.environments.spec import Episode
from runners.experiment import progress
from tests import support
from tests.runners.environments import toys


class Lottery(toys.Toy):
    """Three episodes in ten pay 1 at their step `when`, and say so there and nowhere else."""

    def __init__(self, when, true=True):
        super().__init__(reward=lambda toy: float(self.wins()))
        self.when, self.true = when, true
        self.info = lambda toy: self.prize() if self.wins() else {}

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.is_lucky = self.np_random.random() < 0.3
        return super().reset()

    def wins(self):
        return self.is_lucky and self.time == self.when

    def prize(self):
        return {"is_success": self.true, "race": {"won": 1, "seconds": 9.5}}


class SavedLottery(Lottery):
    def snapshot(self):
        return bytes([self.time, self.is_lucky])

    def restore(self, saved):
        self.time, self.is_lucky = saved


class JaxLottery(run_experiment.JaxEnvironment):
    observation_space, action_space = toys.VECTOR, toys.TWO_ACTIONS

    def reset(self, key):
        return jnp.zeros(4), jnp.zeros(())

    def step(self, key, state, action):
        won = jnp.where(jax.random.uniform(key) < 0.3, 1.0, jnp.nan)
        info = {"is_success": won, "race": {"won": won, "seconds": 9.5 * won}}
        return jnp.zeros(4), state, won == 1, True, False, info


def vector(mode, wrap=VectorWrapper):
    members = [lambda: Lottery(2), lambda: Lottery(5, np.True_), lambda: Lottery(4, np.True_)]
    return lambda: wrap(SyncVectorEnv(members, autoreset_mode=mode))


FACTORIES = {
    "at the end": lambda: Lottery(5),
    "in the middle": lambda: Lottery(2),
    "vector": vector(AutoresetMode.NEXT_STEP, lambda own: own),
    **{mode.name: vector(mode) for mode in AutoresetMode},
    "compiled": JaxLottery,
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_flag_that_is_set_only_on_success_gives_the_rate_of_success(tmp_path, name):
    sizes = "Runner.num_envs = 3", "Runner.training_steps = 96", "Runner.evaluation_episodes = 30"
    toys.train(tmp_path, FACTORIES[name], *sizes)

    line = support.read_log(tmp_path)[-1]
    for phase in ("train", "eval"):
        rate = line[f"{phase}_return"]
        assert line[f"{phase}_is_success"] == line[f"{phase}_race/won"] == rate
        assert 0 < rate < 1 and line[f"{phase}_race/seconds"] == 9.5
        assert line[f"{phase}_race/seconds/episodes"] == round(rate * line[f"{phase}_episodes"])


@pytest.mark.parametrize("cls", [Lottery, SavedLottery])
def test_a_success_before_a_pause_counts_after_it(tmp_path, cls):
    """Each pause comes at the third step of five."""
    sizes = "Runner.num_envs = 16", "Runner.training_steps = 48"
    for iterations in (1, 2):
        own = *sizes, f"Runner.num_iterations = {iterations}"
        toys.train(tmp_path, lambda: cls(2), *own, evaluates=False)

    line = support.read_log(tmp_path)[-1]
    assert 0 < line["train_is_success"] == line["train_return"] < 1


def episodes(*infos):
    return [Episode(0, 0, 0.0, 1, info) for info in infos]


def test_a_flag_that_was_ever_set_reads_zero_where_no_episode_sets_it():
    run = progress.Progress()
    progress.add_episodes(run.training_means, episodes({"won": 1.0, "laps": 3.0}, {}))
    run.summaries([])
    run.finish_iteration(2, "train", 0)
    progress.add_episodes(run.training_means, episodes({}, {"laps": 1.0}))

    trained, evaluated = run.summaries(episodes({}))

    assert (trained["train_won"], trained["train_laps"], evaluated["eval_won"]) == (0, 1, 0)
    assert "eval_laps" not in evaluated


def test_a_players_numbers_are_of_the_episodes_in_its_seat():
    first = episodes({"return/first": 1.0, "won/first": 1.0}, {"return/first": 0.0})
    means = progress.add_episodes({}, first + episodes({"return/second": 1.0}))

    line = progress.summarise(means, "eval")

    assert (line["eval_return/first"], line["eval_won/first"]) == (0.5, 0.5)
    assert line["eval_return/second"] == 1


def test_evaluation_that_never_succeeds_logs_a_rate_of_zero(tmp_path):
    moments = iter([2, 9])
    toys.train(tmp_path, lambda: Lottery(next(moments)), "Runner.training_steps = 96")
    assert support.read_log(tmp_path)[-1]["eval_is_success"] == 0
