import base64
import functools
import json
import re
import zlib

import gin
import pytest

from agents import InputError
from runners.experiment.run import check_hook
from runners.hooks import Hook, Video
from runners.report import report
from runners.sweep import sweep
from tests import support
from tests.runners import disturbances
from tests.runners.searches.in_process import jobs_in_process


@gin.configurable
class Noting(Hook):
    """Notes each call in the run's folder, looks at everything, and stops seed 1 early."""

    def __init__(self, stops=False):
        self.stops, self.calls = stops, 0

    def note(self, run, event):
        with (run.base_dir / "notes.txt").open("a") as file:
            file.write(f"{event} {run.env_steps}\n")

    def on_start(self, run):
        self.note(run, "start")

    def on_iteration(self, run):
        self.calls += 1
        assert run.metrics[-1]["env_steps"] == run.env_steps
        assert support.trees_equal(run.state.params, run.policy.params)
        assert run.sample(3).reward.tolist() == [1, 1, 1]
        run.log("calls", self.calls)
        run.log("own_seed", run.seed)
        run.log("undefined", float("nan"))
        if self.stops and run.seed == 1:
            run.stop()

    def on_end(self, run):
        assert run.state.params
        self.note(run, "end")


NOTING = f"import {__name__}", "Runner.hooks = [@Noting()]"
LOGGED = ("calls", "own_seed", "undefined")


def notes(folder):
    return (folder / "notes.txt").read_text().splitlines()


def with_hook(folder, hook, *bindings):
    return support.build(folder, *support.TINY_DQN, *bindings, hooks=[hook])


def test_a_hook_that_looks_changes_nothing_and_its_numbers_are_logged(tmp_path):
    class Evaluating(Noting):
        def on_iteration(self, run):
            super().on_iteration(run)
            assert len(run.evaluate(episodes=1)["returns"]) == 1

    plain = support.train(tmp_path / "plain", *support.TINY_DQN)
    (watched := with_hook(tmp_path / "watched", Evaluating())).run_experiment()
    assert disturbances.training_state(watched) == disturbances.training_state(plain)
    lines = support.read_log(tmp_path / "watched")
    assert [[line.pop(key) for key in LOGGED] for line in lines] == [[1, 0, None], [2, 0, None]]
    assert lines == support.read_log(tmp_path / "plain")
    assert notes(tmp_path / "watched") == ["start 0", "end 96"]
    assert b"own_seed" in next((tmp_path / "watched/tensorboard").iterdir()).read_bytes()
    report([tmp_path / "watched"], tmp_path / "report.html")
    packed = max(
        re.findall(r">([\w+/=]+)</script>", (tmp_path / "report.html").read_text("utf-8")), key=len
    )
    assert b"own_seed" in zlib.decompress(base64.b64decode(packed))


def test_each_run_of_a_vmapped_batch_has_its_own_hook(tmp_path):
    bindings = [*support.TINY_DQN, support.COMPILED, *NOTING, "Noting.stops = True"]
    for _ in range(2):
        with jobs_in_process():
            sweep([], bindings, tmp_path, seeds=2, processes=1)
    first, second = sorted(tmp_path.glob("*/seed_*"))
    assert json.loads((first / "run.json").read_text())["conditions"]["runs_in_vmapped_batch"] == 2
    found = [
        [(own["own_seed"], own["calls"]) for own in support.read_log(r)] for r in (first, second)
    ]
    assert found == [[(0, 1), (0, 2)], [(1, 1)]]
    assert (notes(first)[:2], notes(second)[:2]) == (["start 0", "end 96"], ["start 0", "end 48"])


def test_a_stopped_run_goes_on_under_another_limit(tmp_path):
    with_hook(tmp_path, Noting(stops=True), "Runner.seed = 1").run_experiment()
    for iterations, lines in ((2, 1), (3, 3)):
        own = "Runner.seed = 1", f"Runner.num_iterations = {iterations}"
        support.train(tmp_path, *support.TINY_DQN, *own)
        assert len(support.read_log(tmp_path)) == lines


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("loss", 1, "'loss'.* names a metric"), ("q", [1, 2], "one number, but 'q'")],
)
def test_a_hooks_mistake_is_named_and_costs_no_training(tmp_path, name, value, message):
    class Mistaken(Noting):
        def on_iteration(self, run):
            run.log(name, value)

    with pytest.raises(InputError, match=message):
        with_hook(tmp_path, Mistaken()).run_experiment()
    assert (disturbances.saved_step(tmp_path), notes(tmp_path)[-1]) == (48, "end 48")


def test_films_are_made_every_so_many_iterations(tmp_path):
    with_hook(tmp_path, Video(every=2, format="gif")).run_experiment()
    assert [path.name for path in (tmp_path / "videos").iterdir()] == ["step_96.gif"]


def test_what_cannot_be_filmed_is_refused_before_training(tmp_path):
    goal = "create_gym_environment.environment_name = 'Goal1D-v0'"
    runner = with_hook(tmp_path, Video(), goal, "create_agent.agent_name = 'sac'")
    with pytest.raises(InputError, match="needs pictures"):
        runner.run_experiment()
    assert runner.driver.step == 0


@pytest.mark.parametrize("name", ["on_step", "_on_step", "on_training_end", "on_iteraton"])
def test_a_method_that_no_run_calls_is_refused(tmp_path, name):
    hook = type("Mine", (Hook,), {name: lambda self, run: None})()
    with pytest.raises(InputError, match=f"Mine.{name} would never be called"):
        support.build(tmp_path / "run", *support.TINY_DQN, hooks=[hook])


def test_a_hook_may_call_a_method_of_such_a_name_itself(tmp_path):
    class Mine(Hook):
        def on_iteration(self, run):
            self.on_best(run)

        def on_best(self, run):
            run.log("called", 1)

    support.build(tmp_path, *support.TINY_DQN, hooks=[Mine()]).run_experiment()
    assert support.read_log(tmp_path)[0]["called"] == 1


def tell_of_best(hook):
    hook.on_best()


@pytest.mark.parametrize(
    "caller",
    [
        lambda self, run: any(self.on_best() for _ in run.metrics),
        lambda self, run: getattr(self, f"on_{run}")(),
        lambda self, run: tell_of_best(self),
        functools.cache(lambda self, run: self.on_best()),
    ],
)
def test_however_it_reaches_that_method(caller):
    members = {"on_best": lambda self: self.on_best, "on_track": property(lambda self: self.unset)}
    check_hook(type("Mine", (Hook,), {**members, "on_iteration": caller})())
    with pytest.raises(InputError, match="on_best would never be called"):
        check_hook(type("Mine", (Hook,), members)())


@pytest.mark.parametrize("name", ["return", "seed", "task", "group", "run"])
def test_a_metric_cannot_take_the_name_of_a_reports_column(tmp_path, name):
    hook = type("Mine", (Hook,), {"on_iteration": lambda self, run: run.log(name, 1)})()
    with pytest.raises(InputError, match="name of a report's column"):
        support.build(tmp_path, *support.TINY_DQN, hooks=[hook]).run_experiment()
    assert name not in support.read_log(tmp_path)[0]
