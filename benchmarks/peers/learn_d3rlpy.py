"""Trains d3rlpy on Minari's files with the settings of our Pendulum presets. Prints JSON."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import d3rlpy
import gymnasium
import h5py
import numpy as np


def read(folders: list[str]) -> Any:
    """Each episode gets one more row, so that d3rlpy keeps its last step."""
    parts: dict[str, list[Any]] = {"observations": [], "actions": [], "rewards": [], "timeouts": []}
    for folder in folders:
        with h5py.File(Path(folder, "data", "main_data.hdf5")) as file:
            for episode in file.values():
                parts["observations"].append(episode["observations"][()])
                parts["actions"].append(np.vstack([episode["actions"], [[0.0]]]))
                parts["rewards"].append(np.append(episode["rewards"], 0.0))
                parts["timeouts"].append(np.arange(len(episode["rewards"]), -1, -1) == 0)
    arrays = {name: np.concatenate(own).astype(np.float32) for name, own in parts.items()}
    return d3rlpy.dataset.MDPDataset(**arrays, terminals=0 * arrays["timeouts"])


def create(name: str, settings: dict[str, Any]) -> Any:
    layers = d3rlpy.models.VectorEncoderFactory(hidden_units=settings.pop("hidden_sizes"))
    shared = {
        "actor_learning_rate": (rate := settings.pop("learning_rate")),
        "critic_learning_rate": rate,
        "actor_encoder_factory": layers,
        "critic_encoder_factory": layers,
        "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler(np.array([-2.0]), np.array([2.0])),
    }
    if name == "iql":
        return d3rlpy.algos.IQLConfig(**shared, **settings, value_encoder_factory=layers).create()
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    return d3rlpy.algos.TD3PlusBCConfig(**shared, **settings, observation_scaler=scaler).create()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("agent")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("seed", type=int)
    parser.add_argument("updates", type=int)
    parser.add_argument("folders", nargs="+")
    given = parser.parse_args()
    d3rlpy.seed(given.seed)
    learner, data = create(given.agent, given.settings), read(given.folders)
    env, returns, seconds = gymnasium.make("Pendulum-v1"), [], 0.0
    env.reset(seed=given.seed)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    began = time.monotonic()
    for epoch, _ in learner.fitter(data, given.updates, given.updates // 10, **quiet):
        seconds = time.monotonic() - began
        if epoch > 7:
            returns.append(d3rlpy.metrics.evaluate_qlearning_with_environment(learner, env, 20))
        began = time.monotonic()
    print(json.dumps([float(np.mean(returns)), given.updates // 10 / seconds]))


if __name__ == "__main__":
    main()
