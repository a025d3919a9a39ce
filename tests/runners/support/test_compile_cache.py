"""A write to the cache of compiled programs that was cut off."""

import pytest

from tests import support

COMPILE = """
import sys, jax
from runners.support import process_settings, program_cache

process_settings.tune_process()
program_cache.cache_programs()
for power in sys.argv[1:]:
    jax.jit(lambda x: x ** int(power))(2.0)
"""


@pytest.mark.parametrize("is_named", [False, True], ids=["default", "named"])
def test_the_cache_heals(tmp_path, monkeypatch, is_named):
    folder = tmp_path / "levodopa"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder))
    if not is_named:
        monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    support.run_python("-c", COMPILE, 2, 3, 4, 5)
    cut, read_since, without_time, whole = sorted(folder.glob("*-cache"))
    cut.write_bytes(b"")
    read_since.write_bytes(read_since.read_bytes()[:-9])
    for entry in (cut, without_time):
        entry.with_name(entry.name.replace("-cache", "-atime")).unlink(missing_ok=True)
    written = whole.stat().st_mtime_ns

    result = support.run_python("-c", COMPILE, 2, 3, 4, 5, 6)

    assert (result.returncode, result.stderr) == (0, "")
    assert len(list(folder.glob("*-cache"))) == 5 and cut.stat().st_size
    assert whole.stat().st_mtime_ns == written
