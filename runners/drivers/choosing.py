"""Joins a loop to its environments, under the driver that suits them."""

import jax

from agents.errors import InputError
from runners.core.loop import Loop
from runners.drivers.compiled import CompiledDriver
from runners.drivers.driver import Driver
from runners.drivers.host import HostDriver
from runners.environments.compiled.adapter import CompiledEnvironment, with_fields
from runners.environments.compiled.gymnax_style import GymnaxEnvironment
from runners.environments.compiled.protocol import as_gymnasium
from runners.environments.compiled.vector import JaxEnvironments
from runners.environments.curricula import Curricula
from runners.environments.factories import Environment, EnvironmentBuilder
from runners.environments.spec import check_bounds_kept


def create_driver(
    loop: Loop,
    builder: EnvironmentBuilder,
    first: Environment,
    max_steps: int | None,
    curricula: Curricula | None = None,
    overlap: bool = False,
) -> Driver:
    """`first` came from `builder.open`. The loop's other environments are opened here."""
    if loop.agent.uses_simulator(loop.mode) and (reason := builder.spec_of(first).why_no_search):
        raise InputError(
            f"The agent searches the game's own simulator, but {reason}. Choose an agent with no "
            "search, such as ppo with Player.self_play = @SelfPlay()."
        )
    if isinstance(first, CompiledEnvironment):
        if overlap:
            raise InputError(
                "Runner.overlap lets environments step on the host while the device learns, but "
                "this one is compiled. Unbind it."
            )
        if curricula:
            _check_bounds(first, curricula)
        copies = JaxEnvironments(
            first,
            loop.num_envs,
            max_steps,
            curricula,
            not loop.learns,
            loop.devices,
            loop.info_shapes,
        )
        return CompiledDriver(loop, copies)
    if loop.devices.count > 1:
        raise InputError(
            "Runner.num_devices divides compiled environments or a dataset, but this environment "
            "steps on the host. Choose a JAX suite as create_gym_environment.backend, or unbind "
            "Runner.num_devices and train in one process."
        )
    wanted = loop.agent.observation_space, loop.agent.action_space
    environments = builder.host_environments(
        first, loop.num_envs, max_steps, wanted, loop.info_shapes
    )
    return HostDriver(loop, environments, curricula, overlap)


def _check_bounds(env: CompiledEnvironment, curricula: Curricula) -> None:
    """Compiled code never looks at the spaces again, so a value of each lesson is tried here."""
    env.check_parameters(curricula.names)
    for name in curricula.names:
        for drawn in curricula.of_each_lesson(name, jax.random.key(0), 1):
            changed = {name: float(drawn[0])}
            if isinstance(env, GymnaxEnvironment):
                space = env.env.action_space(with_fields(env.params, **changed))
            else:
                space = with_fields(env.env, **changed).action_space
            check_bounds_kept(env.action_space, as_gymnasium(space))
