import os
import tempfile

import pytest

# Most of the suite's time is compilation. Workers and child processes inherit these settings, so
# each program is compiled once. The folder is removed when this process exits.
_cache = tempfile.TemporaryDirectory(prefix="levodopa-tests-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Unoptimised programs compile four times as fast, and tiny ones still run quickly enough.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["SDL_VIDEODRIVER"] = "dummy"


def pytest_addoption(parser):
    parser.addoption(
        "--full-matrix", action="store_true", help="Run every contract test on every agent."
    )


@pytest.fixture(autouse=True)
def empty_gin_config():
    from runners import run_experiment

    run_experiment.load_gin_configs([], [])
