"""Gumbel AlphaZero."""

import dataclasses
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete, Space

from agents.agent import AgentState, Metrics, Mode, register_agent
from agents.components import statistics
from agents.components.actions import ILLEGAL
from agents.components.metrics import Max
from agents.components.optimizers import Adam, Optimizer
from agents.losses import lambda_returns
from agents.multi_agent.simulator import Simulator
from agents.networks import MLP, Network, ResNet, choose_network, modes
from agents.networks.encoder import Encoder
from agents.networks.resnet import BoardHead
from agents.on_policy import OnPolicyAgent, steps_of
from agents.settings import (
    Count,
    Fixed,
    Limit,
    Natural,
    NonNegative,
    Positive,
    Size,
    Traced,
    no_setting,
    with_defaults,
)
from replay_memory.records import Step, Tree

LARGEST_OUTCOME = "largest_outcome"
_MOST_SIMULATIONS = Limit(100_000)
Simulations = Annotated[Natural, _MOST_SIMULATIONS]


class AlphaZeroExamples(NamedTuple):
    """`outcome` is the mover's return, which counts only where its game `has_finished`."""

    observation: Tree
    improved_policy: jax.Array
    outcome: jax.Array
    has_finished: jax.Array


@register_agent("alpha_zero")
class AlphaZeroAgent(OnPolicyAgent):
    """Gumbel AlphaZero (Danihelka et al. 2022). One network plays both sides of a compiled game.

        pi' = softmax(logits + sigma(q)), with the search's q for the moves that it has visited
        loss = -sum_a pi'(a|s) log pi(a|s) + finished (v(s) - z)^2 / 2

    z is the return of the player to move. A game that the rollout cuts short is not `finished`.
    The search is mctx's, on the game itself. `network` is a `ResNet` for images, else an `MLP`.

    Attributes:
        rollout_length: Counts each player's own moves.
        num_simulations: For each move in training.
        evaluation_simulations: For each move in evaluation. With 0, the network plays alone.
        max_considered_actions: How many moves the search starts from at the root.
        max_depth: How many moves ahead it may look.
        gumbel_scale: That of the noise which explores. Greedy evaluation has none.
        reward_scale: Multiplies the rewards. v is a tanh, so returns must then lie within -1 and 1.
    """

    network: Fixed[Network | None] = None
    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=1e-3)
    )
    rollout_length: Fixed[Size] = 128
    minibatch_size: Count | None = 4096
    num_simulations: Annotated[Count, _MOST_SIMULATIONS] = 32
    evaluation_simulations: Simulations = 0
    max_considered_actions: Annotated[Count, Limit(1_000)] = 16
    max_depth: Count | None = None
    gumbel_scale: Traced[NonNegative] = 1.0
    reward_scale: Traced[Positive] = 1.0

    stack_size: int = no_setting(1)
    gamma: float = no_setting(1.0)

    needs_others: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        network = choose_network(
            self.network, self.observation_space, lambda cls: MLP() if cls is MLP else ResNet()
        )
        self.set_field("network", network)

    @classmethod
    def unmet_need(cls, action_space: Space[Any]) -> str | None:
        return None if isinstance(action_space, Discrete) else "needs a Discrete action space"

    def uses_simulator(self, mode: Mode) -> bool:
        return mode is Mode.TRAIN or self.evaluation_simulations > 0

    @property
    def encoder(self) -> Encoder:
        assert self.network is not None
        return Encoder(torso=self.network, observation_space=self.observation_space, stack_size=1)

    @property
    def heads(self) -> dict[str, BoardHead]:
        return {
            "policy": BoardHead(num_outputs=self.layout.num_logits, channels=2),
            "value": BoardHead(num_outputs=1, channels=1, hidden_size=128),
        }

    def init_params(self, key: jax.Array) -> Tree:
        keys, observation = iter(jax.random.split(key, 3)), self.blank_observation()
        networks = {"encoder": modes.init_params(self.encoder, next(keys), observation, None)}
        features = self.embed(statistics.gather(networks), observation)
        for name, head in self.heads.items():
            networks[name] = modes.init_params(head, next(keys), features)
        return statistics.gather(networks)

    def init_state(self, params: Tree) -> AgentState:
        return AgentState(params, optimizer_state=self.optimizer.init(params), counters={})

    def embed(self, params: Tree, observation: Tree) -> jax.Array:
        return jnp.asarray(
            modes.apply(self.encoder, params, "encoder", observation, method="embed")
        )

    def evaluate(self, params: Tree, observation: Tree) -> tuple[jax.Array, jax.Array]:
        """Returns the logits, and the value for the player to move."""
        features = self.embed(params, observation)
        logits, value = (modes.apply(head, params, n, features) for n, head in self.heads.items())
        if (legal := self.legal_actions(observation)) is not None:
            logits = jnp.where(legal, logits, ILLEGAL)
        return logits, jnp.tanh(value[:, 0])

    def search(
        self, params: Tree, observation: Tree, simulator: Simulator, key: jax.Array, mode: Mode
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the move, and the improved policy pi'."""
        import mctx  # Only a search should pay for loading it.

        def expand(params: Tree, key: jax.Array, action: jax.Array, state: Tree) -> Tree:
            after = simulator.step(key, state, action)
            logits, value = self.evaluate(params, after.observation)
            value = jnp.where(after.discount == 0, 0.0, value)
            reward = self.reward_scale * after.reward
            return mctx.RecurrentFnOutput(
                reward=reward, discount=after.discount, prior_logits=logits, value=value
            ), after.state

        logits, value = self.evaluate(params, observation)
        legal = self.legal_actions(observation)
        result = mctx.gumbel_muzero_policy(
            params,
            key,
            mctx.RootFnOutput(prior_logits=logits, value=value, embedding=simulator.state),
            expand,
            self.num_simulations if mode is Mode.TRAIN else self.evaluation_simulations,
            invalid_actions=None if legal is None else ~legal,
            max_depth=self.max_depth,
            max_num_considered_actions=self.max_considered_actions,
            gumbel_scale={Mode.TRAIN: self.gumbel_scale, Mode.SAMPLE: 1.0}.get(mode, 0.0),
        )
        return result.action, result.action_weights

    def act(
        self,
        params: Tree,
        carry: Tree,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
        simulator: Simulator | None = None,
    ) -> tuple[Tree, Tree, Tree]:
        if simulator is not None:
            action, improved_policy = self.search(params, observation, simulator, key, mode)
            return action, carry, improved_policy if mode is Mode.TRAIN else ()
        logits, _ = self.evaluate(params, observation)
        draws = mode in (Mode.TRAIN, Mode.SAMPLE)
        return jax.random.categorical(key, logits) if draws else logits.argmax(-1), carry, ()

    def readouts(self, params: Tree, carry: Tree, observation: Tree) -> dict[str, Tree]:
        logits, value = self.evaluate(params, observation)
        return {"value": value / self.reward_scale, "probabilities": jax.nn.softmax(logits)}

    def prepare(self, state: AgentState, rollout: Step) -> tuple[AgentState, AlphaZeroExamples]:
        """A column holds one player's moves, so no sign changes from row to row."""

        def sum_to_the_end(numbers: jax.Array) -> jax.Array:
            return lambda_returns(numbers, jnp.zeros_like(numbers), rollout.ended, 1.0, 1.0)

        has_finished = sum_to_the_end(rollout.terminated.astype(jnp.float32)) > 0
        outcome = self.reward_scale * sum_to_the_end(rollout.reward)
        examples = AlphaZeroExamples(rollout.observation, rollout.extras, outcome, has_finished)
        return state, steps_of(examples)

    def loss(self, params: Tree, batch: AlphaZeroExamples) -> tuple[jax.Array, Metrics]:
        logits, value = self.evaluate(params, batch.observation)
        log_p = jax.nn.log_softmax(logits)
        policy_loss = -(batch.improved_policy * log_p).sum(-1).mean()
        value_loss = (batch.has_finished * (value - batch.outcome) ** 2 / 2).mean()
        return policy_loss + value_loss, {
            "loss": policy_loss + value_loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": -(jnp.exp(log_p) * log_p).sum(-1).mean(),
            "finished_share": batch.has_finished.mean(),
            LARGEST_OUTCOME: Max(batch.has_finished * jnp.abs(batch.outcome)),
        }

    def update(
        self, state: AgentState, batch: AlphaZeroExamples, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, None, Metrics]:
        moved, metrics, norm = self.gradient_step(
            state, lambda params: self.loss(params, batch), self.optimizer, key, step
        )
        return moved, None, {**metrics, "gradient_norm": norm}
