import functools
import gc
import importlib.metadata
import os
import signal
import sys
import tempfile
import threading
import types
from pathlib import Path

import pytest

JAX_RELEASE = tuple(map(int, importlib.metadata.version("jaxlib").split(".")[:2]))

# Most of the suite's time is compilation. Workers and child processes inherit these settings, so
# each program is compiled once. The folder is removed when this process exits.
_cache = tempfile.TemporaryDirectory(prefix="levodopa-tests-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Unoptimised programs compile four times as fast, and tiny ones still run quickly enough.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + (" --xla_cpu_use_fusion_emitters=false" if JAX_RELEASE < (0, 11) else ""),
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
gc.set_threshold(100_000, 20, 20)
# Child processes get this `tests` package, and start with `startup/sitecustomize.py`.
_TESTS = Path(__file__).resolve().parent
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (_TESTS.parent, _TESTS / "startup")))
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["SDL_VIDEODRIVER"] = "dummy"


def pytest_configure():
    import jax

    # Child processes still start with one.
    jax.config.update("jax_num_cpu_devices", 8)


def pytest_sessionfinish():
    """Pytest and Python would each search gigabytes for garbage, just before the process ends."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--full-matrix", action="store_true", help="Run every contract test on every agent."
    )


@pytest.fixture(autouse=JAX_RELEASE >= (0, 12))
def skip_at_export(monkeypatch):
    """What a test checks before it exports still runs."""
    reason = "The ONNX exporter does not import on this JAX."
    monkeypatch.setattr("runners.formats.onnx_model.require", lambda _: pytest.skip(reason))


@pytest.fixture(scope="session", autouse=True)
def keep_programs():
    """Tracing takes even longer than compiling, and many tests have equal settings."""
    from runners.drivers import sharing
    from runners.sweeps import jobs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "_MOST_KEPT", 48)
        patch.setattr(jobs, "sharing", types.SimpleNamespace(forget=lambda: None))
        yield


@pytest.fixture(scope="session", autouse=True)
def skip_waits_for_the_disk():
    """They only matter when the power fails. Tests of failing writes put in their own `fsync`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="module", autouse=JAX_RELEASE < (0, 11))
def share_mlir_context():
    """JAX sets one up for each program, however small. A context keeps all its constants."""
    from jax._src.interpreters import mlir

    make = mlir.make_ir_context
    of_thread = functools.cache(lambda _: make())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlir, "make_ir_context", lambda: of_thread(threading.get_ident()))
        yield


@pytest.fixture(autouse=JAX_RELEASE < (0, 11))
def forget_gymnax_traces():
    """JAX keeps them for each instance under one hash, so each would slow all later calls."""
    from jax._src.interpreters import partial_eval

    yield
    if module := sys.modules.get("gymnax.environments.environment"):
        for method in (module.Environment.reset, module.Environment.step):
            partial_eval.trace_to_jaxpr.evict_weakref(method.__wrapped__)


@pytest.fixture
def cartpole_expert(tmp_path_factory, monkeypatch):
    """Some dataset under the id that the imitation presets name."""
    import gymnasium

    from benchmarks.imitation import record_script

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
    record_script("cartpole/expert-v0", gymnasium.make("CartPole-v1"), lambda _: 0, episodes=1)


@pytest.fixture(autouse=True)
def keep_ctrl_c():
    """A command gives up Python's handler as it exits, also one that ran in this process."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(autouse=True)
def empty_gin_config():
    from runners import run_experiment

    run_experiment.load_gin_configs([], [])
