"""Opens environments and joins them to a loop under the driver that suits them."""

import contextlib

from runners.drivers import CompiledDriver, Driver, HostDriver
from runners.environments import factories
from runners.environments.compiled import JaxEnvironment
from runners.environments.factories import Environment, Factory
from runners.environments.host import HostEnvironment, HostEnvironments
from runners.environments.workers import WorkerEnvironments
from runners.loop import Loop

ONE_INSTANCE_CURE = (
    "This failed while another instance of the environment was open. If the simulator allows only "
    "one, train without evaluation (TrainRunner, or create_runner.schedule = 'continuous_train') "
    "and with Runner.num_envs = 1, or bind Runner.worker_processes = True."
)


def open_another(factory: Factory) -> Environment:
    try:
        return factories.adapt(factory())
    except Exception as error:
        error.add_note(ONE_INSTANCE_CURE)
        raise


def make_driver(
    loop: Loop, first: Environment, factory: Factory, max_steps: int | None, workers: bool
) -> Driver:
    """`first` came from `factory`. The driver owns it from here on."""
    driver: Driver
    if isinstance(first, JaxEnvironment):
        driver = CompiledDriver(loop, first, max_steps)
    elif workers:
        first.close()
        driver = HostDriver(loop, WorkerEnvironments(factory, loop.num_envs, max_steps))
    else:
        with contextlib.ExitStack() as on_failure:
            members = []
            for index in range(loop.num_envs):
                env = open_another(factory) if index else first
                assert not isinstance(env, JaxEnvironment)
                on_failure.callback(env.close)
                members.append(HostEnvironment(env, max_steps))
            on_failure.pop_all()
        driver = HostDriver(loop, HostEnvironments(members))
    return driver
