"""Joins a loop to its environments, under the driver that suits them."""

from runners.core.loop import Loop
from runners.drivers.base import Driver
from runners.drivers.compiled import CompiledDriver
from runners.drivers.host import HostDriver
from runners.environments.builder import EnvironmentBuilder
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.compiled.vector import JaxEnvironments
from runners.environments.curricula.curricula import Curricula
from runners.environments.factories import Environment


def create_driver(
    loop: Loop,
    builder: EnvironmentBuilder,
    first: Environment,
    max_steps: int | None,
    curricula: Curricula | None = None,
) -> Driver:
    """`first` came from `builder.open`. The loop's other environments are opened here."""
    if isinstance(first, CompiledEnvironment):
        copies = JaxEnvironments(first, loop.num_envs, max_steps, curricula, not loop.learns)
        return CompiledDriver(loop, copies)
    wanted = loop.agent.observation_space, loop.agent.action_space
    environments = builder.host_environments(first, loop.num_envs, max_steps, wanted)
    return HostDriver(loop, environments, curricula)
