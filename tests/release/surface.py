"""Lists the public surface as it is now. Run it in a fresh process, which has no test's classes.

python -m tests.release.surface            # Prints it.
python -m tests.release.surface --record   # Adds what is new to surface.txt.
"""

import dataclasses
import enum
import importlib
import inspect
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import flax.linen as nn
from absl import flags

import runners
from agents.agent import AGENTS, LEARNERS
from agents.settings import annotations, gin_internals
from runners.gin_config.files import PRESETS
from runners.support import command

RECORD = Path(__file__).with_name("surface.txt")
# The methods and properties that users call or override. All others are private.
MEMBERS = {
    "Agent": "act blank_observation init init_carry init_params init_state legal_actions lookahead "
    "memory misfit observe readouts target_policy update",
    "DQNAgent": "auxiliary_loss default_torso embed epsilons expectation loss mask next_prediction "
    "num_actions predict priority q_network q_values target",
    "Game": "numbers player_action_space rewards see",
    "Hook": "on_end on_iteration on_start",
    "JointLearner": "choose parts",
    "Model": "__call__ clone create save",
    "OffPolicyAgent": "longest_horizon",
    "OnPolicyAgent": "prepare",
    "Optimizer": "apply init transformation",
    "Policy": "act network observe params probabilities q_values reset save value",
    "PPOAgent": "auxiliary_loss embed loss policy_loss",
    "QNetwork": "run",
    "Replay": "learn",
    "Resets": "reset",
    "RewardSignal": "init reward reward_after_ending update",
    "Run": "agent env_steps evaluate log metrics plot policy sample seed settings state stop train",
    "Runner": "dry_run run_experiment",
    "SACAgent": "actor_loss auxiliary_loss critic_action critic_loss critic_values distribution "
    "embed features next_value q_values sample",
    "Schedule": "__call__",
    "TD3Agent": "actor_loss critic_loss next_value",
    "TeamPolicy": "__getitem__ act",
}


def arguments(owner, function):
    """One line each, so that a new optional argument removes no line and a moved one does."""
    required = []
    # Gin's lines hold a configurable's keywords, and Flax adds two of its own.
    is_listed = gin_internals.find_configurable(function) is not None and inspect.isclass(function)
    of_flax = ("parent", "name") * (inspect.isclass(function) and issubclass(function, nn.Module))
    for position, own in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if own.kind in (own.KEYWORD_ONLY, own.VAR_KEYWORD) else position
        if own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD):
            required.append(own.name)
        if own.name not in ("self", *of_flax) and not (is_listed and place == "keyword"):
            yield f"argument {owner} {own.name} {place}"
    yield f"requires {owner} ({', '.join(required)})"


def python_names():
    for name in ("agents", "replay_memory", *(f"runners.{own}" for own in runners.__all__)):
        module = importlib.import_module(name)
        for member in module.__all__:
            yield from python_name(f"{name}.{member}", getattr(module, member))


def python_name(path, value):
    yield f"name {path}"
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"name {path}.{member.name}" for member in value)
    elif inspect.isfunction(value) or dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        yield from arguments(path, value)
    for member in MEMBERS.get(path.rpartition(".")[2], "").split():
        found = getattr(value, member)
        yield f"name {path}.{member}"
        yield from arguments(f"{path}.{member}", found) if callable(found) else ()


def gin_names():
    for _, own in gin_internals.CONFIGURABLES.items():
        if own.module != "gin":
            yield f"gin {own.name}"
            yield f"selector {own.selector}"
            is_class = dataclasses.is_dataclass(own.wrapped)
            names = (
                annotations(own.wrapped) if is_class else inspect.signature(own.wrapped).parameters
            )
            for name in set(own.allowlist or names) - {*(own.denylist or ()), "env", "kwargs"}:
                yield f"gin {own.name}.{name}"
    yield from (f"agent_name {name}" for name in {**AGENTS, **LEARNERS})


def command_flags():
    for name in set(runners.__all__) - {"errors", "hooks", "run_experiment"}:
        sys.modules.pop("runners.train", None)
        vars(runners).pop("train", None)
        for flag in list(flags.FLAGS):
            delattr(flags.FLAGS, flag)
        with (
            mock.patch.object(command, "run"),
            warnings.catch_warnings(action="ignore"),
            mock.patch.object(sys, "argv", ["", "--help"]),
        ):
            runpy.run_module(f"runners.{name}", run_name="__main__", alter_sys=True)
        yield from (f"flag {name} --{flag} {flags.FLAGS[flag].flag_type()}" for flag in flags.FLAGS)


def surface():
    presets = (f"preset {path.relative_to(PRESETS.parent)}" for path in PRESETS.rglob("*.gin"))
    return {*python_names(), *gin_names(), *presets, *command_flags()}


def broken(promised, present):
    """Returns the lines that no longer hold.

    A function may come to require fewer arguments, and a flag may become repeatable.
    """
    present = present | {line.replace(" multi string", " string") for line in present}

    def required(line):
        owner, _, names = line.rstrip(")").partition(" (")
        return owner, set(names.split(", ")) - {""}

    now = dict(required(line) for line in present if line.startswith("requires "))
    missing = {line: required(line) for line in promised - present}
    return {line for line, (owner, names) in missing.items() if not now.get(owner, {None}) <= names}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    if sys.argv[1:] == ["--record"]:
        RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | surface())))
    else:
        print(*sorted(surface()), sep="\n")
