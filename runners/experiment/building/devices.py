"""Finds the devices of a run, and refuses what cannot be divided among them."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from agents.agent import Agent
from agents.errors import InputError, notice, shorten
from agents.off_policy import OffPolicyAgent
from replay_memory.devices import Devices, UnevenShareError
from runners.experiment.run_settings import RunSettings
from runners.run_spec.changes import UNSET
from runners.support import hosts, machine, nan_switch

_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")


def obtain(settings: RunSettings) -> Devices:
    """A CPU is split into that many logical devices, unless JAX has started already."""
    count, group = settings.num_devices, hosts.of_new_runs()
    if group.count > 1:
        return _obtain_across(group, settings)
    _split_cpu(count)
    if count > (present := jax.local_device_count()):
        cure = "Lower it."
        if jax.process_count() > 1:
            cure = "In a hook of a run on several hosts, use the run that the hook is given."
        elif jax.default_backend() == "cpu":
            cure = f"Lower it, or start Python with JAX_NUM_CPU_DEVICES={count}."
        raise InputError(f"Runner.num_devices = {count}, but this process has {present}. {cure}")
    _tell_of_ignored_plugin()
    return Devices(count)


def order_of_sums(count: int, group: hosts.Hosts) -> dict[str, str]:
    """Returns a condition of the run. More than two numbers round by the order of their sum."""
    if group is hosts.ALONE:
        way = "a plain process"
    else:
        way = "joined processes" if machine.shares_memory() else f"{group.count} joined processes"
    return {"devices_summed_by": way} if count > 2 else {}


def refuse_differences(index: int, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Compares another process with process 0."""
    pairs = {name: (theirs.get(name, UNSET), ours.get(name, UNSET)) for name in {**ours, **theirs}}
    if found := [f"{name} is {a} there, and {b} in 0" for name, (a, b) in pairs.items() if a != b]:
        listed = "\n  ".join(map(shorten, found[:8]))
        raise InputError(
            f"Process {index} differs from process 0:\n  {listed}\nStart all with the same "
            "settings, code and versions. On CPUs they also need equal processors and cores."
        )


def check_settings(settings: RunSettings, agent: Agent) -> None:
    count, learner = settings.num_devices, agent.unwrapped
    hindsight = learner.replay.hindsight if isinstance(learner, OffPolicyAgent) else None
    if hindsight and hindsight.reward_fn is None:
        cure = "Or bind Hindsight.reward_fn."
        machine.check_callbacks("Hindsight with the environment's compute_reward", cure)
    if count == 1:
        return
    if agent.player_names:
        raise InputError("Runner.num_devices is not for games with several players. Unbind it.")
    if settings.replay_on_host:
        raise InputError("Runner.num_devices divides the replay. Unbind Runner.replay_on_host.")
    if settings.num_envs % count:
        raise InputError(
            f"Runner.num_devices = {count} gives each device an equal share of Runner.num_envs = "
            f"{settings.num_envs}. Make that a multiple of {count}."
        )


@contextlib.contextmanager
def explained(settings: RunSettings) -> Iterator[None]:
    try:
        yield
    except UnevenShareError as error:
        raise InputError(
            f"{error}, which Runner.num_devices = {settings.num_devices} cannot share equally. "
            "Make ReplayBuffer.batch_size or the agent's minibatch_size a multiple of that, and "
            "for a recurrent agent of that times its sequence_length."
        ) from None


def _obtain_across(group: hosts.Hosts, settings: RunSettings) -> Devices:
    count = settings.num_devices
    # JAX starts by waiting for all the processes, so none may fail on the way there.
    ours = {"Runner.num_devices": count, "--num_processes": group.count, "jax": jax.__version__}
    group.check(ours, functools.partial(refuse_differences, ours=ours))
    _split_cpu(count // group.count)
    if count != (present := jax.device_count()):
        raise InputError(
            f"Runner.num_devices counts the devices of all hosts. It is {count}, but these "
            f"{group.count} processes have {present}. Bind Runner.num_devices = {present}."
        )
    if settings.debug_nans or nan_switch.is_on():
        raise InputError(
            "Runner.debug_nans and JAX_DEBUG_NANS search on one host. Turn them off, or resume the "
            "run in one process with the same Runner.num_devices."
        )
    _tell_of_ignored_plugin()
    return Devices(count)


def _split_cpu(count: int) -> None:
    if count > max(jax.config.values["jax_num_cpu_devices"], 1):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


@functools.cache
def _tell_of_ignored_plugin() -> None:
    """Installing an extra can downgrade JAX, which then ignores its CUDA plugin."""
    for name in _CUDA_PLUGINS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name)
            if version != (own := importlib.metadata.version("jaxlib")):
                notice(
                    f"{name} is at {version} and jaxlib at {own}, so JAX may not use the GPU. To "
                    f"match them, run: pip install 'jax[{name.split('-')[1]}]=={jax.__version__}'"
                )
