"""Takes JAX's own switches for NaNs to mean `Runner.debug_nans`.

Left on, they would stop at the NaNs that mark empty places, and see nothing inside a chunk.
"""

import contextlib
from collections.abc import Iterator

import jax

_SWITCHES = {"jax_debug_nans": jax.debug_nans, "jax_debug_infs": jax.debug_infs}


def is_on() -> bool:
    return any(switch.value for switch in _SWITCHES.values())


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """A run computes on several threads, and a switch may be on for all or for this one."""
    with contextlib.ExitStack() as stack:
        for name, switch in _SWITCHES.items():
            if switch.get_global():
                jax.config.update(name, False)
                stack.callback(jax.config.update, name, True)
            if switch.value:
                stack.enter_context(switch(False))
        yield
