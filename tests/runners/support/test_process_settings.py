import pytest

from tests import support

TUNED = """
import os, jax
from runners.support.process_settings import tune_process
tune_process()
print(bool(os.environ["XLA_FLAGS"]), not jax.config.read("jax_cpu_enable_async_dispatch"))
"""


@pytest.mark.parametrize(("switch", "is_tuned"), [("", "True"), ("0", "False")])
def test_a_variable_leaves_the_process_alone(switch, is_tuned):
    result = support.run_python("-c", TUNED, XLA_FLAGS="", LEVODOPA_TUNE_PROCESS=switch)
    assert result.stdout.split() == [is_tuned, is_tuned], result.stderr
