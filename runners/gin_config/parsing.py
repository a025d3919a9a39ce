"""Reads gin statements. Their bindings are translated and checked once all have been read."""

import contextlib
import contextvars
import importlib
import io
import os
import re
import sys
import tokenize
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import gin
from gin import config_parser

from agents.errors import InputError, notice, shorten
from agents.networks import Network
from agents.settings import dropped_settings, gin_internals, hashable, inheritance
from runners.gin_config import bindings, checks, limits, suggestions
from runners.gin_config.bindings import Binding, find_owner, mistake_at, reference, selector_of
from runners.gin_config.dopamine.translation import Translation
from runners.gin_config.files import PRESETS, Reader, ReadFiles

_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_NOT_UTF8 = "This is not UTF-8 text. Save the file as UTF-8."
_GIVEN_BY_THE_RUNNER = {"env", "environment", "observation_space", "action_space"}

# None allows all.
importable = contextvars.ContextVar[Collection[str] | None]("importable", default=None)


def load_gin_configs(
    gin_files: Sequence[str | os.PathLike[str]], gin_bindings: Sequence[str] = ()
) -> None:
    """Replaces gin's config with these files, and then these bindings. Later ones win."""
    load(gin_files, gin_bindings)


def load(
    gin_files: Sequence[str | os.PathLike[str]],
    gin_bindings: Sequence[str],
    adjust: Callable[[list[Binding]], list[Binding]] = list,
    read_files: ReadFiles | None = None,
) -> None:
    """Does the same. `adjust` may change the bindings, once all have been read."""
    if isinstance(gin_files, str | os.PathLike):
        gin_files = [gin_files]
    files, gin_bindings = [os.fspath(file) for file in gin_files or ()], as_lines(gin_bindings)
    reader = Reader({} if read_files is None else read_files)
    gin_internals.store().clear()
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

    with gin_internals.parsing_with(reader.open, parser):
        gin.parse_config_files_and_bindings(files, bindings=gin_bindings, skip_unknown=False)
    translated = adjust(list(dopamine.translate(read)))
    for order, binding in enumerate(translated):
        _bind(binding, order)
    checks.check_values(translated)


def as_lines(gin_bindings: Sequence[str] | None) -> list[str]:
    """Takes one binding, or several."""
    lines = [gin_bindings] if isinstance(gin_bindings, str | Mapping) else list(gin_bindings or ())
    for line in lines:
        if not isinstance(line, str):
            raise InputError(
                f"gin_bindings takes lines of gin, not a {type(line).__name__}. Write each as "
                """text, as in ["DQNAgent.gamma = 0.9", "create_agent.agent_name = 'dqn'"]."""
            )
    return lines


def _bind(binding: Binding, order: int) -> None:
    scope, name, value = binding.scope, binding.name, binding.value
    if name:
        selector = selector_of(binding.owner)
        dropped = dropped_settings(gin_internals.CONFIGURABLES[selector].wrapped)
        if not (name in dropped or bindings.can_bind(selector, name)):
            raise binding.mistake(suggestions.for_parameter(binding))
    else:
        scope, selector, name = binding.macro_name, bindings.MACRO, "value"
    is_on_command_line = binding.file is None and binding.line > 0
    is_preset = binding.file is not None and Path(binding.file).is_relative_to(PRESETS)
    origin = inheritance.Origin(order, is_on_command_line, binding.is_quiet, is_preset)
    bind((scope, selector), name, value, origin)


def bind(target: gin_internals.Target, name: str, value: Any, origin: inheritance.Origin) -> None:
    owner = gin_internals.CONFIGURABLES[target[1]].wrapped
    if name not in dropped_settings(owner):
        is_network = Network in getattr(owner, "__mro__", ())
        inheritance.bind(target, name, hashable(value) if is_network else value, origin)
    # A run's config.gin lists every setting that its agent had at the time, mostly at its default.
    elif not origin.is_quiet and hashable(value) not in (vars(b).get(name) for b in owner.__mro__):
        notice(f"{owner.__name__} has no use for {name}, so its binding is left out.")


class _Parser(gin_internals.TokenParser):
    """Yields includes for gin to follow, and adds the bindings to `read`."""

    def __init__(
        self, text: str, file: str | None, delegate: Any, read: list[Binding], dopamine: Translation
    ) -> None:
        self._file, self._lines, self._line = file, text.split("\n"), 1
        self._gin_values, self._read, self._dopamine = delegate, read, dopamine
        with self._located(), self._syntax_explained():
            self.start(limits.checked_tokens(tokenize.generate_tokens(io.StringIO(text).readline)))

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
            if not self._dopamine.takes_import(statement.module, self._file):
                take_import(statement)
        elif isinstance(statement, config_parser.BindingStatement):
            self._read.append(self._binding(statement))
        return isinstance(statement, config_parser.IncludeStatement)

    def _binding(self, statement: Any) -> Binding:
        scope, typed, name, value, _ = statement
        if _UNDECODED in repr(value):
            raise InputError(_NOT_UTF8)
        binding = Binding(scope, typed, name, value, self._file, self._line)
        if not name:
            return binding
        if owner := self._dopamine.owner(typed):
            return binding._replace(owner=owner, written_owner=owner)
        if owner := find_owner(typed):
            return binding._replace(owner=owner, written_owner=typed)
        raise _unknown(typed, suggestions.for_owner(binding))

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
            # A block has a binding on each line. Any other statement is shown from its start.
            is_block = self._lines[self._line - 1].partition("#")[0].strip().endswith(":")
            if isinstance(error, IndentationError) or (isinstance(error, SyntaxError) and is_block):
                self._line = min(error.lineno or self._line, len(self._lines))
            raise InputError(_unreadable(self._lines[self._line - 1].strip(), error)) from None


def _unreadable(line: str, error: Exception) -> str:
    code = line.partition("#")[0].strip()
    if _UNDECODED in code or "\0" in line:
        return _NOT_UTF8
    cause = shorten(str(error.args[0]).rpartition("\n")[2].strip(" ."))
    cure = "A binding is a name and one Python literal, @reference or %macro: Runner.seed = 1"
    bare = re.fullmatch(r"([\w/.]+)\s*=\s*([A-Za-z_/~.][\w./:~-]*)", shorten(code))
    if bare and bare[2].lower() not in ("true", "false", "none"):
        cure += f"\nText needs quotes, also inside the shell's: \"{bare[1]}='{bare[2]}'\""
    return f"Cannot read `{shorten(line)}`. {cause[:1].upper()}{cause[1:]}. {cure}"


def _reraise(error: Exception, context: str) -> NoReturn:
    """Replaces gin's handler, which swaps an exception for a proxy and drops its cause."""
    if isinstance(error, RuntimeError) and str(error).startswith("Required bindings for"):
        raise InputError(f"{error}. Bind each of them.") from None
    call = re.fullmatch(r"(?:.*\.)??(\w+)(?:\.__init__)?\(\) missing .*?: (.*)", str(error))
    if isinstance(error, TypeError) and call and f"configurable '{call[1]}'" in context:
        name, missing = call[1], re.findall(r"'(\w+)'", call[2])
        cure = f"{name} needs a binding for {' and '.join(f'{name}.{key}' for key in missing)}."
        if _GIVEN_BY_THE_RUNNER.intersection(missing):
            cure = f"The runner calls {name} itself. Write @{name}, with no parentheses."
        raise InputError(cure) from None
    if not isinstance(error, InputError):
        error.add_note(context.strip("\n"))
    raise error


gin.utils.augment_exception_message_and_reraise = _reraise


def _unknown(name: str, cure: str) -> InputError:
    problem = f"Nothing configurable is called {name!r}. {cure}".strip()
    return InputError(
        f"{problem} A class of your own needs @gin.configurable, and the line "
        "`import your_module` first."
    )


@contextlib.contextmanager
def only_importing(modules: Collection[str] | None) -> Iterator[None]:
    """Refuses to import any others, since a run's or a policy's files may name any module."""
    token = importable.set(modules)
    try:
        yield
    finally:
        importable.reset(token)


def take_import(statement: Any) -> None:
    import_module(statement.module)
    gin_internals.store().imports.add(statement)


def import_all(names: str | Sequence[str]) -> None:
    for name in [names] if isinstance(names, str) else names:
        import_module(name.removesuffix(".py"))


def import_module(name: str) -> None:
    """Imports a module that the user named. An exception from inside it keeps its traceback."""
    if name.startswith("__gin__"):
        raise InputError(
            "Gin's dynamic registration is not supported. Remove this line, and mark your classes "
            "with @gin.configurable."
        )
    if (allowed := importable.get()) is not None and not (name in allowed or name in sys.modules):
        raise InputError(
            f"The run or policy needs the module {name!r}, and its files never import code. If you "
            f"trust that module, add --imports={name}, or in Python imports=[{name!r}]."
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
