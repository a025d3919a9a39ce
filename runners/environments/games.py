"""The games of the opponent-modelling papers, written in JAX so that they compile."""

import abc
from typing import Annotated, Any, Literal

import gin
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from agents.errors import InputError, suggest
from agents.multi_agent import game
from agents.settings import Count32, Limit, Positive, Range, Settings, checked, configurable
from replay_memory.records import Tree
from runners.environments.compiled.protocol import JaxGame, StepResult

_CONTINUOUS = Box(-1.0, 1.0, (1,))


class Game(Settings, JaxGame):
    """Players move at once for `rounds` rounds. They see a constant, unless `see` says otherwise.

    A subclass defines `rewards`, of the players' actions stacked in the order of their numbers.
    """

    num_players: int = 2
    rounds: int = 1

    @property
    def player_action_space(self) -> Space[Any]:
        return _CONTINUOUS

    @abc.abstractmethod
    def rewards(self, actions: jax.Array) -> jax.Array: ...

    def see(self, actions: jax.Array | None) -> jax.Array:
        """Returns the vector that all players see after these actions, or at the start."""
        return jnp.zeros(1)

    def numbers(self, actions: jax.Array) -> dict[str, jax.Array]:
        """Returns what to log of an episode's last round."""
        return {}

    @property
    def players(self) -> list[str]:
        return [f"player_{number}" for number in range(self.num_players)]

    @property
    def action_spaces(self) -> dict[str, Space[Any]]:  # type: ignore[override]
        return dict.fromkeys(self.players, self.player_action_space)

    @property
    def observation_spaces(self) -> dict[str, Space[Any]]:  # type: ignore[override]
        seen = Box(-np.inf, np.inf, jax.eval_shape(lambda: self.see(None)).shape)
        return dict.fromkeys(self.players, seen)

    def reset(self, key: jax.Array) -> tuple[Tree, jax.Array]:
        return dict.fromkeys(self.players, self.see(None)), jnp.zeros((), jnp.int32)

    def step(self, key: jax.Array, round_: jax.Array, by_player: Tree) -> StepResult:
        actions = jnp.stack([by_player[name] for name in self.players])
        seen = dict.fromkeys(self.players, self.see(actions))
        rewards = dict(zip(self.players, self.rewards(actions), strict=True))
        return seen, round_ + 1, rewards, round_ + 1 >= self.rounds, False, self.numbers(actions)


@configurable
class TwoQuadratics(Game):
    """Max of two quadratics (Wei et al. 2018): a narrow peak of 10, and a wide one of 0."""

    def rewards(self, actions: jax.Array) -> jax.Array:
        point = 10 * actions.ravel()
        wide, narrow = -0.8 * ((point + 5) ** 2).sum() / 3, 10 - ((point - 5) ** 2).sum()
        return jnp.full(2, jnp.maximum(wide, narrow))


@configurable
class BeautyContest(Game):
    """Each player guesses from 0 to 100, and aims for `p` times the mean guess.

    It is paid minus its error, the square or the root of that, or 1 if it is the first closest.
    """

    num_players: Annotated[int, Range(lambda x: x >= 2, "of 2 or more"), Limit(100)] = 2
    p: Positive = 0.7
    reward: Literal["absolute", "squared", "root", "closest"] = "absolute"

    def rewards(self, actions: jax.Array) -> jax.Array:
        guesses = 50 * (actions.ravel() + 1)
        error = jnp.abs(guesses - self.p * guesses.mean())
        if self.reward == "closest":
            return jax.nn.one_hot(error.argmin(), self.num_players)
        return -(error ** {"absolute": 1, "squared": 2, "root": 0.5}[self.reward])

    def numbers(self, actions: jax.Array) -> dict[str, jax.Array]:
        return {"mean_guess": 50 * (actions.mean() + 1)}


def _symmetric(*rows: list[int]) -> Any:
    return np.array([rows, np.transpose(rows)])


_CLIMBING = [[11, -30, 0], [-30, 7, 6], [0, 0, 5]]
# Indexed by the player who is paid, the first player's action and the second's.
PAYOFFS = {
    "climbing": np.array([_CLIMBING, _CLIMBING]),
    "matching_pennies": np.array([[[1, -1], [-1, 1]], [[-1, 1], [1, -1]]]),
    "prisoners_dilemma": _symmetric([3, 1], [4, 2]),
    "prisoners_dilemma_lola": _symmetric([-1, -3], [0, -2]),
    "stag_hunt": _symmetric([4, 1], [3, 2]),
    "rotational": np.array([[[0, 3], [1, 2]], [[3, 2], [0, 1]]]),
}


@configurable
class MatrixGame(Game):
    """Two players choose a row and a column of `PAYOFFS[name]`.

    With `continuous`, an action from -1 to 1 is the chance of choice 0, from 0 to 1, and the reward
    is the expected one. Over several `rounds` the players see the last pair of choices, one-hot.
    """

    name: str
    continuous: bool = False
    rounds: Count32 = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name not in PAYOFFS:
            raise InputError(
                f"There is no matrix game {self.name!r}. {suggest(self.name, PAYOFFS)}"
            )
        if self.continuous and (self._size != 2 or self.rounds > 1):
            raise InputError("MatrixGame.continuous needs a game of two choices and one round.")

    @property
    def _size(self) -> int:
        return int(PAYOFFS[self.name].shape[-1])

    @property
    def player_action_space(self) -> Space[Any]:
        return _CONTINUOUS if self.continuous else Discrete(self._size)

    def _chances(self, actions: jax.Array) -> jax.Array:
        if self.continuous:
            return jnp.hstack([1 + actions, 1 - actions]) / 2
        return jax.nn.one_hot(actions, self._size)

    def rewards(self, actions: jax.Array) -> jax.Array:
        return jnp.einsum("pij,i,j->p", jnp.float32(PAYOFFS[self.name]), *self._chances(actions))

    def see(self, actions: jax.Array | None) -> jax.Array:
        if self.rounds == 1:
            return super().see(actions)
        index = 0 if actions is None else 1 + self._size * actions[0] + actions[1]
        return jax.nn.one_hot(index, 1 + self._size**2)

    def numbers(self, actions: jax.Array) -> dict[str, jax.Array]:
        chances = self._chances(actions)[:, 0]
        return {game.keyed("first_choice", n): chances[i] for i, n in enumerate(self.players)}


@gin.configurable
@checked
def create_game(game_name: str | None = None) -> Game:
    """Creates 'two_quadratics', 'beauty_contest', or a matrix game such as 'stag_hunt'."""
    if game_name in PAYOFFS:
        return MatrixGame(name=game_name)
    others = {"two_quadratics": TwoQuadratics, "beauty_contest": BeautyContest}
    if game_name not in others:
        cure = suggest(str(game_name), [*others, *PAYOFFS])
        raise InputError(f"create_game.game_name = {game_name!r} is no game. {cure}")
    return others[game_name]()
