"""Two processes on loopback that try many runs in turn, since joining takes longer than a run."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import gin
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents.errors import InputError
from runners.environments.compiled.protocol import JaxEnvironment
from runners.hooks import Hook
from runners.support import command, coordinator
from runners.support.errors import Interrupted, RunError
from tests import support

HOOK_CALLS = []


@gin.configurable
class Looks(Hook):
    def on_iteration(self, run):
        HOOK_CALLS.append(run.env_steps)
        run.log("sampled", run.sample(16).observation.sum())
        run.log("weight", jax.tree.leaves(run.state.params)[-1].sum())
        run.log("played", run.policy.act(run.sample(1).observation[0]))


@gin.configurable
class SignalsTheOther(Hook):
    def on_iteration(self, run):
        os.kill(int(run.base_dir.with_name("1.pid").read_text()), signal.SIGTERM)


@gin.configurable
class OnTheFirstDevice(JaxEnvironment):
    observation_space, action_space = Box(0.0, 1.0, (1,)), Discrete(2)
    max_episode_steps = 5

    def __init__(self):
        self._model = jax.device_put(np.ones(1, np.float32), jax.devices()[0])

    def reset(self, key):
        return self._model, ()

    def step(self, key, state, action):
        return self._model * action, state, 1.0 * action, False, False, {}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=support.ROOT,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_pair(root, cases):
    """A case is a folder's name and bindings, and what the second process has in addition."""
    (root / "cases.json").write_text(json.dumps(cases))
    code, port = f"from {__name__} import main; main()", free_port()
    return [start("-c", code, root, port, index) for index in range(2)]


def main():
    root, port, index = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    (root / f"{index}.pid").write_text(str(os.getpid()))
    group, outcomes = coordinator.join(coordinator.Place(f"127.0.0.1:{port}", 2, index), 300), {}
    for name, (bindings, of_second) in json.loads((root / "cases.json").read_text()).items():
        own = of_second if index else {}
        outcomes[name] = outcome = {"status": 0, "written": []}
        HOOK_CALLS.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: None)
            patch.setattr(Path, "replace", _noting(Path.replace, outcome["written"]))
            exec(of_second.get("code" if index else "code_of_first", ""), {"patch": patch})
            try:
                with group.together():
                    support.train(root / own.get("folder", name), *bindings, *own.get("more", ()))
            except (InputError, RunError, Interrupted) as error:
                outcome |= {"status": command.exit_status(error), "message": str(error)}
        outcome["hook_calls"] = len(HOOK_CALLS)
    (root / f"{index}.json").write_text(json.dumps(outcomes))


def _noting(replace, written):
    def noted(path, target):
        written.append(target.name)
        return replace(path, target)

    return noted
