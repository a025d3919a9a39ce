import math
import time

import pytest

from tests import support


@pytest.mark.parametrize("tick", [0.0156, 1e6], ids=["as on Windows", "standing still"])
@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_a_coarse_clock_trains(tmp_path, monkeypatch, driver, tick):
    lines = []
    runner = support.build(tmp_path, *support.TINY_DQN, *driver, callbacks=[lines.append])
    for name in ("monotonic", "perf_counter"):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda clock=clock: clock() // tick * tick)
    runner.run_experiment()
    assert [0 < line["steps_per_second"] < math.inf for line in lines] == [True, True]
