"""Prints the return that Brax's PPO reaches on the workload `ppo_playground`, for each seed.

.peers/brax/bin/python -m benchmarks.peers.learn_brax 100 101 102
"""

import sys

from benchmarks.peers.time_brax import learn
from benchmarks.workloads import read_settings

if __name__ == "__main__":
    settings = read_settings("ppo_playground")
    for seed in map(int, sys.argv[1:]):
        options = {"seed": seed, "num_eval_envs": 32, "deterministic_eval": True}
        metrics = learn(settings, settings["num_iterations"], **options)
        print(f"Seed {seed}: {metrics['eval/episode_reward']:.1f}", flush=True)
