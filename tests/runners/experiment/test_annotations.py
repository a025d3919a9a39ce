"""A learner step writes annotations back to the ring, and nothing else but priorities."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import agents
from agents import InputError
from agents.agent import AGENTS
from agents.lost_writes import refuse_lost_writes
from replay_memory import Ring, Selection, Step, read_annotations, set_annotations, uniform
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from tests import support
from tests.doors import features, strict
from tests.runners import disturbances

BASE = (
    *features.BASE,
    features.NO_EVALUATION,
    "create_agent.agent_name = @CountingDQN",
    "Runner.num_iterations = 1",
    "ReplayBuffer.replay_capacity = 256",
)
LATENT = (("latent", jax.ShapeDtypeStruct((64,), jnp.float32)),)


class CountingReplay(agents.Replay):
    """Only counts its visits to one step at a time. `seen` starts as the step's observation."""

    @property
    def annotations(self):
        return {
            "visits": jax.ShapeDtypeStruct((), jnp.int32),
            "seen": jax.ShapeDtypeStruct((2,), jnp.float32),
        }

    def learn(self, agent, state, ring, ring_state, key, step):
        chosen = uniform(ring, ring_state, key, 1)
        stored, ring_state = read_annotations(ring, ring_state, chosen)
        ring_state = set_annotations(ring, ring_state, chosen, {"visits": stored["visits"] + 1})
        if agent.forgets:
            ring_state = ring.truncate(ring_state, jnp.ones(ring.columns, bool))
        return self.output(state, ring_state, {})


@agents.configurable
class CountingDQN(agents.DQNAgent):
    forgets: bool = False

    @property
    def memory(self):
        return CountingReplay(**vars(super().memory))

    def act(self, params, carry, observation, *others):
        return *super().act(params, carry, observation, *others)[:2], {"seen": observation}


@pytest.fixture(autouse=True)
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv(strict.LEDGER, str(tmp_path / "ledger"))


@pytest.mark.parametrize("kind", ["two devices", "team", "offline"])
def test_every_write_is_kept_across_a_resume(kind, tmp_path):
    own = [features.JAX, features.TWO_DEVICES]
    if kind == "team":
        own = ["Runner.create_environment_fn = @StrictGame", "second/Player.shares_with = 'first'"]
    if kind == "offline":
        episode = Trajectory(np.zeros((6, 2), "f4"), np.ones(5, int), np.ones(5), True)
        minari_files.write(
            tmp_path / "a", "a-v0", strict.SEEN, strict.Strict.action_space, [episode]
        )
        own = ["create_runner.schedule = 'offline'", f"OfflineRunner.dataset = '{tmp_path}/a'"]
        own.append("Runner.evaluation_episodes = 0")
    runner = support.build(tmp_path / "run", *BASE, *own)
    disturbances.interrupt(runner, 30)
    runner.run_experiment()

    state = disturbances.saved_state(tmp_path / "run", runner)["loop"].buffer_state
    state = jax.device_get(state.of("first") if kind == "team" else state)
    values = state.annotations.data.values
    assert values["visits"].sum() == support.read_log(tmp_path / "run")[-1]["updates"] > 6
    if kind != "offline":
        entries, size = state.steps.data, state.size.min()
        seen = np.take_along_axis(state.observations.data, entries.slot[..., None], 0)
        assert np.array_equal(values["seen"][:size], seen[:size]) and entries.extras == {}


@pytest.mark.parametrize("environment", ["Strict", "StrictGame"])
def test_a_run_that_writes_to_another_part_is_refused(environment, tmp_path):
    own = f"Runner.create_environment_fn = @{environment}", "CountingDQN.forgets = True"
    with pytest.raises(
        InputError, match=r"another observations\.cursor, and that write would be lost"
    ):
        support.build(tmp_path / "run", *BASE, *own)


def filled(length, steps=0):
    ring, flag = Ring(length=length, annotations=LATENT), np.zeros(1, bool)
    step = Step(*np.ones((3, 1), "f4"), flag, flag, np.ones(1, "f4"))
    state = ring.init(step)
    for _ in range(steps):
        state = jax.jit(ring.add)(state, step)
    return ring, state, step


@pytest.mark.parametrize(
    "through",
    [
        lambda change, state: jax.jit(change)(state),
        lambda change, state: jax.lax.fori_loop(
            0, state.size[0], lambda _, s: jax.jit(change)(s), state
        ),
        lambda change, state: jax.lax.scan(
            lambda s, _: (jax.jit(change)(s), None), state, length=2
        )[0],
        lambda change, state: jax.lax.cond(state.size[0] > 0, jax.jit(change), lambda s: s, state),
        lambda change, state: jax.tree.map(
            lambda *pair: jnp.where(state.size[0] > 0, *pair), change(state), state
        ),
    ],
    ids=["jit", "while", "scan", "cond", "where"],
)
def test_handing_the_ring_on_is_no_write(through):
    ring, state, _ = filled(4)

    def check(change):
        learn = jax.jit(
            lambda own, key, step: agents.LearnerOutput((), through(change, own), {}, 1)
        )
        refuse_lost_writes(learn, state, 0, 0)

    chosen = Selection(np.arange(1), np.arange(1), None)
    check(lambda own: set_annotations(ring, own, chosen, {"latent": np.ones((1, 64))}))
    with pytest.raises(InputError, match="another size"):
        check(lambda own: own._replace(size=own.size + 1))


def test_the_last_write_to_a_step_wins_and_a_new_step_starts_from_zeros():
    ring, state, step = filled(2, steps=5)
    chosen = Selection(np.array([[0, 1], [6, 2]]), np.zeros((2, 1), int), None)
    new = np.arange(1.0, 5).reshape(2, 2, 1).repeat(64, -1)
    state = jax.jit(set_annotations, static_argnums=0)(ring, state, chosen, {"latent": new})
    assert read_annotations(ring, state, chosen)[0]["latent"][..., 0].tolist() == [[1, 3], [3, 4]]
    state = jax.jit(ring.add)(state, step)
    assert read_annotations(ring, state, chosen)[0]["latent"][..., 0].tolist() == [[0, 3], [3, 4]]
    with pytest.raises(
        ValueError, match=r"has the shape \(2, 2, 64\), but the new values have \(64,\)"
    ):
        jax.eval_shape(lambda own: set_annotations(ring, own, chosen, {"latent": new[0, 0]}), state)


def test_a_write_that_needs_nothing_of_the_read_before_it_copies_no_array():
    ring, state, _ = filled(10_000)

    def update(index, carry):
        state, total = carry
        chosen = Selection(index + jnp.arange(8), jnp.zeros(8, int), None)
        old, state = read_annotations(ring, state, chosen)
        state = set_annotations(ring, state, chosen, {"latent": jnp.ones((8, 64))})
        return state, total + old["latent"].sum()

    updates = jax.jit(lambda own, n: jax.lax.fori_loop(0, n, update, (own, 0.0)), donate_argnums=0)
    assert updates.lower(state, 5).compile().memory_analysis().temp_size_in_bytes < 40_000


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny = "steps=24, min_replay_history=8, training_steps=24, num_envs=1, evaluation_episodes="
    names, lines = {}, []
    try:
        for index, block in enumerate(support.blocks("docs/step_data.md", "python")):
            exec(re.sub(r"steps=5_000", f"{tiny}{int(not index)}", block), names)
            lines.append(names["run"].metrics[-1])
    finally:
        for name in ("penalized_dqn", "scaled_dqn", "fading_dqn", "watcher"):
            AGENTS.pop(name, None)
    assert all(line["updates"] for line in lines)
    assert lines[0]["eval_cost_sum"] > 0 and lines[2]["visits"] >= 1
    assert lines[3]["note"] > 0
