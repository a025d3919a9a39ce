"""Schedules follow a new run's length, and no run takes steps at a learning rate of 0."""

import json
import re

import pytest

from agents import Adam, InputError, LinearSchedule, Schedule, configurable
from runners.sweep import sweep
from runners.train import load_run, train
from tests import support
from tests.runners.searches.in_process import jobs_in_process

PRESET = ["configs/classic/dqn_cartpole.gin"]
SMALL = (*support.TINY_DQN, "Runner.num_envs = 1", "DQNAgent.update_period = 4")
FOUR = "Runner.num_iterations = 4"
DECAYS = "Adam.learning_rate = @LinearSchedule()", "LinearSchedule.start = 0.01"


def rate_of(runner):
    return runner.agent.optimizer.learning_rate


@pytest.mark.parametrize(
    ("preset", "steps"),
    [("classic/dqn_cartpole", 200_000), ("classic/ppo_cartpole", 409_600)],
)
def test_a_new_runs_schedule_follows_its_length(tmp_path, preset, steps):
    runner = support.build(tmp_path, "Runner.num_iterations = 20", files=[f"configs/{preset}.gin"])
    assert rate_of(runner).steps == steps


def test_it_counts_whole_rollouts_and_leaves_out_the_delay(tmp_path):
    own = "Runner.training_steps = 1", "LinearSchedule.delay = 100"
    runner = support.build(tmp_path, *own, files=["configs/classic/ppo_cartpole.gin"])
    assert rate_of(runner).steps == 10 * runner.iteration_steps - 100 > 0


def test_steps_at_a_rate_of_zero_are_refused_with_bindings_that_go_on(tmp_path):
    first = support.train(run := tmp_path / "run", *SMALL, files=PRESET).driver.agent_state.params
    record = (run / "run.json").read_bytes()
    with pytest.raises(InputError, match="is 0 from step 96, so the steps from there to 192") as e:
        support.train(run, *SMALL, FOUR, files=PRESET)
    with pytest.raises(InputError, match="is 0 from step 96"):
        load_run(run).train(steps=1)
    assert (run / "run.json").read_bytes() == record
    stretch, floor = re.findall(r"bind (\S+ = [\d_.]*\d)", e.value.message)
    longer = support.train(run, *SMALL, FOUR, floor, files=PRESET)
    assert rate_of(longer) == LinearSchedule(start=2e-3, end=2e-4, steps=96)
    assert not support.trees_equal(longer.driver.agent_state.params, first)
    assert rate_of(support.build(tmp_path / "copy", files=[run / "config.gin"])) == rate_of(longer)
    assert rate_of(support.build(run, *SMALL, FOUR, stretch, files=PRESET)).steps == 192


def test_a_runs_config_gives_a_longer_run_a_longer_schedule(tmp_path):
    support.train(tmp_path / "a", *SMALL, files=PRESET)
    assert (
        rate_of(support.build(tmp_path / "b", FOUR, files=[tmp_path / "a/config.gin"])).steps == 192
    )


def test_a_run_from_a_preset_that_gave_the_steps_keeps_them(tmp_path):
    support.train(tmp_path, *SMALL, "LinearSchedule.steps = 100_000", files=PRESET)
    assert rate_of(support.train(tmp_path, *SMALL, FOUR, files=PRESET)).steps == 100_000
    changes = json.loads((tmp_path / "run.json").read_text())["changes"]
    assert [own["setting"] for own in changes] == ["Runner.num_iterations"]


@configurable
class Halts(Schedule):
    def __call__(self, step):
        return 0.01 * (step < 40)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ((*DECAYS, "LinearSchedule.steps = 50"), r"from step 50.*LinearSchedule\.steps = 96"),
        (("Adam.learning_rate = @Halts()",), "from step 40.*Give its Halts"),
        (
            (
                "create_agent.agent_name = 'sac'",
                "SACAgent.actor_optimizer = @actor/Adam()",
                "actor/Adam.learning_rate = @CosineSchedule()",
                "CosineSchedule.start = 0.01",
                "CosineSchedule.steps = 48",
            ),
            "from step 48",
        ),
        (
            (
                "create_gym_environment.environment_name = None",
                "create_game.game_name = 'stag_hunt'",
                "player_1/Adam.learning_rate = @Halts()",
            ),
            "player_1's learning rate",
        ),
    ],
)
def test_a_new_run_is_refused_before_it_writes(tmp_path, bindings, message):
    with pytest.raises(InputError, match=message):
        support.train(tmp_path / "run", *SMALL, "DQNAgent.optimizer = @Adam()", *bindings)
    assert not (tmp_path / "run").exists()


def test_a_rate_may_end_early_by_the_rounding_of_rollouts_or_start_late(tmp_path):
    rounded = "Runner.training_steps = 10_000", "LinearSchedule.steps = 100_000"
    runner = support.build(tmp_path, *rounded, files=["configs/classic/ppo_cartpole.gin"])
    assert runner.iteration_steps > 10_000 and runner.dry_run()
    late = "StepSchedule.values = (0, 0.01)", "StepSchedule.boundaries = (90,)"
    own = "DQNAgent.optimizer = @Adam()", "Adam.learning_rate = @StepSchedule()", *late
    assert support.build(tmp_path, *SMALL, *own).dry_run()


def test_in_python_a_file_follows_the_steps_and_a_chosen_preset_can_always_go_on(tmp_path):
    small = {"steps": 96, "gin_bindings": [own for own in SMALL if "iterations" not in own]}
    of_file = train("dqn", "CartPole-v1", base_dir=tmp_path / "a", gin_files=PRESET, **small)
    assert of_file.settings["optimizer.learning_rate.steps"] == 96
    chosen = train("dqn", "CartPole-v1", base_dir=tmp_path / "b", **small).train(steps=48)
    assert chosen.agent.optimizer.learning_rate == LinearSchedule(
        start=2e-3, end=2e-4, steps=100_000
    )


def test_in_python_a_schedule_of_ones_own_follows_the_steps_beside_a_chosen_preset(tmp_path):
    small = {"steps": 96, "gin_bindings": [own for own in SMALL if "iterations" not in own]}
    optimizer = Adam(learning_rate=LinearSchedule(start=0.01))
    run = train("dqn", "CartPole-v1", base_dir=tmp_path, optimizer=optimizer, **small)
    assert run.settings["optimizer.learning_rate.steps"] == 96


def test_in_python_a_number_of_iterations_is_kept_where_only_rounding_is_against_it(tmp_path):
    small = {"steps": 96, "num_iterations": 7, "evaluation_episodes": 0, "num_envs": 8}
    for _ in range(2):
        run = train("dqn", "CartPole-v1", base_dir=tmp_path, **small)
        assert [line["env_steps"] for line in run.metrics] == list(range(16, 113, 16))


@jobs_in_process()
def test_a_sweep_goes_on_with_the_same_binding(tmp_path):
    sweep(PRESET, SMALL, tmp_path)
    with pytest.raises(InputError, match=r"Runner\.schedule_steps = 192"):
        sweep(PRESET, [*SMALL, FOUR], tmp_path)
    sweep(PRESET, [*SMALL, FOUR, "Runner.schedule_steps = 192"], tmp_path)
    assert load_run(tmp_path / "base/seed_0").settings["optimizer.learning_rate.steps"] == 192
