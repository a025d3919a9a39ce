"""The ways to run the loop: from Python around host environments, or wholly compiled."""

from runners.drivers.compiled import CompiledDriver as CompiledDriver
from runners.drivers.driver import Driver as Driver
from runners.drivers.host import HostDriver as HostDriver
