"""A gin config as plain text, which can be stored, sent to another process and bound again."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gin
import numpy as np
from gin import config_parser

from agents.errors import InputError
from agents.settings import credentials, gin_internals, inheritance
from agents.settings.gin_internals import Config
from runners.gin_config import bindings, parsing

Texts = Mapping[str, str]  # Gin values by key, such as {'eval/TimeLimit.max_episode_steps': '9'}.
CREDENTIAL = "a credential"
_UNIMPORTABLE = {"__main__", "__mp_main__", "builtins"}


@dataclasses.dataclass(frozen=True)
class Reference:
    """An `@reference` or a `%macro` that has not been looked up, so nothing need be imported."""

    text: str

    def __repr__(self) -> str:
        return self.text

    @property
    def name(self) -> str:
        return self.text[1:].removesuffix("()")


@dataclasses.dataclass(frozen=True)
class FrozenConfig:
    """Only the first three fields reach a file.

    Attributes:
        left_out: What `texts` lacks, by key: 'a credential', or the name of a Python object.
        secrets: The whole text of each binding that holds a credential.
        objects: Bound values that are no gin text.
        origins: Decide among bindings that reach one parameter. A resolved config needs none.
    """

    texts: Texts = dataclasses.field(default_factory=dict)
    imports: tuple[str, ...] = ()
    left_out: Texts = dataclasses.field(default_factory=dict)
    secrets: Texts = dataclasses.field(default_factory=dict, repr=False)
    objects: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    origins: Mapping[str, inheritance.Origin] | None = None

    def bind(self, skips_unknown: bool = False) -> None:
        """Imports its modules, and adds its bindings to gin's present config."""
        for module in self.imports:
            statement = config_parser.ImportStatement(module, False, None, None)
            parsing.take_import(statement)
        values = {key: parse(text) for key, text in {**self.texts, **self.secrets}.items()}
        for key, value in values.items():
            try:
                self._bind(key, _mapped(for_gin(value), _with_constant_inlined))
            except InputError:
                if not skips_unknown:
                    raise
        for key, value in self.objects.items():
            self._bind(key, value)

    def without_credentials(self) -> "FrozenConfig":
        texts = public_texts(self.texts)
        whole = with_macros_inlined(self.texts)
        secrets = {key: text for key, text in whole.items() if texts.get(key) != self.texts[key]}
        left_out = {**self.left_out, **dict.fromkeys(secrets, CREDENTIAL)}
        return dataclasses.replace(self, texts=texts, secrets=secrets, left_out=left_out)

    def as_file(self) -> str:
        """Returns the text of a gin file, with a paragraph for each configurable."""

        def owner(key: str) -> list[str]:
            return [] if _is_macro(key) else key.rpartition(".")[0].lower().split("/")[::-1]

        def reason(kind: str) -> str:
            return "it is secret" if kind == CREDENTIAL else "gin cannot express it"

        keys = sorted(self.texts, key=lambda key: (owner(key), key))
        paragraphs = [
            [f"# Left out, as {reason(v)}: {k} = {v}" for k, v in self.left_out.items()],
            [f"import {module}" for module in self.imports],
            *([f"{k} = {self.texts[k]}" for k in own] for _, own in itertools.groupby(keys, owner)),
        ]
        return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"

    def _bind(self, key: str, value: Any) -> None:
        scope, _, last = key.rpartition("/")
        owner, _, name = last.rpartition(".")
        target = (scope, _selector(owner)) if owner else (key, bindings.MACRO)
        origin = (self.origins or {}).get(key, inheritance.Origin(is_quiet=True))
        parsing.bind(target, name if owner else "value", value, origin)


def freeze(config: Config | None = None) -> FrozenConfig:
    """Freezes resolved bindings or, by default, all that gin has loaded."""
    given = gin_internals.BINDINGS if config is None else config
    texts, objects, origins = {}, {}, {}
    for target, values in given.items():
        for name, value in values.items():
            key, value = bindings.key(target, name), _mapped(value, _with_constant_inlined)
            origins[key] = inheritance.origin_of(target, name)
            if gin_internals.is_literal(value):
                texts[key] = repr(value)
            else:
                objects[key] = value
    modules = {own for own in bindings.modules_of(given) if not bindings.is_built_in(own)}
    modules = modules & sys.modules.keys() - _UNIMPORTABLE
    modules |= {own.module for own in gin_internals.store().imports}
    frozen = FrozenConfig(texts, tuple(sorted(modules)), objects=objects)
    return dataclasses.replace(frozen, origins=origins) if config is None else frozen


def read_file(text: str) -> FrozenConfig:
    """Reads a file of imports and bindings, and neither imports nor checks anything."""
    read = list(gin_internals.plain_parser(text, _Unresolved()))
    texts = {
        ".".join(filter(None, (f"{s.scope}/{s.selector}".lstrip("/"), s.arg_name))): repr(s.value)
        for s in read
        if isinstance(s, config_parser.BindingStatement)
    }
    imports = (own.module for own in read if isinstance(own, config_parser.ImportStatement))
    return FrozenConfig(texts, tuple(imports), origins={})


@functools.lru_cache(4096)
def parse(text: str) -> Any:
    """Returns a gin value, with a `Reference` for each reference and macro. Do not change it."""
    return gin_internals.plain_parser(text, _Unresolved()).parse_value()


def for_gin(value: Any) -> Any:
    """Looks up the references in a parsed value."""

    def look_up(item: Any) -> Any:
        if not isinstance(item, Reference):
            return item
        if item.text.startswith("%"):
            return gin.config.ParserDelegate().macro(item.name)
        scope, _, owner = item.name.rpartition("/")
        return bindings.reference(_selector(owner), item.text.endswith("()"), scope)

    return _mapped(value, look_up)


def with_macros_inlined(texts: Texts) -> dict[str, str]:
    """Returns the bindings that are no macros, each with its macros' values in it."""

    def inline(item: Any) -> Any:
        is_known = isinstance(item, Reference) and item.text[0] == "%" and item.name in texts
        return _mapped(parse(texts[item.name]), inline) if is_known else item

    return {
        key: repr(_mapped(parse(text), inline)) if "%" in text else text
        for key, text in texts.items()
        if not _is_macro(key)
    }


def public_texts(texts: Texts) -> dict[str, str]:
    """Returns the bindings without credentials, and with only the macros that they then use."""
    public = {}
    for key, text in with_macros_inlined(texts).items():
        value, names = parse(text), [key, *macros_in(texts[key])]
        if not any(credentials.is_credential(name, value) for name in names):
            shown = credentials.removed_from(value)
            public[key] = texts[key] if shown == value else repr(shown)
    pending = list(public.values())
    while pending:
        for name in macros_in(pending.pop()) & texts.keys() - public.keys():
            public[name] = texts[name]
            pending.append(texts[name])
    return public


def comparable_texts(texts: Texts) -> dict[str, str]:
    """Also leaves out a credential that is blank, so that giving one later is no change."""
    return {
        key: text
        for key, text in public_texts(texts).items()
        if text not in ("None", "''") or not credentials.is_credential(key, "any")
    }


def references_in(value: Any) -> Iterator[Reference]:
    if isinstance(value, Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references_in(item)


class _Unresolved(config_parser.ParserDelegate):  # type: ignore[misc]
    def configurable_reference(self, scoped_name: str, evaluate: bool) -> Reference:
        return Reference(f"@{scoped_name}{'()' if evaluate else ''}")

    def macro(self, name: str) -> Reference:
        return Reference(f"%{name}")


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, function) for key, item in value.items()}
    return function(value)


def _with_constant_inlined(item: Any) -> Any:
    """Only the user's script may know a `gin.constant`, so its value takes its place."""
    value = item
    if isinstance(item, gin.config.ConfigurableReference):
        name, selector = item.config_key
        value = gin_internals.CONSTANTS[name] if selector == bindings.CONSTANT else item
    value = _mapped(value, lambda own: own.item() if isinstance(own, np.generic) else own)
    return value if gin_internals.is_literal(value) else item


def _is_macro(key: str) -> bool:
    return "." not in key.rpartition("/")[2]


def macros_in(text: str) -> set[str]:
    return {own.name for own in references_in(parse(text)) if own.text.startswith("%")}


def _selector(owner: str) -> str:
    if known := owner if bindings.is_registered(owner) else bindings.find_owner(owner):
        return bindings.selector_of(known)
    raise InputError(
        f"Nothing configurable is called {owner!r}. Define it first, or name its module with "
        "--imports or imports=."
    )
