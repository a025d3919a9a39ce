"""Adds to a run's error the operation that made its NaN."""

import functools
import sys
from collections.abc import Callable

import jax

from agents.agent import AgentState
from agents.errors import notices_to
from runners.core.error_flags import NotFinite
from runners.experiment.experiment import Experiment
from runners.experiment.nans.search import Search
from runners.experiment.open_run import OpenRun
from runners.support.signals import Signalled


def explain(
    error: BaseException,
    experiment: Experiment,
    run: OpenRun | None,
    between_chunks: Callable[[], object],
) -> None:
    """It moves the driver, so the hooks must have ended. With no `run`, the start failed."""
    if not (isinstance(error, NotFinite) and experiment.debugs_nans):
        return
    print(f"{error.cause} Going back to find where that began.", file=sys.stderr, flush=True)
    driver, last_step = experiment.driver, run.iteration_end if run else 0
    rewinds = run.rewinds() if run else [lambda: None]
    if run and experiment.evaluation and error.phase == "evaluation":
        params = experiment.agent.policy_params(driver.agent_state.params)
        state = AgentState(jax.device_get(params))
        driver, last_step = experiment.evaluation.driver.for_another_run(), error.step
        rewinds = [functools.partial(driver.start, state, run.evaluation_seed)]
    with notices_to(lambda message: None):
        try:
            error.explain(Search(driver, rewinds, between_chunks).explain(error, last_step))
        except Signalled:
            error.explain("A signal stopped the search for its origin.")
        except Exception as failure:
            # The run's own error matters more.
            error.explain(f"The search for its origin failed: {type(failure).__name__}: {failure}")
            error.__cause__ = failure
