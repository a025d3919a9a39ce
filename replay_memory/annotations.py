"""Arrays beside each step of a ring, which a learner step may write to."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

Declared = tuple[tuple[str, jax.ShapeDtypeStruct], ...]


class AnnotationRows(NamedTuple):
    """[row, column, ...] arrays. A stamp is the clock of the last write there, or 0 before any."""

    values: dict[str, jax.Array]
    stamps: jax.Array


class Annotations(NamedTuple):
    """`clock` counts the writes, so that a checkpoint can tell which steps have changed."""

    data: AnnotationRows
    clock: jax.Array

    @classmethod
    def empty(cls, declared: Declared, rows: int, columns: int) -> "Annotations | None":
        if not declared:
            return None
        values = {name: jnp.zeros((rows, columns, *own.shape), own.dtype) for name, own in declared}
        stamps = jnp.zeros((rows, columns), jnp.uint32)
        return cls(AnnotationRows(values, stamps), jnp.zeros((), jnp.uint32))

    def read(self, row: jax.Array, column: jax.Array) -> tuple[dict[str, jax.Array], "Annotations"]:
        """Also returns equal annotations, a write to which has to wait for this read.

        Unless a write depends on each read before it, XLA copies the whole array to keep the old
        values. So the clock depends on what was read, and the next write on the clock.
        """
        row = row % len(self.data.stamps)
        values = {name: own[row, column] for name, own in self.data.values.items()}
        # Otherwise each use of the values could read them for itself.
        values = jax.lax.optimization_barrier(values)
        never = row.min() < 0
        for own in values.values():
            never &= own.ravel()[:1].any()
        return values, self._replace(clock=self.clock + never)

    def write(
        self, row: jax.Array, column: jax.Array, values: Mapping[str, jax.Array], mask: jax.Array
    ) -> "Annotations":
        """No two of the places where `mask` is true may be the same."""
        (old, stamps), clock = self.data, jnp.maximum(self.clock + 1, 1)
        mask = mask & (clock > 0)  # As it always is: see `read`.
        index, new = (jnp.where(mask, row % len(stamps), len(stamps)), column), dict(old)
        for name, own in values.items():
            if name not in old:
                raise ValueError(f"{name!r} is not among the replay's annotations, {list(old)}.")
            if jnp.shape(own) != (wanted := (*mask.shape, *old[name].shape[2:])):
                raise ValueError(
                    f"The annotation {name!r} of these steps has the shape {wanted}, but the new "
                    f"values have {jnp.shape(own)}."
                )
            new[name] = old[name].at[index].set(jnp.asarray(own, old[name].dtype), mode="drop")
        return Annotations(AnnotationRows(new, stamps.at[index].set(clock, mode="drop")), clock)
