"""What a `Runner` builds and hands over to training: its settings, and the parts made from them."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar

from agents.agent import Agent
from agents.settings import Count, Fixed, Limit, Natural, Seed, Settings, Size
from runners.core.clock import MOST_ENVIRONMENTS
from runners.drivers import Driver
from runners.experiment.evaluation import Evaluation, EvaluationMode
from runners.experiment.hooks.base import Hook
from runners.gin_config import bindings
from runners.storage import folder

Location = str | os.PathLike  # type: ignore[type-arg]


@dataclasses.dataclass(eq=False)
class RunSettings(Settings):
    """The fields of a `Runner`.

    Attributes:
        base_dir: The run's folder. By default, a new one under runs/.
        create_agent_fn: Called with the environment. By default, `create_agent`.
        create_environment_fn: By default, the built-in factory that has a name bound.
        seed: Decides every random number.
        num_envs: Environments that step together. Their steps add up.
        worker_processes: Whether host environments step in other processes.
        envs_per_worker: The environments that each of those holds, and steps in turn.
        replay_on_host: Whether the replay's observations lie in the host's memory. By default they
            do if the run would fill three quarters of an accelerator.
        num_devices: Divides the environments, the replay and each batch among this many devices.
        overlap: Whether host environments step while an update runs. Each action then comes from
            the parameters before that update.
        num_iterations: Each trains, evaluates and saves. Raise it to extend a finished run.
        training_steps: Steps in an iteration, rounded up to whole vector steps or rollouts.
        evaluation_steps: Evaluation plays out the episodes that start within this many steps. 0
            turns it off.
        evaluation_episodes: If set, evaluation plays this many episodes instead.
        evaluation_mode: Whether evaluation takes the best actions, or draws them from the policy.
        max_steps_per_episode: Truncates episodes, beside the environment's own limit.
        clip_rewards: Whether the learner sees rewards clipped to [-1, 1]. Logs never do.
        log_every_n: Iterations between writes of the logs. No line is dropped.
        keep_policy_every: Iterations between the policies that are kept in policies/.
        initial_policy: A policy file or a run's folder, whose weights a new run starts from.
        target_return: Stops once the score reaches this. The score is the evaluation return, or
            the training return if there is no evaluation.
        patience: Stops after this many iterations without a better score.
        callbacks: Each is called with each iteration's metrics.
        hooks: Each can look at the run, log numbers and stop it.
    """

    base_dir: Location | None = None
    create_agent_fn: Callable[..., Agent] | None = None
    create_environment_fn: Fixed[Callable[..., Any] | None] = None
    _: dataclasses.KW_ONLY
    seed: Fixed[Seed] = 0
    num_envs: Fixed[Annotated[Count, Limit(MOST_ENVIRONMENTS)]] = 1
    worker_processes: bool = False
    envs_per_worker: Size = 1
    replay_on_host: bool | None = None
    num_devices: Fixed[Annotated[Count, Limit(256)]] = 1
    overlap: bool = False
    num_iterations: Natural = 200
    training_steps: Count = 250_000
    evaluation_steps: Natural = 125_000
    evaluation_episodes: Natural | None = None
    evaluation_mode: EvaluationMode = "greedy"
    max_steps_per_episode: Count | None = None
    clip_rewards: bool = False
    log_every_n: Count = 1
    keep_policy_every: Count | None = None
    initial_policy: Fixed[Location | None] = None
    target_return: float | None = None
    patience: Count | None = None
    callbacks: tuple[Callable[..., Any], ...] = ()
    hooks: tuple[Hook, ...] = ()

    evaluates: ClassVar[bool] = True
    schedule: ClassVar[str] = "continuous_train_and_eval"

    @property
    def unnamed_factory(self) -> Callable[..., Any] | None:
        """The `create_environment_fn`, if it is one that gin cannot name, such as a lambda."""
        factory = self.create_environment_fn
        return factory if factory and not bindings.reference_to(factory) else None


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A run that is built and checked, and has written nothing yet.

    Attributes:
        description: The settings of the run, its agent and its environments, for run.json.
        config: The text of config.gin.
        origin: What a policy file needs to open its environment again.
        preset: The one that `train` chose.
        lifts_stop: Whether it goes on even if a hook has stopped it.
        pauses_after: The number of iterations at which it stops for now, as in a search.
    """

    settings: RunSettings
    agent: Agent
    driver: Driver
    evaluation: Evaluation | None
    description: dict[str, Any]
    config: str
    origin: dict[str, Any]
    preset: str | None = None
    lifts_stop: bool = False
    pauses_after: int | None = None

    @property
    def folder(self) -> Path:
        return folder.local(str(self.settings.base_dir))

    @property
    def iteration_steps(self) -> int:
        unit = self.driver.loop.iteration_unit
        return -(-self.settings.training_steps // unit) * unit
