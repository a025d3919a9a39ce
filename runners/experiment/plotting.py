"""Draws one run's returns with Matplotlib."""

from typing import Any

from runners.storage.logs import position
from runners.support import extras, notebook


def plot(metrics: list[dict[str, Any]], title: str, label: str, axes: Any = None) -> Any:
    """Draws the evaluation returns, and the training ones more faintly."""
    pyplot = extras.require("matplotlib.pyplot", "report", "Run.plot")
    if axes is None:
        figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
        if notebook.is_running():
            # A cell shows the figure that it returns, and would show an open one again.
            pyplot.close(figure)
    style: dict[str, Any] = {"marker": "o", "markersize": 3}
    for key, phase in (("eval_return", "evaluation"), ("train_return", "training")):
        if lines := [line for line in metrics if line.get(key) is not None]:
            steps, returns = list(map(position, lines)), [line[key] for line in lines]
            (curve,) = axes.plot(steps, returns, label=_as_text(f"{label}, {phase}"), **style)
            style = {"color": curve.get_color(), "alpha": 0.4, "linestyle": "--"}
    xlabel = "Updates" if metrics and not metrics[-1]["env_steps"] else "Environment steps"
    axes.set(title=_as_text(title), xlabel=xlabel, ylabel="Return")
    if axes.lines:
        axes.legend()
    return axes.figure


def _as_text(text: str) -> str:
    """Matplotlib reads dollar signs as the bounds of a formula."""
    return text.replace("$", r"\$")
