"""Losses and target operators. Each takes one example; batch them with `jax.vmap`."""

import jax
import jax.numpy as jnp
import optax


def project_distribution(z: jax.Array, p: jax.Array, support: jax.Array) -> jax.Array:
    """Spreads the masses `p` at `z` over an even support (Bellemare et al. 2017, eq. 7)."""
    atoms = support.shape[0]
    position = jnp.clip((z - support[0]) / (support[-1] - support[0]), 0.0, 1.0) * (atoms - 1)
    share = jnp.maximum(1.0 - jnp.abs(position - jnp.arange(atoms)[:, None]), 0.0)
    return (share * p).sum(-1)


def midpoints(count: int) -> jax.Array:
    """Returns evenly spaced fractions for `count` quantiles."""
    return (jnp.arange(count) + 0.5) / count


def quantile_loss(theta: jax.Array, tau: jax.Array, y: jax.Array, kappa: float) -> jax.Array:
    """The quantile Huber loss (Dabney et al. 2018): summed over `theta`, averaged over `y`.

    It is divided by `kappa`, so that it tends to the absolute loss that `kappa` 0 selects.
    """
    delta = y[:, None] - theta
    size = optax.huber_loss(delta, delta=kappa) / kappa if kappa else jnp.abs(delta)
    return (jnp.where(delta < 0, 1.0 - tau, tau) * size).mean(0).sum()
