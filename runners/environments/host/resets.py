"""Sets the arguments of an environment's `reset`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from agents.errors import InputError


class ResetWith(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives each `reset` these `options`, and a seed in `range(*seed_range)`."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        options: Mapping[str, Any] | None = None,
        seed_range: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise InputError(f"reset_options must be a dict, as in {{'low': 0}}, not {options!r}.")
        if seed_range is not None and not (len(seed_range) == 2 and seed_range[0] < seed_range[1]):
            raise InputError(
                "seed_range must be (low, high) with low below high, as in (0, 200) for 200 "
                f"levels, not {seed_range!r}."
            )
        super().__init__(env)
        self._options, self._seed_range = options, seed_range

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and self._seed_range is not None:
            low, high = self._seed_range
            seed = low + seed % (high - low)
        if self._options is not None:
            # An environment may take entries out.
            options = {**copy.deepcopy(dict(self._options)), **(options or {})}
        return self.env.reset(seed=seed, options=options)
