"""Plays at random until an environment has shown the entries of `info` that an agent stores."""

import copy
from collections.abc import Sequence

import numpy as np

from runners.core.time_step import TimeStep
from runners.environments.host import inspection
from runners.environments.host.adapter import Env, HostEnvironment, SeparateEnvironments
from runners.environments.host.protocol import HostEnvironments, random_actions
from runners.environments.host.vector import VectorEnvironments
from runners.environments.host.vector_view import Vector
from runners.environments.step_info import InfoSurvey

# Enough to end an episode of most tasks, since some give a key only then.
_MOST_STEPS = 2_000
_MOST_STEPS_OF_ALL_MEMBERS = 64_000


def survey(env: Env, keys: Sequence[str]) -> InfoSurvey:
    spec, found = inspection.read_spec(env), InfoSurvey(keys)
    members: HostEnvironments = (
        VectorEnvironments(env, None, None, found)
        if isinstance(env, Vector)
        else SeparateEnvironments([HostEnvironment(env, None, None, found)])
    )
    (space := copy.deepcopy(spec.action_space)).seed(0)
    frame, count = members.start([0]), members.num_envs
    result = TimeStep._make((*np.zeros((3, count)), copy.deepcopy(frame), copy.deepcopy(frame), {}))
    for _ in range(min(_MOST_STEPS, -(-_MOST_STEPS_OF_ALL_MEMBERS // count))):
        actions = random_actions(spec.observation_space, space, result.observation)
        members.step_into(result, actions)
        if not found.missing:
            break
    return found
