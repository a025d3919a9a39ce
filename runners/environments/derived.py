"""Refuses a parameter of an environment that another was computed from, once and for all."""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agents.errors import InputError

Derived = Mapping[str, Collection[str]]  # What each attribute was computed from.

# Gymnax writes these out as numbers, so its source does not show it.
OF_GYMNAX_CARTPOLE: Derived = {
    "total_mass": ("masscart", "masspole"),
    "polemass_length": ("masspole", "length"),
}


def check(names: Collection[str], derived: Derived) -> None:
    for attribute, sources in derived.items():
        if attribute not in names and (name := next((n for n in names if n in sources), None)):
            raise InputError(
                f"The environment has computed {attribute} from {name}, and would keep that as "
                f"environment_parameters.{name} changes. Compute {attribute} again in a "
                "subclass's `reset` or, if both are fixed numbers, bind it too."
            )


def of_constructor(env: Any) -> Derived:
    """Returns the attributes that `__init__` computes from others, and `reset` leaves alone."""
    renewed = {name for name, _ in _assignments(type(env), "reset")}
    return {name: own for name, own in _assignments(type(env), "__init__") if name not in renewed}


def _assignments(cls: type, method: str) -> Iterator[tuple[str, set[str]]]:
    """Yields each `self.name = ...`. Where it is arithmetic, the attributes in it come too."""
    for function in (vars(base)[method] for base in cls.__mro__ if method in vars(base)):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                if isinstance(node, ast.Assign):
                    read = _of_self(node.value) if isinstance(node.value, ast.BinOp) else set()
                    yield from ((name, read) for own in node.targets for name in _of_self(own))


def _of_self(tree: ast.AST) -> set[str]:
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if getattr(node.value, "id", None) == "self"}
