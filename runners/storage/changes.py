"""Compares a run's stored settings with those of the command that resumes it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from agents.components.schedules import Schedule
from agents.settings import is_fixed, is_stateful

_UNSET = "(unset)"


class Change(NamedTuple):
    setting: str
    old: Any
    new: Any
    is_allowed: bool

    def __str__(self) -> str:
        return f"{self.setting} from {_brief(self.old)} to {_brief(self.new)}"


def in_object(name: str, old: Any, new: Any, live: Any, fixed: bool = False) -> Iterator[Change]:
    """`old` and `new` are descriptions, and `live` is the object that `new` describes."""
    if old == new:
        return
    if _are_objects(old) and _are_objects(new) and len(old) == len(new):
        for before, after, item in zip(old, new, live, strict=True):
            scope = getattr(item, "binding_prefix", "")
            for change in in_object(name, before, after, item, fixed):
                yield change._replace(setting=scope + change.setting)
    elif not (_is_object(old) and _is_object(new)):
        yield Change(name, old, new, not fixed)
    elif old["class"] != new["class"]:
        yield Change(name, old, new, isinstance(live, Schedule) and not fixed)
    else:
        for field in sorted(old["fields"].keys() | new["fields"].keys()):
            value = getattr(live, field, None)
            # A field that the stored run lacks had its default, which is a class attribute.
            if field not in old["fields"] and value == getattr(type(live), field, value):
                continue
            before, after = old["fields"].get(field, _UNSET), new["fields"].get(field, _UNSET)
            comes_or_goes = is_stateful(type(live), field) and not _are_objects([before, after])
            cannot_change = fixed or is_fixed(type(live), field) or comes_or_goes
            yield from in_object(f"{new['class']}.{field}", before, after, value, cannot_change)


def in_bindings(old: dict[str, str], new: dict[str, str], is_allowed: bool) -> Iterator[Change]:
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield Change(name, old.get(name, _UNSET), new.get(name, _UNSET), is_allowed)


def _is_object(description: Any) -> bool:
    return isinstance(description, dict) and "class" in description


def _are_objects(description: Any) -> bool:
    return isinstance(description, list) and all(map(_is_object, description))


def _brief(description: Any) -> str:
    text = description["class"] if _is_object(description) else str(description)
    return text if len(text) <= 80 else text[:77] + "..."
