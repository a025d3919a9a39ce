"""Pure storage: one ring of steps, the ways to pick from it, and the views built on it."""

from replay_memory.records import Step, Transitions
from replay_memory.ring import Ring as Ring
from replay_memory.ring import RingState as RingState

__all__ = ["Step", "Transitions"]
