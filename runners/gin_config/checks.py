"""Finds the mistakes in bindings that show before anything is built."""

from collections.abc import Sequence

from gin import config as gin_state

from agents.errors import InputError, nearest, suggest
from runners.gin_config import bindings
from runners.gin_config.statements import Binding, selector_of


def check_parameter(binding: Binding) -> None:
    selector, name = selector_of(binding.owner), binding.name
    configurable, allowed = gin_state._REGISTRY[selector], bindings.parameters(selector)
    if gin_state._might_have_parameter(configurable.wrapped, name):
        if name not in (configurable.denylist or ()) and name in (configurable.allowlist or [name]):
            return
        problem = f"{binding.key} is set by its caller, so it cannot be bound."
        raise binding.mistake(f"{problem} {_elsewhere(name)}".strip())
    cure = _elsewhere(name)
    if not cure and (match := nearest(name, allowed)):
        cure = f"Did you mean {binding.owner}.{match} = {binding.value!r}?"
    raise binding.mistake(
        f"{binding.owner} has no parameter {name!r}. {cure or suggest(name, allowed)}"
    )


def _elsewhere(name: str) -> str:
    """Returns a sentence with the most general configurables that have this parameter, if any."""
    owners = [
        selector
        for selector, _ in gin_state._REGISTRY.items()
        if not selector.startswith("gin.") and name in bindings.parameters(selector)
    ]
    keys = [
        f"{bindings.short_name(('', owner))}.{name}"
        for owner in owners
        if not set(bindings.lineage(owner)[:-1]) & set(owners)
    ]
    keys.sort(key=lambda key: not key.startswith(("DQNAgent.", "Adam.", "RMSProp.")))
    return f"Did you mean {' or '.join(keys[:4])}?" if keys else ""


def macro_name(binding: Binding) -> str:
    return f"{binding.scope}/{binding.owner}".lstrip("/")


def check_values(read: Sequence[Binding]) -> None:
    """Checks the macros and references, once gin has all of these bindings."""
    defined = {macro_name(binding) for binding in read if not binding.name}
    used = {ref.config_key[0] for ref in gin_state.iterate_references([b.value for b in read])}
    for binding in read:
        is_stray = not binding.name and binding.file is None and macro_name(binding) not in used
        if is_stray and (cure := _elsewhere(binding.owner)):
            raise binding.mistake(f"{binding.owner} needs its class in front. {cure}")
    finished: set[bindings.Target] = set()
    for target, values in list(gin_state._CONFIG.items()):
        for name, value in values.items():
            for reference in gin_state.iterate_references(value):
                macro, kind = reference.config_key
                if kind == bindings.MACRO and macro not in defined:
                    cure = suggest(macro, defined) if defined else f"Bind it: {macro} = ..."
                    raise InputError(f"The macro %{macro} is never given a value. {cure}")
                if (macro, kind) == ("gin.REQUIRED", bindings.CONSTANT):
                    key = bindings.key(target, name)
                    raise InputError(f"{key} is %gin.REQUIRED. Bind it to a value.")
        _check_no_cycle([target], finished)


def _check_no_cycle(path: list[bindings.Target], finished: set[bindings.Target]) -> None:
    scope, _ = target = path[-1]
    if target in path[:-1]:
        cycle = " -> ".join(map(bindings.short_name, path[path.index(target) :]))
        raise InputError(
            f"These bindings need themselves: {cycle}. Change one, or give the inner reference a "
            "scope of its own."
        )
    if target not in finished:
        for reference in gin_state.iterate_references(bindings.values(target)):
            if reference.evaluate:
                inner_scope, inner_selector = reference.config_key
                _check_no_cycle([*path, (inner_scope or scope, inner_selector)], finished)
        finished.add(target)
