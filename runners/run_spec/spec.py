"""What a run is. run.json is its serial form, and config.gin is printed from it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from runners.gin_config import bindings, frozen
from runners.gin_config.frozen import FrozenConfig, Texts

Described = dict[str, Any]
RunSchedule = Literal["continuous_train_and_eval", "continuous_train", "offline"]
RUNNER_NAMES = {
    "continuous_train_and_eval": "Runner",
    "continuous_train": "TrainRunner",
    "offline": "OfflineRunner",
}
# The runner's fields that hold code. `RunSpec.runner` has their names, and `config` their bindings.
CODE_FIELDS = ("create_agent_fn", "create_environment_fn", "callbacks", "hooks")

# No number of a run depends on these. A dataset counts by its checksum and not by its path, and
# `schedule_steps` by what it makes of the agent.
WATCHING = frozenset(
    {"log_every_n", "keep_policy_every", "callbacks", "hooks", "task_name", "dataset"}
    | {"worker_processes", "envs_per_worker", "replay_on_host"}
    | {"schedule_steps", "allow_clipped_returns", "max_wall_seconds", "debug_nans"}
)
STOPPING = frozenset({"num_iterations", "target_return", "patience"})
# Runs that differ only in these are seeds of one method.
INCIDENTAL = WATCHING | STOPPING | {"seed", "evaluates", "evaluation_steps", "evaluation_episodes"}


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """Gin and `train` give the first four fields. `build` resolves them, and adds the others.

    Two specs are equal if they describe the same run, however their bindings spell it.

    Attributes:
        config: The bindings. Once resolved, those that the run uses, with their defaults.
        runner: The runner's fields as plain data. Until resolved, those that Python code gave.
        objects: Values of `CODE_FIELDS` that Python code gave. No file holds them.
        agent: Its description.
        environment: What the training environment was made with, without credentials.
        evaluation: The same for evaluation, in the scope `eval`.
        made_by_factory: What an environment says of itself, if gin cannot name its factory.
        factory_arguments: What else that factory was given. None if an old run did not record it.
        own_bindings: Those of the user's code that no other field has, such as a helper's.
        dataset: Its checksum, steps and episodes, in an offline run.
        checksums: Of the policy files that the run takes weights from, by gin key.
        schedule_end: The step at which those schedules end that were given no `steps`.
        unused: The agent's settings that have no effect, by path, each with its default.
        preset: The one that `train` chose.
    """

    config: FrozenConfig = dataclasses.field(compare=False)
    schedule: RunSchedule
    runner: Described = dataclasses.field(default_factory=dict)
    objects: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    agent: Described = dataclasses.field(default_factory=dict)
    environment: Texts = dataclasses.field(default_factory=dict)
    evaluation: Texts = dataclasses.field(default_factory=dict)
    made_by_factory: Texts = dataclasses.field(default_factory=dict)
    factory_arguments: Texts | None = dataclasses.field(default_factory=dict)
    own_bindings: Texts = dataclasses.field(default_factory=dict)
    dataset: Described | None = None
    reference_scores: list[float] | None = None
    checksums: Texts = dataclasses.field(default_factory=dict)
    schedule_end: int | None = dataclasses.field(default=None, compare=False)
    unused: Described = dataclasses.field(default_factory=dict, compare=False)
    preset: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def from_gin(cls, schedule: RunSchedule, **given: Any) -> Self:
        """Freezes the loaded config. `given` are fields of the runner, which outrank it."""
        objects = {name: given.pop(name) for name in CODE_FIELDS if name in given}
        return cls(frozen.freeze(), schedule, given, objects)

    @classmethod
    def from_json(cls, data: Described) -> Self:
        gin = data["gin"]
        config = FrozenConfig(gin["bindings"], tuple(gin["imports"]), gin["left_out"])
        fields = {k: data[k] for k in _PLAIN_FIELDS} | {k: gin[k] for k in _OF_GIN if k in gin}
        return cls(config, runner=data["runner"]["fields"], **fields)

    def as_json(self) -> Described:
        config = self.config
        return {
            "runner": {"class": RUNNER_NAMES[self.schedule], "fields": self.runner},
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "gin": {
                "imports": list(config.imports),
                "bindings": config.texts,
                "left_out": config.left_out,
                **{name: getattr(self, name) for name in _OF_GIN},
            },
        }

    def as_gin(self) -> str:
        """Returns a file that repeats the run, and names what it cannot hold."""
        texts = {self._key(name): repr(value) for name, value in self.runner_arguments.items()}
        if self.schedule_end not in (None, self._asked_steps):
            texts[self._key("schedule_steps")] = repr(self.schedule_end)
        texts |= {"create_runner.schedule": repr(self.schedule), **self.config.texts}
        comment = f"# It began from the preset {self.preset}\n" if self.preset else ""
        return comment + dataclasses.replace(self.config, texts=texts).as_file()

    def with_settings(self, **runner: Any) -> Self:
        replaced = set(map(self._key, runner))
        texts = {key: text for key, text in self.config.texts.items() if key not in replaced}
        config = dataclasses.replace(self.config, texts=texts)
        return dataclasses.replace(self, config=config, runner={**self.runner, **runner})

    @property
    def is_resolved(self) -> bool:
        return self.config.origins is None

    @property
    def runner_arguments(self) -> Described:
        return {k: v for k, v in self.runner.items() if k not in (*CODE_FIELDS, "evaluates")}

    @property
    def has_unnamed_factory(self) -> bool:
        """Whether the environment comes from Python code that gin cannot name, such as a lambda."""
        return not (self.runner.get("create_environment_fn") or "@").startswith("@")

    @property
    def scored_environment(self) -> dict[str, str]:
        """The bindings of the environment whose returns are the run's score, without a scope."""
        scope, chosen = f"{bindings.EVALUATION_SCOPE}/", self.evaluation or self.environment
        return {key.removeprefix(scope): text for key, text in chosen.items()}

    @property
    def policy_environment(self) -> dict[str, str]:
        """What a policy file needs to open that environment again."""
        texts = self.scored_environment
        texts["Runner.max_steps_per_episode"] = repr(self.runner["max_steps_per_episode"])
        if factory := self.runner["create_environment_fn"]:
            texts["Runner.create_environment_fn"] = factory
        return texts

    @property
    def _asked_steps(self) -> int:
        return int(self.runner.get("num_iterations", 0) * self.runner.get("training_steps", 0))

    def _key(self, name: str) -> str:
        return bindings.key(bindings.target_of(RUNNER_NAMES[self.schedule]), name)


# They tell how the bindings came out, and earlier releases did not record them.
_OF_GIN = ("schedule_end", "unused")
_PLAIN_FIELDS = [
    field.name for field in dataclasses.fields(RunSpec) if field.compare and field.name != "runner"
]
