"""The two ways to run the loop: from Python around host environments, or wholly compiled."""

from runners.drivers.base import Driver
from runners.drivers.compiled import CompiledDriver
from runners.drivers.host import HostDriver

__all__ = ["CompiledDriver", "Driver", "HostDriver"]
