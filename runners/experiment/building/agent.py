"""Builds the agent that gin chooses, to fit an environment."""

from typing import Any

import gin

from agents import Cloning, Demonstrations, Extrinsic, RewardSignal
from agents.agent import AGENTS, LEARNERS, Agent, agents_that_fit
from agents.errors import InputError, suggest
from agents.imitation.wrapper import Wrapper
from agents.multi_agent import central, game
from agents.settings import annotations, checked
from runners.environments import factories
from runners.environments.spec import EnvironmentSpec
from runners.experiment.building import imitation, team


@gin.configurable(denylist=["environment"])
@checked
def create_agent(
    environment: Any,
    agent_name: Any = None,
    reward_signals: tuple[RewardSignal, ...] | None = None,
    cloning: Cloning | None = None,
) -> Agent:
    """Creates an agent for an environment's spaces, or a team for a game's.

    Args:
        environment: A Gymnasium, gymnax or PettingZoo environment, or a `JaxGame`.
        agent_name: A registered name such as 'dqn', or a reference such as `@MyAgent`. In a game it
            holds for each player that has none bound in its own scope.
        reward_signals: The terms of the reward to learn from. By default, the task's alone.
        cloning: Also trains the actor on the `Demonstrations`; only that, if no signal is listed.
    """
    is_spec = isinstance(environment, EnvironmentSpec)
    spec = environment if is_spec else factories.read_spec(factories.adapt(environment))

    def create_player(own: EnvironmentSpec) -> Agent:
        is_bound = gin.get_bindings(create_agent, False, inherit_scopes=False)
        return create_agent(own) if is_bound else create_agent(own, agent_name)

    is_wrapped = reward_signals is not None or cloning or gin.get_bindings(Demonstrations, False)
    if is_wrapped and spec.others:
        raise InputError(
            "Reward signals, cloning and demonstrations are for one agent, but this is a game of "
            "several players. Unbind them."
        )
    if game.is_game(spec.observation_space):
        return team.create_team(spec, create_player)
    if not spec.others and gin.get_bindings(team.Player, False).get("self_play"):
        raise InputError("Player.self_play needs a game with several players. Unbind it.")
    agent = _build(_find_class(agent_name, spec), spec)
    return _wrap(agent, reward_signals, cloning) if is_wrapped else agent


def _build(cls: type[Agent], spec: EnvironmentSpec) -> Agent:
    given: dict[str, Any] = {
        "observation_space": spec.observation_space,
        "action_space": spec.action_space,
    }
    if cls.needs_others and spec.others is None:
        raise InputError(
            f"{cls.__name__} needs a game with several players. Bind create_game.game_name, "
            "create_pettingzoo_environment.environment_name or a game of Pgx or JaxMARL, or choose "
            f"one of: {', '.join(agents_that_fit(spec.action_space))}."
        )
    if "others_action_space" in annotations(cls) and spec.others:
        given["others_observation_space"], given["others_action_space"] = spec.others
    if spec.wrapper_hiding_bounds and (need := cls.unmet_need(spec.action_space)):
        raise InputError(
            f"{cls.__name__} {need}, but the wrapper {spec.wrapper_hiding_bounds} makes the "
            f"action space {spec.action_space}. Agents already clip their actions: remove it."
        )
    bound = gin.get_bindings(cls, False)
    if spec.stack_size > 1 and "stack_size" not in bound:
        given["stack_size"] = spec.stack_size
    if spec.critic_only and "critic_only" in annotations(cls) and "critic_only" not in bound:
        given["critic_only"] = spec.critic_only
    if not central.is_used_by(agent := cls(**given)):
        return agent
    if spec.game_space is None:
        raise InputError(
            f"{cls.__name__}.central_critic is for a game with several players. Unbind it. To hide "
            "parts of an observation from the actor, bind critic_only."
        )
    given["observation_space"] = central.widen_space(spec.observation_space, spec.game_space)
    return cls(**given)


def _wrap(
    agent: Agent, signals: tuple[RewardSignal, ...] | None, cloning: Cloning | None
) -> Wrapper:
    lacks_task = signals and not any(isinstance(signal, Extrinsic) for signal in signals)
    if lacks_task and getattr(agent, "normalize_rewards", False):
        raise InputError(
            f"{type(agent).__name__}.normalize_rewards takes its scale from the task's reward, "
            "which create_agent.reward_signals leaves out. Set it to False."
        )
    wanted = Demonstrations()
    return Wrapper(
        agent=agent,
        reward_signals=(Extrinsic(),) if signals is None else signals,
        cloning=cloning,
        demonstrations=wanted if wanted.source or wanted.prefill_replay else None,
        **(imitation.summary(wanted, agent) if wanted.source else {}),
    )


def _find_class(agent_name: Any, spec: EnvironmentSpec) -> type[Agent]:
    known = {**AGENTS, **LEARNERS}
    if agent_name is None:
        fitting = agents_that_fit(spec.action_space)
        if spec.others:
            fitting += sorted(LEARNERS)
        raise InputError(
            "No agent is chosen. Give --agent_name, or a preset with --gin_files. Agents that fit "
            f"this environment: {', '.join(fitting) or 'none'}."
        )
    cls = known.get(agent_name) if isinstance(agent_name, str) else agent_name
    if not (isinstance(cls, type) and issubclass(cls, Agent)):
        by_class = {other.__name__: name for name, other in known.items()}
        choices = known if spec.others else AGENTS
        cure = suggest(by_class.get(str(agent_name), str(agent_name)), choices)
        listed = f"\nFor a game there are: {', '.join(LEARNERS)}." if spec.others else ""
        raise InputError(
            f"There is no agent called {agent_name!r}. {cure}{listed}\nFor an agent of your own, "
            "put `import your_module` in a gin file or a binding."
        )
    return cls
