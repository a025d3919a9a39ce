"""Builds the agent that gin chooses, to fit an environment."""

from typing import Any

import gin

from agents.agent import AGENTS, Agent, agents_that_fit
from agents.errors import InputError, suggest
from runners.environments import factories


@gin.configurable(denylist=["environment"])
def create_agent(environment: Any, agent_name: str | type[Agent] | None = None) -> Agent:
    """Creates an agent for an environment's spaces.

    Args:
        environment: A Gymnasium or gymnax environment.
        agent_name: A registered name such as 'dqn', or a reference such as `@MyAgent`.
    """
    traits = factories.traits(factories.adapt(environment))
    if agent_name is None:
        raise InputError(
            "No agent is chosen. Give --agent_name, or a preset with --gin_files. Agents that fit "
            f"this environment: {', '.join(agents_that_fit(traits.action_space)) or 'none'}."
        )
    cls = AGENTS.get(agent_name) if isinstance(agent_name, str) else agent_name
    if not (isinstance(cls, type) and issubclass(cls, Agent)):
        by_class = {known.__name__: name for name, known in AGENTS.items()}
        cure = suggest(by_class.get(str(agent_name), str(agent_name)), AGENTS)
        raise InputError(f"There is no agent called {agent_name!r}. {cure}")
    given: dict[str, Any] = {
        "observation_space": traits.observation_space,
        "action_space": traits.action_space,
    }
    if traits.stack_size > 1 and "stack_size" not in gin.get_bindings(cls, False):
        given["stack_size"] = traits.stack_size
    return cls(**given)
