"""Writes the tiny search that stands for a format version. Once committed, it never changes.

python -m tests.release.searches
"""

import contextlib
import shutil
from pathlib import Path

from agents.policy import tensor_file
from runners.search import search
from tests import support

SEARCHES = Path(__file__).with_name("stored_searches")
BINDINGS = (*support.TINY_DQN, support.COMPILED, "Runner.evaluation_episodes = 0")
OPTIONS = {
    "space": ["RMSProp.learning_rate=log(1e-4, 1e-1)", "DQNAgent.gamma=[0.5, 0.9]"],
    "seeds": 1,
    "batch_size": 3,
    "finalists": 1,
    "fresh_seeds": 1,
}


def main():
    SEARCHES.mkdir(exist_ok=True)
    version = SEARCHES / f"v{tensor_file.FORMAT_VERSION}"
    version.mkdir()
    with contextlib.chdir(SEARCHES):
        search([], BINDINGS, version.name, trials=3, **OPTIONS)
    # These name the machine, and a search makes them again.
    for folder in [*version.rglob("tensorboard"), version / "logs"]:
        shutil.rmtree(folder)
    for lock in version.rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
