"""What the loop needs of the place where steps are stored. A `Ring` is the plain one."""

from typing import Any, ClassVar, Protocol

import jax

from replay_memory.records import Step

# A named tuple of arrays. Learning changes only its field `priorities`.
BufferState = Any


class Buffer(Protocol):
    can_use_host_memory: ClassVar[bool]

    def init(self, example: Step) -> BufferState:
        """Allocates room for steps shaped like `example`."""

    def add(self, state: BufferState, step: Step) -> BufferState:
        """Stores one step of each environment."""

    def truncate(self, state: BufferState, mask: jax.Array) -> BufferState:
        """Ends the running episode of each masked environment at its newest step."""

    def with_observations_on_host(self) -> "Buffer":
        """Returns the same buffer, but with its observations in the host's memory."""
