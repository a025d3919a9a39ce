"""An environment that misbehaves on request, and commands in sessions of their own to run it in."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gin
import gymnasium

ACTS = {
    "nothing": lambda: None,
    "exit": lambda: sys.exit(0),
    "os_exit": lambda: os._exit(0),
    "interrupt": lambda: signal.default_int_handler(signal.SIGINT, None),
    "chatter": lambda: print("a step", flush=True),
    "hang": lambda: time.sleep(300),
    # A locked mutex ignores signals, and a `PyDLL` keeps the GIL.
    "hang_in_c": lambda: [ctypes.PyDLL(None).pthread_mutex_lock(_MUTEX) for _ in range(2)],
}
_MUTEX = ctypes.create_string_buffer(64)


@gin.configurable
class Mishap(gymnasium.Wrapper):
    """Does `act` in the method `place`. Files in the working directory say how far it has got."""

    def __init__(self, env, act="nothing", place="step"):
        super().__init__(env)
        self._act, self._place, self._folder = act, place, Path.cwd()
        self._reach("__init__")

    def step(self, action):
        self._reach("step")
        return super().step(action)

    def close(self):
        self._reach("close")
        (self._folder / "closed").touch()

    def _reach(self, place):
        if place == self._place:
            Path("closed").unlink(missing_ok=True)  # A sweep closes the one that it checks.
            Path("reached").touch()
            ACTS[self._act]()


def bindings(act, place="step"):
    return (
        "import tests.runners.mishaps",
        "create_runner.schedule = 'continuous_train'",
        "create_gym_environment.wrappers = [@Mishap]",
        f"Mishap.act = {act!r}",
        f"Mishap.place = {place!r}",
    )


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)


def living(session):
    """Returns the processes of a session, without those that have ended."""
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, own_session, *_ = file.read_text().rpartition(")")[2].split()
            if int(own_session) == session and state != "Z":
                found.append(int(file.parent.name))
    return found


@contextlib.contextmanager
def started(folder, *words, **options):
    """Runs a program in `folder`, with its errors in a file there. Nothing of it is left after."""
    with (folder / "errors").open("w") as errors:
        variables = {**os.environ, **options.pop("env", {})}
        options = {"stdout": subprocess.DEVNULL, "stderr": errors, **options}
        # The suite may itself run under `nohup`, or in the background.
        with_signals = ["env", "--default-signal=HUP,INT", *map(str, words)]
        process = subprocess.Popen(
            with_signals, cwd=folder, env=variables, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        for pid in living(process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()
