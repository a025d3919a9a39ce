"""Losses and target operators. Each takes one example; batch them with `jax.vmap`."""

import jax
import jax.numpy as jnp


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

    It is divided by `kappa`, so that it tends to the absolute loss that `kappa` 0 selects. It has
    a first derivative in `theta`, and no other.
    """
    fixed, tau, y = jax.lax.stop_gradient((theta, tau, y))
    delta = y[:, None] - fixed
    clipped = jnp.clip(delta, -kappa, kappa)
    slope = jnp.where(delta < 0, 1.0 - tau, tau) * (clipped / kappa if kappa else jnp.sign(delta))
    # One pass sums the losses and their slopes. A derived gradient is five times slower.
    losses, slopes = jax.lax.reduce(
        (slope * (delta - clipped / 2), slope),
        (jnp.zeros((), slope.dtype),) * 2,
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        (0,),
    )
    return (losses + slopes * (fixed - theta)).sum() / len(y)
