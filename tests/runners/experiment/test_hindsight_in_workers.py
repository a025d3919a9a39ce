from pathlib import Path

import gin
import gymnasium
from jax._src import xla_bridge

from tests import support
from tests.runners.experiment.test_hindsight import BITS


@gin.configurable
class Telling(gymnasium.Wrapper):
    """Notes whether its process had started a JAX backend."""

    def __init__(self, note):
        super().__init__(gymnasium.make("BitFlip-v0"))
        self.note = Path(note)

    def close(self):
        self.note.write_text(str(xla_bridge.backends_are_initialized()))


def test_a_worker_starts_no_jax_backend(tmp_path):
    own = "Runner.create_environment_fn = @Telling", f"Telling.note = '{tmp_path}/note'"
    own += "Runner.worker_processes = True", "create_runner.schedule = 'continuous_train'"
    support.train(tmp_path / "run", *BITS, *own)
    assert (tmp_path / "note").read_text() == "False"
