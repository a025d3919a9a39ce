"""The manual's job script, with stand-ins for `python` and `scontrol`."""

import os
import re
import shutil
import signal
import sys

import pytest

from tests import support
from tests.runners.mishaps import started, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux.")

STAND_INS = {
    "python": """
        trap 'trap "" TERM; touch saving; sleep 0.4; echo saved >> events; exit $STATUS' TERM USR1
        touch training
        until [ -e finish ]; do sleep 0.02; done
        exit $STATUS""",
    "scontrol": 'echo "$@" >> events',
}


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize(
    ("happenings", "run_status", "events", "status"),
    [
        (["time limit"], 75, ["saved", "requeue 70_3"], 0),
        (["scancel"], 143, ["saved"], 143),
        (["time limit", "scancel"], 75, ["saved"], 75),
        (["time limit"], 1, ["saved"], 1),
        ([], 0, [], 0),
        ([], 75, ["requeue 70_3"], 0),
        ([], 2, [], 2),
    ],
)
def test_only_the_time_limit_requeues(tmp_path, shell, happenings, run_status, events, status):
    script = support.blocks("docs/sweeps.md", "sh")[-1]
    (tmp_path / "job.sh").write_text(script)
    (tmp_path / "events").touch()
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    warning = signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", script)[1]]
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_ARRAY_JOB_ID": "70",
        "SLURM_ARRAY_TASK_ID": "3",
        "STATUS": str(run_status),
    }
    with started(tmp_path, shutil.which(shell), "job.sh", env=variables) as job:
        wait_for((tmp_path / "training").exists)
        for happening in happenings:
            job.send_signal(warning if happening == "time limit" else signal.SIGTERM)
            wait_for((tmp_path / "saving").exists)
        (tmp_path / "finish").touch()
        job.wait(20)
        assert (tmp_path / "events").read_text().splitlines() == events
        assert job.returncode == status
