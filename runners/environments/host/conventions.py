"""Explains an error that a wrapper raises because its environment follows another convention."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import gymnasium

from agents.errors import InputError

API = (
    "The environment does not fit a wrapper around it. Gymnasium's interface is "
    "`reset(self, *, seed=None, options=None)`, which returns "
    "(observation, info), and `step(self, action)`, which returns (observation, reward, "
    "terminated, truncated, info). Update the environment, or wrap an old Gym one in shimmy's "
    "GymV21CompatibilityV0."
)
_HOW_TO_BUILD = (
    "Gymnasium cannot build the environment. Check its name and arguments, that it is a "
    "gymnasium.Env with spaces from gymnasium.spaces, and that each wrapper fits it."
)
_CALLERS = ("gymnasium.core", "gymnasium.wrappers", "gymnasium.envs.registration")
_HELPERS = ("gin.", "gymnasium.spaces", "gymnasium.utils", "numpy")


def build(factory: Callable[[], Any]) -> Any:
    try:
        return factory()
    except Exception as error:
        explain(error, _HOW_TO_BUILD)
        raise


def explain(error: Exception, cure: str = API) -> None:
    """Raises an `InputError`, unless the fault lies in the user's code and needs its traceback."""
    # `gymnasium.make` raises a constructor's TypeError again as its own.
    cause = error.__context__ if "from the environment creator" in str(error) else error
    frames = [frame for frame, _ in traceback.walk_tb((cause or error).__traceback__)]
    frames = [frame for frame in frames if not _is_helper(frame)]
    if isinstance(error, InputError) or not frames:
        return
    frame = frames[-1]
    owner = frame.f_locals.get("self")
    is_unpacking = isinstance(owner, gymnasium.Wrapper) and "values to unpack" in str(error)
    if not (_module(frame).startswith(_CALLERS) or is_unpacking):
        return
    function = frame.f_code.co_name
    where = f"gymnasium.{function}" if owner is None else f"{type(owner).__name__}.{function}"
    # Gymnasium's assertions often have no message.
    problem = str(cause).partition("\n")[0] or f"it needs `{_line(error)}`"
    raise InputError(f"{cure}\n{where} failed with {type(error).__name__}: {problem}") from None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_helper(frame: FrameType) -> bool:
    module = _module(frame)
    return module.startswith(_HELPERS) or module.partition(".")[0] in sys.stdlib_module_names


def _line(error: Exception) -> str | None:
    return traceback.extract_tb(error.__traceback__)[-1].line
