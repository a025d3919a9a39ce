"""What a user's environment may do while a compiled loop waits for its steps."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
from concurrent import futures

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from agents.components import control
from runners.drivers import callbacks, host_chunk
from runners.environments.host import wrappers
from runners.environments.host.goals import GoalMethods
from runners.support import watchdog
from runners.support.errors import Aborted, Interrupted
from runners.sweep import sweep
from runners.train import train
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import TAMPERED, Tampered, outcome
from tests.runners.searches.in_process import jobs_in_process

# The products of so wide a network go to XLA's other threads, and the loop goes on there.
WIDE = *support.TINY_DQN, "MLP.hidden_sizes = (256, 256)", "ReplayBuffer.batch_size = 64"
IMPORT = "import tests.runners.drivers.test_host_loop"


@gin.configurable
class OnSqlite(gymnasium.Wrapper):
    """SQLite refuses a connection to any thread but the one that made it."""

    def __init__(self, env):
        super().__init__(env)
        self._connection = sqlite3.connect(":memory:")

    def step(self, action):
        ((action,),) = self._connection.execute("select ?", [action])
        return super().step(action)

    def close(self):
        self._connection.close()


@gin.configurable
class CallsJax(gymnasium.Wrapper):
    def step(self, action):
        ones = jnp.ones((256, 256))
        return super().step(int(jax.jit(jnp.matmul)(ones, ones)[0, 0]) // 256 * action)


@gin.configurable
class Debugged(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            breakpoint()
        return super().step(action)


@gin.configurable
class NotesItsCaller(gymnasium.Wrapper):
    def step(self, action):
        callers = [frame.f_code for frame, _ in traceback.walk_stack(None)]
        print("called back" if callbacks._call_back.__code__ in callers else "called directly")
        return super().step(action)


def wrapped_in(name):
    return IMPORT, f"create_gym_environment.wrappers = [@{name}]"


def command(folder, *bindings):
    return "-m", "runners.train", f"--base_dir={folder}", *support.binding_flags(*bindings)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return outcome(support.train(tmp_path_factory.mktemp("run"), *WIDE))


@pytest.fixture(params=[10**9, -1], ids=["inside calls", "beside calls"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(callbacks, "_MOST_FRUITLESS_CALLS", request.param)


def test_an_environment_stays_on_the_thread_that_made_it(tmp_path, undisturbed, either_way):
    logs = support.read_log(support.train(tmp_path, *WIDE, *wrapped_in("OnSqlite")).base_dir)
    assert logs == undisturbed["metrics"]


def test_that_holds_in_a_thread_of_the_users_and_in_a_batch(tmp_path):
    def factory():
        return OnSqlite(gymnasium.make("CartPole-v1"))

    with futures.ThreadPoolExecutor(1) as thread:
        own = {"steps": 64, "base_dir": tmp_path / "run", "min_replay_history": 16}
        assert thread.submit(train, "dqn", factory, **own).result().metrics[-1]["updates"]
    with jobs_in_process():
        sweep([], (*WIDE, *wrapped_in("OnSqlite")), tmp_path / "sweep", seeds=2, processes=1)
    assert '"runs_in_vmapped_batch": 2' in (tmp_path / "sweep/base/seed_1/run.json").read_text()


def test_hindsight_asks_for_rewards_on_that_thread(tmp_path, monkeypatch):
    threads, call = set(), GoalMethods.call
    monkeypatch.setattr(
        GoalMethods, "call", lambda *a: threads.add(threading.get_ident()) or call(*a)
    )
    own = *support.SHORT_RUN, "DQNAgent.min_replay_history = 32", "Runner.training_steps = 400"
    support.train(tmp_path, *own, files=["configs/goals/dqn_bitflip.gin"])
    assert support.read_log(tmp_path)[-1]["updates"] and threads == {threading.get_ident()}


def test_only_gymnasiums_own_simulators_are_stepped_on_any_thread():
    class Own(CartPoleEnv):
        pass

    patched = gymnasium.make("CartPole-v1")
    patched.unwrapped.step = lambda action: None
    drawing = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    assert wrappers.is_gymnasiums(gymnasium.make("CartPole-v1"))
    others = Own(), Tampered(gymnasium.make("CartPole-v1")), patched, drawing
    assert not any(map(wrappers.is_gymnasiums, others))


def test_an_environment_may_call_jax(tmp_path, undisturbed, either_way):
    support.train(tmp_path, *WIDE, *wrapped_in("CallsJax"))
    assert support.read_log(tmp_path) == undisturbed["metrics"]


@pytest.mark.skipif(sys.platform != "linux", reason="It needs taskset.")
def test_an_environment_may_call_jax_on_one_core(tmp_path):
    one_core = "taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable
    words = command(tmp_path, *WIDE, *wrapped_in("CallsJax"))
    subprocess.run([*one_core, *words], cwd=support.ROOT, check=True, timeout=120)
    assert support.read_log(tmp_path)[-1]["updates"] == 20


def test_an_error_has_the_users_traceback(tmp_path, monkeypatch, either_way):
    def diverge(self, *result):
        return result if self.steps < 40 else 1 / 0

    monkeypatch.setattr(Tampered, "on_step", diverge)
    with pytest.raises(ZeroDivisionError) as raised:
        support.train(tmp_path, *WIDE, TAMPERED)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][-2:] == ["step", "diverge"]


def test_ctrl_c_inside_a_step_saves_and_resumes_exactly(
    tmp_path, monkeypatch, undisturbed, either_way
):
    def press(self, *result):
        if self.steps == 30:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.3)
        return result

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="SIGINT"):
        patch.setattr(Tampered, "on_step", press)
        support.train(tmp_path, *WIDE, TAMPERED)
    assert 0 < disturbances.saved_step(tmp_path) <= 30
    resumed = support.train(tmp_path, *WIDE, TAMPERED)
    assert disturbances.training_state(resumed).items() <= undisturbed.items()


def test_a_second_ctrl_c_between_two_steps_aborts(tmp_path, monkeypatch):
    def press_twice(answer):
        return lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]

    monkeypatch.setattr(callbacks, "_with_subnormals", press_twice)
    monkeypatch.setattr(watchdog, "aborts", lambda *_: True)
    with pytest.raises(Aborted, match="SIGINT"):
        support.train(tmp_path, *support.TINY_DQN, TAMPERED)


@pytest.mark.parametrize("is_gymnasiums", [False, True])
def test_the_tiniest_floats_stay_what_they_are(tmp_path, monkeypatch, is_gymnasiums):
    halves, smallest = set(), sys.float_info.min
    monkeypatch.setattr(wrappers, "is_gymnasiums", lambda _: is_gymnasiums)
    monkeypatch.setattr(Tampered, "on_step", lambda _, *r: halves.add((smallest / 2).hex()) or r)
    support.train(tmp_path, *WIDE, TAMPERED)
    assert halves == {"0x0.8000000000000p-1022"}


def test_a_small_run_steps_its_environment_from_inside_one_call(tmp_path):
    """In a new process, since JAX reads how to dispatch only as it starts."""
    done = support.run_python(*command(tmp_path, *support.TINY_DQN, *wrapped_in("NotesItsCaller")))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("called back") > 2 * done.stdout.count("called directly")


def test_a_breakpoint_inside_a_step_opens_the_debugger(tmp_path):
    words = command(tmp_path, *WIDE, *wrapped_in("Debugged"), disturbances.NO_EVALUATION)
    typed = "import time; time.sleep(1)\np 'at step', self.steps\ncontinue\n"
    own = {"cwd": support.ROOT, "text": True, "timeout": 120}
    assert "('at step', 40)" in subprocess.check_output(
        [sys.executable, *words], input=typed, **own
    )
    assert len(support.read_log(tmp_path)) == 2


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (host_chunk, "LONGEST_CHUNK", 1),
        (host_chunk, "LONGEST_CHUNK", 7),
        (callbacks, "_SECONDS_TO_WAIT", 0),
        (callbacks, "_SECONDS_TO_WAIT", 3e-5),
    ],
)
def test_no_result_depends_on_where_the_loop_returns(
    tmp_path, monkeypatch, undisturbed, module, name, value
):
    if module is callbacks:
        monkeypatch.setattr(callbacks, "_MOST_FRUITLESS_CALLS", -1)
    monkeypatch.setattr(module, name, value)
    runner = support.train(tmp_path, *WIDE, TAMPERED)
    assert disturbances.training_state(runner).items() <= undisturbed.items()
    assert support.read_log(tmp_path, "episodes") == undisturbed["episodes"]


def test_an_accelerator_never_waits_for_an_environment(tmp_path, monkeypatch, undisturbed):
    threads = set()
    monkeypatch.setattr(control, "on_accelerator", lambda: True)
    monkeypatch.setattr(callbacks, "serve", None)
    monkeypatch.setattr(Tampered, "on_step", lambda _, *r: threads.add(threading.get_ident()) or r)
    support.train(tmp_path, *WIDE, TAMPERED)
    assert threads == {threading.get_ident()}
    losses = [
        [line["loss"] for line in log]
        for log in (support.read_log(tmp_path), undisturbed["metrics"])
    ]
    np.testing.assert_allclose(*losses, rtol=1e-3)
