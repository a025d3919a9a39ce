"""A replay of plain trajectories, whose learner writes back what it has found out about them."""

import dataclasses
from collections.abc import Mapping

import jax

from agents.agent import Agent, AgentState, LearnerOutput
from agents.errors import InputError
from agents.replay import Replay
from replay_memory import Ring, RingState, Selection, Trajectories, sampling, views
from replay_memory.devices import BY_ROW
from replay_memory.records import Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrajectoryReplay(Replay):
    """Learns from `Trajectories` of one row of context and `sequence_length` more.

    Each new step is replayed once as soon as its trajectory is whole, and the rest of a batch is
    drawn evenly. In place of priorities, `update` returns new annotations for all but row 0.

    Attributes:
        stored: The annotations, by name. `batch.context` has those of row 0.
    """

    sequence_length: int
    stored: Mapping[str, jax.ShapeDtypeStruct] = dataclasses.field(default_factory=dict)

    @property
    def span(self) -> int:
        return 1 + (self.sequence_length or 0)

    @property
    def annotations(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        return self.stored

    def buffer(self, num_envs: int, stack_size: int) -> Ring:
        if self.settings.hindsight:
            raise InputError(
                "ReplayBuffer.hindsight relabels single steps, but this agent learns from whole "
                "trajectories. Unbind it."
            )
        if (size := self.settings.batch_size) % self.sequence_length:
            raise InputError(
                f"ReplayBuffer.batch_size = {size} counts steps, so it must be a multiple of the "
                f"agent's sequence_length = {self.sequence_length}."
            )
        return dataclasses.replace(super().buffer(num_envs, stack_size), has_queue=True)

    def learn(
        self,
        agent: Agent,
        state: AgentState,
        ring: Ring,
        ring_state: RingState,
        key: jax.Array,
        step: jax.Array,
        rewards: views.Rewards | None = None,
    ) -> LearnerOutput:
        draw_key, update_key = jax.random.split(key)
        count = self.settings.batch_size // self.sequence_length

        def draw(ring: Ring, own: RingState) -> tuple[Trajectories, Selection, RingState]:
            drawn, own = sampling.queued_first(ring, own, self.draw(ring, own, draw_key, count))
            batch, steps = views.trajectories(ring, own, drawn, rewards)
            if self.annotations:
                context, own = sampling.read_annotations(ring, own, drawn)
                batch = batch._replace(context=context)
            return batch, steps, own

        def write(
            ring: Ring, own: RingState, steps: Selection, values: Tree, is_last: jax.Array
        ) -> RingState:
            later = steps._replace(row=steps.row[:, 1:])
            return sampling.set_annotations(ring, own, later, values, where=~is_last[:, 1:])

        specs = ring_state.specs
        batch, steps, ring_state = ring.on_each_device(
            draw, ring_state, result=(BY_ROW, BY_ROW, specs)
        )
        agent = agent.with_gamma(agent.lookahead(state, step).gamma)
        state, values, metrics = agent.update(state, batch, update_key, step)
        if values is not None:
            ring_state = ring.on_each_device(
                write, ring_state, steps, values, batch.is_last, result=specs
            )
        return self.output(state, ring_state, metrics)
