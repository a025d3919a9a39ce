"""Installs the last commit into fresh environments, and uses each from outside the checkout.

It needs uv on the PATH. 'git' is the base install from a git URL, and the others are from a built
wheel, but for 'lowest', which is [all] at the lowest versions that setup.py allows. Some of
those lack wheels for later Pythons, so it runs on the first only.

    python -m benchmarks.installs --pythons=3.11,3.13
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import flags

from runners.support import command

ROOT = Path(__file__).resolve().parent.parent
_SHORT = "Runner.num_iterations=1", "Runner.training_steps=64", "Runner.evaluation_episodes=0"


def short_run(*bindings: str) -> str:
    return " ".join(f'"--gin_bindings={binding}"' for binding in (*_SHORT, *bindings))


def train(preset: str, *bindings: str) -> str:
    own = short_run(*bindings)
    return f"-m runners.train --gin_files=configs/{preset}.gin --base_dir=runs/{preset} {own}"


_BASE = [
    train("classic/dqn_cartpole", "DQNAgent.min_replay_history=32"),
    "-m runners.evaluate --policy=runs/classic/dqn_cartpole --episodes=1",
]
_EXTRAS = {
    "atari": [train("atari/dqn", "ReplayBuffer.replay_capacity=100")],
    "gymnax": [train("minatar/dqn", "ReplayBuffer.replay_capacity=100")],
    "mujoco": [train("mujoco/sac")],
    "box2d": [train("classic/dqn_lunarlander")],
    "pettingzoo": [train("multi_agent/dqn_tictactoe"), train("multi_agent/maddpg_simple_spread")],
    "jaxmarl": [train("jaxmarl/ippo")],
    "imitation": [
        "-m runners.record --policy=stored --episodes=2 --dataset_id=cartpole/expert-v0",
        train("imitation/cloning_cartpole"),
    ],
    "report": ["-m runners.report stored"],
    "onnx": ["-m runners.export --policy=stored --output=stored.onnx"],
    "search": [
        f"-m runners.search --gin_files=configs/classic/dqn_cartpole.gin {short_run()} --trials=2 "
        "--seeds=1 --fresh_seeds=1 '--space=DQNAgent.gamma=uniform(0.9, 1)' "
        "--gin_bindings=Runner.evaluation_episodes=1"
    ],
    "video": ["-m runners.evaluate --policy=stored --episodes=1 --video=stored.mp4"],
    "wandb": [train("classic/a2c_cartpole", "Runner.hooks=[@WandB()]", "WandB.mode='offline'")],
    "mlflow": [train("classic/ppo_cartpole", "Runner.hooks=[@MLflow()]")],
    # Starting a cluster needs a network of its own, which the test suite gives it.
    "ray": ["-c 'import ray, runners.sweeps.places'"],
}
_EXTRAS |= {suite: [train(f"{suite}/ppo")] for suite in ("brax", "pgx", "jumanji", "xminigrid")}
_ALL = [line for lines in [_BASE, *_EXTRAS.values()] for line in lines]
_NOT_IN_ALL = {suite: [train(f"{suite}/ppo")] for suite in ("playground", "craftax", "envpool")}
CASES = {"base": _BASE, "git": _BASE, **_EXTRAS, **_NOT_IN_ALL, "all": _ALL, "lowest": _ALL}


def run(*words: str | Path, cwd: Path) -> None:
    result = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(map(str, words))}\n{result.stderr[-1500:]}")


def check(case: str, python: str, wheel: Path) -> None:
    requirement = {
        "base": [f"{wheel}"],
        "git": [f"git+{ROOT.as_uri()}"],
        "lowest": ["--resolution=lowest-direct", f"--editable={wheel.parents[1]}[all]"],
    }.get(case, [f"{wheel}[{case}]"])
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        shutil.copytree(ROOT / "tests/release/stored/v1/prioritized", home / "stored")
        run("uv", "venv", f"--python={python}", cwd=home)
        run("uv", "pip", "install", "--python=.venv", *requirement, cwd=home)
        variables = "env", "-u", "PYTHONPATH", f"MINARI_DATASETS_PATH={home}/datasets"
        for line in CASES[case]:
            run(*variables, ".venv/bin/python", *shlex.split(line), cwd=home)


def main() -> None:
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        run("git", "clone", ROOT, ".", cwd=Path(folder))
        run("uv", "build", "--wheel", cwd=Path(folder))
        (wheel,) = Path(folder, "dist").glob("*.whl")
        for python in flags.FLAGS.pythons:
            for case in flags.FLAGS.cases:
                if case == "lowest" and python != flags.FLAGS.pythons[0]:
                    continue
                try:
                    check(case, python, wheel)
                    print(f"{case} on {python}: works", flush=True)
                except RuntimeError as error:
                    has_failed = True
                    print(f"{case} on {python}: FAILED {error}", flush=True)
    if has_failed:
        sys.exit("An install failed.")


if __name__ == "__main__":
    flags.DEFINE_list("pythons", ["3.11", "3.13"], "Versions, or paths of interpreters.")
    flags.DEFINE_list("cases", list(CASES), "By default, all.")
    command.run(main, __doc__)
