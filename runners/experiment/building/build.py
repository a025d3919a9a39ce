"""Builds the run that a spec describes, and completes the spec with what that has shown."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import gin

from agents.agent import AGENTS, LEARNERS, Agent
from agents.errors import InputError, shorten
from agents.imitation.wrapper import Wrapper
from agents.multi_agent.team.team import Team
from agents.policy import description, upgrade
from agents.settings import annotations, credentials, gin_internals
from agents.settings.gin_internals import Config
from agents.settings.settings import given_fields, recording_reads
from agents.settings.traced import with_numbers
from runners.drivers.compiled import CompiledDriver
from runners.environments.compiled.gymnax_style import GymnaxEnvironment
from runners.environments.gym import create_gym_environment
from runners.environments.spec import EnvironmentSpec
from runners.experiment import initial_policy
from runners.experiment.building import devices, effects
from runners.experiment.building.parts import OfflineParts, OnlineParts, Parts
from runners.experiment.experiment import Experiment, settings_of
from runners.experiment.run import Hook
from runners.experiment.run_settings import Location
from runners.gin_config import bindings, frozen, operative
from runners.gin_config.bindings import selector_of
from runners.run_spec import code, settings, tasks
from runners.run_spec.spec import CODE_FIELDS, RUNNER_NAMES, RunSpec
from runners.storage import folder, records
from runners.support import hosts, nan_switch
from runners.support.errors import failing_on_exit
from runners.support.process_settings import tune_process
from runners.support.time_limit import deadline_after


def build(
    spec: RunSpec, base_dir: Location | None = None, traces: bool = True, trains: bool = True
) -> Experiment:
    """Opens the environments and checks all parts, under a gin config of the run's own.

    It writes nothing. Tracing takes most of the time, and may be left out for a run whose program
    has been checked with other numbers. A stored run that is only looked at is built without
    `trains`, so that it opens even if its environment would be refused today.
    """
    with gin_internals.using() as store, failing_on_exit(), contextlib.ExitStack() as opened:
        spec.config.bind()
        own = settings_of(spec)
        deadline = deadline_after(own.max_wall_seconds, time.time())
        location = base_dir or own.base_dir
        path = folder.local(os.fspath(location)) if location else None
        tune_process()
        with devices.explained(own), recording_reads(), nan_switch.turned_off():
            kind = OfflineParts if spec.schedule == "offline" else OnlineParts
            parts = kind(own, path, opened, traces, trains)
        binds_objects, spec = bool(spec.config.objects), _resolve(spec, parts)
        of_environment = tasks.modules(spec) | _modules_of(own.create_environment_fn)
        modules = code.own_modules(of_environment | _modules_used(spec))
        if code.SCRIPT in modules:
            modules |= code.in_script(_used_in_script(spec, own.create_environment_fn))
        if not binds_objects:
            _name_environments(spec, parts)
        group = hosts.of_new_runs()
        new_folder = Path(group.of_first(str(_new_folder(spec, parts.agent.unwrapped))))
        return Experiment(
            spec=spec,
            settings=with_numbers(own, {"num_envs": parts.num_envs}),
            folder=path or new_folder,
            agent=parts.agent,
            driver=parts.driver,
            evaluation=parts.evaluation,
            dataset=parts.dataset,
            gin_store=store,
            modules=modules,
            packages=records.packages_of(of_environment),
            deadline=deadline,
            debugs_nans=own.debug_nans or nan_switch.is_on(),
            hosts=group,
            close=opened.pop_all().close,
        )


def _name_environments(spec: RunSpec, parts: Parts) -> None:
    """Lets runs share the programs of a task of gymnax's own that plain values describe in full."""
    name = str((spec.environment, spec.evaluation, spec.runner["max_steps_per_episode"]))
    has_own_factory = parts.settings.create_environment_fn not in (None, create_gym_environment)
    if has_own_factory or spec.factory_arguments or "@" in name:
        return
    for driver in (parts.driver, parts.evaluation and parts.evaluation.driver):
        own = driver.environments.environment if isinstance(driver, CompiledDriver) else None
        if isinstance(driver, CompiledDriver) and isinstance(own, GymnaxEnvironment):
            driver.name = name if type(own.env).__module__.startswith("gymnax.") else None


def _new_folder(spec: RunSpec, agent: object) -> Path:
    return folder.new_folder(f"{type(agent).__name__}_{settings.environment_label(spec)}")


def _resolve(spec: RunSpec, parts: Parts) -> RunSpec:
    """Call it under the run's gin config. A spec that was resolved before keeps its bindings."""
    # A stored run's agent is rebuilt with every field given, so none shows what the user typed.
    is_new = not spec.agent
    own, data = parts.settings, parts.dataset
    names = [name for name in annotations(type(own)) if name not in ("base_dir", "create_agent_fn")]
    runner = {name: _plain(getattr(own, name)) for name in names}
    config = spec.config if spec.is_resolved else _used_config(spec, parts)
    agent = upgrade.with_later_fields(description.describe(parts.agent))
    environment, evaluation = map(frozen.comparable_texts, parts.made_with.values())
    own_bindings = settings.own_bindings(config, agent, [*environment, *evaluation])
    # Gin has no text for these values, so a checksum must tell them apart.
    of_task, of_method = _constants_in({**environment, **evaluation}), _constants_in(own_bindings)
    constants = {key: type(value).__name__ for key, value in (of_task | of_method).items()}
    makers = {key.rpartition(".")[0] for key in (*environment, *evaluation)}
    for key in config.left_out.keys() & spec.config.objects.keys():
        if key.rpartition(".")[0] in makers:
            of_task[key] = spec.config.objects[key]
    spec = dataclasses.replace(
        spec,
        config=dataclasses.replace(config, left_out={**config.left_out, **constants}),
        runner={**runner, "num_envs": parts.num_envs, "evaluates": own.evaluates},
        agent=agent,
        environment=environment,
        evaluation=evaluation,
        factory_arguments=_as_arguments(of_task),
        own_bindings=own_bindings | {key: repr(_as_text(own)) for key, own in of_method.items()},
        checksums=_checksums(parts),
        schedule_end=parts.schedule_end or spec.schedule_end,
        unused=effects.unused_settings(parts.driver.loop, is_new) if parts.traces else {},
    )
    if data:
        sizes = {"checksum": data.checksum, "steps": data.num_steps, "episodes": data.num_episodes}
        sizes |= {"info_checksum": data.info_checksum} if data.info_checksum else {}
        scores = data.reference_scores and list(data.reference_scores)
        spec = dataclasses.replace(spec, dataset=sizes, reference_scores=scores)
    if spec.has_unnamed_factory:
        made = parts.environment_spec
        arguments = _factory_arguments(own.create_environment_fn, made) | _as_arguments(of_task)
        spec = dataclasses.replace(
            spec, made_by_factory=dict(made.identity), factory_arguments=arguments
        )
    return spec


def _parts_of(function: Any) -> list[Any]:
    """Includes a partial's arguments, such as wrappers."""
    if isinstance(function, functools.partial):
        function = function.func, *function.args, *function.keywords.values()
    if isinstance(function, list | tuple):
        return [part for own in function for part in _parts_of(own)]
    return [function]


def _modules_of(function: Any) -> set[str]:
    return {module for part in _parts_of(function) if (module := getattr(part, "__module__", None))}


def _constants_in(texts: frozen.Texts) -> dict[str, Any]:
    """Returns those that are left in frozen bindings. An enum's name tells its value."""
    names = {name for text in texts.values() for name in frozen.macros_in(text)}
    found = {f"%{n}": gin_internals.CONSTANTS[n] for n in names if n in gin_internals.CONSTANTS}
    return {key: found[key] for key in sorted(found) if not isinstance(found[key], enum.Enum)}


def _modules_used(spec: RunSpec) -> set[str]:
    """Returns those that its config imports, and those of all that the run has called or holds."""
    called = bindings.modules_of({**gin_internals.OPERATIVE_BINDINGS, **gin_internals.BINDINGS})
    held = (own.get("module", "") for own in description.objects_in(spec.agent))
    return {*spec.config.imports, *called, *held}


def _used_in_script(spec: RunSpec, factory: Any) -> set[str]:
    """An id hides its environment's class, so any class there that takes steps counts."""
    defined = vars(sys.modules[code.SCRIPT]).items()
    names = {name for name, own in defined if isinstance(own, type) and hasattr(own, "step")}
    for part in description.objects_in(spec.agent):
        held = (own.get("function", "") for own in part["fields"].values() if isinstance(own, dict))
        names |= {own.rpartition(".")[2] for own in (part["class"], *held)}
    names |= {selector.rpartition(".")[2] for _, selector in gin_internals.OPERATIVE_BINDINGS}
    for part in _parts_of(factory):
        names.add(getattr(part, "__name__", type(part).__name__))
        names |= code.globals_read_by(part)
    return names - set(spec.runner["hooks"])


def _used_config(spec: RunSpec, parts: Parts) -> frozen.FrozenConfig:
    target = bindings.target_of(RUNNER_NAMES[spec.schedule])
    # The runner's plain values are in the spec, unless a macro or a reference gives them.
    called = gin_internals.OPERATIVE_BINDINGS[target]
    for name in called.keys() - CODE_FIELDS:
        if name == "base_dir" or not any(gin.config.iterate_references(called[name])):
            del called[name]
    given: Config = {target: dict(spec.objects)}
    create_agent = parts.settings.create_agent_fn
    if create_agent and not bindings.reference_to(create_agent):
        given = {**_bindings_for(parts.agent), target: {**spec.objects, "create_agent_fn": None}}
    chooser = bindings.target_of("create_runner")
    if gin.get_bindings(chooser[1]).get("schedule") in (None, spec.schedule):
        gin_internals.OPERATIVE_BINDINGS[chooser] = {"schedule": spec.schedule}
    config = operative.resolve(given, parts.agent.player_names, parts.traces)
    return operative.expressed(config).without_credentials()


def _checksums(parts: Parts) -> dict[str, str]:
    paths = {"Runner.initial_policy": parts.settings.initial_policy}
    for seat in parts.agent.seats if isinstance(parts.agent, Team) else ():
        paths[f"{seat.name}/Player.frozen_policy"] = seat.frozen_policy
    found = {}
    for key, path in paths.items():
        # A run that has begun no longer needs its initial policy.
        with contextlib.suppress(InputError):
            if path is not None:
                found[key] = initial_policy.checksum(path)[:16]
    return found


def _factory_arguments(factory: Any, made: EnvironmentSpec) -> dict[str, str]:
    """Returns a partial's arguments, and those that a function is seen to have passed on."""
    identity, given = dict(made.identity), dict[str, Any]()
    if isinstance(factory, functools.partial):
        names = inspect.signature(factory.func).parameters.values() if factory.args else ()
        named = [own.name for own in names if own.kind <= own.POSITIONAL_OR_KEYWORD]
        given = {named[i] if i < len(named) else str(i): v for i, v in enumerate(factory.args)}
        factory, given = factory.func, given | factory.keywords
    given = given if isinstance(factory, type) else dict(made.arguments) | given
    texts, known = _as_arguments(given), json.dumps(identity["name"])
    return {key: text for key, text in texts.items() if text not in (known, identity.get(key))}


def _as_arguments(given: dict[str, Any]) -> dict[str, str]:
    return {f"argument {k}": _as_text(v) for k, v in credentials.removed_from(given).items()}


def _as_text(value: Any) -> str:
    """Is the same for equal values in any process, so no object counts by its address."""

    def as_data(own: Any) -> Any:
        if isinstance(own, enum.Enum | os.PathLike) or hasattr(own, "__name__"):
            return getattr(own, "__name__", str(own))
        if hasattr(own, "tolist"):
            return own.tolist()
        fields = credentials.removed_from(dict(getattr(own, "__dict__", {})))
        return {
            type(own).__name__: {k: v for k, v in fields.items() if gin_internals.is_literal(v)}
        }

    try:
        text = json.dumps(value, default=as_data, sort_keys=True)
    except (TypeError, ValueError):
        return type(value).__name__
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    return text if shorten(text) == text else f"{text[:40]}... ({checksum})"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Hook):
        return type(value).__name__
    if callable(value):
        return bindings.reference_to(value) or repr(
            getattr(value, "__name__", type(value).__name__)
        )
    return value


def _bindings_for(agent: Agent, scope: str = "") -> Config:
    """Returns those that would build an agent that Python code has built, as Python's own values.

    What gin supplied is in its operative config already.
    """
    chooser = scope, selector_of("create_agent")
    if isinstance(agent, Team):
        by_player = (_bindings_for(own, name) for name, own in agent.players.learners.items())
        return {target: values for config in by_player for target, values in config.items()}
    if isinstance(agent, Wrapper):
        config = _bindings_for(agent.agent, scope)
        config[chooser] |= {"reward_signals": agent.reward_signals, "cloning": agent.cloning}
        return config
    config = {chooser: {"agent_name": name_of(type(agent))}}
    if selector := configurable_selector(type(agent)):
        given, bindable = given_fields(agent), bindings.parameters(selector)
        config[scope, selector] = {name: given[name] for name in given if name in bindable}
    return config


def name_of(cls: type[Agent]) -> str | type[Agent]:
    """Returns the `agent_name` that chooses a class: its registered name, or else itself."""
    return next((name for name, own in {**AGENTS, **LEARNERS}.items() if own is cls), cls)


def configurable_selector(cls: type[Agent]) -> str | None:
    """Returns the gin selector of the class whose constructor this one has."""
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    known = gin_internals.registered_as(owner)
    return known.selector if known else None
