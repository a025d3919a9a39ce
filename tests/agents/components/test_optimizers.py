import jax
import numpy as np
import pytest

from agents.components.optimizers import Adam, RAdam, RMSProp
from agents.components.schedules import LinearSchedule
from agents.errors import InputError
from agents.settings import is_fixed


def steps_taken(optimizer, gradients, clock=None, max_norm=None):
    """Returns how far each gradient moves parameters that stand at zero."""

    @jax.jit
    def run(gradients, clock):
        zero = 0 * gradients[0]

        def one(state, inputs):
            params, state, _ = optimizer.apply(zero, inputs[0], state, inputs[1], max_norm)
            return state, -params

        return jax.lax.scan(one, optimizer.init(zero), (gradients, clock))[1]

    return np.array(run(np.float32(gradients), np.float32(clock or [0] * len(gradients))))


def test_the_first_step_of_rmsprop_is_tensorflows():
    # 2.5e-4 * 0.1 / sqrt(0.95 + 0.05 * 0.1**2 - 0.005**2 + 1e-5)
    assert steps_taken(RMSProp(), [0.1]) == pytest.approx([2.5643e-5], rel=1e-4)


@pytest.mark.parametrize(("centered", "momentum"), [(True, 0.0), (False, 0.9)])
def test_rmsprop_follows_tensorflows_formula_under_a_schedule(centered, momentum):
    gradients, rate = np.random.default_rng(0).normal(1, 1, 20), LinearSchedule(start=1, steps=20)
    square, mean, velocity, expected = 1.0, 0.0, 0.0, []
    for t, g in enumerate(gradients):
        square, mean = 0.8 * square + 0.2 * g**2, 0.8 * mean + 0.2 * g * centered
        velocity = momentum * velocity + (1 - t / 20) * g / np.sqrt(square - mean**2 + 0.1)
        expected.append(velocity)
    optimizer = RMSProp(
        learning_rate=rate, decay=0.8, epsilon=0.1, centered=centered, momentum=momentum
    )
    assert steps_taken(optimizer, gradients, list(range(20))) == pytest.approx(expected, rel=1e-4)


def test_adam():
    # The second step's moments are (0.5 + 6) / 1.5 = 13 / 3 and (0.75 + 36) / 1.75 = 21.
    optimizer = Adam(learning_rate=0.1, beta1=0.5, beta2=0.75, epsilon=1)
    expected = [0.1 * 1 / (1 + 1), 0.1 * (13 / 3) / (21**0.5 + 1)]
    assert steps_taken(optimizer, [1, 6]) == pytest.approx(expected, rel=1e-5)


def test_radam_starts_without_dividing_by_the_variance():
    assert steps_taken(RAdam(learning_rate=0.1), [5, 5]) == pytest.approx([0.5, 0.5], rel=1e-5)


def test_clipping_shortens_only_long_gradients_and_keeps_their_direction():
    plain_descent = RAdam(learning_rate=1, beta1=0)
    found = steps_taken(plain_descent, [[30, -40], [0.3, 0.4], [0, 0]], max_norm=10)
    np.testing.assert_allclose(found, [[6, -8], [0.3, 0.4], [0, 0]], rtol=1e-5)


def test_a_rate_schedule_follows_environment_steps_and_not_updates():
    rate = LinearSchedule(start=0.5, end=0.1, delay=1000, steps=4000)
    clock = [0, 1000, 2000, 5000, 2**33]
    found = steps_taken(Adam(learning_rate=rate), [1] * 5, clock)
    assert found == pytest.approx([0.5, 0.5, 0.4, 0.1, 0.1], rel=1e-4)


@pytest.mark.parametrize(
    ("cls", "name"), [(Adam, "beta1"), (Adam, "beta2"), (RMSProp, "decay"), (RMSProp, "momentum")]
)
def test_a_decay_of_one_is_refused(cls, name):
    with pytest.raises(InputError, match=rf"{cls.__name__}\.{name} must be .* below 1"):
        cls(**{name: 1})


@pytest.mark.parametrize(("name", "value"), [("momentum", 0.9), ("centered", False)])
def test_a_setting_that_shapes_the_optimizers_state_cannot_change_on_resume(name, value):
    shapes = [jax.eval_shape(o.init, np.float32(0)) for o in (RMSProp(), RMSProp(**{name: value}))]
    assert jax.tree.structure(shapes[0]) != jax.tree.structure(shapes[1])
    assert is_fixed(RMSProp, name)
