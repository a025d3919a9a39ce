"""Tells the built-in layers the `compute_dtype` of the agent whose method is running."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

ComputeDtype = Literal["float32", "bfloat16"]
F = TypeVar("F", bound=Callable[..., Any])

_dtype = contextvars.ContextVar[ComputeDtype]("compute_dtype", default="float32")


def is_bfloat16() -> bool:
    return _dtype.get() == "bfloat16"


def in_compute_dtype(method: F) -> F:
    """Decorates a function whose first argument is an agent."""

    @functools.wraps(method)
    def call(agent: Any, /, *arguments: Any, **keywords: Any) -> Any:
        token = _dtype.set(agent.compute_dtype)
        try:
            return method(agent, *arguments, **keywords)
        finally:
            _dtype.reset(token)

    return cast(F, call)
