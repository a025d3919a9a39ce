"""Losses and target operators. Each takes one example or trajectory; batch them with `jax.vmap`."""

import jax
import jax.numpy as jnp


def project_distribution(z: jax.Array, p: jax.Array, support: jax.Array) -> jax.Array:
    """Spreads the masses `p` at `z` over an even support (Bellemare et al. 2017, eq. 7).

        m[i] = sum_j max(0, 1 - |clip(z[j], v_min, v_max) - support[i]| / spacing) * p[j]

    C51's loss is the cross-entropy from m to the predicted distribution.
    """
    atoms = support.shape[0]
    position = jnp.clip((z - support[0]) / (support[-1] - support[0]), 0.0, 1.0) * (atoms - 1)
    share = jnp.maximum(1.0 - jnp.abs(position - jnp.arange(atoms)[:, None]), 0.0)
    return (share * p).sum(-1)


def midpoints(count: int) -> jax.Array:
    """Returns evenly spaced fractions for `count` quantiles: (i + 0.5) / count."""
    return (jnp.arange(count) + 0.5) / count


def quantile_loss(theta: jax.Array, tau: jax.Array, y: jax.Array, kappa: float) -> jax.Array:
    """The quantile Huber loss (Dabney et al. 2018) of the quantiles `theta` at fractions `tau`.

        u[i, j] = y[j] - theta[i]
        loss = sum_i mean_j |tau[i] - 1(u[i, j] < 0)| * huber(u[i, j], kappa) / kappa

    `y` are samples of the target. A `kappa` of 0 selects the limit, which has |u| for the last
    factor. The loss has a first derivative in `theta`, and no other.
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


def clipped_surrogate_loss(
    ratio: jax.Array, advantage: jax.Array, clip_range: jax.Array | float
) -> jax.Array:
    """PPO's policy loss (Schulman et al. 2017, eq. 7). `ratio` is pi(a|s) / pi_old(a|s).

    loss = -min(ratio * advantage, clip(ratio, 1 - clip_range, 1 + clip_range) * advantage)
    """
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def lambda_returns(
    reward: jax.Array,
    next_value: jax.Array,
    ended: jax.Array,
    gamma: jax.Array | float,
    lambda_: jax.Array | float,
) -> jax.Array:
    """TD(lambda) targets along a first axis of time (Sutton 1988).

        G[t] = reward[t] + gamma * ((1 - lambda) * next_value[t] + lambda * G[t + 1])

    Where an episode has `ended`, and at the last step, G[t + 1] is `next_value[t]`. That should be
    0 after a termination. G[t] - V(s[t]) is the advantage of GAE (Schulman et al. 2016).
    `gamma` may have a value for each step.
    """

    def earlier(later: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, value, ended, discount = row
        target = reward + discount * (value + jnp.where(ended, 0.0, lambda_ * (later - value)))
        return target, target

    rows = reward, next_value, ended, jnp.broadcast_to(gamma, reward.shape)
    _, targets = jax.lax.scan(earlier, next_value[-1], rows, reverse=True)
    return targets
