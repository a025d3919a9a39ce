"""Times Stable-Baselines3's Python calls, for `benchmarks.calls`."""

import json
import sys
import time

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

if __name__ == "__main__":
    steps, actions, episodes = map(int, sys.argv[1:])
    for seed in range(2):
        began = time.perf_counter()
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=steps, n_epochs=4, seed=seed).learn(steps)
        rates = {"A second short `train`": 1 / (time.perf_counter() - began)}
    env = Monitor(gymnasium.make("CartPole-v1"))
    observation, _ = env.reset(seed=0)
    began = time.perf_counter()
    for _ in range(actions):
        model.predict(observation, deterministic=True)
    rates["`policy.act`"] = actions / (time.perf_counter() - began)
    began = time.perf_counter()
    _, lengths = evaluate_policy(model, env, episodes, return_episode_rewards=True)
    rates["`evaluate`, in steps"] = int(sum(lengths)) / (time.perf_counter() - began)
    print(json.dumps(rates))
