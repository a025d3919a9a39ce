"""Gives each recent agent a task that a broken version of it fails, and prints a Markdown table.

    python -m benchmarks.modern_agents --checks=spr,r2d2

The check `popgym` needs `pip install popgym`.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import agents
from benchmarks import learning
from replay_memory import Future, Transitions
from runners.hooks import Hook
from runners.support import command
from runners.train import train

SCRATCH = tempfile.TemporaryDirectory()
SIDE = 8
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Outcome(NamedTuple):
    has_passed: bool
    figure: str


class StopAbove(Hook):
    def __init__(self, mark: float) -> None:
        self.mark = mark

    def on_iteration(self, run: Any) -> None:
        if run.metrics[-1]["eval_return"] > self.mark:
            run.stop()


def quietly(
    agent: Any, task: Any, preset: str | None = None, *bindings: str, **settings: Any
) -> Any:
    files = [f"configs/{preset or 'base/classic'}.gin"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        folder = tempfile.mkdtemp(dir=SCRATCH.name)
        return train(
            agent, task, base_dir=folder, gin_files=files, gin_bindings=bindings, **settings
        )


def passes(mark: float, *arguments: Any, **settings: Any) -> Outcome:
    """Trains until an evaluation is above the mark."""
    run = quietly(*arguments, hooks=[StopAbove(mark)], **settings)
    best = max(line["eval_return"] for line in run.metrics)
    return Outcome(best > mark, f"{best:.3g} by {run.env_steps:,}")


def picture(cells: np.ndarray) -> np.ndarray:
    flat = np.eye(SIDE * SIDE, dtype=np.float32)[cells[..., 0] * SIDE + cells[..., 1]]
    return flat.reshape(*cells.shape[:-1], SIDE, SIDE, 1)


class Dot(gymnasium.Env):
    """A dot on a wrapping grid. One cell pays 1 and ends the episode."""

    observation_space = gymnasium.spaces.Box(0.0, 1.0, (SIDE, SIDE, 1))
    action_space = gymnasium.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cell = self.np_random.integers(SIDE, size=2)
        return picture(self.cell), {}

    def step(self, action: int) -> Any:
        self.cell = (self.cell + MOVES[action]) % SIDE
        has_arrived = bool((self.cell == SIDE // 2).all())
        return picture(self.cell), float(has_arrived), has_arrived, False, {}


gymnasium.register("Dot-v0", Dot, max_episode_steps=12)
ON_THE_GRID = [
    "SPRAgent.network = @SmallCNN()",
    "SPRAgent.projection_size = 32",
    "SPRAgent.min_replay_history = 1_000",
    "SPRAgent.updates_per_period = 1",
    "SPRAgent.epsilon_train = 0.2",
    "SPRAgent.vmax = 1.0",
    "SPRAgent.num_atoms = 21",
    "SmallCNN.convolutions = ((8, 3, 1),)",
    "SmallCNN.padding = 'SAME'",
    "Adam.learning_rate = 1e-3",
    "ReplayBuffer.replay_capacity = 10_000",
    "Runner.evaluation_episodes = 64",
]


@agents.configurable
class MisalignedSPR(agents.SPRAgent):
    """Pairs each step with the action of the step after it."""

    def auxiliary_loss(self, params: Any, state: Any, batch: Any, key: Any) -> Any:
        future = batch.future._replace(action=jnp.roll(batch.future.action, -1, 1))
        return super().auxiliary_loss(params, state, batch._replace(future=future), key)


def spr(seed: int, is_broken: bool) -> Outcome:
    """The prediction error on new walks, and that with the actions of other walks."""
    agent = MisalignedSPR if is_broken else "spr"
    run = quietly(agent, "Dot-v0", None, *ON_THE_GRID, steps=6_000, training_steps=6_000, seed=seed)
    random = np.random.default_rng(seed)
    start, actions = random.integers(SIDE, size=(512, 2)), random.integers(4, size=(512, 5))
    later = picture((start[:, None] + MOVES[actions].cumsum(1)) % SIDE)

    def error(actions: np.ndarray) -> float:
        future = Future(later, actions, np.zeros(actions.shape), np.ones(actions.shape, bool))
        batch = Transitions(picture(start), *[None] * 5, future=future)
        return float(
            jax.jit(run.agent.prediction_errors)(run.state.params, run.state, batch).mean()
        )

    true, shuffled = error(actions), error(random.permutation(actions))
    return Outcome(true < shuffled / 2 and shuffled > 0.1, f"{true:.2g} and {shuffled:.2g}")


def bbf(seed: int, is_broken: bool) -> Outcome:
    """The greedy return before a reset, just after it, and at the end."""
    own = ["BBFAgent.future_steps = 1", "BBFAgent.annealing_updates = 500", "BBFAgent.tau = 0.02"]
    own += ["BBFAgent.gamma = 0.9", "BBFAgent.initial_gamma = 0.8", "BBFAgent.update_horizon = 1"]
    own += ["ShrinkAndPerturb.period = 4_000", "ShrinkAndPerturb.last_step = 6_000"]
    if is_broken:
        own += ["ShrinkAndPerturb.encoder_keep = 1.0", "ShrinkAndPerturb.head_keep = 1.0"]
    # The reset comes 8 updates before the fifth evaluation.
    own.append("BBFAgent.min_replay_history = 992")
    settings = {"steps": 9_000, "training_steps": 1_000, "seed": seed}
    curve = [
        line["eval_return"]
        for line in quietly("bbf", "Dot-v0", None, *ON_THE_GRID, *own, **settings).metrics
    ]
    before, after, end = curve[3], curve[4], curve[-1]
    return Outcome(after < before / 2 and end > 0.9, f"{before:.2g}, {after:.2g} and {end:.2g}")


@agents.configurable
class TwoPassCrossQ(agents.CrossQAgent):
    """Takes its targets from a second pass, on the running statistics."""

    def critic_values(self, params: Any, state: Any, batch: Any, key: Any) -> Any:
        state = state._replace(target_params=state.params)
        return agents.SACAgent.critic_values(self, params, state, batch, key)


ON_PENDULUM: dict[str, Any] = {"training_steps": 1_000, "steps": 15_000}


def crossq(seed: int, is_broken: bool) -> Outcome:
    agent, width = TwoPassCrossQ if is_broken else "crossq", "MLP.hidden_sizes = (256, 256)"
    return passes(
        -250, agent, "Pendulum-v1", "classic/crossq_pendulum", width, **ON_PENDULUM, seed=seed
    )


def droq(seed: int, is_broken: bool) -> Outcome:
    """The broken version makes one round of updates for every 20 steps."""
    settings = {"steps": 4_000, "training_steps": 500, "update_period": 20 if is_broken else 1}
    return passes(-300, "sac", "Pendulum-v1", "classic/droq_pendulum", **settings, seed=seed)


def badly_scaled_pendulum() -> gymnasium.Env:
    scale = np.float32([1_000, 1, 0.001])
    env = gymnasium.make("Pendulum-v1")
    space = gymnasium.spaces.Box(-8 * scale, 8 * scale)
    return gymnasium.wrappers.TransformObservation(env, lambda seen: scale * seen, space)


def simba(seed: int, is_broken: bool) -> Outcome:
    settings = {**ON_PENDULUM, "normalize_observations": not is_broken, "seed": seed}
    return passes(-250, "sac", badly_scaled_pendulum, "classic/simba_pendulum", **settings)


@agents.configurable
class UnscaledSimbaV2(agents.SimbaV2Agent):
    """Leaves the rewards as they are."""

    def measure(self, before: Any, step: Any) -> Any:
        return {"return": jnp.full_like(step.reward, self.vmax)}


def simba_v2(seed: int, is_broken: bool) -> Outcome:
    """SimBa's task with rewards times 1,000. Each unit's weights must also keep length 1."""

    def task() -> gymnasium.Env:
        return gymnasium.wrappers.TransformReward(badly_scaled_pendulum(), lambda r: 1_000 * r)

    agent, settings = UnscaledSimbaV2 if is_broken else "simba_v2", {**ON_PENDULUM, "seed": seed}
    run = quietly(agent, task, "classic/simba_v2_pendulum", hooks=[StopAbove(-250e3)], **settings)
    best, params = max(line["eval_return"] for line in run.metrics) / 1_000, run.policy.params
    matrices = [x for x in jax.tree.leaves([params["actor"], params["critic"]]) if x.ndim == 2]
    is_unit = all(np.allclose(np.linalg.norm(matrix, axis=0), 1, atol=1e-5) for matrix in matrices)
    return Outcome(best > -250 and is_unit, f"{best:.3g} by {run.env_steps:,}")


class EndlessState(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return 0, {}

    def step(self, action: int) -> Any:
        return 0, 0.5, False, False, {}


@agents.configurable
class ShiftedHLGauss(agents.HLGaussAgent):
    """Reads each bin as its lower edge."""

    def expectation(self, prediction: jax.Array) -> jax.Array:
        return (jax.nn.softmax(prediction) * self.edges[:-1]).sum(-1)


def hl_gauss(seed: int, is_broken: bool) -> Outcome:
    own = ["HLGaussAgent.vmin = -10.0", "HLGaussAgent.vmax = 10.0", "LinearSchedule.steps = 20_000"]
    settings = {"steps": 20_000, "gamma": 0.9, "update_horizon": 1, "evaluation_episodes": 0}
    agent, preset = ShiftedHLGauss if is_broken else "hl_gauss", "classic/hl_gauss_cartpole"
    q = quietly(agent, EndlessState, preset, *own, **settings, seed=seed).policy.value(0)
    return Outcome(abs(q - 5) < 0.05, f"{q:.3f}")


@agents.configurable
class SilencedDQN(agents.DQNAgent):
    """Starts with every unit of its last hidden layer off."""

    def init_params(self, key: jax.Array) -> Any:
        params = super().init_params(key)
        params["torso"]["dense_1"]["bias"] -= 100
        return params


def redo(seed: int, is_broken: bool) -> Outcome:
    """The broken version has no ReDo.

    Layer normalisation would undo the silence. On raw observations, which are tiny, a whole layer
    that restarts at once turns linear, and the return stays near 200.
    """
    own = ["MLP.layer_norm = False", "DQNAgent.normalize_observations = True"]
    own += ["ReDo.period = 200", f"DQNAgent.resets = {None if is_broken else '@ReDo()'}"]
    settings = {"steps": 100_000, "backend": "gymnax", "seed": seed}
    return passes(475, SilencedDQN, "CartPole-v1", "classic/dqn_cartpole", *own, **settings)


def r2d2(seed: int, is_broken: bool) -> Outcome:
    """The broken version is DQN. The previous action would give the goal away."""
    name = "dqn" if is_broken else "r2d2"
    settings = {"steps": 50_000, "evaluation_episodes": 64, "max_steps_per_episode": 100}
    preset = f"classic/{name}_cartpole"
    return passes(0.9, name, "Memory1D-v0", preset, previous_action=False, **settings, seed=seed)


def popgym(seed: int, is_broken: bool) -> Outcome:
    """The task is to name the suit of the card from four steps before. The best return is 1."""
    name, task = "dqn" if is_broken else "r2d2", "popgym:popgym-RepeatPreviousEasy-v0"
    settings = {"steps": 200_000, "gamma": 0.0, "update_horizon": 1, "evaluation_episodes": 16}
    if not is_broken:
        settings |= {"recurrent": "gru", "memory_size": 64, "sequence_length": 16, "burn_in": 0}
    return passes(
        0.95,
        name,
        task,
        f"classic/{name}_cartpole",
        "Adam.learning_rate = 2e-3",
        **settings,
        seed=seed,
    )


CHECKS: dict[str, Callable[[int, bool], Outcome]] = {
    check.__name__: check
    for check in (spr, bbf, crossq, droq, simba, simba_v2, hl_gauss, redo, r2d2, popgym)
}


def cells(outcomes: list[Outcome]) -> str:
    count = sum(outcome.has_passed for outcome in outcomes)
    return f"{count} of {len(outcomes)} | {'; '.join(outcome.figure for outcome in outcomes)}"


def main() -> None:
    given, seeds = flags.FLAGS, learning.chosen_seeds()
    print("| Check | Passed | Each seed | Broken passed | Each seed |\n|---|---|---|---|---|")
    with SCRATCH:
        for name in given.checks:
            sound = [CHECKS[name](seed, False) for seed in seeds]
            broken = [CHECKS[name](seed, True) for seed in seeds[: given.broken_seeds]]
            print(f"| {name} | {cells(sound)} | {cells(broken)} |", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    flags.DEFINE_list("checks", list(CHECKS)[:-1], "By default, all but popgym.")
    flags.DEFINE_integer("broken_seeds", 2, "How many of the seeds the broken versions get.")
    flags.DEFINE_integer("seeds", 5, "How many seeds to run.", lower_bound=1)
    flags.DEFINE_integer("first_seed", 100, "Settings are tuned on seeds below 100.")
    command.run(main, __doc__)
