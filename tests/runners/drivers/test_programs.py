"""Work that XLA can add to a compiled loop unasked, and that grows with the replay."""

import re

import jax

from tests import support


def program(folder, *bindings):
    driver = support.build(folder, *support.TINY_DQN, support.COMPILED, *bindings).driver
    driver.start(driver.loop.init_agent(jax.random.key(0)), [0])
    states, counters = (
        (driver.agent_state, driver.state, driver.world),
        driver.loop.step_counters(0, 4),
    )
    return (
        driver.chunks.compiled.lower(
            states[0], states[1:], driver.loop.numbers, (), counters, 4, None, None
        )
        .compile()
        .as_text()
    )


def test_no_update_copies_the_replay_or_its_priorities(tmp_path):
    text = program(
        tmp_path, "DQNAgent.replay_scheme = 'prioritized'", "ReplayBuffer.replay_capacity = 16_000"
    )
    large = re.findall(r"= \w+\[(?:16003|1001),[\d,]+\]\S* ([\w-]+)\(", text)
    assert large and "copy" not in large
