"""One learner against a pool of its past selves: the pairings, the snapshots and their ratings."""

import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from agents.components import control
from agents.settings import Count, Fixed, Fraction, Limit, Settings, Traced, configurable
from replay_memory.records import Tree

# No player can have this name, so it is a key beside theirs.
SELF_PLAY = "self-play"
RATING = "pool_rating"
# The member that is the learner as it is now. The others are numbered by their slots.
LATEST = -1
_FIRST_RATING = 1200.0
# The games of one step move the ratings at once, and more than 700 would make them swing.
_MOST_GAMES_AT_FULL_WEIGHT = 256


class Pool(NamedTuple):
    """Snapshots lie in a ring with one slot more than can be drawn, which the next one takes."""

    members: Tree
    num_saved: jax.Array


class Ladder(NamedTuple):
    """The learner's Elo rating, those of the pool's slots, and the steps towards a snapshot."""

    rating: jax.Array
    ratings: jax.Array
    steps: jax.Array


class Pairing(NamedTuple):
    """Of each environment's episode. `lead` is the learner's return less the others' mean."""

    seat: jax.Array
    opponent: jax.Array
    lead: jax.Array

    @classmethod
    def blank(cls, num_envs: int) -> "Pairing":
        seat = jnp.zeros(num_envs, jnp.int32)
        return cls(seat, seat + LATEST, jnp.zeros(num_envs, jnp.float32))

    def members_at(self, places: jax.Array) -> jax.Array:
        """Returns who plays at these [seat, env] places."""
        return jnp.where(places == self.seat, LATEST, self.opponent)

    def after(self, reward: jax.Array) -> "Pairing":
        is_own = jax.nn.one_hot(self.seat, reward.shape[1], dtype=bool)
        gain = jnp.where(is_own, reward, -reward / (reward.shape[1] - 1)).sum(1)
        return self._replace(lead=self.lead + gain)


class Results(NamedTuple):
    """How each environment's game stood after the last step."""

    pairing: Pairing
    ended: jax.Array


@configurable
class SelfPlay(Settings):
    """One learner plays its past selves (Bansal et al. 2018), and only its own steps train it.

    Each episode draws the learner's seat, and one opponent for all the other seats. A game against
    a snapshot scores S = 1, 1/2 or 0 by who has the higher return, and moves both Elo ratings:

        change = S - 1 / (1 + 10^((R_opponent - R) / 400));  R += change;  R_opponent -= change

    Attributes:
        save_period: Environment steps between snapshots. One waits while an episode still plays the
            snapshot that it would replace.
        pool_size: How many of the newest snapshots can be drawn. The first is the initial agent.
        latest_probability: The chance that the opponent is the learner itself, and no snapshot.
    """

    save_period: Annotated[Count, Limit(1_000_000_000)] = 20_000
    pool_size: Fixed[Annotated[Count, Limit(1_000)]] = 10
    latest_probability: Traced[Fraction] = 0.5

    @property
    def _slots(self) -> int:
        return self.pool_size + 1

    def init_pool(self, params: Tree) -> Pool:
        members = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], self._slots, 0), params)
        return Pool(members, jnp.ones((), jnp.int32))

    def init_ladder(self) -> Ladder:
        rating = jnp.array(_FIRST_RATING, jnp.float32)
        return Ladder(rating, jnp.full(self._slots, rating), jnp.zeros((), jnp.int32))

    def draw(self, pool: Pool, key: jax.Array, num_players: int, num_envs: int) -> Pairing:
        seat, is_past, age = jax.random.uniform(key, (3, num_envs))
        age = (age * jnp.minimum(pool.num_saved, self.pool_size)).astype(jnp.int32)
        snapshot = (pool.num_saved - 1 - age) % self._slots
        return Pairing.blank(num_envs)._replace(
            seat=(seat * num_players).astype(jnp.int32),
            opponent=jnp.where(is_past >= self.latest_probability, snapshot, LATEST),
        )

    def act(
        self,
        act: Callable[[Tree, Tree, jax.Array], Tree],
        latest: Tree,
        pool: Pool,
        members: jax.Array,
        rows: Tree,
        key: jax.Array,
    ) -> Tree:
        """Gives each row its member's result of `act(params, rows, key)`.

        Rows are sorted into equal blocks of one member each. So the work is at most twice that of
        one network on all the rows, however large the pool is.
        """
        count, choices = len(members), self._slots + 1
        size = -(-count // choices)
        num_blocks = min(count // size + choices, count)
        is_of = jax.nn.one_hot(members - LATEST, choices, dtype=jnp.int32)
        blocks_of = -(-is_of.sum(0) // size)
        first_row = size * (blocks_of.cumsum() - blocks_of)
        position = (is_of * (first_row + is_of.cumsum(0) - 1)).sum(1)
        # A block's spare places repeat the first row.
        source = jnp.zeros(num_blocks * size, jnp.int32).at[position].set(jnp.arange(count))
        source = source.reshape(num_blocks, size)

        def of_block(source: jax.Array, key: jax.Array) -> Tree:
            member = members[source[0]]
            past = jax.tree.map(lambda leaf: leaf[member], pool.members)
            params = jax.tree.map(functools.partial(jnp.where, member == LATEST), latest, past)
            return act(params, jax.tree.map(lambda leaf: leaf[source], rows), key)

        # A CPU's kernels are several times as slow on a batch of different weights.
        at_once = num_blocks if control.on_accelerator() else None
        blocks = source, jax.random.split(key, num_blocks)
        results = jax.lax.map(lambda own: of_block(*own), blocks, batch_size=at_once)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[position], results)

    def advance(
        self, latest: Tree, pool: Pool, ladder: Ladder, results: Results
    ) -> tuple[Pool, Ladder]:
        """Rates the games that one vector step has ended, and takes a snapshot if it is due."""
        (_, opponent, lead), ended = results
        is_rated = ended & (opponent != LATEST)
        expected = 1 / (1 + 10 ** ((ladder.ratings[opponent] - ladder.rating) / 400))
        change = is_rated * ((1 + jnp.sign(lead)) / 2 - expected)
        change /= jnp.maximum(is_rated.sum() / _MOST_GAMES_AT_FULL_WEIGHT, 1)
        rating, ratings = ladder.rating + change.sum(), ladder.ratings.at[opponent].add(-change)

        slot, steps = pool.num_saved % self._slots, ladder.steps + len(ended)
        is_due = (steps >= self.save_period) & ~(~ended & (opponent == slot)).any()

        def save(pool: Pool, latest: Tree) -> Pool:
            members = jax.tree.map(lambda all_, one: all_.at[slot].set(one), pool.members, latest)
            return Pool(members, pool.num_saved + 1)

        return control.update_if(is_due, save, pool, latest), Ladder(
            rating=rating,
            ratings=jnp.where(is_due, ratings.at[slot].set(rating), ratings),
            steps=jnp.where(is_due, steps % self.save_period, jnp.minimum(steps, 2**30)),
        )
