"""Repeats a run from its checkpoint, and follows its NaN back through the steps that it passed."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.policy import tensor_file
from runners.core import error_flags
from runners.core.error_flags import NotFinite
from runners.drivers.driver import Driver
from runners.experiment.nans import steps
from runners.experiment.nans.origins import Origins, Place, not_finite
from runners.experiment.nans.steps import TIMESTEP, TracedStep

# In vector steps. The search looks at the state this often, and at each step near the failure.
_STRIDE, _NEAR = 256, 32
# Stands for an array's name: whichever made the run fail.
_FAILURE = "failure"
_FLAG, _LOSSES, _PARAMS = "loop/error_flag", "loop/metric_sums/totals", "agent/params"
_ACTION = "loop/pending/action"


class Search:
    """It moves the driver back and forth, and writes nothing.

    Each of `rewinds` takes the driver to an earlier step, and they go ever further back.
    `between_chunks` may raise.
    """

    def __init__(
        self,
        driver: Driver,
        rewinds: Sequence[Callable[[], object]],
        between_chunks: Callable[[], object],
    ) -> None:
        self._driver, self._rewinds, self._between_chunks = driver, list(rewinds), between_chunks
        # By step, how many numbers of each array are not finite.
        self._flaws: dict[int, collections.Counter[str]] = {}
        self._origins = Origins()

    def explain(self, error: NotFinite, last_step: int) -> str:
        """Returns what it finds, if the run fails again by `last_step`."""
        driver, width = self._driver, self._driver.loop.num_envs
        self._rewind()
        self._go_to(error.step - _NEAR * width, _STRIDE)
        self._go_to(error.step + 1, 1)
        self._go_to(last_step, _STRIDE)
        if not self._has_failed:
            return (
                f"It did not happen again from step {self._first_step}, so it depends on "
                "rounding, or on something that no checkpoint holds."
            )
        step, flaws, found = driver.step, self._flaws[driver.step], list[str]()
        # With no flag set, the environment has refused its action.
        name = _FAILURE if flaws[_FAILURE] else min(own for own in flaws if own.startswith(_ACTION))
        while True:
            before = self._last_sound_step(name, step)
            if before is None and self._first_step:
                found.append(f"The oldest checkpoint already holds the cause, in {name}.")
                break
            self._go_to(before or 0, _STRIDE, may_rewind=True)
            traced = steps.start(driver) if before is None else steps.next_step(driver)
            source = self._follow(traced, name)
            when = 0 if before is None else min(own for own in self._flaws if own > before)
            found += self._describe(traced, source, f"at {error.phase} step {when}")
            if source is None or before is None or source.startswith((TIMESTEP, steps.DATASET)):
                break
            name, step = source, before
            self._rewind()
        return "\n".join(found) or "No operation was found that made it."

    def _rewind(self) -> None:
        self._rewinds[0]()
        self._first_step, self._has_failed = self._driver.step, False
        self._note_flaws()

    def _go_to(self, step: int, stride: int, may_rewind: bool = False) -> None:
        """It stops early at the failure."""
        driver = self._driver
        if may_rewind and driver.step > step:
            self._rewind()
        while driver.step < step and not self._has_failed:
            self._between_chunks()
            try:
                driver.run(min(step - driver.step, stride * driver.loop.num_envs), room=0)
            except NotFinite:
                self._has_failed = True
            self._note_flaws()

    def _note_flaws(self) -> None:
        arrays = tensor_file.flatten(steps.states_of(self._driver))
        floats = {k: a for k, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}
        flaws = collections.Counter({k: int(n) for k, n in _count_flaws(floats).items() if n})
        has_failed = np.any(arrays[_FLAG]) or any(name.startswith(_PARAMS) for name in flaws)
        flaws[_FAILURE] = int(has_failed)
        self._flaws[self._driver.step] = flaws
        self._has_failed = self._has_failed or bool(has_failed)

    def _last_sound_step(self, name: str, step: int) -> int | None:
        """Returns the one after which the array went wrong, or None if that was before any."""
        width, flaws = self._driver.loop.num_envs, self._flaws
        while flaws[step][name] <= (harmless := flaws[self._first_step][name]):
            if not (self._first_step and self._rewinds[1:]):
                return None
            del self._rewinds[0]
            self._rewind()
        while True:
            sound = max(own for own in flaws if own < step and flaws[own][name] <= harmless)
            flawed = min(own for own in flaws if own > sound)
            if flawed - sound <= width:
                return sound
            self._go_to(sound, _STRIDE, may_rewind=True)
            self._go_to(flawed, _STRIDE if flawed - sound > _STRIDE * width else 1)

    def _follow(self, traced: TracedStep, name: str) -> str | None:
        """Returns the name of the input from which the result of this name has its flaw, if any."""
        inputs = list(traced.inputs.values())
        results = dict(
            zip(traced.result_names, self._origins.run(traced.program, inputs), strict=True)
        )
        if not (suspects := self._suspects(name, traced.inputs, results)):
            return None
        name, mask = suspects[0]
        nans = mask & np.isnan(np.asarray(results[name]))
        element = tuple(np.argwhere(nans if nans.any() else mask)[0].tolist())
        place = Place(traced.result_names.index(name), element)
        if (source := self._origins.in_program(traced.program, inputs, place)) is None:
            return None
        name = list(traced.inputs)[source.array]
        actions = (key for key in traced.inputs if key.startswith(_ACTION))
        # No program shows what an environment on the host has made of its action.
        culprits = [key for key in actions if not_finite(traced.inputs[key]).any()]
        return culprits[0] if culprits and name.startswith(TIMESTEP) else name

    def _suspects(
        self, name: str, inputs: dict[str, Any], results: dict[str, Any]
    ) -> list[tuple[str, Any]]:
        """Returns the results to follow, each with a mask of its new flaws."""
        position = int(results[_FLAG][0]) - 1
        loss = position - len(error_flags.input_names(self._driver.loop.agent))
        if name == _FAILURE and loss >= 0:
            return [(_LOSSES, np.arange(len(results[_LOSSES])) == loss)]
        prefixes = (TIMESTEP, _PARAMS) if name == _FAILURE else (name,)
        names = [key for prefix in prefixes for key in results if key.startswith(prefix)]
        masks = {key: not_finite(results[key]) for key in names}
        is_of_state = name != _FAILURE and name in inputs
        if is_of_state and (new := masks[name] & ~not_finite(inputs[name])).any():
            return [(name, new)]
        return [(key, mask) for key, mask in masks.items() if mask.any()]

    def _describe(self, traced: TracedStep, source: str | None, when: str) -> list[str]:
        origins, self._origins = self._origins, Origins()
        made = {"A NaN": origins.of_nan, "An infinity": origins.of_infinity}
        lines = []
        for what, operation in made.items():
            if operation:
                lines += [
                    f"{what} came from {operation.name}, {when}:",
                    *map(str, operation.frames),
                ]
        if source and source.startswith(TIMESTEP):
            lines.append(f"The environment returned it {when}, and had been given no NaN.")
            if traced.in_numpy:
                lines += ["In that step, NumPy warned here:", *map(str, traced.in_numpy.frames)]
        elif source and source.startswith(steps.DATASET):
            lines.append(f"It lies in the dataset, in {source.removeprefix(steps.DATASET)}.")
        return lines


@jax.jit
def _count_flaws(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: (~jnp.isfinite(array)).sum() for name, array in arrays.items()}
