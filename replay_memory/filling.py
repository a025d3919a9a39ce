"""Puts recorded steps into a ring."""

import functools

import jax
import numpy as np

from replay_memory.records import Step
from replay_memory.ring import Ring, RingState


def fill(ring: Ring, state: RingState, steps: Step) -> RingState:
    """Each column gets one stretch of the steps, which ends as a truncated episode does.

    `steps` are NumPy arrays, in order. `state` is given up for the purpose.
    """
    count = len(steps.reward)
    ends = np.arange(1, ring.columns + 1) * count // ring.columns
    index = ends - np.arange(-(-count // ring.columns), 0, -1)[:, None]
    dealt = jax.tree.map(lambda leaf: leaf[index], steps)
    dealt.truncated[-1] = True
    filled: RingState = _extend(ring, state, dealt, index >= np.append(0, ends[:-1]))
    return filled


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _extend(ring: Ring, state: RingState, steps: Step, mask: jax.Array) -> RingState:
    return ring.extend(state, steps, mask)
