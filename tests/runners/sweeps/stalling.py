"""Callbacks that stall or crash a run while a marker file exists, and a hook that signs lines."""

import os
import time
from pathlib import Path

import gin

from runners.hooks import Hook


@gin.configurable
def stall(metrics):
    """The first run to get here writes its process's parent in the marker, and waits."""
    try:
        Path("stall").rename("stalling")
    except FileNotFoundError:
        return
    Path("stalling").write_text(str(os.getppid()))
    Path("stalling").rename("stalled")
    time.sleep(300)


@gin.configurable
def crash(metrics):
    if Path("crash").exists():
        Path("crash").unlink()
        os._exit(3)


@gin.configurable
class Signing(Hook):
    def on_iteration(self, run):
        run.log("own_seed", run.seed)
