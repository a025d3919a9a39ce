"""The settings that gin knows as `Runner`, `TrainRunner` and `OfflineRunner`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar, dataclass_transform

import gin

from agents.agent import Agent
from agents.errors import InputError
from agents.settings import Count, Fixed, Limit, Natural, Positive, Seed, Settings, Size
from runners.core.clock import MOST_ENVIRONMENTS
from runners.experiment.evaluation import EvaluationMode
from runners.experiment.run import Hook, check_hook
from runners.run_spec.spec import RUNNER_NAMES

Location = str | os.PathLike  # type: ignore[type-arg]
T = TypeVar("T", bound=type["RunSettings"])
BY_SCHEDULE: dict[str, type["RunSettings"]] = {}


@dataclass_transform(kw_only_default=True, frozen_default=True)
def _of_schedule(schedule: str) -> Callable[[T], T]:
    """Gin, and every message, call the settings by the name of their runner."""

    def register(cls: T) -> T:
        cls.__name__ = RUNNER_NAMES[schedule]
        BY_SCHEDULE[schedule] = cls
        return gin.configurable(dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls))

    return register


@_of_schedule("continuous_train_and_eval")
class RunSettings(Settings):
    """Trains an agent, and evaluates it after each iteration.

    Attributes:
        base_dir: The run's folder. By default, a new one under runs/.
        create_agent_fn: Called with the environment. By default, `create_agent`.
        create_environment_fn: By default, the built-in factory that has a name bound.
        seed: Decides every random number.
        num_envs: Environments that step together. Their steps add up.
        worker_processes: Whether host environments step in other processes.
        envs_per_worker: The environments that each of those holds, and steps in turn. Gymnasium's
            own simulators take more, so that they have at most one process for each core.
        replay_on_host: Whether the replay's observations lie in the host's memory. By default they
            do if the run would fill three quarters of an accelerator.
        num_devices: Divides the environments, the replay and each batch among this many devices.
        overlap: Whether host environments step while an update runs. Each action then comes from
            the parameters before that update.
        num_iterations: Each trains, evaluates and saves. Raise it to extend a finished run.
        training_steps: Steps in an iteration, rounded up to whole vector steps or rollouts.
        schedule_steps: The step at which a schedule with no `steps` of its own ends. By default,
            the last one that the run had when it began.
        evaluation_steps: Evaluation plays out the episodes that start within this many steps. 0
            turns it off.
        evaluation_episodes: If set, evaluation plays this many episodes instead.
        evaluation_mode: Whether evaluation takes the best actions, or draws them from the policy.
        max_steps_per_episode: Truncates episodes, beside the environment's own limit.
        clip_rewards: Whether the learner sees rewards clipped to [-1, 1]. Logs never do.
        allow_clipped_returns: Whether the run goes on if the returns do not fit between `vmin` and
            `vmax`. By default it does with `clip_rewards`, if those span the published ±10.
        log_every_n: Iterations between writes of the logs. No line is dropped.
        keep_policy_every: Iterations between the policies that are kept in policies/.
        initial_policy: A policy file or a run's folder, whose weights a new run starts from. It may
            also be a plain safetensors file.
        initial_parts: The parts that `initial_policy` gives: a list of paths such as 'torso', or a
            dict from this agent's paths to the file's. The others start afresh. By default, all.
        target_return: Stops once the score reaches this. The score is the evaluation return, or
            the training return if there is no evaluation.
        patience: Stops after this many iterations without a better score.
        max_wall_seconds: Saves and exits with status 75 after this long. The same command goes on,
            and has as long again. In a sweep or a search it limits the whole command.
        debug_nans: On a NaN, goes back to the last checkpoint, and names the first operation that
            made it, with its file and line. It costs nothing until then.
        callbacks: Each is called with each iteration's metrics.
        hooks: Each can look at the run, log numbers and stop it.
        task_name: The task's name in reports. By default it follows from the environment and its
            arguments.
    """

    base_dir: Location | None = None
    create_agent_fn: Callable[..., Agent] | None = None
    create_environment_fn: Fixed[Callable[..., Any] | None] = None
    seed: Fixed[Seed] = 0
    num_envs: Fixed[Annotated[Count, Limit(MOST_ENVIRONMENTS)]] = 1
    worker_processes: bool = False
    envs_per_worker: Size = 1
    replay_on_host: bool | None = None
    num_devices: Fixed[Annotated[Count, Limit(256)]] = 1
    overlap: bool = False
    num_iterations: Natural = 200
    training_steps: Count = 250_000
    schedule_steps: Count | None = None
    evaluation_steps: Natural = 125_000
    evaluation_episodes: Natural | None = None
    evaluation_mode: EvaluationMode = "greedy"
    max_steps_per_episode: Count | None = None
    clip_rewards: bool = False
    allow_clipped_returns: bool | None = None
    log_every_n: Count = 1
    keep_policy_every: Count | None = None
    initial_policy: Fixed[Location | None] = None
    initial_parts: Fixed[Mapping[str, str] | tuple[str, ...] | None] = None
    target_return: float | None = None
    patience: Count | None = None
    max_wall_seconds: Positive | None = None
    debug_nans: bool = False
    callbacks: tuple[Callable[..., Any], ...] = ()
    hooks: tuple[Hook, ...] = ()
    task_name: str | None = None

    evaluates: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for hook in self.hooks:
            check_hook(hook)
        if self.initial_parts is not None and not (self.initial_parts and self.initial_policy):
            raise InputError(
                "Runner.initial_parts names what to take from Runner.initial_policy. Bind that "
                "file and at least one part, or leave initial_parts at None."
            )

    def iteration_steps(self, unit: int) -> int:
        return -(-self.training_steps // unit) * unit


@_of_schedule("continuous_train")
class TrainSettings(RunSettings):
    """Trains without evaluating, so it opens no second environment."""

    evaluates: ClassVar[bool] = False


@_of_schedule("offline")
class OfflineSettings(RunSettings):
    """Only learns, from a dataset. `training_steps` and the agent's periods count updates.

    An environment is needed only for evaluation, and without one none is opened.

    Attributes:
        dataset: One or more Minari ids or folders.
        return_range: Sets the agent's `reward_scale` so that the returns of the best and the worst
            episode lie this far apart.
    """

    dataset: tuple[Location, ...] = ()
    return_range: Fixed[Positive | None] = None
