"""EnvPool (Weng et al. 2022), as a vector environment that takes a seed and resets on demand."""

import warnings
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from agents.errors import InputError
from agents.spaces import MASK
from runners.environments.suites.arguments import check_name, check_options
from runners.support import extras

_SET_HERE = ("num_envs", "batch_size", "seed", "env_seed")
_OF_PIXELS = ("render_mode", "render_width", "render_height", "render_camera_id", "from_pixels")
_NOT_LOGGED = ("env_id", "players", "elapsed_step")


def make(name: str, options: dict[str, Any]) -> "EnvPool":
    envpool = extras.require("envpool", "envpool", "EnvPool")
    check_name("EnvPool", name, envpool.list_all_envs())
    defaults = envpool.make_spec(name).config
    known = [key for key in defaults._fields if key not in _SET_HERE]
    if taken := [key for key in options if key in _SET_HERE]:
        raise InputError(
            f"create_gym_environment.{taken[0]} is bound, but a pool takes its size and its seeds "
            "from Runner.num_envs and Runner.seed. Bind those."
        )
    check_options(name, options, [*known, *_OF_PIXELS])
    if options.get("max_episode_steps") == -1:
        options["max_episode_steps"] = np.iinfo(np.int32).max
    warnings.filterwarnings("ignore", message=".*precision lowered by casting to float32")
    return EnvPool(envpool.make_gymnasium(name, **options), is_resizable=True)


def is_pool(env: Any) -> bool:
    return isinstance(env, VectorEnv) and hasattr(type(env), "all_env_ids")


class EnvPool(VectorEnv[Any, Any, Any]):
    """A pool is seeded only as it is built, so a reset with a seed builds it again."""

    def __init__(self, pool: Any, is_resizable: bool = False) -> None:
        config = pool.config
        if config["max_num_players"] > 1:
            raise InputError(
                f"This EnvPool task is a game of {config['max_num_players']} players, which is "
                "not supported. Bind create_pettingzoo_environment.environment_name instead."
            )
        self._pool, self.is_resizable = pool, is_resizable
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space
        limit = config["max_episode_steps"]
        self.max_episode_steps = limit if limit < np.iinfo(np.int32).max else None
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED, "name": type(pool).__name__}
        self.render_mode = pool.render_mode
        self.resize(pool.num_envs)

    def resize(self, num_envs: int) -> None:
        """It takes effect at the next reset with a seed."""
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options is not None:
            # The pool returns only the rows that it has reset.
            mask = options["reset_mask"]
            place = np.maximum(np.cumsum(mask) - 1, 0)
            result = self._pool.reset(np.flatnonzero(mask))
            observation, info = jax.tree.map(lambda rows: rows[place], result)
            return observation, _info(info)
        if seed is not None:
            self._rebuild(seed)
        observation, info = self._pool.reset()
        return observation, _info(info)

    def step(self, actions: Any) -> Any:
        *results, info = self._pool.step(actions)
        return *results, _info(info)

    def render(self) -> Any:
        return tuple(self._pool.render())

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()

    def _rebuild(self, seed: int) -> None:
        old, count = self._pool, self.num_envs
        seeds = (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()
        before = old.spec.config
        config = before._replace(num_envs=count, batch_size=count, env_seed=seeds)
        self._pool = type(old)(type(old.spec)(config))
        vars(self._pool).update({k: v for k, v in vars(old).items() if k.startswith("_render")})
        old.close()


def _info(info: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in info.items() if name not in _NOT_LOGGED}
    return {MASK if name == "legal_action_mask" else name: value for name, value in kept.items()}
