"""Trains many seeds of rejax's PPO under `vmap`, with evaluation, for `benchmarks.many_seeds`."""

import sys

import jax
from rejax.evaluate import evaluate

from benchmarks.peers.time_rejax import create
from benchmarks.workloads import read_settings

if __name__ == "__main__":
    seeds, iterations, steps, episodes = map(int, sys.argv[1:])

    def returns(algorithm, state, key):
        act, params = algorithm.make_act(state), algorithm.env_params
        return evaluate(act, key, algorithm.env, params, episodes, params.max_steps_in_episode)[1]

    algorithm = create(read_settings("ppo_cartpole_compiled"), iterations * steps, steps)
    train = jax.jit(jax.vmap(algorithm.replace(eval_callback=returns).train))
    _, curves = train(jax.random.split(jax.random.PRNGKey(0), seeds))
    print(f"{curves[:, -1].mean():.0f}")
