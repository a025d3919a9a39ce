"""The only file that uses gin's private names. Check it when gin's version changes.

Gin has no public way to list its bindings, to let them reach subclasses, or to replace its parser.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gin import config, config_parser

Target = tuple[str, str]  # A scope and a complete selector.
Config = dict[Target, dict[str, Any]]

# Gin empties these in place, so the aliases stay valid.
CONFIGURABLES = config._REGISTRY
CONSTANTS = config._CONSTANTS
BINDINGS: Config = config._CONFIG
OPERATIVE_BINDINGS: Config = config._OPERATIVE_CONFIG

find_configurable = config._inverse_lookup
might_have_parameter = config._might_have_parameter
is_literal = config._is_literally_representable
config_text: Callable[[Config], str] = config._config_str


def registered_as(cls: type) -> Any:
    """Unlike `find_configurable`, finds nothing for a mere subclass of a configurable."""
    return config._INVERSE_REGISTRY.get(cls)


def look_up_bindings_with(lookup: Callable[..., dict[str, Any]]) -> None:
    config._get_bindings = lookup


def unlock() -> None:
    config._set_config_is_locked(False)


def called_in(frame: FrameType) -> Any:
    """Returns the configurable that a frame of gin's wrapper calls, or None for another frame."""
    return frame.f_locals.get("fn_or_cls")


@contextlib.contextmanager
def parsing_with(
    open_file: Callable[[str], Any], create_parser: Callable[..., Any]
) -> Iterator[None]:
    """Has gin read files and statements through these, and skip its own final checks."""
    before = config._FILE_READERS, config._FINALIZE_HOOKS, config_parser.ConfigParser
    config._FILE_READERS, config._FINALIZE_HOOKS = [(open_file, lambda name: True)], []
    config_parser.ConfigParser = create_parser
    try:
        yield
    finally:
        config._FILE_READERS, config._FINALIZE_HOOKS, config_parser.ConfigParser = before


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Gives the block an empty config and no scope, and then puts back what was there."""
    stores: list[Any] = [BINDINGS, OPERATIVE_BINDINGS, config._SINGLETONS, config._IMPORTS]
    saved, was_locked = [store.copy() for store in stores], config.config_is_locked()
    config.clear_config()
    try:
        with config.config_scope(None):
            yield
    finally:
        config.clear_config()
        for store, contents in zip(stores, saved, strict=True):
            store.update(contents)
        config._set_config_is_locked(was_locked)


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
