"""The two ways to run the loop: from Python around host environments, or wholly compiled."""

import abc
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents import spaces, tensor_file
from agents.agent import AgentState
from agents.tensor_file import Arrays
from replay_memory.records import Tree
from runners import faults
from runners.clock import Stream, Tick, key_at, stream_keys, ticks
from runners.environments.compiled import EpisodeState, JaxEnvironment
from runners.environments.host import HostEnvironments
from runners.environments.records import Episode, TimeStep
from runners.loop import Loop, LoopState
from runners.notices import notice
from runners.packing import Packing
from runners.tuning import update_options

# A driver hands back control about this often, for signals and the progress bar.
_CHUNK_SECONDS = 0.25
_MOST_ROUNDS = 2048


class Driver(abc.ABC):
    """Holds the state of a loop and its environments, and moves it on a chunk at a time."""

    agent_state: AgentState
    state: LoopState
    step: int

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    @abc.abstractmethod
    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        """Resets the environments and the loop."""

    def run(self, steps: int, until_ending: bool = False) -> list[Episode]:
        """Takes up to `steps` steps, in whole rounds. Returns the episodes that ended."""
        rounds = min(-(-steps // self.loop.num_envs), _MOST_ROUNDS)
        try:
            return self._run(rounds, until_ending)
        finally:
            # A NaN action can make an environment raise, and the NaN is the better explanation.
            if not self.state.fault.is_deleted():
                phase = "training" if self.loop.learns else "evaluation"
                faults.report(self.state.fault, self.loop.fault_names, phase)

    @abc.abstractmethod
    def _run(self, rounds: int, until_ending: bool) -> list[Episode]: ...

    @abc.abstractmethod
    def snapshot(self) -> Arrays:
        """Returns the state of the environments."""

    @abc.abstractmethod
    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        """Brings the environments back to a snapshot, once the driver's own state is restored."""

    def trace(self) -> None:
        """Finds the mistakes that only show when the code is traced. Nothing is allocated."""
        _ = self.loop.shapes, self.loop.metric_names


class HostDriver(Driver):
    """Makes one compiled call for each round of steps."""

    def __init__(self, loop: Loop, environments: HostEnvironments) -> None:
        super().__init__(loop)
        self.environments = environments

        def example() -> tuple[TimeStep, Tick]:
            frame = spaces.zeros(loop.agent.observation_space, loop.num_envs)
            reward, flag = jnp.zeros(loop.num_envs), jnp.zeros(loop.num_envs, bool)
            return TimeStep(reward, flag, flag, frame, frame), jnp.zeros(3, jnp.uint32)

        self._packing = packing = Packing(jax.eval_shape(example))

        def act(params: Tree, state: LoopState, news: Tree) -> Tree:
            timestep, tick = packing.unpack(news)
            _, state = loop.advance(AgentState(params), state, timestep, tick, learn=False)
            return state, loop.action(state)

        def learn(agent_state: AgentState, state: LoopState, news: Tree) -> Tree:
            timestep, tick = packing.unpack(news)
            agent_state, state = loop.advance(agent_state, state, timestep, tick, learn=True)
            return agent_state, state, loop.action(state)

        # A call costs time for each array that it is passed, so acting gets only the parameters.
        self._act = jax.jit(act, donate_argnums=1)
        options = update_options(loop.agent.observation_space)
        self._learn = jax.jit(learn, donate_argnums=(0, 1), compiler_options=options)
        self._begin = jax.jit(loop.begin)

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        frame = self.environments.start(seed)
        self.agent_state, self.step = agent_state, 0
        self.state, self._action = self._begin(agent_state.params, stream_keys(seed), frame)

    def _run(self, rounds: int, until_ending: bool) -> list[Episode]:
        episodes, deadline = [], time.monotonic() + _CHUNK_SECONDS
        for tick in self.loop.ticks(self.step, rounds):
            timestep, ended = self.environments.step(self._action)
            self.step += self.loop.num_envs
            news = self._packing.pack((timestep, tick))
            if tick[2]:
                self.agent_state, self.state, self._action = self._learn(
                    self.agent_state, self.state, news
                )
            else:
                self.state, self._action = self._act(self.agent_state.params, self.state, news)
            episodes += [episode._replace(step=self.step) for episode in ended]
            if (ended and until_ending) or time.monotonic() > deadline:
                break
        return episodes

    def snapshot(self) -> Arrays:
        # Another compiled program could round the action differently, so it is not derived again.
        action = tensor_file.flatten({"next_action": jax.tree.map(np.array, self._action)})
        return {**self.environments.snapshot(), **action}

    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        template = {"next_action": self.state.pending.action}
        self._action = tensor_file.unflatten(template, saved)["next_action"]
        frame, restarted = self.environments.restore(seed, saved)
        if restarted.any():
            notice(
                f"{restarted.sum()} of {restarted.size} environments did not repeat their episode "
                "from its seed and actions. Those episodes are stored as truncated, so the run "
                "will differ from an undisturbed one. Draw all randomness from self.np_random, or "
                "give the environment snapshot() and restore() methods."
            )
            tick = ticks(np.array(self.step), np.array(0))
            restart = jax.jit(self.loop.restart, donate_argnums=1)
            self.state = restart(self.agent_state.params, self.state, frame, restarted, tick)
            self._action = jax.jit(self.loop.action)(self.state)


class CompiledDriver(Driver):
    """Makes one compiled call for a whole chunk of rounds, with the environments inside."""

    def __init__(self, loop: Loop, environment: JaxEnvironment, max_steps: int | None) -> None:
        super().__init__(loop)
        self.environment, self._max_steps = environment, max_steps
        self._affordable_rounds = 4
        self._info_names: list[str] = []
        self._begin = jax.jit(self._begin_of)
        self._chunk = jax.jit(self._chunk_of, donate_argnums=(0, 1, 2) if loop.learns else (1, 2))
        self._step = jax.jit(self._step_of, inline=True)

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self.agent_state, self.step = agent_state, 0
        self.state, self._episodes = self._begin(agent_state.params, stream_keys(seed))

    def trace(self) -> None:
        super().trace()
        _, state = self.loop.shapes
        episodes, _ = jax.eval_shape(self._reset, state.keys)
        tick = jax.ShapeDtypeStruct((3,), jnp.uint32)
        action = jax.eval_shape(self.loop.action, state)
        self._info_names = sorted(self._step.eval_shape(state.keys, episodes, action, tick)[2].info)

    def _run(self, rounds: int, until_ending: bool) -> list[Episode]:
        began, rounds = time.monotonic(), min(rounds, self._affordable_rounds)
        schedule = self.loop.ticks(self.step, _MOST_ROUNDS)
        # Warm-up says nothing about the speed of learning, so a chunk ends where learning starts.
        if len(due := np.flatnonzero(schedule[:rounds, 2])) and not self._has_learnt(self.step):
            rounds, self._affordable_rounds = int(due[0]) + 1, 1
        agent_state, self.state, self._episodes, endings, done = self._chunk(
            self.agent_state, self.state, self._episodes, schedule, rounds, until_ending
        )
        self.agent_state, rounds = agent_state or self.agent_state, int(done)
        episodes = self._read_endings(np.asarray(endings)[:rounds])
        self.step += rounds * self.loop.num_envs
        affordable = int(rounds * _CHUNK_SECONDS / (time.monotonic() - began)) + 1
        self._affordable_rounds = min(affordable, 8 * self._affordable_rounds)
        return episodes

    @property
    def environment_states(self) -> Tree:
        return self._episodes.env

    def snapshot(self) -> Arrays:
        return tensor_file.flatten(jax.tree.map(_as_array, self._episodes))

    def restore(self, seed: Sequence[int], saved: Arrays) -> None:
        template, _ = jax.eval_shape(self._reset, self.state.keys)
        self._episodes = jax.tree.map(_from_array, template, tensor_file.unflatten(template, saved))

    def _has_learnt(self, step: int) -> bool:
        return bool(self.loop.agent.memory.lessons_by(np.array(step), self.loop.num_envs))

    def _read_endings(self, endings: NDArray[np.float32]) -> list[Episode]:
        episodes = []
        for round_, env in np.argwhere(endings[..., 0]).tolist():
            length, total_reward, *numbers = endings[round_, env].tolist()
            step = self.step + (round_ + 1) * self.loop.num_envs
            info = dict(zip(self._info_names, numbers, strict=True))
            episodes.append(Episode(step, env, total_reward, int(length), info))
        return episodes

    def _environment_keys(self, keys: jax.Array, tick: Tick) -> jax.Array:
        indices = jnp.arange(self.loop.num_envs)
        return jax.vmap(lambda index: key_at(keys, Stream.ENVIRONMENT, tick, index))(indices)

    def _reset(self, keys: jax.Array) -> tuple[EpisodeState, Tree]:
        tick = jnp.zeros(3, jnp.uint32)
        return jax.vmap(self.environment.reset)(self._environment_keys(keys, tick))

    def _begin_of(self, params: Tree, keys: jax.Array) -> tuple[LoopState, EpisodeState]:
        episodes, frame = self._reset(keys)
        return self.loop.begin(params, keys, frame)[0], episodes

    def _step_of(self, keys: jax.Array, episodes: EpisodeState, action: Tree, tick: Tick) -> Tree:
        step = jax.vmap(self.environment.step, (0, 0, 0, None))
        return step(self._environment_keys(keys, tick), episodes, action, self._max_steps)

    def _chunk_of(
        self,
        agent_state: AgentState,
        state: LoopState,
        episodes: EpisodeState,
        schedule: jax.Array,
        rounds: jax.Array,
        until_ending: jax.Array,
    ) -> Tree:
        """The length is traced, so one program serves chunks of every length."""
        loop = self.loop

        def one_round(carry: Tree) -> Tree:
            agent_state, state, episodes, endings, index, rounds = carry
            tick = schedule[index]
            episodes, timestep, ending = self._step(state.keys, episodes, loop.action(state), tick)
            agent_state, state = loop.advance(agent_state, state, timestep, tick, loop.learns)
            numbers = [ending.info[name] for name in self._info_names]
            row = jnp.stack([ending.ended * ending.length, ending.total_reward, *numbers], -1)
            endings = jax.lax.dynamic_update_index_in_dim(endings, row, index, 0)
            if not loop.learns:
                rounds = jnp.where(until_ending & ending.ended.any(), 0, rounds)
            return agent_state, state, episodes, endings, index + 1, rounds

        endings = jnp.zeros((_MOST_ROUNDS, loop.num_envs, 2 + len(self._info_names)))
        carry = (agent_state, state, episodes, endings, jnp.int32(0), jnp.int32(rounds))
        agent_state, *rest, _ = jax.lax.while_loop(lambda c: c[-2] < c[-1], one_round, carry)
        return agent_state if loop.learns else None, *rest


def _is_key(leaf: Tree) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _as_array(leaf: jax.Array) -> Tree:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_array(like: Tree, array: Tree) -> jax.Array:
    return jax.random.wrap_key_data(array) if _is_key(like) else jnp.array(array, like.dtype)
