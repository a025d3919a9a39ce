"""A trained team for use outside a run."""

from collections.abc import Mapping
from typing import Any

from agents.errors import InputError
from agents.multi_agent import game
from agents.multi_agent.team.team import Team
from agents.policy import tensor_file
from agents.policy.model import Model
from agents.policy.policy import Policy, create_policy, fit_params
from replay_memory.records import Tree


class TeamPolicy(Policy):
    """Acts on a dict of observations by player. `policy[name]` is one player's own policy."""

    def __init__(self, agent: Team, params: Tree, origin: dict[str, Any] | None = None) -> None:
        self.agent, self.origin, self._seating = agent, origin or {}, agent.players
        self.players = {
            name: Policy(agent.players.agent(name), params[agent.players.owner(name)])
            for name in agent.players.names
        }
        self.reset(seed=0)

    def __getitem__(self, name: str) -> Policy:
        if name not in self.players:
            raise InputError(
                f"This team has no player {name!r}. The choices are: {', '.join(self.players)}."
            )
        return self.players[name]

    @property
    def params(self) -> Tree:
        """A dict by player, without those that share another's parameters."""
        return {name: self.players[name].params for name in self._seating.owners}

    @params.setter
    def params(self, params: Tree) -> None:
        params = fit_params(self.agent, tensor_file.flatten(params), "The new parameters")
        for name, player in self.players.items():
            player.params = params[self._seating.owner(name)]

    def reset(self, seed: int | None = None, rows: Any = None) -> None:
        for index, player in enumerate(self.players.values()):
            player.reset(None if seed is None else seed * len(self.players) + index, rows)

    def act(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """Returns an action for each player that is given an observation. Masks are a dict too."""
        return {
            name: player.act(seen, deterministic, mask)
            for name, player, seen, mask in self._each(observation, action_mask)
        }

    def observe(self, reward: Any) -> None:
        """Takes a dict of what each player has earned since its last action."""
        for key, own in reward.items():
            self[game.player_name(key)].observe(own)

    def network(self, name: str) -> Model:
        raise InputError(f"A team's networks are its players': policy[player].network({name!r}).")

    def of_player(self, name: str | None) -> Policy:
        if name is None:
            raise InputError(
                "This policy is a team's, and a model holds one player. Give --player, one of: "
                f"{', '.join(self.players)}."
            )
        return self[name]

    def _read(self, name: str, observation: Any, action_mask: Any) -> Any:
        return {
            key: player._read(name, seen, mask)
            for key, player, seen, mask in self._each(observation, action_mask)
        }

    def _each(self, observation: Any, masks: Any) -> list[tuple[str, Policy, Any, Any]]:
        if not isinstance(observation, Mapping):
            raise InputError(f"A team takes a dict of observations by {', '.join(self.players)}.")
        return [
            (key, self[game.player_name(key)], seen, (masks or {}).get(key))
            for key, seen in observation.items()
        ]


create_policy.register(Team, TeamPolicy)
