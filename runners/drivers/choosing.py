"""Joins a loop to its environments, under the driver that suits them."""

from agents.errors import InputError
from runners.core.loop import Loop
from runners.drivers.compiled import CompiledDriver
from runners.drivers.driver import Driver
from runners.drivers.host import HostDriver
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.compiled.vector import JaxEnvironments
from runners.environments.curricula import Curricula
from runners.environments.factories import Environment, EnvironmentBuilder


def create_driver(
    loop: Loop,
    builder: EnvironmentBuilder,
    first: Environment,
    max_steps: int | None,
    curricula: Curricula | None = None,
    overlap: bool = False,
) -> Driver:
    """`first` came from `builder.open`. The loop's other environments are opened here."""
    if isinstance(first, CompiledEnvironment):
        if overlap:
            raise InputError(
                "Runner.overlap lets environments step on the host while the device learns, but "
                "this one is compiled. Unbind it."
            )
        copies = JaxEnvironments(
            first, loop.num_envs, max_steps, curricula, not loop.learns, loop.devices
        )
        return CompiledDriver(loop, copies)
    if loop.devices.count > 1:
        raise InputError(
            "Runner.num_devices divides compiled environments or a dataset, but this environment "
            "steps on the host. Unbind it, or choose a JAX suite as create_gym_environment.backend."
        )
    wanted = loop.agent.observation_space, loop.agent.action_space
    environments = builder.host_environments(first, loop.num_envs, max_steps, wanted)
    return HostDriver(loop, environments, curricula, overlap)
