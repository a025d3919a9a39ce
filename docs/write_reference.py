"""Prints the reference of every configurable: python docs/write_reference.py > docs/reference.md"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import runners.run_experiment  # noqa: F401 (It registers every configurable.)
from agents import settings
from agents.settings import gin_internals

_INTRODUCTION = """\
# Reference

Every configurable, as `docs/write_reference.py` reads it from the code. A class lists what it adds
to its parent or changes. A *fixed* parameter cannot change when a run [resumes](runs.md). Runs that
differ only in *traced* ones share a program in a [sweep](sweeps.md). A number with no limit
beside it has [that of its type](configuration.md#limits).
"""
# A configurable goes under the first heading that has a prefix of its module.
_HEADINGS = {
    "Running": (
        "runners.experiment.runner",
        "runners.experiment.run_settings",
        "runners.experiment.building.agent",
    ),
    "Hooks": ("runners.experiment.hooks",),
    "Environments": ("runners.environments",),
    "Value agents": ("agents.value",),
    "Actor-critics": ("agents.actor_critic",),
    "World models": ("agents.world_model",),
    "Offline agents": ("agents.offline",),
    "Networks": ("agents.networks",),
    "Several players": (
        "agents.multi_agent",
        "runners.experiment.building.team",
        "runners.experiment.building.opponents",
    ),
    "Imitation": ("agents.imitation",),
    "Replay, resets, optimizers, schedules and noise": ("agents",),
}


class Parameter(NamedTuple):
    kind: str
    default: str
    marks: str


def show(value: Any) -> str:
    if not dataclasses.is_dataclass(value):
        return repr(value)
    defaults = {field.name: field.default for field in dataclasses.fields(value)}
    own = {name: getattr(value, name) for name in settings.annotations(type(value))}
    changed = (f"{name}={show(v)}" for name, v in own.items() if v != defaults[name])
    return f"{type(value).__name__}({', '.join(changed)})"


def kind_of(annotation: Any) -> str:
    if annotation is Any:
        return "any value"
    return settings.describe_type(annotation).replace("an @reference to ", "")


def parameters(own: Any) -> dict[str, Parameter]:
    target, found = own.wrapped, {}
    if inspect.isclass(target):
        for field in dataclasses.fields(target):
            if field.name in (annotations := settings.annotations(target)):
                has_factory = field.default_factory is not dataclasses.MISSING
                default = field.default_factory() if has_factory else field.default
                marks = ["fixed"] if settings.is_fixed(target, field.name) else []
                if settings.is_traced(target, field.name):
                    marks.append("traced")
                found[field.name] = annotations[field.name], default, " ".join(marks)
    else:
        for name, given in inspect.signature(target).parameters.items():
            if given.kind is not given.VAR_KEYWORD:
                found[name] = given.annotation, given.default, ""
    return {
        name: Parameter(
            kind_of(kind), "" if default is dataclasses.MISSING else show(default), marks
        )
        for name, (kind, default, marks) in found.items()
        if name in (own.allowlist or found) and name not in (own.denylist or ())
    }


def documentation(target: Any) -> tuple[str, dict[str, str]]:
    """Returns a docstring's prose, and the entries of its Args or Attributes."""
    text = inspect.cleandoc(target.__doc__ or "")
    prose, *listed = re.split(r"\n\n(?:Args|Attributes):\n", text)
    # Equations that end a docstring lose their indentation, which Markdown needs.
    start, _, last = prose.rpartition("\n\n")
    if start and " = " in last and not last.endswith("."):
        prose = f"{start}\n\n{textwrap.indent(textwrap.dedent(last), '    ')}"
    entries = re.findall(r"^    \**(\w+): (.*(?:\n {8}.*)*)", "".join(listed), re.MULTILINE)
    is_generated = prose.startswith(f"{target.__name__}(")
    return "" if is_generated else prose, {name: " ".join(own.split()) for name, own in entries}


def section(own: Any, known: dict[Any, Any]) -> Iterator[str]:
    bases = getattr(own.wrapped, "__mro__", ())[1:]
    parent = next((known[base] for base in bases if base in known), None)
    inherited = parameters(parent) if parent else {}
    prose, meanings = documentation(own.wrapped)
    yield f"### {own.name}"
    yield prose
    unbindable = [
        base for base in bases if base not in known and base.__module__.startswith("agents")
    ]
    for base in unbindable if parent is None else ():
        new = set(vars(base).get("__annotations__", ())) & set(parameters(own))
        if any(f"`{name}`" in (base.__doc__ or "") for name in new):
            yield documentation(base)[0]
    if parent:
        yield f"It takes all parameters of [{parent.name}](#{parent.name.lower()})."
    rows = [
        f"| `{name}` | {row.default and f'`{row.default}`'} | {row.kind}"
        f"{row.marks and f'; *{row.marks}*'}. {meanings.get(name, '')}".rstrip()
        + " |"
        for name, row in parameters(own).items()
        if row != inherited.get(name)
    ]
    if rows:
        yield "\n".join(["| Parameter | Default | Takes |", "|---|---|---|", *rows])


def page() -> Iterator[str]:
    known = {own.wrapped: own for _, own in gin_internals.CONFIGURABLES.items()}
    left = sorted(
        known.values(), key=lambda own: (len(getattr(own.wrapped, "__mro__", ())), own.name)
    )
    yield _INTRODUCTION.rstrip()
    for heading, prefixes in _HEADINGS.items():
        yield f"## {heading}"
        for own in [own for own in left if own.wrapped.__module__.startswith(prefixes)]:
            left.remove(own)
            yield from section(own, known)
    assert not [own.name for own in left if own.wrapped.__module__.startswith("runners")]


if __name__ == "__main__":
    print("\n\n".join(filter(None, page())))
