"""Trains SBX's CrossQ on HalfCheetah, and prints its evaluations as one line of JSON."""

import argparse
import json

import gymnasium
import sbx
from stable_baselines3.common.evaluation import evaluate_policy


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("seed", "width", "warm_up", "iterations", "training_steps", "episodes"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    layers = {"pi": [256, 256], "qf": [given.width, given.width]}
    model = sbx.CrossQ(
        "MlpPolicy",
        "HalfCheetah-v5",
        learning_starts=given.warm_up,
        seed=given.seed,
        policy_kwargs={"net_arch": layers},
    )
    environment, curve = gymnasium.make("HalfCheetah-v5"), []
    environment.reset(seed=given.seed)
    for _ in range(given.iterations):
        model.learn(given.training_steps, reset_num_timesteps=False)
        curve.append(float(evaluate_policy(model, environment, given.episodes, warn=False)[0]))
    print(json.dumps(curve))


if __name__ == "__main__":
    main()
