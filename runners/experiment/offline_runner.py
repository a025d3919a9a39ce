"""An experiment that learns from a dataset."""

import contextlib
import dataclasses
import os
from typing import Any, ClassVar

import gin

from agents.agent import Agent
from agents.errors import InputError
from agents.off_policy import OffPolicyAgent
from agents.settings import Fixed, Positive, inheritance
from agents.settings.traced import with_numbers
from runners.core.offline import OfflineLoop
from runners.drivers.offline import OfflineDriver
from runners.environments import factories
from runners.environments.spec import EnvironmentSpec
from runners.experiment import memory_checks
from runners.experiment.building import goals
from runners.experiment.parts import Location
from runners.experiment.progress import check_metric_names
from runners.experiment.runner import Runner
from runners.formats import datasets
from runners.gin_config import bindings
from runners.support import machine

_ONE_UPDATE_A_STEP = {"update_period": 1, "updates_per_period": 1, "min_replay_history": 0}


@gin.configurable
@dataclasses.dataclass(eq=False, kw_only=True)
class OfflineRunner(Runner):
    """Only learns, from a dataset. `training_steps` and the agent's periods count updates.

    An environment is needed only for evaluation, and without one none is opened.

    Attributes:
        dataset: One or more Minari ids or folders.
        return_range: Sets the agent's `reward_scale` so that the returns of the best and the worst
            episode lie this far apart.
    """

    dataset: tuple[Location, ...] = ()
    return_range: Fixed[Positive | None] = None

    schedule: ClassVar[str] = "offline"

    def dry_run(self) -> str:
        size = machine.size_of(self._data.rows) / 1e6
        return (
            f"{super().dry_run()} The dataset's {self._data.num_steps:,} steps take {size:,.1f} MB."
        )

    def _build(self, opened: contextlib.ExitStack) -> None:
        if self.replay_on_host:
            raise InputError("A dataset stays on the device. Unbind Runner.replay_on_host.")
        if self.overlap:
            raise InputError("An offline run steps no environment. Unbind Runner.overlap.")
        self.dataset = sources = tuple(str(os.fspath(source)) for source in self.dataset)
        readers = datasets.open_readers(sources)
        builder, env, self._environment = None, None, {}
        self._spec = EnvironmentSpec(*datasets.spaces_of(readers[0]), 1, None)
        with gin.config_scope(bindings.EVALUATION_SCOPE), inheritance.recording() as called:
            if self.create_environment_fn or factories.is_chosen():
                builder = self._create_builder(opened)
                self._spec = builder.spec_of(env := builder.open())
        self.agent = self._for_offline_use(self._create_agent(env or self._spec))
        wanted = self.agent.observation_space, self.agent.action_space
        self._data = datasets.load(readers, wanted, self.clip_rewards, self._devices)
        self.agent = self._with_reward_scale(self.agent)
        self.driver = self._create_driver(goals.functions_for(self.agent, env, self.clip_rewards))
        with gin.config_scope(bindings.EVALUATION_SCOPE), inheritance.recording() as later:
            self.evaluation = self._open_evaluation(builder) if builder else None
        self._evaluation_environment = bindings.literals(called | later)
        self._tell_cautions(self._spec)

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
        if agent.reads_rewards and self.clip_rewards:
            raise InputError("Set Runner.clip_rewards or the agent's previous_reward to False.")
        return with_numbers(agent, _ONE_UPDATE_A_STEP)

    def _with_reward_scale(self, agent: Agent) -> Agent:
        if self.return_range is None:
            return agent
        spread = self._data.best_return - self._data.worst_return
        if not (spread and hasattr(agent, "reward_scale")):
            cause = f"{type(agent).__name__} has no reward_scale"
            cause = cause if spread else "all the dataset's episodes have the same return"
            raise InputError(f"Set OfflineRunner.return_range to None, since {cause}.")
        return with_numbers(agent, {"reward_scale": self.return_range / spread})

    def _create_driver(self, of_goals: Any) -> OfflineDriver:
        loop = OfflineLoop(self.agent, self._data.rows, of_goals)
        if loop.num_starts.min() < 1:
            raise InputError(
                f"The dataset's {self._data.num_steps:,} steps are fewer than one sequence with "
                "its burn-in. Lower sequence_length or burn_in."
            )
        memory_checks.check_memory(loop)
        driver = OfflineDriver(loop)
        driver.trace()
        check_metric_names(loop.metric_names)
        return driver

    def _describe(self) -> dict[str, Any]:
        described, data = super()._describe(), self._data
        own = {"dataset": list(self.dataset), "return_range": self.return_range}
        described["runner"]["fields"] |= own
        contents = {
            "checksum": data.checksum,
            "steps": data.num_steps,
            "episodes": data.num_episodes,
        }
        scores = data.reference_scores and list(data.reference_scores)
        return {**described, "dataset": contents, "reference_scores": scores}
