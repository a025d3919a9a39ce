"""Times a vmapped sweep of DQN on CartPole against one `runners.train` command for each seed.

The separate commands share a compilation cache, and the sweep starts with an empty one.

    python -m benchmarks.sweep --seeds=16
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from runners.support import command

_PRESET = [
    "--gin_files=configs/classic/dqn_cartpole.gin",
    "--gin_bindings=create_gym_environment.backend='gymnax'",
]


def seconds(module: str, cache: Path, *arguments: str) -> float:
    began, variables = time.monotonic(), {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(cache)}
    words = [sys.executable, "-m", module, *_PRESET, *arguments]
    subprocess.run(words, env=variables, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    seeds = flags.FLAGS.seeds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        together = seconds(
            "runners.sweep", folder / "a", f"--seeds={seeds}", f"--base_dir={name}/s"
        )
        print(f"One sweep of {seeds} seeds: {together:.0f} s", flush=True)
        apart = [
            seconds(
                "runners.train",
                folder / "b",
                f"--gin_bindings=Runner.seed={n}",
                f"--base_dir={name}/{n}",
            )
            for n in range(seeds)
        ]
    print(f"{seeds} commands: {sum(apart):.0f} s ({min(apart):.0f} to {max(apart):.0f} s each)")
    print(f"The sweep takes {together / sum(apart):.2f} of their time.")


if __name__ == "__main__":
    flags.DEFINE_integer("seeds", 16, "How many seeds.", lower_bound=1)
    command.run(main, __doc__)
