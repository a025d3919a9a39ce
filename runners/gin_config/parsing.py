"""Reads gin statements. Their bindings are translated and checked once all have been read."""

import contextlib
import functools
import importlib
import io
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin
from gin import config_parser

from agents.errors import InputError
from agents.networks import Network
from agents.settings import gin_internals, hashable, inheritance
from runners.gin_config import bindings, calls, checks, limits, suggestions, syntax, tokens
from runners.gin_config.dopamine.translation import Translation
from runners.gin_config.files import Reader
from runners.gin_config.statements import Binding, find_owner, mistake_at, reference, selector_of

_importable: list[set[str]] = []

gin.utils.augment_exception_message_and_reraise = calls.reraise


def load_gin_configs(
    gin_files: Sequence[str | os.PathLike[str]], gin_bindings: Sequence[str] = ()
) -> None:
    """Replaces gin's config with these files, and then these bindings. Later ones win."""
    load(gin_files, gin_bindings)


def load(
    gin_files: Sequence[str | os.PathLike[str]],
    gin_bindings: Sequence[str],
    adjust: Callable[[list[Binding]], list[Binding]] = list,
) -> None:
    """Does the same. `adjust` may change the bindings, once all have been read."""
    if isinstance(gin_files, str | os.PathLike):
        gin_files = [gin_files]
    files = [os.fspath(file) for file in gin_files or ()]
    with _fresh_config(adjust):
        gin.parse_config_files_and_bindings(files, bindings=gin_bindings, skip_unknown=False)


@contextlib.contextmanager
def _fresh_config(adjust: Callable[[list[Binding]], list[Binding]]) -> Iterator[None]:
    """Empties gin's config, and fills it with whatever gin parses inside the block."""
    gin.clear_config()
    read: list[Binding] = []
    dopamine = Translation()
    characters = 0

    def parser(source: Any, delegate: Any) -> _Parser:
        nonlocal characters
        file = getattr(source, "name", None)
        text = source if isinstance(source, str) else source.read()
        characters += len(text)
        if characters > limits.MOST_CHARACTERS:
            raise InputError(
                f"There is too much gin text, counting {file or 'the bindings'}. The limit is "
                f"{limits.MOST_CHARACTERS:,} characters in all files and bindings together."
            )
        return _Parser(text, file, delegate, read, dopamine)

    with gin_internals.parsing_with(Reader().open, parser):
        yield
    # Gin locks its config once parsed, but a notebook goes on defining classes.
    gin_internals.unlock()
    translated = adjust(list(dopamine.translate(read)))
    for order, binding in enumerate(translated):
        _bind(binding, order)
    checks.check_values(translated)


def _bind(binding: Binding, order: int) -> None:
    scope, name, value = binding.scope, binding.name, binding.value
    if name:
        checks.check_parameter(binding)
        selector = selector_of(binding.owner)
        if Network in getattr(gin_internals.CONFIGURABLES[selector].wrapped, "__mro__", ()):
            value = hashable(value)
    else:
        scope, selector, name = binding.macro_name, bindings.MACRO, "value"
    is_on_command_line = binding.file is None and binding.line > 0
    origin = inheritance.Origin(order, is_on_command_line, binding.is_quiet)
    inheritance.bind((scope, selector), name, value, origin)


class _Parser(gin_internals.TokenParser):
    """Yields imports and includes for gin to follow, and adds the bindings to `read`."""

    def __init__(
        self, text: str, file: str | None, delegate: Any, read: list[Binding], dopamine: Translation
    ) -> None:
        self._file, self._lines, self._line = file, text.split("\n"), 1
        self._gin_values, self._read, self._dopamine = delegate, read, dopamine
        with self._located(), self._syntax_explained():
            self._start(text)

    def _start(self, text: str) -> None:
        self.start(tokens.within_limits(tokenize.generate_tokens(io.StringIO(text).readline)))

    def __iter__(self) -> Iterator[Any]:
        while True:
            with self._located():
                with self._syntax_explained():
                    self.skip_to_statement()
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
            self._read.append(self._binding(statement))
        return isinstance(statement, config_parser.ImportStatement | config_parser.IncludeStatement)

    def _binding(self, statement: Any) -> Binding:
        scope, typed, name, value, _ = statement
        if syntax.UNDECODED in repr(value):
            raise InputError(syntax.NOT_UTF8)
        binding = Binding(scope, typed, name, value, self._file, self._line)
        if not name:
            return binding
        if owner := self._dopamine.owner(typed):
            return binding._replace(owner=owner, written_owner=owner)
        if owner := find_owner(typed):
            return binding._replace(owner=owner, written_owner=typed)
        raise _unknown(typed, suggestions.for_owner(binding))

    def _try(self, block: str, text: str) -> str | None:
        """Returns the mistake in a statement that is about to be suggested, if it has one."""
        trial = _Parser("", self._file, self._gin_values, [], self._dopamine)
        try:
            trial._start(f"{block}.{text}" if block else text)
            statement = trial.parse_statement()
            if isinstance(statement, config_parser.BindingStatement):
                binding = trial._binding(statement)
                if binding.name and not suggestions.accepts(binding.owner, binding.name):
                    return suggestions.for_parameter(binding)
        except InputError as error:
            return error.message
        except (TypeError, tokenize.TokenError) as error:
            raise SyntaxError from error
        return None

    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Any:
        scope, _, name = scoped_name.rpartition("/")
        if (value := self._dopamine.reference(name, scope)) is not None:
            return value
        if (owner := find_owner(name)) is None:
            raise _unknown(name, suggestions.for_reference(name))
        return reference(owner, evaluate, scope)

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
            block = self._block_owner()
            if isinstance(error, SyntaxError) and (is_misindented or block):
                self._line = min(error.lineno or self._line, len(self._lines))
            trial = functools.partial(self._try, block)
            line = self._lines[self._line - 1]
            raise InputError(syntax.explain(line, trial, is_misindented)) from None

    def _block_owner(self) -> str:
        """Returns the name in front of the colon, if the current statement is a block."""
        code = self._lines[self._line - 1].partition("#")[0].strip()
        return code.removesuffix(":").strip() if code.endswith(":") else ""


def _unknown(name: str, cure: str) -> InputError:
    problem = f"Nothing configurable is called {name!r}. {cure}".strip()
    return InputError(
        f"{problem} A class of your own needs @gin.configurable, and the line "
        "`import your_module` first."
    )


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
