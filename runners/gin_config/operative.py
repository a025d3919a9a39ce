"""The bindings that a run uses: the config that repeats it, and a notice of all others."""

from collections.abc import Sequence
from typing import Any

import gin

from agents.errors import InputError, notice, suggest
from agents.settings import annotations, gin_internals, inheritance
from agents.settings.gin_internals import Config, Target
from agents.settings.inheritance import origin_of
from runners.gin_config import bindings
from runners.gin_config.bindings import CONSTANT, MACRO
from runners.gin_config.statements import selector_of

_RUNNERS = {
    "continuous_train_and_eval": "Runner",
    "continuous_train": "TrainRunner",
    "offline": "OfflineRunner",
}


def resolve(
    runner: Any = None, player_names: Sequence[str] = (), of_agent: Config | None = None
) -> Config:
    """Reports unused bindings, and returns those that repeat the run in any folder.

    `of_agent` stands for a `create_agent_fn` that gin cannot name.
    """
    config = _called()
    if runner is not None:
        _add_runner(config, runner)
    _report_unused(config, player_names)
    if of_agent:
        for target, values in of_agent.items():
            config.setdefault(target, {}).update(values)
        config = with_runner_values(config, {"create_agent_fn": None})
    _lift_common_values(config)
    # Left in, an inherited value would outrank a later binding without the scope.
    for (scope, selector), values in config.items():
        own = {name for source, name in inheritance.candidates((scope, selector)) if source[0]}
        outer = config.get(("", selector), {}) if scope else {}
        for name in [name for name in values if name in outer and name not in own]:
            if repr(values[name]) == repr(outer[name]):
                del values[name]
    # Flax copies modules outside their scope with every field given, which leaves empty entries.
    return {target: kept for target, kept in config.items() if kept}


def with_runner_values(config: Config, new: dict[str, Any]) -> Config:
    def replaced(values: dict[str, Any]) -> dict[str, Any]:
        return {name: new.get(name, value) for name, value in values.items()}

    return {t: replaced(values) if _is_runner(t) else values for t, values in config.items()}


def _is_runner(target: Target) -> bool:
    _, selector = target
    return selector_of("Runner") in inheritance.lineage(selector)


def _lift_common_values(config: Config) -> None:
    """Copies out of their scopes the values that all calls share, as a game's players do."""
    for selector in {selector for _, selector in config} - {MACRO, CONSTANT}:
        calls = [values for (_, other), values in config.items() if other == selector]
        if len(calls) > 1 and ("", selector) not in config:
            config["", selector] = {
                name: value
                for name, value in calls[0].items()
                if all(name in other and repr(other[name]) == repr(value) for other in calls)
                and not _reaches_others(config, selector, name)
            }


def _reaches_others(config: Config, selector: str, name: str) -> bool:
    """Returns whether a subclass that leaves this parameter unbound would inherit it."""
    return any(
        name not in values and selector in inheritance.lineage(other)
        for (_, other), values in config.items()
    )


def _called() -> Config:
    """Returns gin's operative config, with the configurables that are only called later."""
    config = {target: dict(values) for target, values in gin_internals.OPERATIVE_BINDINGS.items()}
    pending = list(gin.config.iterate_references(config))
    while pending:
        if (target := pending.pop().config_key) not in config:
            config[target] = inheritance.values(target)
            pending.extend(gin.config.iterate_references(config[target]))
    return config


def _add_runner(config: Config, runner: Any) -> None:
    """Adds what Python code chose by the runner's class and arguments, which gin does not see."""
    config["", selector_of("create_runner")] = {"schedule": runner.schedule}
    owner = selector_of(_RUNNERS[runner.schedule])
    values = config.setdefault(("", owner), {})
    for name in annotations(gin_internals.CONFIGURABLES[owner].wrapped):
        value = getattr(runner, name)
        if not any(gin.config.iterate_references(values.get(name))):
            values[name] = value
    for target, values in config.items():
        if _is_runner(target):
            values.pop("base_dir", None)


def _report_unused(config: Config, player_names: Sequence[str]) -> None:
    """Refuses a scope that nothing enters, and gives one notice for all other unused bindings."""
    used, outranked = set(), {}
    for target in config:
        reaching = inheritance.candidates(target)
        winners = {name: (source, name) for source, name in reaching}
        for binding in reaching:
            _, name = binding
            winner = winners[name]
            # To be overridden by a later binding is to be expected, but not by an earlier one.
            if origin_of(*winner).order >= origin_of(*binding).order:
                used.add(binding)
            else:
                outranked[binding] = f" ({bindings.key(*winner)} outranks it)"
    chooser = ("", selector_of("create_runner"))
    if chooser in config and chooser not in gin_internals.OPERATIVE_BINDINGS:
        used -= {(chooser, "schedule")} if inheritance.values(chooser) != config[chooser] else set()

    entered = [
        *config,
        *(r.config_key for r in gin.config.iterate_references(gin_internals.BINDINGS)),
    ]
    paths = [scope.split("/") for scope, kind in entered if kind not in (MACRO, CONSTANT)]
    scopes = {"/".join(path[: depth + 1]) for path in paths for depth in range(len(path))}
    scopes |= {"", bindings.EVALUATION_SCOPE}
    unused = []
    for target, values in gin_internals.BINDINGS.items():
        for name in values:
            if (binding := (target, name)) in used or origin_of(*binding).is_quiet:
                continue
            if target[1] == MACRO:
                unused.append(f"the macro {target[0]}")
            elif target[0] in scopes:
                unused.append(bindings.key(*binding) + outranked.get(binding, ""))
            else:
                cure = suggest(target[0], scopes - {""})
                if player_names:
                    cure += f"\nThe players are: {', '.join(player_names)}."
                raise InputError(
                    f"{bindings.key(*binding)} is bound in the scope {target[0]!r}, which nothing "
                    f"enters. {cure}"
                )
    if unused:
        notice(f"nothing in this run uses {', '.join(unused)}.")
