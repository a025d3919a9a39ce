"""Finds the bindings that would build an agent that Python code has built."""

from agents.agent import AGENTS, LEARNERS, Agent
from agents.imitation.wrapper import Wrapper
from agents.multi_agent.team.team import Team
from agents.settings import gin_internals
from agents.settings.base import given_fields
from agents.settings.gin_internals import Config
from runners.gin_config import bindings
from runners.gin_config.statements import selector_of


def bindings_for(agent: Agent, scope: str = "") -> Config:
    """The values are Python's own. What gin supplied is in its operative config already."""
    chooser = scope, selector_of("create_agent")
    if isinstance(agent, Team):
        by_player = (bindings_for(own, name) for name, own in agent.players.learners.items())
        return {target: values for config in by_player for target, values in config.items()}
    if isinstance(agent, Wrapper):
        config = bindings_for(agent.agent, scope)
        config[chooser] |= {"reward_signals": agent.reward_signals, "cloning": agent.cloning}
        return config
    config = {chooser: {"agent_name": name_of(type(agent))}}
    if selector := configurable_selector(type(agent)):
        given, bindable = given_fields(agent), bindings.parameters(selector)
        config[scope, selector] = {name: given[name] for name in given if name in bindable}
    return config


def name_of(cls: type[Agent]) -> str | type[Agent]:
    """Returns the `agent_name` that chooses a class: its registered name, or else itself."""
    return next((name for name, own in {**AGENTS, **LEARNERS}.items() if own is cls), cls)


def configurable_selector(cls: type[Agent]) -> str | None:
    """Returns the gin selector of the class whose constructor this one has."""
    owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
    known = gin_internals.registered_as(owner)
    return known.selector if known else None
