"""Pure storage: one ring of steps, the ways to pick from it, and the views built on it."""

from replay_memory.records import Future, History, Step, Trajectories, Transitions
from replay_memory.ring import Ring as Ring
from replay_memory.ring import RingState as RingState
from replay_memory.sampling import (
    Selection,
    prioritized,
    read_annotations,
    set_annotations,
    set_priorities,
    uniform,
)
from replay_memory.views import sequences, trajectories, transitions

__all__ = [
    "Future",
    "History",
    "Selection",
    "Step",
    "Trajectories",
    "Transitions",
    "prioritized",
    "read_annotations",
    "sequences",
    "set_annotations",
    "set_priorities",
    "trajectories",
    "transitions",
    "uniform",
]
