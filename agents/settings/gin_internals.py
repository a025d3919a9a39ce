"""The only file that uses gin's private names. Check it when gin's version changes.

Gin has no public way to list its bindings, to let them reach subclasses, to replace its parser, or
to hold more than one config in a process.
"""

import collections
import contextlib
import contextvars
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gin import config, config_parser

Target = tuple[str, str]  # A scope and a complete selector.
Config = dict[Target, dict[str, Any]]


@dataclasses.dataclass(eq=False)
class Store:
    """One config of gin's, and what is noted of it. The process has one, and each run its own."""

    bindings: Config = dataclasses.field(default_factory=dict)
    operative: Config = dataclasses.field(default_factory=dict)
    singletons: dict[str, Any] = dataclasses.field(default_factory=dict)
    imports: set[Any] = dataclasses.field(default_factory=set)
    origins: dict[tuple[Target, str], Any] = dataclasses.field(default_factory=dict)
    recordings: list[set[Target]] = dataclasses.field(default_factory=list)

    def clear(self) -> None:
        for part in (self.bindings, self.operative, self.singletons, self.imports, self.origins):
            part.clear()


_OF_PROCESS = Store(config._CONFIG, config._OPERATIVE_CONFIG, config._SINGLETONS, config._IMPORTS)
_store = contextvars.ContextVar("gin_store", default=_OF_PROCESS)
_parsing = threading.RLock()
_Parser = config_parser.ConfigParser


class _OfPresentStore(collections.UserDict[Any, Any]):
    """Takes the place of one of gin's global dicts."""

    def __init__(self, part: str) -> None:
        self._part = part

    @property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return getattr(_store.get(), self._part)


CONFIGURABLES = config._REGISTRY
CONSTANTS = config._CONSTANTS
BINDINGS = config._CONFIG = _OfPresentStore("bindings")
OPERATIVE_BINDINGS = config._OPERATIVE_CONFIG = _OfPresentStore("operative")
config._SINGLETONS = _OfPresentStore("singletons")

find_configurable = config._inverse_lookup
might_have_parameter = config._might_have_parameter


def store() -> Store:
    return _store.get()


@contextlib.contextmanager
def using(own: Store | None = None) -> Iterator[Store]:
    """Gives the block that config, or an empty one, and no scope. Other threads keep theirs."""
    token = _store.set(own or Store())
    try:
        with config.config_scope(None):
            yield _store.get()
    finally:
        _store.reset(token)


def is_literal(value: Any) -> bool:
    """Returns whether a value's `repr` is its gin text."""
    if type(value) in (list, tuple, dict):
        return all(map(is_literal, value.items() if isinstance(value, dict) else value))
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (type(None), bool, int, str, bytes, config.ConfigurableReference)


def registered_as(cls: type) -> Any:
    """Unlike `find_configurable`, finds nothing for a mere subclass of a configurable."""
    return config._INVERSE_REGISTRY.get(cls)


def let_stand_for(front: type, configurable: type) -> None:
    """Has `gin.get_bindings(front)` return the bindings of another class."""
    config._INVERSE_REGISTRY[front] = registered_as(configurable)._replace(wrapped=front)


def look_up_bindings_with(lookup: Callable[..., dict[str, Any]]) -> None:
    config._get_bindings = lookup


def plain_parser(text: str, delegate: Any) -> Any:
    """Returns gin's own parser, even while another thread is inside `parsing_with`."""
    return _Parser(text, delegate)


@contextlib.contextmanager
def parsing_with(
    open_file: Callable[[str], Any], create_parser: Callable[..., Any]
) -> Iterator[None]:
    """Has gin read files and statements through these, and skip its own final checks.

    Gin locks its config once parsed, but a notebook goes on defining classes. So that is undone.
    """
    with _parsing:
        before = config._FILE_READERS, config._FINALIZE_HOOKS, config_parser.ConfigParser
        stays_locked = config.config_is_locked() and store() is not _OF_PROCESS
        config._FILE_READERS, config._FINALIZE_HOOKS = [(open_file, lambda name: True)], []
        config_parser.ConfigParser = create_parser
        config._set_config_is_locked(False)
        try:
            yield
        finally:
            config._FILE_READERS, config._FINALIZE_HOOKS, config_parser.ConfigParser = before
            config._set_config_is_locked(stays_locked)


class TokenParser(config_parser.ConfigParser):  # type: ignore[misc]
    """Gin's parser on given tokens. The subclass builds the references and macros."""

    def start(self, tokens: Iterator[Any]) -> None:
        self._tokens = tokens
        super().__init__("", self)

    def skip_to_statement(self) -> None:
        self._skip_whitespace_and_comments()

    def _advance_one_token(self) -> None:
        """Gin's own skips the spaces before a stray character, which takes quadratic time."""
        self._current_token = next(self._tokens)
