"""Who a team is evaluated against, and how saved policies take their seats in a game."""

import collections
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import gin

from agents import Policy, TeamPolicy, load_policy
from agents.agent import Agent
from agents.errors import InputError
from agents.multi_agent import central, game
from agents.multi_agent.alpha_zero import Simulations
from agents.multi_agent.team.match import Match, seat_in
from agents.multi_agent.team.players import Seat
from agents.multi_agent.team.team import Team
from agents.policy import bounds
from agents.policy.policy import create_policy
from agents.settings import Limit, Natural, Settings, configurable, gin_internals, normalise
from agents.settings.traced import walk, with_numbers
from runners.environments.spec import EnvironmentSpec, Episode

RANDOM = "random"
_SIMULATIONS = "evaluation_simulations"


@configurable
class Opponent(Settings):
    """Plays all the seats but one in evaluation. The team takes each seat in turn.

    A team has one in self-play, in a zero-sum compiled game, and wherever this is bound.

    Attributes:
        policy: 'random', a policy file or a run's folder. With None, the team plays all the seats.
        opening_moves: So many steps of each episode are random for all. Without any, two greedy
            policies may play the same game every time.
    """

    policy: str | os.PathLike | None = RANDOM  # type: ignore[type-arg]
    opening_moves: Annotated[Natural, Limit(1_000_000)] = 0


def for_evaluation(agent: Agent, spec: EnvironmentSpec) -> Agent:
    """Returns the agent, or its match against the `Opponent` that gin describes."""
    if isinstance(agent, Match):
        return agent
    is_bound = bool(gin.get_bindings(Opponent, resolve_references=False))
    if not isinstance(agent, Team) or spec.has_opponents:
        if is_bound:
            cure = "Unbind it, or against_random." if spec.has_opponents else "Unbind it."
            raise InputError(f"Opponent is bound, but the environment has no seat for one. {cure}")
        return agent
    plays_itself = agent.players.self_play or (spec.is_zero_sum and not agent.frozen_players)
    if not (is_bound or plays_itself) or (wanted := Opponent()).policy is None:
        return agent
    opponent = None
    if (path := os.fspath(wanted.policy)) != RANDOM:
        # Or the run would record the opponent's settings as those of its environment.
        with gin_internals.using():
            opponent = seated(load_without_search(path), spec, path)
    return match(agent, opponent, wanted.opening_moves)


def match(team: Any, opponent: Policy | None, opening_moves: int = 0) -> Match:
    return Match(
        observation_space=team.observation_space,
        action_space=team.action_space,
        seats=team.seats,
        opponent=opponent,
        opening_moves=opening_moves,
    )


def own_seats(episodes: list[Episode], num_players: int) -> list[int]:
    """Returns the team's place in each of a match's episodes, which are in order."""
    counts = collections.defaultdict[int, Iterator[int]](itertools.count)
    return [seat_in(own.env, next(counts[own.env]), num_players) for own in episodes]


def from_own_seats(episodes: list[Episode], players: list[str]) -> list[Episode]:
    """Gives a match's episodes the team's return, and drops the other seats' numbers."""

    def from_seat(episode: Episode, seat: int) -> Episode:
        others = tuple(game.keyed("", name) for name in players if name != players[seat])
        return episode._replace(
            total_reward=episode.info[game.keyed("return", players[seat])],
            info={key: value for key, value in episode.info.items() if not key.endswith(others)},
        )

    return list(map(from_seat, episodes, own_seats(episodes, len(players))))


def seated(policy: Policy, spec: EnvironmentSpec, name: str) -> TeamPolicy:
    """Returns a team that plays the policy in every seat, or refuses it by its `name`."""
    observations: Any = spec.observation_space
    actions: Any = spec.action_space
    players = sorted(actions)
    if isinstance(policy, TeamPolicy):
        if policy.agent.player_names != players:
            raise InputError(
                f"{name} does not fit this game. Its players are "
                f"{', '.join(policy.agent.player_names)}, and the game's {', '.join(players)}."
            )
        seats, params = policy.agent.seats, policy.params  # type: ignore[attr-defined]
    else:
        first, *others = players
        policy = bounds.within(policy, actions[first])
        seats = (
            Seat(name=first, agent=policy.agent),
            *(Seat(name=n, shares_with=first) for n in others),
        )
        params = {first: policy.params}
    team = Team(observation_space=observations, action_space=actions, seats=seats)
    for player in players:
        try:
            check_seat(team.players.agent(player), spec, player)
        except InputError as error:
            raise InputError(f"{name} does not fit this game. {error.message}") from None
    return TeamPolicy(team, params)


def check_seat(agent: Agent, of_game: EnvironmentSpec, player: str) -> None:
    own = of_game.of_player(player)
    if central.is_used_by(agent):
        widened = central.widen_space(own.observation_space, of_game.observation_space)
        own = own._replace(observation_space=widened)
    own.check_fit((agent.observation_space, agent.action_space), f"player {player}")


def load_without_search(path: str) -> Policy:
    return _with_simulations(load_policy(path), 0)


def give_simulations(policies: Mapping[str, Policy], counts: Sequence[int]) -> list[Policy]:
    """`counts` has one number for each of the policies, or one for all that can search."""
    counts = normalise("--simulations", tuple[Simulations, ...], counts)
    can_search = [bool(_searching_parts(policy)) for policy in policies.values()]
    if len(counts) == 1:
        counts = [counts[0] * (own or not any(can_search)) for own in can_search]
    for name, count, own in zip(policies, counts, can_search, strict=True):
        if count and not own:
            raise InputError(f"{name} has no search to give {count} simulations to. Give it 0.")
    return list(map(_with_simulations, policies.values(), counts))


def _with_simulations(policy: Policy, count: int) -> Policy:
    if not (paths := _searching_parts(policy)):
        return policy
    agent = with_numbers(policy.agent, dict.fromkeys(paths, count))
    return create_policy(agent, policy.params, policy.origin)


def _searching_parts(policy: Policy) -> list[str]:
    return [at + _SIMULATIONS for at, own in walk(policy.agent) if hasattr(own, _SIMULATIONS)]
