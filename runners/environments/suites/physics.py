"""Brax (Freeman et al. 2021) and MuJoCo Playground (Zakka et al. 2025), which share an interface.

Their own wrappers are left out: those lose an episode's final observation, and restart every
episode from one first state.
"""

import contextlib
import functools
import importlib
import io
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict

from agents.errors import InputError
from agents.settings import Multiplier, normalise
from replay_memory.records import Tree, cast_like
from runners.environments.compiled.adapter import full_precision
from runners.environments.compiled.protocol import JaxEnvironment, StepResult
from runners.environments.suites.arguments import check_name, check_options, parameters_of
from runners.support import extras

_PRIVILEGED = "privileged_state"
_BRAX_EPISODE_STEPS = 1_000
_DIVERGED = "simulator_diverged"


class PhysicsState(NamedTuple):
    own: Any
    metric_sums: dict[str, jax.Array]


class Physics(JaxEnvironment):
    """Logs the sum of each of the task's metrics over an episode, as Brax's evaluation does."""

    # A reset costs about as much as a step.
    reset_pool_period = 64

    def __init__(self, name: str, env: Any, episode_length: int, action_repeat: int) -> None:
        self.name, self.env = name, env
        self._repeat = normalise("create_gym_environment.action_repeat", Multiplier, action_repeat)
        self.max_episode_steps = -(-episode_length // self._repeat)
        # Tracing takes seconds, and `jit` keeps the trace for later calls at the same precision.
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)
        with full_precision():
            observation = jax.eval_shape(self._reset, jax.random.key(0)).obs
        boxes = jax.tree.map(lambda leaf: Box(-np.inf, np.inf, leaf.shape), observation)
        self.observation_space = Dict(dict(boxes)) if isinstance(boxes, Mapping) else boxes
        self.action_space = Box(-1.0, 1.0, (env.action_size,))
        if isinstance(boxes, Mapping) and _PRIVILEGED in boxes:
            self.critic_only = (_PRIVILEGED,)

    def reset(self, key: jax.Array) -> tuple[Tree, PhysicsState]:
        own = self._reset(key)
        zeros = jax.tree.map(lambda leaf: jnp.zeros(jnp.shape(leaf)), own.metrics)
        return own.obs, PhysicsState(own, zeros)

    def step(self, key: jax.Array, state: PhysicsState, action: Tree) -> StepResult:
        def once(before: PhysicsState, _: None) -> tuple[PhysicsState, Tree]:
            own = self._step(before.own, action)
            sums = jax.tree.map(jnp.add, before.metric_sums, own.metrics)
            return cast_like(before, PhysicsState(own, sums)), (own.reward, own.done)

        if self._repeat == 1:
            after, (rewards, done) = once(state, None)
        else:
            after, (rewards, done) = jax.lax.scan(once, state, length=self._repeat)
        result, done = (after.own.obs, jnp.sum(rewards), after.metric_sums), jnp.any(done)
        # Many tasks end an episode whose physics has reached NaN. Such a step shows nothing new,
        # and pays nothing.
        are_finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(result[:2])]
        has_diverged = done & ~jnp.stack(are_finite).all()
        observation, reward, sums = jax.tree.map(
            functools.partial(jnp.where, has_diverged),
            (state.own.obs, 0.0, state.metric_sums),
            result,
        )
        return observation, after, reward, done, False, {**sums, _DIVERGED: has_diverged}


class Brax(Physics):
    """`physics` is the constructor's `backend`, a name that chooses the suite here."""

    def __init__(self, name: str, **options: Any) -> None:
        envs = _require_quietly("brax.envs", "brax", "Brax")
        check_name("Brax", name, envs._envs)
        check_options(name, options, [*parameters_of(envs._envs[name]), "physics", "action_repeat"])
        repeat = options.pop("action_repeat", 1)
        if "physics" in options:
            options["backend"] = options.pop("physics")
        # Brax checks that this field is the same for all geoms, and MuJoCo 4.1 has removed it.
        model = extras.require("mujoco", "brax", "Brax").MjModel
        model.geom_solmix = getattr(model, "geom_solmix", np.ones(1))
        with full_precision(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="Brax System, piplines and environments")
            env = envs.get_environment(name, **options)
        super().__init__(name, env, _BRAX_EPISODE_STEPS, repeat)

    def render(self, state: PhysicsState) -> Any:
        _read_opengl_choice()
        return self.env.render(state.own.pipeline_state)


class Playground(Physics):
    """`options` are entries of the task's configuration. A dict sets some of a nested one."""

    def __init__(self, name: str, **options: Any) -> None:
        suite = _require_quietly("mujoco_playground", "playground", "MuJoCo Playground")
        check_name("MuJoCo Playground", name, suite.registry.ALL_ENVS)
        config = suite.registry.get_default_config(name)
        check_options(name, options, config)
        # The default, Warp, keeps state for all copies together, which cannot be reset singly.
        config.update({"impl": "jax", **options})
        models = suite._src.mjx_env.MENAGERIE_PATH
        if name not in suite.dm_control_suite.ALL_ENVS and not models.exists():
            raise InputError(
                f"{name} needs MuJoCo Menagerie in {models}, and a name alone must not cause a "
                "download. To fetch it from GitHub, run this once:\n  python -c 'from "
                "mujoco_playground._src import mjx_env; mjx_env.ensure_menagerie_exists()'"
            )
        with full_precision():
            env = suite.registry.load(name, config)
        super().__init__(name, env, config.episode_length, config.action_repeat)

    def render(self, state: PhysicsState) -> Any:
        _read_opengl_choice()
        return self.env.render(state.own)


def _require_quietly(module: str, extra: str, feature: str) -> Any:
    """MJX prints that it failed to import Warp, which is not used here."""
    with contextlib.redirect_stdout(io.StringIO()):
        return extras.require(module, extra, feature)


@functools.cache
def _read_opengl_choice() -> None:
    """MuJoCo reads `MUJOCO_GL` as it is imported, which is before a video gives it a default."""
    renderer = extras.require("mujoco", "mujoco", "--video").Renderer
    importlib.reload(sys.modules[renderer.__module__].gl_context)
