"""A hook that films what a world model predicts, beside what happened."""

import functools
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import Agent, DreamerAgent, InputError, spaces
from agents.networks.observations import visible
from agents.settings import Count, Limit, configurable
from agents.world_model.model import Latent
from replay_memory.records import Step, Tree
from replay_memory.views import push_frame, where_rows
from runners.experiment.evaluation import Evaluation
from runners.experiment.hooks.video import Filming
from runners.experiment.run import Run
from runners.formats import comparison, video
from runners.formats.comparison import Comparison

_STREAM, _FRAMES_PER_SECOND = 6, 8
_Steps = Annotated[Count, Limit(1_000)]


class _Row(NamedTuple):
    targets: list[jax.Array]
    reward: jax.Array


@configurable
class ModelVideo(Filming):
    """Plays a new episode, and films it beside what the world model predicts from its actions.

    Attributes:
        every: Iterations between films.
        context: The first observations, which the model sees.
        horizon: The steps after those, of which it gets only the actions.
    """

    context: _Steps = 5
    horizon: _Steps = 45

    prefix: ClassVar[str] = "model_"

    def _check_agent(self, agent: Agent) -> None:
        if agent.player_names:
            raise InputError(
                "ModelVideo films one agent's episode, but this is a game of several players. "
                "Take it out of Runner.hooks."
            )
        if not isinstance(agent, DreamerAgent):
            raise InputError(
                f"ModelVideo films a world model, and {type(agent).__name__} has none. Choose the "
                "agent 'dreamer', or film the policy with @Video()."
            )

    def on_start(self, run: Run) -> None:
        try:
            with run.reopened() as reopened:
                reopened.builder.open()
        except InputError as error:
            raise InputError(f"ModelVideo needs an environment to play. {error.message}") from None

    def film(self, run: Run, file: video.VideoFile) -> None:
        pictures = comparison.pictures(self.compare(run), self.context)
        with file.writing(_FRAMES_PER_SECOND) as add_frame:
            for picture in pictures:
                add_frame(picture)

    def compare(self, run: Run) -> list[Comparison]:
        """Returns each array of the observation as the model reads it, and then the reward."""
        most = self.context + self.horizon - 1
        with run.reopened() as (policy, builder, max_steps):
            agent, cut = policy.agent, min(most, max_steps or most)
            assert isinstance(agent, DreamerAgent)
            player = Evaluation(agent, builder, episodes=1, max_steps=cut, watched=True)
            played = player.watch(policy.params, [run.seed, _STREAM])
        # With one length for every episode, this compiles once.
        padded = jax.tree.map(lambda x: x[np.arange(most).clip(max=len(x) - 1)], played)
        happened, predicted = jax.tree.map(
            lambda x: np.asarray(x)[: len(played.reward) + 1, 0],
            _predict(agent, self.context, policy.params, padded, jax.random.key(run.seed % 2**32)),
        )
        names = spaces.named_leaves("observation", visible(agent.observation_space))
        arrays = zip(names, happened.targets, predicted.targets, strict=True)
        reward = Comparison("reward", happened.reward[:, None], predicted.reward[:, None])
        return [*(Comparison(*own) for own in arrays), reward]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(
    agent: DreamerAgent, context: int, params: Tree, steps: Step, key: jax.Array
) -> tuple[_Row, _Row]:
    model = agent.model

    def after(first: jax.Array, rest: jax.Array) -> jax.Array:
        return jnp.concatenate([first[:1], rest])[:, None]

    def newest_frames(arrays: list[jax.Array]) -> list[jax.Array]:
        frames = slice(agent.stack_size - 1, None, agent.stack_size)
        return [x[..., frames] if x.ndim == 4 else x for x in arrays]

    def step(carry: tuple[Latent, Tree], row: Tree) -> tuple[tuple[Latent, Tree], Tree]:
        (before, stack), (time, frame, action, reward) = carry, row
        is_first, own_key = time[None] == 0, jax.random.fold_in(key, time)
        stack = push_frame(stack, frame, is_first) if agent.stack_size > 1 else frame
        embedding = model.embed(params, stack)
        seen, _ = model.observe(params, before, action, embedding, is_first, own_key)
        imagined = model.imagine(params, before, action, own_key)
        latent = where_rows(time[None] < context, seen, imagined)
        decoded = newest_frames(model.decode(params, latent))
        predicted = _Row(decoded, model.reward(params, latent.features))
        return (latent, stack), (_Row(newest_frames(model.targets(stack)), reward), predicted)

    actions = agent.layout.split(spaces.from_environment(agent.action_space, steps.action))
    rows = (
        jnp.arange(len(steps.reward) + 1),
        jax.tree.map(after, steps.observation, steps.next_observation),
        after(model.start(1)[1], model.as_vector(actions)),
        after(jnp.zeros(1), agent.learnt_reward(steps.reward)),
    )
    _, result = jax.lax.scan(step, (model.start(1)[0], agent.blank_observation()), rows)
    return result
