"""Opens the environment that a policy was trained on, from the bindings in its file."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gin

from agents import Policy, load_policy
from agents.errors import InputError, notice
from agents.settings import Count, gin_internals, inheritance, normalise
from runners.environments import factories
from runners.environments.builder import EnvironmentBuilder
from runners.gin_config import bindings, parsing
from runners.gin_config.parsing import load_gin_configs
from runners.gin_config.statements import selector_of

_RUNNER_SETTINGS = {
    "create_environment_fn": Callable[..., Any] | None,
    "max_steps_per_episode": Count | None,
}
_CHOICES = {"create_environment_fn", "environment_name", "game_name"}
_HOW_TO_CHOOSE = (
    "Bind Runner.create_environment_fn or create_gym_environment.environment_name, or use "
    "load_run(folder, environment=factory).evaluate()."
)


class Reopened(NamedTuple):
    policy: Policy
    builder: EnvironmentBuilder
    max_steps: int | None


@contextlib.contextmanager
def reopen(
    path: Policy | str | os.PathLike[str],
    gin_bindings: Sequence[str] = (),
    imports: Sequence[str] = (),
    renders: bool = False,
    factory: factories.Factory | None = None,
) -> Iterator[Reopened]:
    """Inside the block, gin's config is the policy's bindings, and then the user's.

    `factory` stands for the policy's own, if gin cannot name that. Only modules that the user names
    are imported, also while the block opens environments.
    """
    for module in imports:
        parsing.import_module(module.removesuffix(".py"))
    with inheritance.isolated():
        yield from _reopen(path, gin_bindings, renders, factory)


def _reopen(
    path: Policy | str | os.PathLike[str],
    gin_bindings: Sequence[str],
    renders: bool,
    factory: factories.Factory | None,
) -> Iterator[Reopened]:
    # The user's bindings may import what the stored ones name.
    load_gin_configs([], gin_bindings)
    own = [(target, name) for target, values in gin_internals.BINDINGS.items() for name in values]
    policy = path if isinstance(path, Policy) else load_policy(path)
    is_replaced = factory is not None or any(name in _CHOICES for _, name in own)
    stored = _statements(policy, is_replaced)
    if renders:
        owners = "create_gym_environment", "create_pettingzoo_environment"
        stored += [f"{owner}.render_mode = 'rgb_array'" for owner in owners]
    with parsing.only_importing("\n".join(gin_bindings)):
        try:
            load_gin_configs([], [*stored, *gin_bindings])
        except InputError as error:
            raise InputError(f"The policy's environment has changed. {error.message}") from None
        with gin.config_scope(bindings.EVALUATION_SCOPE):
            bound, max_steps = map(_runner_setting, _RUNNER_SETTINGS)
            builder = EnvironmentBuilder(factory or bound or factories.default_factory())
            with contextlib.closing(builder), inheritance.recording() as called:
                yield Reopened(policy, builder, max_steps)
    if unused := [bindings.key(*binding) for binding in own if not _is_used(*binding, called)]:
        notice(f"nothing uses {', '.join(unused)}: bindings reach only the policy's environment.")


def _statements(policy: Policy, is_replaced: bool) -> list[str]:
    """If the user chooses an environment, stored bindings that cannot be read are left out."""
    stored = policy.origin.get("environment")
    if not stored and not is_replaced:
        raise InputError(f"This policy does not record an environment. {_HOW_TO_CHOOSE}")
    statements = []
    for key, text in (stored or {}).items():
        try:
            statements.append(_statement(key, text))
        except InputError:
            if not is_replaced:
                raise
    return statements


def _statement(key: str, text: str) -> str:
    """Returns exactly one binding, whatever the file holds."""
    parts = re.fullmatch(r"(?:\w+/)*(?:([\w.]+)\.)?\w+", key)
    try:
        value = gin.config.parse_value(text)
        is_known = parts and (
            not parts[1] or gin_internals.CONFIGURABLES.matching_selectors(parts[1])
        )
    except (SyntaxError, ValueError):
        is_known = False
    if not is_known:
        raise InputError(
            f"The policy's environment binds {key} = {text}, which names code of your own, and a "
            "policy file never imports code. Name the module that defines it with --imports."
        )
    if key == "Runner.create_environment_fn" and isinstance(value, str):
        raise InputError(
            f"The policy's environment came from the Python function {value}, which gin cannot "
            f"name. {_HOW_TO_CHOOSE}"
        )
    return f"{key} = {value!r}"


def _runner_setting(name: str) -> Any:
    value = gin.get_bindings(selector_of("Runner")).get(name)
    return normalise(f"Runner.{name}", _RUNNER_SETTINGS[name], value)


def _is_used(target: gin_internals.Target, name: str, called: set[gin_internals.Target]) -> bool:
    if bindings.short_name(("", target[1])) == "Runner":
        return name in _RUNNER_SETTINGS
    return any(selector == target[1] and target[0] in ("", scope) for scope, selector in called)
