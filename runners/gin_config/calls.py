"""Tells a configurable that was wrongly bound from one whose own code failed."""

import re
import traceback
from types import FrameType
from typing import NoReturn

from agents.agent import Agent
from agents.errors import InputError
from agents.settings import gin_internals

_GIVEN_BY_THE_RUNNER = {"env", "environment", "observation_space", "action_space"}


def reraise(error: Exception, context: str) -> NoReturn:
    """Replaces gin's handler, which swaps an exception for a proxy and drops its cause."""
    if message := _explain(error):
        raise InputError(message) from None
    if not isinstance(error, InputError):
        error.add_note(context.strip("\n"))
    raise error


def _explain(error: Exception) -> str | None:
    if isinstance(error, RuntimeError) and str(error).startswith("Required bindings for"):
        return f"{error}. Bind each of them."
    wrapper, *deeper = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    called = gin_internals.called_in(wrapper)
    # A call whose arguments do not fit fails before it reaches any code of the callee's own.
    is_misfit = isinstance(error, TypeError) and {"gin", "flax"}.issuperset(map(_package, deeper))
    if not (called and is_misfit and _package(wrapper.f_back) in ("gin", "agents", "runners")):
        return None
    name = called.__name__
    missing = re.findall(r"'(\w+)'", str(error).partition(" missing ")[2])
    if missing and not _GIVEN_BY_THE_RUNNER & set(missing):
        return f"{name} needs a binding for {' and '.join(f'{name}.{key}' for key in missing)}."
    if isinstance(called, type) and issubclass(called, Agent):
        return f"Choose an agent's class with no parentheses: create_agent.agent_name = @{name}"
    if missing:
        return f"The runner calls {name} itself. Write @{name}, with no parentheses."
    return None


def _package(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""
