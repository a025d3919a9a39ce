"""Parses gin statements, and turns each mistake in them into a short message with its cure."""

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

from agents.errors import InputError, nearest, suggest
from runners.gin_config import bindings
from runners.gin_config.files import Reader

_importable: list[set[str]] = []


@contextlib.contextmanager
def fresh_config() -> Iterator[None]:
    """Empties gin's config, and checks whatever gin parses inside the block."""
    gin.clear_config()
    bindings.from_command_line.clear()
    with (
        mock.patch.object(gin_state, "_FILE_READERS", [(Reader().open, lambda name: True)]),
        mock.patch.object(config_parser, "ConfigParser", _CheckingParser),
        mock.patch.object(gin_state, "_FINALIZE_HOOKS", [_check_macros]),
    ):
        yield
    # Gin locks its config once parsed, but a notebook goes on defining classes.
    gin_state._set_config_is_locked(False)


class _CheckingParser(config_parser.ConfigParser):  # type: ignore[misc]
    def __init__(self, source: Any, delegate: Any) -> None:
        self._source = getattr(source, "name", None)
        with self._explained():
            super().__init__(source, delegate)

    def __iter__(self) -> Iterator[Any]:
        while True:
            with self._explained():
                statement = self.parse_statement()
            if statement is None:
                return
            with self._explained(statement.location.line_num):
                self._check(statement)
            yield statement

    def _maybe_parse_configurable_reference(self) -> Any:
        if self.current_token.string == "@":
            rest = self.current_token.line[self.current_token.end[1] :]
            if name := re.match(r"\s*(?:\w+/)*([\w.]+)", rest):
                _find_selector(name[1])
        return super()._maybe_parse_configurable_reference()

    def _check(self, statement: Any) -> None:
        if isinstance(statement, config_parser.ImportStatement):
            import_module(statement.module)
        elif isinstance(statement, config_parser.BlockDeclaration):
            _find_selector(statement.selector)
        elif isinstance(statement, config_parser.BindingStatement) and statement.arg_name:
            selector = _find_selector(statement.selector, statement.arg_name)
            _check_parameter(selector, statement)
            if self._source is None:
                bindings.from_command_line.add(((statement.scope, selector), statement.arg_name))

    @contextlib.contextmanager
    def _explained(self, line: int | None = None) -> Iterator[None]:
        """Explains the mistakes in gin's own text. `line` is given once a statement is parsed."""
        try:
            yield
        except InputError as error:
            message, line = error.message, line or self.current_token.start[0]
        except SyntaxError as error:
            if line is not None:
                raise
            message, line = _explain_syntax(error), error.lineno
        except tokenize.TokenError as error:
            message, line = "A bracket or a quote is never closed.", error.args[1][0] - 1
        else:
            return
        where = f"{self._source}, line {line}" if self._source else "In the bindings"
        raise InputError(f"{where}: {message}") from None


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
        return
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
        raise InputError(
            f"There is no module {name!r}. Start in the folder that holds it, or add that folder "
            "to PYTHONPATH."
        ) from None


def _known_names() -> list[str]:
    return [bindings.short_name(("", selector)) for selector, _ in gin_state._REGISTRY.items()]


def _find_selector(name: str, parameter: str = "") -> str:
    matches = gin_state._REGISTRY.matching_selectors(name)
    if len(matches) > 1:
        raise InputError(f"{name!r} could be {' or '.join(matches)}. Write the longer name.")
    if not matches:
        match = nearest(name, _known_names())
        cure = f"Did you mean {match}{'.' * bool(parameter)}{parameter}? " if match else ""
        raise InputError(
            f"Nothing configurable is called {name!r}. {cure}"
            "A class of your own needs the line `import your_module` first."
        )
    return str(matches[0])


def _check_parameter(selector: str, statement: Any) -> None:
    name, configurable = statement.arg_name, gin_state._REGISTRY[selector]
    if name in (configurable.denylist or ()):
        raise InputError(
            f"{statement.selector}.{name} is set by the runner, so it cannot be bound."
        )
    if gin_state._might_have_parameter(configurable.wrapped, name):
        return
    owners = [
        f"{bindings.short_name(('', other))}.{name}"
        for other, _ in gin_state._REGISTRY.items()
        if not other.startswith("gin.") and name in bindings.parameters(other)
    ]
    if owners:
        cure = f"Did you mean {' or '.join(owners[:3])}?"
    elif match := nearest(name, bindings.parameters(selector)):
        cure = f"Did you mean {statement.selector}.{match} = {statement.value!r}?"
    else:
        cure = suggest(name, bindings.parameters(selector))
    raise InputError(f"{statement.selector} has no parameter {name!r}. {cure}")


def _explain_syntax(error: SyntaxError) -> str:
    text = (error.text or "").strip()
    key, _, value = (part.strip() for part in text.partition("#")[0].partition("="))
    word = value.removesuffix("()")
    if odd := [character for character in key + value if not character.isascii()]:
        cure = f"Replace the character {odd[0]!a} with a plain quote, dash or space."
    elif not value:
        cure = "A binding looks like: DQNAgent.gamma = 0.99"
    elif word.lower() in ("true", "false", "none"):
        cure = f"Write: {key} = {word.capitalize()}"
    elif re.fullmatch(r"[A-Za-z_][\w.]*", word) and gin_state._REGISTRY.matching_selectors(word):
        cure = f"A reference starts with @. Write: {key} = @{value}"
    elif re.fullmatch(r"[A-Za-z_/~.][\w./:~-]*", value):
        cure = f"Text needs quotes, also inside the shell's. Write: \"{key}='{value}'\""
    else:
        cure = "A value is one Python literal, @reference or %macro, and a line holds one binding."
    return f"Cannot read `{text}`. {cure}"


def _check_macros(config: dict[bindings.Target, dict[str, Any]]) -> None:
    defined = [scope for scope, selector in config if selector == "gin.macro"]
    for reference in gin_state.iterate_references(config, to=gin_state.macro):
        if reference.config_key not in config:
            name = reference.config_key[0]
            cure = suggest(name, defined) if defined else ""
            raise InputError(f"The macro %{name} is never given a value. {cure}".strip())
