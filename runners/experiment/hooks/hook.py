"""The protocol of a hook."""

from runners.experiment.run import Run


class Hook:
    """Watches a run. Define any of these methods, and list it in `Runner.hooks`.

    A hook that only looks changes no bit of the run.
    """

    def on_start(self, run: Run) -> None:
        """Is called each time the run starts or resumes, before it trains."""

    def on_iteration(self, run: Run) -> None:
        """Is called after each evaluation. `run.metrics[-1]` is the line about to be written."""

    def on_end(self, run: Run) -> None:
        """Is called when the run has finished, has been stopped or has failed."""

    def _on_saved(self, run: Run) -> None:
        """Is called once a checkpoint holds the iteration's line, with all that hooks logged."""
