"""Compares a run's stored settings with those of the command that resumes it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from agents.agent import Agent
from agents.components.schedules import Schedule
from agents.settings import Settings, is_fixed, is_stateful
from runners.run_spec.spec import Described, RunSpec

UNSET = "(unset)"


class Change(NamedTuple):
    """`is_allowed` says whether a run can resume with it."""

    setting: str
    old: Any
    new: Any
    is_allowed: bool = True

    def __str__(self) -> str:
        return f"{self.setting} from {_brief(self.old)} to {_brief(self.new)}"

    def is_among(self, runner_fields: Collection[str]) -> bool:
        owner, _, name = self.setting.partition(".")
        return owner == "Runner" and name in runner_fields


def between(old: RunSpec, new: RunSpec, settings: Settings, agent: Agent) -> list[Change]:
    """`settings` and `agent` were built from `new`, and say which of their fields are fixed."""

    def made(spec: RunSpec) -> Described:
        own = {**spec.made_by_factory, **(spec.factory_arguments or {})}
        return {f"the environment's {key}": text for key, text in own.items()}

    def files(spec: RunSpec) -> Described:
        of_dataset = {f"the dataset's {key}": own for key, own in (spec.dataset or {}).items()}
        return of_dataset | {f"the checksum of {key}": own for key, own in spec.checksums.items()}

    runners = ({"class": "Runner", "fields": spec.runner} for spec in (old, new))
    both_evaluate = old.evaluation and new.evaluation
    return [
        *_in_texts(made(old), made(new), is_allowed=False),
        *_in_texts(old.environment, new.environment, is_allowed=False),
        *_in_object("Runner", next(runners), next(runners), settings),
        *_in_object("create_agent.agent_name", old.agent, new.agent, agent),
        *_in_texts(files(old), files(new), is_allowed=False),
        *(_in_texts(old.evaluation, new.evaluation, is_allowed=True) if both_evaluate else ()),
        *_in_texts(old.own_bindings, new.own_bindings, is_allowed=True),
    ]


def _in_object(name: str, old: Any, new: Any, live: Any, fixed: bool = False) -> Iterator[Change]:
    """`old` and `new` are descriptions, and `live` is the object that `new` describes."""
    if old == new:
        return
    if _are_objects(old) and _are_objects(new) and len(old) == len(new):
        for before, after, item in zip(old, new, live, strict=True):
            scope = getattr(item, "binding_prefix", "")
            for change in _in_object(name, before, after, item, fixed):
                yield change._replace(setting=scope + change.setting)
    elif not (_is_object(old) and _is_object(new)):
        yield Change(name, old, new, not fixed)
    elif old["class"] != new["class"]:
        yield Change(name, old, new, isinstance(live, Schedule) and not fixed)
    else:
        for field in sorted(old["fields"].keys() | new["fields"].keys()):
            value = getattr(live, field, None)
            before, after = old["fields"].get(field, UNSET), new["fields"].get(field, UNSET)
            comes_or_goes = is_stateful(type(live), field) and not _are_objects([before, after])
            cannot_change = fixed or is_fixed(type(live), field) or comes_or_goes
            owner = "Player" if new["class"] == "Seat" else new["class"]
            yield from _in_object(f"{owner}.{field}", before, after, value, cannot_change)


def _in_texts(old: Mapping[str, Any], new: Mapping[str, Any], is_allowed: bool) -> Iterator[Change]:
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield Change(name, old.get(name, UNSET), new.get(name, UNSET), is_allowed)


def _is_object(description: Any) -> bool:
    return isinstance(description, dict) and "class" in description


def _are_objects(description: Any) -> bool:
    return isinstance(description, list) and all(map(_is_object, description))


def _brief(description: Any) -> str:
    text = description["class"] if _is_object(description) else str(description)
    return text if len(text) <= 80 else text[:77] + "..."
