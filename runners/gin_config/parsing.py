"""Reads gin statements. Their bindings are translated and checked once all have been read."""

import contextlib
import importlib
import re
import sys
import tokenize
from collections.abc import Iterator
from typing import Any
from unittest import mock

import gin
from gin import config as gin_state
from gin import config_parser

from agents.errors import InputError
from agents.networks import Network
from agents.settings import hashable
from runners.gin_config import bindings, calls, checks, syntax
from runners.gin_config.dopamine.translation import Translation
from runners.gin_config.files import Reader
from runners.gin_config.statements import Binding, find_owner, mistake_at, selector_of

_importable: list[set[str]] = []

gin.utils.augment_exception_message_and_reraise = calls.reraise


@contextlib.contextmanager
def fresh_config() -> Iterator[None]:
    """Empties gin's config, and fills it with whatever gin parses inside the block."""
    gin.clear_config()
    bindings.origins.clear()
    read: list[Binding] = []
    dopamine = Translation()

    def parser(source: Any, delegate: Any) -> _Parser:
        return _Parser(source, delegate, read, dopamine)

    with (
        mock.patch.object(gin_state, "_FILE_READERS", [(Reader().open, lambda name: True)]),
        mock.patch.object(config_parser, "ConfigParser", parser),
        mock.patch.object(gin_state, "_FINALIZE_HOOKS", []),
    ):
        yield
    # Gin locks its config once parsed, but a notebook goes on defining classes.
    gin_state._set_config_is_locked(False)
    translated = dopamine.translate(read)
    for order, binding in enumerate(translated):
        _bind(binding, order)
    checks.check_values(translated)


def _bind(binding: Binding, order: int) -> None:
    scope, name, value = binding.scope, binding.name, binding.value
    if name:
        checks.check_parameter(binding)
        selector = selector_of(binding.owner)
        if Network in getattr(gin_state._REGISTRY[selector].wrapped, "__mro__", ()):
            value = hashable(value)
    else:
        scope, selector, name = checks.macro_name(binding), bindings.MACRO, "value"
    gin.bind_parameter((scope, selector, name), value)
    is_on_command_line = binding.file is None and binding.line > 0
    origin = bindings.Origin(order, is_on_command_line, binding.is_quiet)
    bindings.origins[(scope, selector), name] = origin


class _Parser(config_parser.ConfigParser):  # type: ignore[misc]
    """Yields imports and includes for gin to follow, and adds the bindings to `read`."""

    def __init__(
        self, source: Any, delegate: Any, read: list[Binding], dopamine: Translation
    ) -> None:
        self._file: str | None = getattr(source, "name", None)
        text = source if isinstance(source, str) else source.read()
        self._lines, self._line = text.split("\n"), 1
        self._gin_values, self._read, self._dopamine = delegate, read, dopamine
        with self._located(), self._syntax_explained():
            super().__init__(text, self)

    def __iter__(self) -> Iterator[Any]:
        while True:
            with self._located():
                with self._syntax_explained():
                    self._skip_whitespace_and_comments()
                    self._line = self.current_token.start[0]
                    statement = self.parse_statement()
                if statement is None:
                    return
                self._line = statement.location.line_num
                is_for_gin = self._take(statement)
            if is_for_gin:
                yield statement

    def _take(self, statement: Any) -> bool:
        if isinstance(statement, config_parser.ImportStatement):
            if self._dopamine.takes_import(statement.module, self._file):
                return False
            import_module(statement.module)
        elif isinstance(statement, config_parser.BindingStatement):
            scope, owner, name, value, _ = statement
            if syntax.UNDECODED in repr(value):
                raise InputError(syntax.NOT_UTF8)
            if name:
                owner = self._dopamine.owner(owner) or find_owner(owner, name)
            self._read.append(Binding(scope, owner, name, value, self._file, self._line))
        return isinstance(statement, config_parser.ImportStatement | config_parser.IncludeStatement)

    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Any:
        scope, _, name = scoped_name.rpartition("/")
        if (value := self._dopamine.reference(name, scope)) is not None:
            return value
        find_owner(name)
        return self._gin_values.configurable_reference(scoped_name, evaluate)

    def macro(self, name: str) -> Any:
        value = self._dopamine.constant(name, self._file)
        return self._gin_values.macro(name) if value is None else value

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise mistake_at(self._file, self._line, error.message) from None

    @contextlib.contextmanager
    def _syntax_explained(self) -> Iterator[None]:
        try:
            yield
        except (SyntaxError, TypeError, tokenize.TokenError) as error:
            is_misindented = isinstance(error, IndentationError)
            # A block has a binding on each line. Any other statement is shown from its start.
            if isinstance(error, SyntaxError) and (is_misindented or self._is_in_block()):
                self._line = min(error.lineno or self._line, len(self._lines))
            raise InputError(syntax.explain(self._lines[self._line - 1], is_misindented)) from None

    def _is_in_block(self) -> bool:
        return bool(self._lines[self._line - 1].partition("#")[0].rstrip().endswith(":"))


@contextlib.contextmanager
def only_importing(user_text: str) -> Iterator[None]:
    """Refuses to import any module that the user's own text does not name."""
    _importable.append(set(re.findall(r"[\w.]+", user_text)))
    try:
        yield
    finally:
        _importable.pop()


def import_module(name: str) -> None:
    """Imports a module that the user named. An exception from inside it keeps its traceback."""
    if name.startswith("__gin__"):
        raise InputError(
            "Gin's dynamic registration is not supported. Remove this line, and mark your classes "
            "with @gin.configurable."
        )
    if _importable and name not in sys.modules and name not in _importable[-1]:
        raise InputError(
            f"The policy's environment needs the module {name!r}, and a policy file never imports "
            f"code. If you trust that module, add --imports={name}"
        )
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        cure = "Start in the folder that holds it, or add that folder to PYTHONPATH."
        if (package := name.partition(".")[0]) in ("agents", "replay_memory", "runners"):
            cure = f"{package!r} is Levodopa's. Rename a folder of your own, to my_{package} say."
        if name.endswith(".py"):
            cure = f"Leave out the suffix: {name.removesuffix('.py')}"
        raise InputError(f"There is no module {name!r}. {cure}") from None
