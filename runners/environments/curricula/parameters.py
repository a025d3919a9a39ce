"""Reads from gin which of an environment's numbers vary from episode to episode."""

from typing import Any

import gin

from agents.settings import normalise
from runners.environments.curricula.curricula import Curricula
from runners.environments.curricula.samplers import Curriculum, Sampler


@gin.configurable
def environment_parameters(**parameters: Any) -> dict[str, float | Sampler | Curriculum]:
    """Bind a number, a sampler or a `Curriculum` to the name of each number that is to be set.

    That is an attribute of a Gymnasium environment, or a field of a gymnax one's parameters. It is
    drawn and set before each reset.
    """
    kinds = float | Sampler | Curriculum
    return {n: normalise(f"environment_parameters.{n}", kinds, v) for n, v in parameters.items()}


def read_curricula(is_evaluation: bool = False) -> Curricula | None:
    """Evaluation plays each curriculum's last lesson, so that its scores compare."""
    if not gin.get_bindings(environment_parameters, resolve_references=False):
        return None
    return Curricula(
        {
            name: own.lessons[-1] if is_evaluation and isinstance(own, Curriculum) else own
            for name, own in environment_parameters().items()
        }
    )
