"""The base class and the decorators of everything that gin configures."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, dataclass_transform

import gin

from agents.settings.conversion import normalise
from agents.settings.fields import TRACED, T, annotations

F = TypeVar("F", bound=Callable[..., Any])

# A notebook cell that defines a configurable must be able to run twice.
gin.enter_interactive_mode()

_records_reads = contextvars.ContextVar("records_reads", default=False)

_FROM_THE_ENVIRONMENT = (
    "observation_space",
    "action_space",
    "others_observation_space",
    "others_action_space",
)


class Settings:
    """Base of every dataclass of hyperparameters. It checks and normalises the fields."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """Notes which fields the caller gives, before gin adds its own."""
        instance = super().__new__(cls)
        object.__setattr__(instance, "_given_fields", None if arguments else tuple(keywords))
        object.__setattr__(instance, "_read", set())
        return instance

    if not typing.TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            if _records_reads.get():
                object.__getattribute__(self, "_read").add(name)
            return object.__getattribute__(self, name)

    def __post_init__(self) -> None:
        for name, annotation in annotations(type(self)).items():
            value = normalise(f"{type(self).__name__}.{name}", annotation, vars(self)[name])
            self.set_field(name, value)

    def set_field(self, name: str, value: Any) -> None:
        """Replaces a field while the frozen instance is still being built."""
        object.__setattr__(self, name, value)


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,)
)
def configurable(cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass whose fields gin can bind."""
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    given = [name for name in annotations(cls) if name in _FROM_THE_ENVIRONMENT]
    return typing.cast(type[T], gin.configurable(cls, denylist=given))


def checked(function: F) -> F:
    """Checks and normalises a function's arguments, as `Settings` does with its fields."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if annotation not in (Any, inspect.Parameter.empty):
                bound.arguments[name] = normalise(f"{function.__name__}.{name}", annotation, value)
        return function(*bound.args, **bound.kwargs)

    # Gin reads a signature without following `__wrapped__`.
    call.__signature__ = signature  # type: ignore[attr-defined]
    return typing.cast(F, call)


def with_defaults(cls: type[T], **defaults: Any) -> Callable[[], T]:
    """Returns a factory for a configurable whose defaults differ, yet still yield to bindings."""

    def build() -> T:
        bound = gin.get_bindings(cls, resolve_references=False)
        return cls(**{name: value for name, value in defaults.items() if name not in bound})

    return build


@contextlib.contextmanager
def recording_reads(is_on: bool = True) -> Iterator[None]:
    """Has all settings, with their copies, note which of their attributes are read."""
    token = _records_reads.set(is_on)
    try:
        yield
    finally:
        _records_reads.reset(token)


def was_read(settings: Settings, name: str) -> bool:
    return name in vars(settings)["_read"]


def share_reads(settings: Settings, earlier: Settings) -> None:
    """For settings that will use the traces of `earlier`, and so are not read again."""
    vars(earlier)["_read"] |= vars(settings)["_read"]
    vars(settings)["_read"] = vars(earlier)["_read"]


def is_traced(cls: type, name: str) -> bool:
    return issubclass(cls, Settings) and TRACED in getattr(
        annotations(cls)[name], "__metadata__", ()
    )


def given_fields(settings: Settings) -> dict[str, Any]:
    """Returns the fields that Python code passed, and that gin therefore did not see."""
    known, given = annotations(type(settings)), vars(settings).get("_given_fields")
    return {name: getattr(settings, name) for name in known if given is None or name in given}


def without_bindings(value: Any) -> Any:
    """Builds settings again from what their callers passed. Call it under an empty gin config."""
    if type(value) in (list, tuple):
        return type(value)(map(without_bindings, value))
    if not (isinstance(value, Settings) and dataclasses.is_dataclass(value)):
        return value
    return type(value)(**{name: without_bindings(own) for name, own in given_fields(value).items()})
