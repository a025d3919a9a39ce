"""Builds the team that plays a game, reading each player's bindings in the scope of its name."""

import os
from collections.abc import Callable
from typing import Any

import gin
from gymnasium.spaces import Space, Tuple

from agents import Policy, TeamPolicy, load_policy, spaces
from agents.agent import Agent, AgentState
from agents.errors import InputError, suggest
from agents.multi_agent import game
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.multi_agent.team.players import Seat
from agents.multi_agent.team.team import Team
from agents.policy import bounds
from agents.settings import Settings, configurable
from runners.environments.spec import EnvironmentSpec


@configurable
class Player(Settings):
    """Bind these in a player's scope, or without one for all players.

    Attributes:
        shares_with: The player whose agent and parameters this one uses, and helps to train.
        frozen_policy: A policy file or a run's folder, which plays and never learns. From a team's
            file it takes the player of the same name.
    """

    shares_with: str | None = None
    frozen_policy: str | os.PathLike | None = None  # type: ignore[type-arg]


def create_team(spec: EnvironmentSpec, create_player: Callable[[EnvironmentSpec], Agent]) -> Team:
    observations: Any = spec.observation_space
    actions: Any = spec.action_space
    names, seats = sorted(actions), []

    def spec_of(name: str) -> EnvironmentSpec:
        others = [other for other in names if other != name]
        return spec._replace(
            observation_space=observations[game.PLAYERS][name],
            action_space=actions[name],
            declared_spaces=None,
            others=(
                Tuple(observations[game.PLAYERS][other] for other in others),
                Tuple(actions[other] for other in others),
            ),
        )

    for name in names:
        with gin.config_scope(name):
            player = Player()
            if player.frozen_policy is not None:
                path = os.fspath(player.frozen_policy)
                frozen = _frozen(path, name, actions[name])
                seats.append(Seat(name=name, agent=frozen.agent, frozen_policy=path))
            elif player.shares_with in (None, name):
                seats.append(Seat(name=name, agent=create_player(spec_of(name))))
            else:
                seats.append(Seat(name=name, shares_with=player.shares_with))
    agents = {seat.name: seat.agent for seat in seats if seat.agent}
    for seat in seats:
        owner = seat.shares_with or seat.name
        if owner not in agents:
            problem = "shares another's parameters itself" if owner in names else "is no player"
            cure = suggest(owner, agents) if agents else "Leave one player its own."
            raise InputError(f"{seat.name} is to share with {owner!r}, which {problem}. {cure}")
        _check_fit(seat, spec_of(seat.name), agents[owner])
    return Team(observation_space=observations, action_space=actions, seats=tuple(seats))


def seat_frozen_players(agent: Agent, state: AgentState) -> AgentState:
    """Gives a team's frozen players the parameters in their files."""
    seats = agent.seats if isinstance(agent, Team) else ()
    actions: Any = agent.action_space
    frozen = {
        seat.name: _frozen(seat.frozen_policy, seat.name, actions[seat.name]).params
        for seat in seats
        if seat.frozen_policy
    }
    return state._replace(params={**state.params, **frozen}) if frozen else state


def _frozen(path: str, name: str, action_space: Space[Any]) -> Policy:
    policy = load_policy(path)
    return bounds.within(policy[name] if isinstance(policy, TeamPolicy) else policy, action_space)


def _check_fit(seat: Seat, spec: EnvironmentSpec, agent: Agent) -> None:
    spec.check_fit((agent.observation_space, agent.action_space), f"player {seat.name}")
    if not isinstance(agent, JointLearner) or seat.frozen_policy:
        return
    if spec.takes_turns:
        raise InputError(
            f"{type(agent).__name__} needs players that move at once, but in this game they take "
            "turns. Choose a single-agent algorithm, such as dqn or ppo."
        )
    assert spec.others is not None
    known = agent.others_observation_space, agent.others_action_space
    if list(map(spaces.form, spec.others)) != list(map(spaces.form, known)):
        raise InputError(
            f"{seat.name} cannot share {type(agent).__name__}'s parameters with {seat.shares_with}"
            ": the other players' spaces come in another order for each. Give it its own."
        )
