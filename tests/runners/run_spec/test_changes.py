"""A run's files and labels tell what trained it, whatever is changed afterwards."""

import functools
import importlib
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import gin
import pytest

from agents import InputError, load_policy
from runners.hooks import Hook
from runners.report import table
from runners.run_spec import code
from runners.search import search
from runners.sweep import sweep
from runners.train import load_run
from tests import support
from tests.runners.disturbances import contents
from tests.runners.gin_config.commands import run_train, write
from tests.runners.run_spec.parts import PAY, Pay, cells, dqn, record_of
from tests.runners.searches.in_process import jobs_in_process
from tests.support import TINY_DQN

RATES = "RMSProp.learning_rate=[0.1, 0.2]"
RATE, LONGER = "RMSProp.learning_rate = 0.5", "Runner.num_iterations = 3"


@pytest.fixture(scope="module", autouse=True)
def in_process():
    with jobs_in_process():
        yield


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    return sweep([], TINY_DQN, tmp_path_factory.mktemp("sweep"), seeds=2)


@pytest.fixture
def finished(swept, tmp_path):
    return shutil.copytree(swept / "base/seed_0", tmp_path / "run")


@pytest.mark.parametrize(
    "bindings",
    [
        ["DQNAgent.gamma = 0.5"],
        ["DQNAgent.gamma = 0.5", "Runner.num_iterations = 0"],
        ["DQNAgent.gamma = 0.5", LONGER, "Runner.target_return = -1"],
        ["Runner.evaluation_episodes = 9"],
        ["eval/create_gym_environment.max_episode_steps = 3"],
    ],
)
def test_a_finished_run_cannot_be_relabelled(finished, bindings):
    before = contents(finished)
    outcome = run_train(*TINY_DQN, *bindings, f"--base_dir={finished}")
    assert outcome.status == 2 and bindings[0].split()[0] in outcome.err
    assert contents(finished) == before


@pytest.mark.parametrize("binding", ["Runner.num_iterations = 1", "Runner.target_return = 3"])
def test_what_trains_nothing_leaves_the_record_alone(finished, binding):
    before = {name: (finished / name).read_text() for name in ("run.json", "config.gin")}
    support.train(finished, *TINY_DQN, binding)
    assert before == {name: (finished / name).read_text() for name in before}


def test_a_finished_run_can_be_given_a_task_name(finished):
    support.train(finished, *TINY_DQN, "Runner.task_name = 'Balance'")
    assert cells(finished) == [("Balance", "DQNAgent")]


@pytest.mark.parametrize("door", ["sweep", "search"])
def test_finished_runs_of_many_can_be_given_a_task_name(door, tmp_path):
    if door == "search":
        pytest.importorskip("optuna")
    sizes = dict.fromkeys(("trials", "batch_size", "finalists", "fresh_seeds"), 1)
    start = {"sweep": sweep, "search": functools.partial(search, space=[RATES], **sizes)}[door]
    start([], TINY_DQN, tmp_path, seeds=1)
    before = table(tmp_path)
    start([], [*TINY_DQN, "Runner.task_name = 'Balance'"], tmp_path, seeds=1)
    assert table(tmp_path) == [row | {"task": "Balance"} for row in before]


def test_a_score_is_of_the_task_that_labels_it(tmp_path):
    def go_on(iterations, *bindings):
        support.train(tmp_path, *TINY_DQN, PAY, f"Runner.num_iterations = {iterations}", *bindings)
        return [(row["task"], row["group"], row["score"]) for row in table([tmp_path])]

    go_on(1, "eval/create_gym_environment.pay = 5")
    go_on(2, "Runner.evaluation_episodes = 0")
    assert record_of(tmp_path)["settings"]["evaluation"]["eval/create_gym_environment.pay"] == "5"
    change = "eval/create_gym_environment.pay from 5 to 100 at step 96"
    assert go_on(3, "eval/create_gym_environment.pay = 100") == [
        ("Pay-v0", f"DQNAgent, {change}", 200)
    ]


def test_a_run_with_a_change_is_a_group_of_its_own(finished, tmp_path):
    support.train(finished, *TINY_DQN, RATE, LONGER)
    support.train(tmp_path / "throughout", *TINY_DQN, RATE, LONGER, "Runner.seed = 1")
    assert [group for _, group in cells(tmp_path)] == [
        "DQNAgent, RMSProp.learning_rate from 0.00025 to 0.5 at step 96",
        "DQNAgent",
    ]


def test_a_run_that_was_only_extended_stays_in_its_group(finished, swept):
    support.train(finished, *TINY_DQN, LONGER, "create_runner.schedule = 'continuous_train'")
    assert set(cells([finished, swept])) == {("CartPole-v1", "DQNAgent")}


@pytest.mark.parametrize(
    ("seeds", "more"), [(3, []), (2, [LONGER]), (1, ["Runner.seed = 5"])], ids=str
)
def test_a_sweep_is_not_extended_with_another_rate(swept, seeds, more):
    before = contents(swept)
    with pytest.raises(InputError, match=r"RMSProp\.learning_rate from 0\.00025 to 0\.5"):
        sweep([], [*TINY_DQN, RATE, *more], swept, seeds=seeds)
    assert contents(swept) == before


@gin.configurable
def edit_file(metrics, path, text):
    write(Path(path), text)


@pytest.mark.parametrize("door", ["sweep", "search"])
def test_an_edit_of_the_gin_file_reaches_no_later_job(door, tmp_path):
    inner = write(tmp_path / "inner.gin", "DQNAgent.gamma = 0.75")
    file = write(tmp_path / "own.gin", "include 'inner.gin'", *TINY_DQN)
    own = ["Runner.callbacks = [@edit_file]", f"edit_file.path = {str(inner)!r}"]
    own += ["edit_file.text = 'DQNAgent.gamma = 0.25'", "Runner.num_iterations = 1"]
    if door == "sweep":
        sweep([file], own, tmp_path / "runs", seeds=2)
    else:
        pytest.importorskip("optuna")
        sizes = dict.fromkeys(("seeds", "batch_size", "finalists", "fresh_seeds"), 1)
        space = ["Runner.max_steps_per_episode=[5, 6]"]
        search([file], own, tmp_path / "runs", space=space, trials=2, **sizes)
    gammas = [load_run(path).settings["gamma"] for path in tmp_path.glob("runs/**/seed_?")]
    assert "0.25" in inner.read_text() and len(gammas) > 1 and set(gammas) == {0.75}


def test_a_sweep_refuses_other_code_and_keeps_each_commit(tmp_path, monkeypatch):
    def commit():
        subprocess.run(["git", "add", "-A", "*.py"], check=True)
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        subprocess.run([*git, "commit", "--quiet", "--message=change"], check=True)
        return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    write(tmp_path / "own_agent.py", "def bonus():", "    import own_helper")
    helper = write(tmp_path / "own_helper.py", "BONUS = 1")
    first, bindings = commit(), [*TINY_DQN, "import own_agent"]
    try:
        sweep([], bindings, "runs")
        write(helper, "# Only a comment is new.", "BONUS = 1")
        sweep([], bindings, "runs")
        write(helper, "BONUS = 2")
        second = commit()
        with pytest.raises(InputError, match=r"code of own_helper.*--allow_code_change"):
            sweep([], bindings, "runs")
        with pytest.raises(InputError, match="code of own_helper"):
            sweep([], bindings, "runs", grid="DQNAgent.gamma=[0.5]")
        write(helper, "BONUS = 3")
        sweep([], [*bindings, LONGER], "runs", allow_code_change=True)
    finally:
        sys.modules.pop("own_agent", None)
    record = record_of(tmp_path / "runs/base/seed_0")
    assert (record["git_commit"], record["git_dirty"]) == (first, False)
    history = [(own["env_steps"], own["git_commit"], own["git_dirty"]) for own in record["code"]]
    assert history == [(0, first, False), (96, second, True)]


def test_a_run_records_the_code_that_ran_and_not_the_file(tmp_path, monkeypatch):
    def checksum(name, **settings):
        run = dqn(tmp_path / name, module.make, **settings)
        return record_of(run.base_dir)["code"][-1]["modules"]["own_task"]

    monkeypatch.syspath_prepend(tmp_path)
    source = "from tests.runners.run_spec.parts import Pay", "B = {}", "def make(): return Pay()"
    write(tmp_path / "own_task.py", "\n".join(source).format(1))
    module = importlib.import_module("own_task")
    try:
        first = checksum("first")
        write(tmp_path / "own_task.py", "\n".join(source).format(100))
        assert checksum("stale") == first
        with pytest.raises(InputError, match="own_task was edited after it was imported"):
            checksum("workers", worker_processes=True)
        importlib.reload(module)
        assert checksum("reloaded") != first
        before = contents(tmp_path / "first")
        with pytest.raises(InputError, match=r"has finished(.|\n)*the code of own_task"):
            checksum("first")
        assert contents(tmp_path / "first") == before
        dqn(tmp_path / "first", module.make, steps=64)
        mixed, new = (group for _, group in cells([tmp_path / "first", tmp_path / "reloaded"]))
        assert f"the code of own_task from {first}" in mixed and new == "DQNAgent"
    finally:
        del sys.modules["own_task"]


def test_a_factorys_argument_may_be_a_dict_of_any_keys(tmp_path):
    run = dqn(tmp_path, functools.partial(Pay, url={1: 2, "a": 3}))
    assert run.metrics[-1]["eval_return"] == 2


def test_a_scripts_own_gin_config_reaches_no_worker(tmp_path):
    script = write(
        tmp_path / "script.py",
        "from runners import run_experiment",
        "from tests.runners.run_spec.parts import dqn",
        "run_experiment.load_gin_configs([], ['create_gym_environment.pay = 100'])",
        "if __name__ == '__main__':",
        f"    dqn({str(tmp_path / 'run')!r}, 'Pay-v0', worker_processes=True)",
    )
    subprocess.run([sys.executable, script], check=True)
    assert table(tmp_path / "run")[0]["score"] == 2


def test_two_threads_each_get_their_own_settings(tmp_path):
    both, runs = threading.Barrier(2, timeout=20), {}

    def make(has_waited):
        if not has_waited:
            has_waited.append(both.wait())
        return Pay()

    def train_with(gamma):
        has_waited = []
        runs[gamma] = dqn(tmp_path / str(gamma), lambda: make(has_waited), gamma=gamma)

    threads = [threading.Thread(target=train_with, args=[gamma]) for gamma in (0.5, 0.6)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    for gamma in 0.5, 0.6:
        assert load_policy(runs[gamma].base_dir).agent.gamma == gamma
        assert f"DQNAgent.gamma = {gamma}\n" in (runs[gamma].base_dir / "config.gin").read_text()


@pytest.mark.parametrize(
    "arguments_for",
    [
        lambda pay: {"environment": Pay, "environment_options": {"pay": pay}},
        lambda pay: {"environment": functools.partial(Pay, pay=pay)},
        lambda pay: {"environment": functools.partial(Pay, pay)},
        lambda pay: {"environment": lambda: Pay(pay)},
    ],
    ids=["options", "keyword", "positional", "lambda"],
)
def test_a_factorys_arguments_make_a_task_and_cannot_change(arguments_for, tmp_path):
    for pay in 2, 100:
        dqn(tmp_path / str(pay), **arguments_for(pay))
    (low, _), (high, _) = cells(tmp_path)
    assert low.endswith("=2)") and high.endswith("=100)")
    with pytest.raises(InputError, match="from 2 to 100"):
        dqn(tmp_path / "2", steps=64, **arguments_for(100))
    assert dqn(tmp_path / "2", steps=64, **arguments_for(2)).env_steps == 64


def test_a_run_made_from_an_id_takes_no_other_environment(finished):
    with pytest.raises(InputError, match="leave out `environment`"):
        load_run(finished, environment=Pay)


def test_a_frozen_player_cannot_be_swapped(tmp_path):
    game = *TINY_DQN, "create_game.game_name = 'stag_hunt'", "Runner.num_iterations = 1"
    support.train(tmp_path / "rival", *game)
    frozen = f"player_0/Player.frozen_policy = {str(tmp_path / 'rival')!r}"
    support.train(tmp_path / "run", *game, frozen)
    support.train(tmp_path / "rival", *game, "Runner.num_iterations = 2")
    with pytest.raises(InputError, match=r"player_0/Player\.frozen_policy"):
        support.train(tmp_path / "run", *game, frozen, "Runner.num_iterations = 2")


def test_all_that_a_run_shows_is_of_one_moment(finished):
    def steps():
        assert support.trees_equal(run.state.params, run.policy.params)
        return {run.env_steps, run.metrics[-1]["env_steps"], run.policy.origin["env_steps"]}

    run = load_run(finished)
    assert steps() == {96}
    support.train(finished, *TINY_DQN, LONGER)
    assert steps() == {144}
    # A kill between the policy's write and the checkpoint's leaves this.
    max(finished.glob("checkpoints/*.safetensors")).unlink()
    assert steps() == {96}
    shutil.rmtree(finished)
    support.train(finished, *TINY_DQN, PAY)
    with pytest.raises(InputError, match="now holds another run"):
        run.evaluate(1)


def test_a_hook_sees_its_own_runs_settings_and_can_train_another(tmp_path):
    seen = []

    class Nested(Hook):
        def on_iteration(self, run):
            inner = dqn(tmp_path / "inner", "Pay-v0", gamma=0.6, environment_options={"pay": 3})
            seen.extend((own.settings["gamma"], own.evaluate(1)["returns"]) for own in (inner, run))

    dqn(tmp_path / "outer", "Pay-v0", gamma=0.5, hooks=[Nested()])
    assert seen == [(0.6, [6]), (0.5, [2])]


def test_an_edit_of_an_agent_in_the_script_counts_and_one_of_its_seeds_does_not(
    tmp_path, monkeypatch
):
    def run(scale, seeds, other=0):
        script = write(
            tmp_path / "script.py",
            "import agents",
            f"SCALE = {scale}",
            "@agents.register_agent('of_a_script')",
            "class OfAScript(agents.DQNAgent):",
            "    def target(self, *arguments): return SCALE * super().target(*arguments)",
            f"class Other(agents.DQNAgent): number = {other}",
            f"class Arguments: seeds = {seeds}",
            "for seed in range(Arguments.seeds):",
            f"    support.train(f'{tmp_path}/{{seed}}', *BINDINGS, f'Runner.seed = {{seed}}')",
        )
        module = types.ModuleType("__main__")
        own = *TINY_DQN, "create_agent.agent_name = 'of_a_script'"
        vars(module).update(__file__=str(script), support=support, BINDINGS=own)
        monkeypatch.setitem(sys.modules, "__main__", module)
        exec(Path(script).read_text(), vars(module))

    run(scale=1, seeds=1)
    run(scale=1, seeds=2, other=1)
    with pytest.raises(InputError, match=r"the code of __main__\.OfAScript"):
        run(scale=2, seeds=2)


def test_only_what_a_definition_reads_of_the_script_counts(tmp_path, monkeypatch):
    def checksums(steps=1, seeds=1, scale=1, inner=1):
        script = write(
            tmp_path / "script.py",
            f"steps, seeds = {steps}, {seeds}",
            f"SCALE = {scale}",
            "class Task:",
            "    def step(self, steps): return [SCALE * seeds for seeds in range(steps)]",
            "def main():",
            f"    class Inner: number = {inner}",
        )
        monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=script))
        return code.in_script(["Task", "Inner"])

    assert checksums(steps=2, seeds=2) == checksums()
    assert code.changed(checksums(), checksums(scale=2)) == ["__main__.Task"]
    assert code.changed(checksums(), checksums(inner=2)) == ["__main__.Inner"]
