"""Worker processes leave the accelerator to the learner."""

import os
from pathlib import Path

import gin
import jax

from tests import support
from tests.runners.environments import toys


@gin.configurable
class UsesJax(toys.Toy):
    def __init__(self, note):
        super().__init__()
        jax.numpy.zeros(1)
        Path(note).write_text(jax.config.values["jax_platforms"])


def test_a_worker_that_uses_jax_gets_only_the_cpu(tmp_path, monkeypatch):
    # This process has its backend already. A worker that asked for this one would fail.
    jax.devices()
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    own = "Runner.create_environment_fn = @UsesJax", f"UsesJax.note = '{tmp_path}/note'"
    own += "Runner.worker_processes = True", "create_runner.schedule = 'continuous_train'"

    support.train(tmp_path / "run", *toys.TINY_AGENT, *own)

    assert (tmp_path / "note").read_text() == "cpu" and os.environ["JAX_PLATFORMS"] == "cuda"
