"""An experiment as gin describes it: built and checked first, and only then run in its folder."""

import contextlib
import copy
import dataclasses
import os
import weakref
from pathlib import Path
from typing import Any, ClassVar

import gin

from agents import spaces
from agents.agent import Agent, Mode
from agents.errors import InputError, notice
from agents.policy import description
from agents.settings import (
    annotations,
    inheritance,
    normalise,
)
from agents.settings.gin_internals import Config
from runners.core.loop import Loop
from runners.drivers import Driver
from runners.drivers.choosing import create_driver
from runners.environments import cautions, factories
from runners.environments.builder import EnvironmentBuilder
from runners.environments.curricula import parameters
from runners.environments.curricula.curricula import Curricula
from runners.environments.spec import EnvironmentSpec
from runners.experiment import memory_checks, opening, tracing
from runners.experiment.building import (
    as_begun,
    descriptions,
    devices,
    from_python,
    goals,
    imitation,
)
from runners.experiment.building.agent import create_agent
from runners.experiment.evaluation import Evaluation
from runners.experiment.hooks.base import Hook
from runners.experiment.parts import Experiment, Location, RunSettings
from runners.experiment.progress import check_metric_names
from runners.gin_config import bindings, operative, python_values
from runners.storage import folder
from runners.support.errors import failing_on_exit
from runners.support.process_settings import tune_process


@gin.configurable
@dataclasses.dataclass(eq=False)
class Runner(RunSettings):
    """Trains an agent, and evaluates it after each iteration. Building one writes nothing.

    Its arguments are the fields of `RunSettings`, which docs/reference.md lists.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        tune_process()
        self._devices = devices.obtain(self.num_devices)
        with failing_on_exit(), devices.explained(self), contextlib.ExitStack() as opened:
            self._build(opened)
            self._description = self._describe()
            self._bindings = self._resolve_bindings()
            self.config = python_values.text(self._bindings)
            self.close = weakref.finalize(self, opened.pop_all().close)
        self.base_dir = os.path.expanduser(self.base_dir or self._default_folder())

    def as_experiment(self) -> Experiment:
        return Experiment(
            settings=self,
            agent=self.agent,
            driver=self.driver,
            evaluation=self.evaluation,
            description=self._description,
            config=self.config,
            origin=self._origin(),
        )

    def dry_run(self) -> str:
        """Makes every check that precedes training. Returns the config and the memory needed."""
        opening.check(self.as_experiment())
        return f"{self.config}\n# {memory_checks.describe_memory(self.driver.loop)}"

    def run_experiment(self) -> None:
        """Trains, from where the run in `base_dir` stopped if there is one."""
        with contextlib.closing(self), opening.opened(self.as_experiment()) as training:
            if training is not None:
                training.run()

    def for_seed(self, seed: int, base_dir: Location) -> "Runner":
        """Returns the runner of another seed, which shares this one's compiled programs."""
        twin = self.with_settings(seed=seed)
        twin.base_dir, twin.driver = base_dir, copy.copy(self.driver)
        if self.hooks and (own := gin.get_bindings(type(self)).get("hooks")):
            # Gin builds new ones, so that no two runs share a hook's state.
            twin.hooks = normalise("Runner.hooks", annotations(Runner)["hooks"], own)
        return twin

    def with_settings(self, **settings: Any) -> "Runner":
        """Returns a twin with other values of settings that no built part depends on."""
        twin = copy.copy(self)
        # The environments close when the runner that opened them is collected.
        vars(twin).update(settings, _opener=self)
        twin._description = twin._describe()
        twin._bindings = operative.with_runner_values(self._bindings, settings)
        twin.config = python_values.text(twin._bindings)
        return twin

    def _build(self, opened: contextlib.ExitStack) -> None:
        """Builds the agent, its driver and its evaluation."""
        with inheritance.recording() as called:
            builder = self._create_builder(opened)
            env, curricula = builder.open(), parameters.read_curricula()
        self._environment = bindings.literals(called)
        self._spec = builder.spec_of(env)
        self._adopt_size(builder.count_for(env, self.num_envs))
        self.agent = self._create_agent(env)
        self.driver = self._open_training(env, curricula, builder)
        with gin.config_scope(bindings.EVALUATION_SCOPE), inheritance.recording() as called:
            self.evaluation = self._open_evaluation(builder)
        self._evaluation_environment = bindings.literals(called)
        # Tracing a JAX environment may have added notices to its spec.
        self._tell_cautions(builder.spec_of(env))

    def _create_builder(self, opened: contextlib.ExitStack) -> EnvironmentBuilder:
        factory = self.create_environment_fn or factories.default_factory()
        builder = EnvironmentBuilder(factory, self.worker_processes, self.envs_per_worker)
        opened.callback(builder.close)
        builder.check_count(self.num_envs)
        return builder

    def _adopt_size(self, num_envs: int) -> None:
        if self.num_envs not in (1, num_envs):
            notice(
                f"the factory returns a vector of {num_envs:,} environments, so the run has that "
                f"many in place of Runner.num_envs = {self.num_envs:,}."
            )
        self.num_envs = num_envs

    def _resolve_bindings(self) -> Config:
        is_unnamed = self.create_agent_fn and not bindings.reference_to(self.create_agent_fn)
        of_agent = from_python.bindings_for(self.agent) if is_unnamed else None
        return operative.resolve(self, self.agent.player_names, of_agent)

    def _origin(self) -> dict[str, Any]:
        scope = f"{bindings.EVALUATION_SCOPE}/"
        chosen = self._evaluation_environment or self._environment
        environment = {key.removeprefix(scope): value for key, value in chosen.items()}
        environment["Runner.max_steps_per_episode"] = repr(self.max_steps_per_episode)
        if self.create_environment_fn is not None:
            environment["Runner.create_environment_fn"] = _name(self.create_environment_fn)
        stateful = self._spec.wrappers_with_statistics
        if unsaved := [wrapper.name for wrapper in stateful if wrapper.changes_observations]:
            return {"environment": environment, "unsaved_wrappers": unsaved}
        return {"environment": environment}

    def _create_agent(self, env: Any) -> Agent:
        stored = Path(self.base_dir).expanduser() if self.base_dir else None
        spec = as_begun.environment_spec(self._spec, stored) if stored else self._spec
        agent = self.create_agent_fn(env) if self.create_agent_fn else create_agent(spec)
        if not isinstance(agent, Agent):
            raise InputError(f"Runner.create_agent_fn must return an Agent, not {agent!r}.")
        self._spec.check_fit((agent.observation_space, agent.action_space), "environment")
        return as_begun.agent(agent, stored) if stored else agent

    def _tell_cautions(self, own: EnvironmentSpec) -> None:
        every = [own, self.evaluation.spec] if self.evaluation else [own]
        found = [text for spec in every for text in cautions.of_spec(spec)]
        has_mask = spaces.has_mask(own.observation_space)
        if has_mask and not spaces.has_mask(self.agent.observation_space):
            found.append(
                "this agent was built without the mask of action_masks(), so it takes illegal "
                "actions too. A new run with the built-in create_agent uses the mask."
            )
        for text in dict.fromkeys(found + self.agent.notices):
            notice(text)

    def _open_training(
        self, env: Any, curricula: Curricula | None, builder: EnvironmentBuilder
    ) -> Driver:
        arguments = self.agent, self.num_envs, Mode.TRAIN, self.clip_rewards
        of_goals = goals.functions_for(self.agent, env, self.clip_rewards)
        devices.check_settings(self, self.agent)
        if self.overlap and goals.asks_environment(self.agent, env):
            raise InputError(
                "With Runner.overlap, hindsight would call the environment's compute_reward while "
                "that steps. Bind Hindsight.reward_fn, or unbind Runner.overlap."
            )
        loop = Loop(*arguments, goals=of_goals, devices=self._devices)
        is_crowded = self.replay_on_host is None and memory_checks.crowds_device(loop)
        if is_crowded:
            notice(memory_checks.host_replay_notice(loop))
        if self.replay_on_host or is_crowded:
            loop = Loop(*arguments, observations_on_host=True, goals=of_goals)
        if self.num_iterations and tracing.is_wanted():
            # Sizes that fit no memory may also overflow in tracing, or take long to open.
            memory_checks.check_memory(loop)
        limit = self.max_steps_per_episode
        driver = create_driver(loop, builder, env, limit, curricula, self.overlap)
        imitation.check_room(self.agent, self.num_envs)
        if tracing.is_wanted():
            driver.trace()
            check_metric_names(loop.metric_names)
        return driver

    def _open_evaluation(self, builder: EnvironmentBuilder) -> Evaluation | None:
        episodes = self.evaluation_episodes
        if not self.evaluates or not (self.evaluation_steps if episodes is None else episodes):
            return None
        return Evaluation(
            self.agent.unwrapped,
            builder,
            episodes=episodes,
            steps=self.evaluation_steps,
            num_envs=self.num_envs,
            max_steps=self.max_steps_per_episode,
            mode=self.evaluation_mode,
        )

    def _describe(self) -> dict[str, Any]:
        fields = {name: _plain(getattr(self, name)) for name in annotations(Runner)}
        del fields["base_dir"], fields["create_agent_fn"]
        return {
            "runner": {"class": "Runner", "fields": {**fields, "evaluates": self.evaluates}},
            "agent": description.describe(self.agent),
            "environment": self._environment,
            "evaluation": self._evaluation_environment,
            **({"made_by_factory": dict(self._spec.identity)} if self.unnamed_factory else {}),
        }

    def _default_folder(self) -> Location:
        bound: Location | None = gin.get_bindings(type(self), False).get("base_dir")
        task = descriptions.environment_name(self._description)
        label = f"{type(self.agent.unwrapped).__name__}_{task}"
        return bound or folder.new_folder(label)


@gin.configurable
@dataclasses.dataclass(eq=False)
class TrainRunner(Runner):
    """Trains without evaluating, so it opens no second environment."""

    evaluates: ClassVar[bool] = False
    schedule: ClassVar[str] = "continuous_train"


def _name(function: Any) -> str:
    return bindings.reference_to(function) or repr(
        getattr(function, "__name__", type(function).__name__)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Hook):
        return type(value).__name__
    return _name(value) if callable(value) else value
