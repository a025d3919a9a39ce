"""Exact and independent judges of play, in plain Python. Observations are laid out as Pgx's are."""

import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

# Tic-tac-toe. A board has 1 for the mover's marks, and -1 for the other player's.
Board = tuple[int, ...]
EMPTY: Board = (0,) * 9
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def is_lost(board: Board) -> bool:
    return any(all(board[cell] == -1 for cell in line) for line in _LINES)


def free_cells(board: Board) -> list[int]:
    return [] if is_lost(board) else [cell for cell in range(9) if not board[cell]]


def after(board: Board, move: int) -> Board:
    return tuple(-1 if cell == move else -mark for cell, mark in enumerate(board))


@functools.cache
def value(board: Board) -> int:
    """Is 1, 0 or -1 for the mover, if both play perfectly."""
    return max((-value(after(board, m)) for m in free_cells(board)), default=-int(is_lost(board)))


@functools.cache
def positions() -> list[Board]:
    found, newest = [EMPTY], [EMPTY]
    while newest := sorted({after(board, m) for board in newest for m in free_cells(board)}):
        found += newest
    return found


def unfinished() -> list[Board]:
    return list(filter(free_cells, positions()))


def observations(boards: Sequence[Board]) -> dict[str, Any]:
    cells = np.array(boards)
    planes = np.stack([cells == 1, cells == -1], -1).reshape(-1, 3, 3, 2)
    return {"observation": planes, "action_mask": cells == 0}


def num_optimal(moves: Sequence[int]) -> int:
    """Counts those that keep the value, of a move for each of the `unfinished` positions."""
    pairs = zip(unfinished(), moves, strict=True)
    return sum(not b[move] and -value(after(b, move)) == value(b) for b, move in pairs)


def num_losing_lines(moves: Sequence[int], seat: int) -> int:
    """Counts the opponent's sequences of moves that beat these, from seat 0 or 1."""
    chosen = dict(zip(unfinished(), moves, strict=True))

    def count(board: Board, is_ours: bool) -> int:
        if not (free := free_cells(board)):
            return is_ours and is_lost(board)
        return sum(
            count(after(board, m), not is_ours) for m in ([chosen[board]] if is_ours else free)
        )

    return count(EMPTY, seat == 0)


# Kuhn poker. A strategy has the chance of betting or calling, by [seat, faces a bet, card].


def kuhn_observations() -> dict[str, Any]:
    """Returns the 12 information sets, in a strategy's order."""
    seat, faces_bet, card = np.indices((2, 2, 3)).reshape(3, -1)
    seen = np.hstack([np.eye(3)[card], np.eye(2)[0 * seat], np.eye(2)[faces_bet]])
    return {"observation": seen, "action_mask": np.ones((12, 2)), "seat": seat}


def kuhn_value(first: Any, second: Any) -> float:
    """Returns what the first seat earns, given each seat's [faces a bet, card] chances."""
    total = 0.0
    for ours, theirs in itertools.permutations(range(3), 2):
        (bet, call), (their_bet, their_call) = first[:, ours], second[:, theirs]
        showdown = 1 if ours > theirs else -1
        after_bet = their_call * 2 * showdown + (1 - their_call)
        after_pass = their_bet * (call * 2 * showdown - (1 - call)) + (1 - their_bet) * showdown
        total += bet * after_bet + (1 - bet) * after_pass
    return total / 6


def kuhn_exploitability(strategy: Any) -> float:
    pure = np.reshape(list(itertools.product((0, 1), repeat=6)), (64, 2, 3))
    as_first = max(kuhn_value(own, strategy[1]) for own in pure)
    as_second = max(-kuhn_value(strategy[0], own) for own in pure)
    return float(as_first + as_second) / 2


def kuhn_average(strategies: Sequence[Any]) -> Any:
    """Plays as if it drew one of them for each game. The first seat calls only after passing."""
    stacked = np.array(strategies, float)
    reach = np.ones_like(stacked)
    reach[:, 0, 1] = 1 - stacked[:, 0, 0] + 1e-12
    return np.average(stacked, 0, reach)


# Connect Four. A position is the mover's discs and all the discs, with seven bits to a column.
Position = tuple[int, int]


def connect_four_position(planes: Any) -> Position:
    bits = 1 << (7 * np.arange(7) + np.arange(5, -1, -1)[:, None])
    return int(bits[planes[..., 0] > 0].sum()), int(bits[planes.any(-1)].sum())


def _open_columns(position: Position) -> list[int]:
    return [column for column in range(7) if not position[1] >> (7 * column + 5) & 1]


def _drop(position: Position, column: int) -> tuple[Position, bool]:
    """Also returns whether the move wins."""
    own, both = position
    filled = both | (both + (1 << 7 * column))
    own |= filled ^ both
    wins = any((pairs := own & own >> gap) & pairs >> 2 * gap for gap in (1, 6, 7, 8))
    return (own ^ filled, filled), wins


class _Node:
    """`total` sums the results of the player who moved here."""

    def __init__(self, position: Position, was_won: bool, rng: random.Random) -> None:
        self.position, self.was_won, self.visits, self.total = position, was_won, 0, 0.0
        self.untried = [] if was_won else _open_columns(position)
        self.children: dict[int, _Node] = {}
        rng.shuffle(self.untried)

    def simulate(self, rng: random.Random) -> float:
        if self.visits and self.untried:
            column = self.untried.pop()
            self.children[column] = child = _Node(*_drop(self.position, column), rng)
            result = -child.simulate(rng)
        elif self.children:
            result = -max(self.children.values(), key=self._bound).simulate(rng)
        else:
            result = self._rollout(rng)
        self.visits, self.total = self.visits + 1, self.total + result
        return result

    def _bound(self, child: "_Node") -> float:
        return child.total / child.visits + math.sqrt(2 * math.log(self.visits) / child.visits)

    def _rollout(self, rng: random.Random) -> float:
        position, has_won, sign = self.position, self.was_won, 1
        while not has_won and (columns := _open_columns(position)):
            (position, has_won), sign = _drop(position, rng.choice(columns)), -sign
        return sign * has_won


def uct_move(position: Position, simulations: int, rng: random.Random) -> int:
    """UCT (Kocsis and Szepesvári 2006), with one random rollout from each new node."""
    root = _Node(position, False, rng)
    root.visits = 1
    for _ in range(simulations):
        root.simulate(rng)
    children = root.children
    return max(children, key=lambda c: (children[c].visits, children[c].total), default=0)
