import gymnasium
import numpy as np
import pytest

from benchmarks import goal_tasks, learning


def play(name, actions, **kwargs):
    env = gymnasium.make(f"runners.environments:{name}-v0", **kwargs)
    first, _ = env.reset(seed=0)
    goal = first.flat[0]
    return goal, [env.step(action)[:3] for action in actions(goal)]


@pytest.mark.parametrize(("step_size", "steps", "best"), [(0.2, 5, 1.02), (0.8, 2, 1.05)])
def test_the_best_return(step_size, steps, best):
    def straight(goal):
        return [{"continuous": np.float32([goal]), "discrete": int(goal > 0)}] * steps

    _, results = play("Goal1D", straight, continuous=1, step_size=step_size)
    assert [ended for *_, ended in results] == [False] * (steps - 1) + [True]
    assert sum(reward for _, reward, _ in results) == pytest.approx(best)


def test_opposite_walls_end_the_episode_with_nothing():
    _, results = play("Goal1D", lambda _: [np.array([0, 1])] * 5, discrete=2)
    assert results[-1][1:] == (0, True)


def test_the_memory_task_hides_the_goal_after_two_steps():
    goal, results = play("Memory1D", lambda _: [0] * 4)
    assert [observation[0] for observation, *_ in results] == [goal, goal, 0, 0]


@pytest.mark.parametrize(
    ("agent", "task", "actions"),
    [
        ("ppo", "simple", (1, 0)),
        ("ppo", "hybrid", (1, 2)),
        ("sac", "simple", (0, 1)),
        ("sac", "memory", (0, 1)),
    ],
)
def test_agents_learn_the_tasks(agent, task, actions):
    (run,) = learning.train([], goal_tasks.bindings(agent, task, actions), seeds=[0])
    assert goal_tasks.score(run, episodes=50) > 0.8
