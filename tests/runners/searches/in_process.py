"""Runs a search's jobs in this process, which spares a test the start of a pool's."""

import contextlib
import functools

import pytest

from runners.sweeps import jobs, places


def _run(self, own, share, tell):
    for job in own:
        yield jobs.run_job(job, functools.partial(tell, job))


@contextlib.contextmanager
def jobs_in_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(places.Pool, "run", _run)
        try:
            yield
        finally:
            jobs.forget_programs()
