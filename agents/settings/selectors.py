"""The module prefixes of gin selectors, which stay as they were released when a file moves."""

from typing import Any

_LEARNERS = "independent maddpg opponent_model pr2 pr2_k pr2_soft rommeo soft"
_RELEASED_PREFIXES = {
    "agents.components.noise": "agents.noise",
    "agents.components.optimizers": "agents.optimizers",
    "agents.components.schedules": "agents.schedules",
    "agents.replay": "agents.memory",
    "agents.multi_agent.learners.base": "agents.multi_agent.learner",
    **{f"agents.multi_agent.learners.{m}": f"agents.multi_agent.{m}" for m in _LEARNERS.split()},
    "runners.environments.curricula.samplers": "runners.environments.samplers",
    "runners.environments.tasks.games": "runners.environments.games",
    "runners.experiment.building.team": "runners.teams",
}


def prefix_of(configurable: Any) -> str:
    module: str = configurable.__module__
    return _RELEASED_PREFIXES.get(module, module)
