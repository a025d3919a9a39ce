"""Builds an agent, its driver and its evaluation, for environments or for a dataset."""

import abc
import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin

from agents import spaces
from agents.agent import Agent, Mode
from agents.errors import InputError, notice
from agents.off_policy import OffPolicyAgent
from agents.settings import inheritance
from agents.settings.traced import with_numbers
from runners.core.loop import Loop
from runners.core.offline import OfflineLoop
from runners.drivers import Driver, sharing
from runners.drivers.choosing import create_driver
from runners.drivers.compiled import OfflineDriver
from runners.environments import cautions, factories
from runners.environments.curricula import Curricula, read_curricula
from runners.environments.factories import EnvironmentBuilder
from runners.environments.host.vector_view import Vector
from runners.environments.spec import EnvironmentSpec
from runners.experiment import memory_checks
from runners.experiment.building import devices, goals, imitation, run_length
from runners.experiment.building.agent import create_agent
from runners.experiment.evaluation import Evaluation
from runners.experiment.progress import check_metric_names
from runners.experiment.run_settings import OfflineSettings, RunSettings
from runners.formats import datasets
from runners.gin_config import bindings
from runners.storage import upgrade

_ONE_UPDATE_A_STEP = {"update_period": 1, "updates_per_period": 1, "min_replay_history": 0}


class Parts(abc.ABC):
    """What is opened goes on the stack `opened`.

    Attributes:
        num_envs: The setting, or the size of a vector environment.
        made_with: The bindings that made the environments, by the scope that they were made in.
    """

    agent: Agent
    driver: Driver
    environment_spec: EnvironmentSpec

    def __init__(
        self,
        settings: RunSettings,
        folder: Path | None,
        opened: contextlib.ExitStack,
        traces: bool,
        trains: bool = True,
    ) -> None:
        """Unless it `trains`, a stored run is built even if it could not be trained today."""
        self._trains = trains
        self.settings, self.traces, self._folder, self._opened = settings, traces, folder, opened
        self.num_envs, self._devices = settings.num_envs, devices.obtain(settings)
        self.made_with: dict[str, dict[str, str]] = {"": {}, bindings.EVALUATION_SCOPE: {}}
        self.evaluation: Evaluation | None = None
        self.dataset: datasets.Dataset | None = None
        self.schedule_end: int | None = None
        self._build()
        for hook in settings.hooks if trains else ():
            hook._check_agent(self.agent.unwrapped)
        self._tell_cautions()

    @abc.abstractmethod
    def _build(self) -> None: ...

    @property
    def _steps_at_once(self) -> int:
        return 1 if isinstance(self.settings, OfflineSettings) else self.num_envs

    @contextlib.contextmanager
    def _recording(self, scope: str = "") -> Iterator[None]:
        with gin.config_scope(scope), inheritance.recording() as called:
            yield
        self.made_with[scope] |= bindings.literals(called)

    def _create_builder(self) -> EnvironmentBuilder:
        own = self.settings
        factory = own.create_environment_fn or factories.default_factory()
        builder = EnvironmentBuilder(
            factory, own.worker_processes, own.envs_per_worker, refuses=self._trains
        )
        self._opened.callback(builder.close)
        builder.check_count(own.num_envs)
        return builder

    def _create_agent(self, env: Any) -> Agent:
        spec = self.environment_spec
        create: Any = self.settings.create_agent_fn
        if isinstance(create, type) and issubclass(create, Agent):
            raise InputError(
                f"Choose an agent's class as create_agent.agent_name = @{create.__name__}"
            )
        began_with = upgrade.spaces_it_began_with(spec, self._folder) if self._folder else spec
        agent = create(env) if create else create_agent(began_with)
        if not isinstance(agent, Agent):
            raise InputError(f"Runner.create_agent_fn must return an Agent, not {agent!r}.")
        spec.check_fit((agent.observation_space, agent.action_space), "environment")
        agent, self.schedule_end = run_length.fit_schedules(
            agent, self.settings, self._steps_at_once, self._folder
        )
        return upgrade.layers_it_began_with(agent, self._folder) if self._folder else agent

    def _trace_training(self) -> None:
        if self.traces:
            self.driver.trace()
            check_metric_names(self.driver.loop.metric_names)

    def _open_evaluation(self, builder: EnvironmentBuilder) -> None:
        own = self.settings
        episodes = own.evaluation_episodes
        if not own.evaluates or not (own.evaluation_steps if episodes is None else episodes):
            return
        with self._recording(bindings.EVALUATION_SCOPE):
            self.evaluation = Evaluation(
                self.agent.unwrapped,
                builder,
                episodes=episodes,
                steps=own.evaluation_steps,
                num_envs=self.num_envs,
                max_steps=own.max_steps_per_episode,
                mode=own.evaluation_mode,
                traces=False,
            )
        if self.traces:
            with gin.config_scope(bindings.EVALUATION_SCOPE):
                self.evaluation.driver.trace()

    def _tell_cautions(self) -> None:
        own = self.environment_spec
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


class OnlineParts(Parts):
    def _build(self) -> None:
        with self._recording():
            builder = self._create_builder()
            env, curricula = builder.open(), read_curricula()
        self.environment_spec = builder.spec_of(env)
        self.num_envs = builder.count_for(env, self.num_envs)
        if self.settings.num_envs not in (1, self.num_envs):
            notice(
                f"the factory returns a vector of {self.num_envs:,} environments, so the run has "
                f"that many in place of Runner.num_envs = {self.settings.num_envs:,}."
            )
        self.agent = self._create_agent(env)
        if self._trains:
            self._check_training_on(env)
        self.driver = self._create_driver(env, curricula, builder)
        imitation.check_room(self.agent, self.num_envs)
        self._trace_training()
        if self._trains:
            goals.try_on_real_steps(self.driver, env)
        self._open_evaluation(builder)

    def _check_training_on(self, env: Any) -> None:
        spec, cut = self.environment_spec, self.settings.max_steps_per_episode
        if spec.reward_scalers and self.agent.reads_rewards:
            raise InputError(
                f"With the agent's previous_reward, the policy would read rewards that "
                f"{spec.reward_scalers[0]} scales by statistics that no policy file "
                "holds. Remove the wrapper, or set previous_reward to False."
            )
        is_cut = cut is not None and cut < (spec.time_limit or math.inf)
        if is_cut and isinstance(env, Vector) and not env.resets_singly:
            raise InputError(
                f"Runner.max_steps_per_episode would end an episode after {cut:,} steps, but this "
                "vector cannot reset one member. Unbind it and give the environment itself a time "
                "limit, or use AutoresetMode.DISABLED."
            )

    def _create_driver(
        self, env: Any, curricula: Curricula | None, builder: EnvironmentBuilder
    ) -> Driver:
        own = self.settings
        arguments = self.agent, self.num_envs, Mode.TRAIN, own.clip_rewards
        of_goals = goals.functions_for(self.agent, env, own.clip_rewards)
        devices.check_settings(own, self.agent)
        if own.overlap and goals.asks_environment(self.agent, env):
            raise InputError(
                "With Runner.overlap, hindsight would call the environment's compute_reward while "
                "that steps. Bind Hindsight.reward_fn, or unbind Runner.overlap."
            )
        shapes = factories.find_info_shapes(env, self.agent.info_keys, are_needed=True)
        imitation.check_info(self.agent, shapes)
        loop = Loop(*arguments, goals=of_goals, devices=self._devices, info_shapes=shapes)
        if not of_goals:
            loop = sharing.shared(loop, self.traces)
        is_crowded = own.replay_on_host is None and memory_checks.crowds_device(loop)
        if is_crowded:
            notice(memory_checks.host_replay_notice(loop))
        if own.replay_on_host or is_crowded:
            loop = Loop(*arguments, observations_on_host=True, goals=of_goals, info_shapes=shapes)
        if own.num_iterations and self.traces:
            # Sizes that fit no memory may also overflow in tracing, or take long to open.
            memory_checks.check_memory(loop)
        return create_driver(loop, builder, env, own.max_steps_per_episode, curricula, own.overlap)


class OfflineParts(Parts):
    settings: OfflineSettings

    def _build(self) -> None:
        own = self.settings
        if own.replay_on_host:
            raise InputError("A dataset stays on the device. Unbind Runner.replay_on_host.")
        if own.overlap:
            raise InputError("An offline run steps no environment. Unbind Runner.overlap.")
        readers = datasets.open_readers([os.fspath(source) for source in own.dataset])
        self.environment_spec = EnvironmentSpec(*datasets.spaces_of(readers[0]), 1, None)
        builder, env = None, None
        with self._recording(bindings.EVALUATION_SCOPE):
            if own.create_environment_fn or factories.is_chosen():
                builder = self._create_builder()
                self.environment_spec = builder.spec_of(env := builder.open())
        agent = self._for_offline_use(self._create_agent(env or self.environment_spec))
        wanted = agent.observation_space, agent.action_space
        self.dataset = dataset = datasets.load(
            readers, wanted, own.clip_rewards, self._devices, agent.info_keys
        )
        self.agent = agent = self._with_reward_scale(agent, dataset)
        loop = OfflineLoop(agent, dataset.rows, goals.functions_for(agent, env, own.clip_rewards))
        if loop.num_starts.min() < 1:
            raise InputError(
                f"The dataset's {dataset.num_steps:,} steps are fewer than one sequence with its "
                "burn-in. Lower sequence_length or burn_in."
            )
        memory_checks.check_memory(loop)
        self.driver = OfflineDriver(loop)
        self._trace_training()
        if self._trains:
            goals.try_on_real_steps(self.driver, env)
        if builder:
            self._open_evaluation(builder)

    def _for_offline_use(self, agent: Agent) -> Agent:
        if agent is not agent.unwrapped:
            raise InputError(
                "Reward signals, cloning and demonstrations need an environment. Unbind them, and "
                "to clone a dataset, choose the agent 'bc'."
            )
        if not isinstance(agent, OffPolicyAgent):
            raise InputError(
                f"{type(agent).__name__} has no replay, so it cannot learn from a dataset. Choose "
                "bc, td3_bc, iql, rebrac, or a value agent with DQNAgent.cql_weight."
            )
        if agent.reads_rewards and self.settings.clip_rewards:
            raise InputError("Set Runner.clip_rewards or the agent's previous_reward to False.")
        return with_numbers(agent, _ONE_UPDATE_A_STEP)

    def _with_reward_scale(self, agent: Agent, dataset: datasets.Dataset) -> Agent:
        if (return_range := self.settings.return_range) is None:
            return agent
        spread = dataset.best_return - dataset.worst_return
        if not (spread and hasattr(agent, "reward_scale")):
            cause = f"{type(agent).__name__} has no reward_scale"
            cause = cause if spread else "all the dataset's episodes have the same return"
            raise InputError(f"Set OfflineRunner.return_range to None, since {cause}.")
        return with_numbers(agent, {"reward_scale": return_range / spread})
