"""What the learners with a stochastic policy and a stochastic model of the others share."""

import dataclasses
from typing import ClassVar

import jax

from agents.components.schedules import ExponentialSchedule, Schedule
from agents.multi_agent.learners.joint_learner import Head, JointLearner
from agents.multi_agent.learners.nets import Nets
from agents.multi_agent.learners.parts import Batch
from agents.settings import NonNegative, configurable, with_defaults


@configurable
class SoftLearner(JointLearner):
    """`temperature` weighs the policy's entropy. By default it falls from 500 in 100 steps."""

    temperature: NonNegative | Schedule = dataclasses.field(
        default_factory=with_defaults(ExponentialSchedule, start=500.1, end=0.1, steps=10, delay=10)
    )

    continuous_heads: ClassVar[tuple[Head, ...]] = ("gaussian",)

    def prior_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return -nets.moves("prior", batch.o).log_likelihood(batch.b)
