"""Environments that notice misuse, and whose rewards show whose step they belong to.

An observation is the episode's own random tag, and the time. The reward is `pay` of that and the
action, and the last `info` has their sum as `paid`. All these numbers are exact in float32.
"""

import os
import uuid
from pathlib import Path

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from runners import run_experiment

# This variable names a file, so that worker processes report to it too.
LEDGER = "LEVODOPA_TEST_LEDGER"
SEEN, TAGS, TICK = Box(0.0, 1.0, (2,)), 256, 1 / 8


def pay(seen, action):
    return seen[..., 0] * (1 + action // 1) + seen[..., 1]


def cost(seen, action):
    """It is 0 where `StrictCosts` leaves it out."""
    return action * (3 * seen[..., 0] + seen[..., 1] + 1)


class Misuse(Exception):
    pass


class Guard:
    """Writes down each misuse before it raises, since its caller may swallow the error."""

    def __init__(self, owner):
        self._name, self._is_closed = f"{type(owner).__name__}-{uuid.uuid4().hex}", False
        self._ledger = os.environ[LEDGER]
        self._write("opened")

    def require(self, condition, misuse):
        if not condition:
            self._write(misuse)
            raise Misuse(f"{self._name}: {misuse}")

    def use(self, method):
        self.require(not self._is_closed, f"{method} after close")

    def close(self):
        self.use("close")
        self._is_closed = True
        self._write("closed")

    def _write(self, event):
        with open(self._ledger, "a") as file:
            file.write(f"{self._name} {event}\n")


def check_ledger(path):
    """Returns how many environments were opened."""
    histories = {}
    for name, event in (line.split(" ", 1) for line in Path(path).read_text().splitlines()):
        histories.setdefault(name, []).append(event)
    wrong = {name: events for name, events in histories.items() if events != ["opened", "closed"]}
    assert not wrong, f"Environments were misused or left open: {wrong}"
    return len(histories)


@gin.configurable
class Strict(gymnasium.Env):
    """The tag also decides how long an episode lasts, and whether its end is a truncation."""

    observation_space, action_space = SEEN, Discrete(2)
    shortest = 2.0

    def __init__(self, api_key=None):
        self.guard = Guard(self)

    def reset(self, *, seed=None, options=None):
        self.guard.use("reset")
        super().reset(seed=seed)
        self.tag, self.time, self.paid = int(self.np_random.integers(TAGS)), 0, 0.0
        return self.observe(), {}

    def step(self, action):
        self.guard.use("step")
        self.reward = float(pay(self.seen, action))
        self.time, self.paid = self.time + 1, self.paid + self.reward
        is_over, is_cut = self.time >= self.shortest + self.tag % 5, self.tag % 2 == 1
        flags = is_over and not is_cut, is_over and is_cut
        return self.observe(), self.reward, *flags, {"paid": self.paid}

    def close(self):
        self.guard.close()

    @property
    def seen(self):
        return np.float32([self.tag / TAGS, self.time * TICK])

    def observe(self):
        return self.seen


@gin.configurable
class StrictMasks(Strict):
    action_space = Discrete(3)

    def action_masks(self):
        self.guard.use("action_masks")
        return np.arange(3) != (self.tag + self.time) % 3

    def step(self, action):
        self.guard.require(self.action_masks()[action], "illegal action")
        return super().step(action)


@gin.configurable
class StrictCosts(Strict):
    """Action 0 leaves `cost` out, or makes it NaN. No step's info is like that of a reset."""

    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"cost": 99.0, "at": {"seen": np.full(2, 99.0)}}

    def step(self, action):
        before = self.seen
        *results, info = super().step(action)
        if action or self.time % 2:
            info["cost"] = float(cost(before, action)) or np.nan
        return *results, info | {"at": {"seen": before}}


@gin.configurable
class StrictGoals(Strict):
    """The achieved goal exceeds the desired one by the latest reward."""

    observation_space = Dict(
        observation=SEEN, achieved_goal=Box(0.0, 9.0, (1,)), desired_goal=Box(0.0, 9.0, (1,))
    )

    def observe(self):
        desired = self.seen[:1]
        achieved = desired + (self.reward if self.time else 0)
        return {"observation": self.seen, "achieved_goal": achieved, "desired_goal": desired}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.guard.use("compute_reward")
        return (achieved_goal - desired_goal)[..., 0]


class Guarded:
    """Gymnasium's vectors forgive a second `close`."""

    def reset(self, **keywords):
        self.guard.use("reset")
        return super().reset(**keywords)

    def step(self, actions):
        self.guard.use("step")
        return super().step(actions)

    def close(self):
        self.guard.close()
        super().close()


@gin.configurable
class StrictVector(Guarded, SyncVectorEnv):
    def __init__(self):
        self.guard = Guard(self)
        super().__init__([Strict] * 2)


@gin.configurable
class StrictWrappedVector(Guarded, VectorWrapper):
    """Behind a wrapper, a vector resets its own members. By default, that takes a step."""

    def __init__(self, mode="NEXT_STEP", member=Strict):
        self.guard = Guard(self)
        super().__init__(SyncVectorEnv([member] * 2, autoreset_mode=AutoresetMode[mode]))


@gin.configurable
class StrictGame(pettingzoo.ParallelEnv):
    """Each player has an episode of its own, and leaves when that ends."""

    possible_agents = ("first", "second")

    def __init__(self):
        self.guard, self.own = Guard(self), {name: Strict() for name in self.possible_agents}

    def observation_space(self, agent):
        return Strict.observation_space

    def action_space(self, agent):
        return Strict.action_space

    def reset(self, seed=None, options=None):
        self.guard.use("reset")
        self.agents = list(self.possible_agents)
        seeds = np.random.default_rng(seed).integers(2**31, size=2).tolist()
        starts = zip(self.agents, seeds, strict=True)
        return {name: self.own[name].reset(seed=own)[0] for name, own in starts}, {}

    def step(self, actions):
        self.guard.use("step")
        results = {name: self.own[name].step(action) for name, action in actions.items()}
        self.agents = [name for name, own in results.items() if not any(own[2:4])]
        return tuple({name: own[part] for name, own in results.items()} for part in range(5))

    def close(self):
        self.guard.close()
        for env in self.own.values():
            env.close()


@gin.configurable
class StrictJax(run_experiment.JaxEnvironment):
    """A JAX environment is a pair of pure functions, so it has nothing to close."""

    observation_space, action_space, max_episode_steps = SEEN, Discrete(2), 5
    reset_pool_period = 7

    def reset(self, key):
        seen = jnp.float32([jax.random.randint(key, (), 0, TAGS) / TAGS, 0])
        return seen, (seen, jnp.float32(0))

    def step(self, key, state, action):
        reward = pay(state[0], action)
        seen, paid = state[0].at[1].add(TICK), state[1] + reward
        return seen, (seen, paid), reward, seen[1] > seen[0], False, {"paid": paid}


@gin.configurable
class StrictJaxGame(run_experiment.JaxGame):
    """Each player has a tag and a time of its own, which moves on when that player acts."""

    observation_spaces = dict.fromkeys(StrictGame.possible_agents, SEEN)
    action_spaces = dict.fromkeys(StrictGame.possible_agents, Discrete(2))
    max_episode_steps = 5

    def reset(self, key):
        seen = jnp.stack([jax.random.randint(key, 2, 0, TAGS) / TAGS, jnp.zeros(2)], 1)
        return self.by_player(seen), (seen, jnp.zeros(2))

    def step(self, key, state, actions):
        return self.play(state, jnp.stack([actions[name] for name in self.action_spaces]), 1)

    def play(self, state, actions, acts):
        rewards = acts * pay(state[0], actions)
        seen, paid = state[0].at[:, 1].add(acts * TICK), state[1] + rewards
        ended, info = (seen[:, 1] > seen[:, 0]).all(), {"paid": self.by_player(paid)}
        return self.by_player(seen), (seen, paid), self.by_player(rewards), ended, False, info

    def by_player(self, rows):
        return dict(zip(self.action_spaces, rows, strict=True))


@gin.configurable
class StrictJaxTurns(StrictJaxGame):
    """It claims all that a search needs."""

    takes_turns, is_zero_sum, has_hidden_information = True, True, False

    def step(self, key, state, action):
        return self.play(state, action, jnp.arange(2) == self.current_player(state))

    def current_player(self, state):
        return state[0][:, 1].argmin()


@gin.configurable
class StrictJaxCosts(StrictJax):
    def step(self, key, state, action):
        *results, info = super().step(key, state, action)
        own = jnp.where(action, cost(state[0], action), jnp.nan)
        return *results, info | {"cost": own, "at": {"seen": state[0]}}


@gin.configurable
class StrictJaxReals(StrictJax):
    action_space = Box(-1.0, 1.0, ())
