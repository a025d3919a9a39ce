"""Times the calls of a notebook beside Stable-Baselines3's, with PPO on one CartPole.

A rate is calls a second, each in a process that has made the same call before.

    python -m benchmarks.calls
"""

import contextlib
import io
import json
import statistics
import tempfile
import time

import numpy as np

from benchmarks.peers.install import ensure_installed
from benchmarks.speed import ROOT, run_module
from benchmarks.workloads import gin_file
from runners.support import command
from runners.train import train

STEPS, ACTIONS, EPISODES = 256, 5_000, 100


def our_rates(seed: int) -> dict[str, float]:
    settings = {"num_envs": 1, "rollout_length": STEPS, "minibatch_size": 64, "seed": seed}
    files, observation = [gin_file("ppo_cartpole_host")], np.zeros(4, np.float32)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        run = train("ppo", "CartPole-v1", steps=STEPS, base_dir=folder, gin_files=files, **settings)
        rates = {"A second short `train`": 1 / (time.perf_counter() - began)}
        policy = run.policy
        policy.act(observation)
        began = time.perf_counter()
        for _ in range(ACTIONS):
            policy.act(observation)
        rates["`policy.act`"] = ACTIONS / (time.perf_counter() - began)
        began = time.perf_counter()
        lengths = run.evaluate(episodes=EPISODES)["lengths"]
        rates["`evaluate`, in steps"] = sum(lengths) / (time.perf_counter() - began)
    return rates


def main() -> None:
    peer, sizes = ensure_installed("sb3", ROOT / ".peers"), (STEPS, ACTIONS, EPISODES)
    our_rates(0)
    ours, theirs = [], []
    for seed in range(1, 4):
        ours.append(our_rates(seed))
        output = run_module(peer, "benchmarks.peers.calls_sb3", *map(str, sizes))
        theirs.append(json.loads(output.splitlines()[-1]))
    print("| Call | Levodopa | Stable-Baselines3 | Ratio |\n|---|--:|--:|--:|")
    for call in ours[0]:
        our, their = (statistics.median(own[call] for own in side) for side in (ours, theirs))
        print(f"| {call} | {our:,.1f} | {their:,.1f} | {our / their:.1f} |")


if __name__ == "__main__":
    command.run(main, __doc__)
