"""Opens the environment that a policy's file names, and plays or films the policy there."""

import contextlib
import os
import re
import statistics
import tokenize
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import gin

from agents import Policy, load_policy
from agents.components.actions import ActionLayout
from agents.errors import InputError, notice
from agents.multi_agent import game
from agents.policy import bounds
from agents.settings import Count, Seed, gin_internals, inheritance, normalise
from runners.environments import factories
from runners.environments.factories import EnvironmentBuilder
from runners.environments.step_info import named_sums
from runners.experiment import cameras
from runners.experiment.evaluation import Evaluation, EvaluationMode
from runners.formats.video import VideoFile
from runners.gin_config import bindings, frozen, parsing
from runners.gin_config.bindings import selector_of
from runners.gin_config.parsing import load_gin_configs
from runners.support.process_settings import tune_process

# A run's own seeds have other second words, so these episodes are new ones.
_STREAM = 3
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
    unstored: frozen.FrozenConfig | None = None,
    importable: Collection[str] | None = (),
) -> Iterator[Reopened]:
    """Inside the block, gin's config is the policy's bindings, and then the user's.

    `factory` stands for the policy's own, if gin cannot name that, and `unstored` has its run's
    other bindings. Unless `importable` is None, only modules that the user names are imported.
    """
    parsing.import_all(imports)
    tune_process()
    gin_bindings = parsing.as_lines(gin_bindings)
    typed = re.findall(r"[\w.]+", "\n".join(gin_bindings))
    with gin_internals.using(), contextlib.ExitStack() as opened:
        # The user's bindings may import what the stored ones name.
        load_gin_configs([], gin_bindings)
        own = [
            (target, name) for target, values in gin_internals.BINDINGS.items() for name in values
        ]
        policy = path if isinstance(path, Policy) else load_policy(path)
        stored = _statements(
            policy, factory is not None or any(name in _CHOICES for _, name in own)
        )
        if renders:
            owners = "create_gym_environment", "create_pettingzoo_environment"
            stored += [f"{owner}.render_mode = 'rgb_array'" for owner in owners]
        allowed = None if importable is None else [*importable, *typed]
        opened.enter_context(parsing.only_importing(allowed))
        try:
            load_gin_configs([], [*stored, *gin_bindings])
        except InputError as error:
            raise InputError(f"The policy's environment has changed. {error.message}") from None
        for target, name in own:
            _refuse_change_of_play(target, name, policy)
        if unstored:
            unstored.bind(skips_unknown=True)
        opened.enter_context(gin.config_scope(bindings.EVALUATION_SCOPE))
        bound, max_steps = map(_runner_setting, _RUNNER_SETTINGS)
        builder = EnvironmentBuilder(factory or bound or factories.default_factory())
        with contextlib.closing(builder), inheritance.recording() as called:
            builder.require_wrappers_of(policy.origin)
            if not policy.origin and not ActionLayout(policy.agent.action_space).is_bounded:
                policy = bounds.within(policy, builder.spec_of(builder.open()).action_space)
            yield Reopened(policy, builder, max_steps)
    if unused := [bindings.key(*binding) for binding in own if not _is_used(*binding, called)]:
        notice(f"nothing uses {', '.join(unused)}: bindings reach only the policy's environment.")


def play(
    reopened: Reopened,
    episodes: int,
    seed: int,
    mode: EvaluationMode,
    film: VideoFile | None = None,
) -> dict[str, Any]:
    mode = normalise("--evaluation_mode", EvaluationMode, mode)
    episodes, seed = normalise("--episodes", Count, episodes), normalise("--seed", Seed, seed)
    policy, builder, max_steps = reopened
    evaluation = Evaluation(
        policy.agent, builder, episodes=episodes, max_steps=max_steps, mode=mode
    )
    with contextlib.ExitStack() as filming:
        if film is not None:
            camera = cameras.choose(evaluation.environment, evaluation.driver)
            add_frame = filming.enter_context(film.writing(camera.frames_per_second))

        def before_steps() -> int | None:
            if film is None:
                return None
            add_frame(camera.shoot())
            return 1

        played = evaluation.run(policy.params, [seed, _STREAM], before_steps)
    returns = [episode.total_reward for episode in played]
    by_player = game.by_player("return", (episode.info for episode in played))
    names = named_sums(evaluation.driver.loop.info_shapes)
    return {
        **({"player_returns": by_player} if by_player else {}),
        "returns": returns,
        "lengths": [episode.length for episode in played],
        **{f"{name}s": [episode.info[name] for episode in played] for name in names},
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.stdev(returns) if len(returns) > 1 else None,
    }


def check_camera(reopened: Reopened) -> None:
    """Refuses an environment that cannot be filmed."""
    policy, builder, max_steps = reopened
    evaluation = Evaluation(policy.agent, builder, episodes=1, max_steps=max_steps, info_keys=())
    cameras.choose(evaluation.environment, evaluation.driver)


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
        value = frozen.for_gin(frozen.parse(text))
        is_known = parts and (
            not parts[1] or gin_internals.CONFIGURABLES.matching_selectors(parts[1])
        )
    except (SyntaxError, TypeError, ValueError, tokenize.TokenError):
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


def _refuse_change_of_play(target: gin_internals.Target, name: str, policy: Policy) -> None:
    """Such a binding would seem to change the returns. One that only repeats the run's does not."""
    owner, value = gin_internals.CONFIGURABLES[target[1]], gin_internals.BINDINGS[target][name]
    key = bindings.key(target, name)
    if owner.name.endswith("Runner") and name == "evaluation_mode":
        raise InputError(f"{key} is a setting of training. Use --evaluation_mode here.")
    is_agents = isinstance(owner.wrapped, type) and isinstance(policy.agent, owner.wrapped)
    if is_agents and isinstance(value, int | float | str) and value != getattr(policy.agent, name):
        raise InputError(
            f"The policy keeps the {key} = {getattr(policy.agent, name)!r} that it was trained "
            "with, since bindings reach only its environment. Leave that binding out."
        )


def _runner_setting(name: str) -> Any:
    value = gin.get_bindings(selector_of("Runner")).get(name)
    return normalise(f"Runner.{name}", _RUNNER_SETTINGS[name], value)


def _is_used(target: gin_internals.Target, name: str, called: set[gin_internals.Target]) -> bool:
    if bindings.short_name(("", target[1])) == "Runner":
        return name in _RUNNER_SETTINGS
    return any(selector == target[1] and target[0] in ("", scope) for scope, selector in called)
