"""The options under which XLA's programs are fastest on a CPU."""

import functools
import os
from typing import Any

import jax
from gymnasium.spaces import Space

from agents import spaces
from runners.core.loop import Loop

_LARGE_IMAGE_PIXELS = 36
_FEW_PARAMETERS, _FEW_ENVIRONMENTS = 32_000, 16
_MANY_PARAMETERS = 500_000
# Higher levels take 1.7 times as long to compile, and run no faster.
_QUICK_TO_COMPILE = "xla_backend_optimization_level", 1
_KERNELS_IN_TURN = "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_PRODUCTS_BY_EIGEN = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"
_SPLITTING_PASS = "cpu-parallel-task-assigner"
# XLA shares the kernels before a loop among its threads, and the loop then leaves the caller's.
_HOISTING_PASS = "while-loop-invariant-code-motion"


def of_any() -> dict[str, Any]:
    return _chosen(*_QUICK_TO_COMPILE)


def of_chunk(loop: Loop, num_runs: int | None, *left_out: str) -> dict[str, Any]:
    """The kernels of a small run are too short for other threads, so they run whole and in turn."""
    options = of_any()
    if _size(loop) <= _FEW_PARAMETERS and loop.num_envs * (num_runs or 1) <= _FEW_ENVIRONMENTS:
        options, left_out = options | _chosen(*_KERNELS_IN_TURN), (*left_out, _SPLITTING_PASS)
    return options | (_chosen("xla_disable_hlo_passes", ",".join(left_out)) if left_out else {})


def of_host(loop: Loop, num_runs: int | None, learns: bool) -> dict[str, Any]:
    """On large images, updates leave products and convolutions to Eigen.

    On all else, only a large network's update has kernels that are worth handing to other threads.
    """
    if not has_large_images(loop.agent.observation_space):
        is_large = learns and _size(loop) >= _MANY_PARAMETERS
        in_turn = {} if is_large else _chosen(*_KERNELS_IN_TURN)
        return of_chunk(loop, num_runs, _HOISTING_PASS) | in_turn
    return of_any() | (_chosen(*_PRODUCTS_BY_EIGEN) if learns else {})


def has_large_images(space: Space[Any]) -> bool:
    sides = (spaces.image_size(leaf) or 0 for leaf in spaces.leaves(space))
    return max(sides) >= _LARGE_IMAGE_PIXELS


def _size(loop: Loop) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(loop.shapes[0].params))


def _chosen(name: str, value: object) -> dict[str, Any]:
    """The user's own flag wins."""
    is_ours = jax.default_backend() == "cpu" and name not in os.environ.get("XLA_FLAGS", "")
    return {name: value} if is_ours and _is_accepted(name, value) else {}


@functools.cache
def _is_accepted(name: str, value: Any) -> bool:
    """XLA drops options from one release to the next, and then refuses to compile with them."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
