"""Pure storage: one ring of steps, the ways to pick from it, and the views built on it."""

from replay_memory.records import Step, Transitions
from replay_memory.ring import Ring, RingState

__all__ = ["Ring", "RingState", "Step", "Transitions"]
