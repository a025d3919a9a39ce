"""Builds the team that plays a game, reading each player's bindings in the scope of its name."""

import os
from collections.abc import Callable
from typing import Any

import gin
from gymnasium.spaces import Space

from agents import Policy, TeamPolicy, spaces
from agents.agent import Agent, AgentState, Mode
from agents.errors import InputError, suggest
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.multi_agent.team.players import Seat
from agents.multi_agent.team.self_play import SelfPlay
from agents.multi_agent.team.team import Team
from agents.policy import bounds
from agents.settings import Settings, configurable
from runners.environments.spec import EnvironmentSpec
from runners.experiment.building.opponents import check_seat, load_without_search


@configurable
class Player(Settings):
    """Bind these in a player's scope, or without one for all players.

    Attributes:
        shares_with: The player whose agent and parameters this one uses, and helps to train.
        frozen_policy: A policy file or a run's folder, which plays and never learns. From a team's
            file it takes the player of the same name.
        self_play: Makes all the players one learner, which plays its past selves. It has no scope.
    """

    shares_with: str | None = None
    frozen_policy: str | os.PathLike | None = None  # type: ignore[type-arg]
    self_play: SelfPlay | None = None


def create_team(spec: EnvironmentSpec, create_player: Callable[[EnvironmentSpec], Agent]) -> Team:
    actions: Any = spec.action_space
    names, seats = sorted(actions), list[Seat]()
    for name in names:
        with gin.config_scope(name):
            seats.append(_create_seat(name, spec, create_player, seats[0] if seats else None))
    agents = {seat.name: seat.agent for seat in seats if seat.agent}
    for seat in seats:
        owner = seat.shares_with or seat.name
        if owner not in agents:
            problem = "shares another's parameters itself" if owner in names else "is no player"
            cure = suggest(owner, agents) if agents else "Leave one player its own."
            raise InputError(f"{seat.name} is to share with {owner!r}, which {problem}. {cure}")
        _check_fit(seat, spec, agents[owner])
    team = Team(observation_space=spec.observation_space, action_space=actions, seats=tuple(seats))
    team.players.check()
    return team


def _create_seat(
    name: str,
    spec: EnvironmentSpec,
    create_player: Callable[[EnvironmentSpec], Agent],
    first: Seat | None,
) -> Seat:
    """Call it in the player's scope. In self-play or with a search, all share the `first` seat."""
    player, own = Player(), spec.of_player(name)
    if player.self_play and player.frozen_policy is not None:
        raise InputError(
            f"In self-play one learner takes every seat, but {name} has a frozen_policy. Unbind "
            "that. To evaluate against it, bind Opponent.policy."
        )
    if first and bool(player.self_play) != bool(first.self_play):
        raise InputError("Player.self_play holds for all the players. Bind it without a scope.")
    if player.frozen_policy is not None:
        path = os.fspath(player.frozen_policy)
        frozen = _frozen(path, name, own.action_space)
        return Seat(name=name, agent=frozen.agent, frozen_policy=path)
    if first and (first.self_play or _searches(first)):
        if gin.get_bindings("create_agent", False, inherit_scopes=False):
            raise InputError(
                f"In self-play or with a search, one agent learns in every seat. So {name} cannot "
                "have one of its own. To evaluate against a policy, bind Opponent.policy."
            )
        return Seat(name=name, shares_with=first.name)
    if player.shares_with in (None, name) or player.self_play:
        return Seat(name=name, agent=create_player(own), self_play=player.self_play)
    return Seat(name=name, shares_with=player.shares_with)


def _searches(seat: Seat) -> bool:
    return bool(seat.agent and not seat.frozen_policy and seat.agent.uses_simulator(Mode.TRAIN))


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
    policy = load_without_search(path)
    return bounds.within(policy[name] if isinstance(policy, TeamPolicy) else policy, action_space)


def _check_fit(seat: Seat, spec: EnvironmentSpec, agent: Agent) -> None:
    check_seat(agent, spec, seat.name)
    if not isinstance(agent, JointLearner) or seat.frozen_policy:
        return
    if spec.takes_turns:
        raise InputError(
            f"{type(agent).__name__} needs players that move at once, but in this game they take "
            "turns. Choose a single-agent algorithm, such as dqn or ppo."
        )
    others = spec.of_player(seat.name).others
    assert others is not None
    known = agent.others_observation_space, agent.others_action_space
    if list(map(spaces.form, others)) != list(map(spaces.form, known)):
        raise InputError(
            f"{seat.name} cannot share {type(agent).__name__}'s parameters with {seat.shares_with}"
            ": the other players' spaces come in another order for each. Give it its own."
        )
