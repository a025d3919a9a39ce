"""Whatever a message tells the user to write must load."""

import random
import re
import string

import pytest

from agents import InputError
from agents.settings import gin_internals
from runners.gin_config import bindings
from runners.run_experiment import load_gin_configs
from tests.runners.gin_config.commands import agent_of, write

FORMS = ["{} = 1", "eval/{} = 1", "{} = 1e999", "{} = @Adam()"]


def refusal(*lines, files=()):
    with pytest.raises(InputError) as caught:
        agent_of("create_agent.agent_name = 'dqn'", *lines, files=files)
    return caught.value.message


def suggested(message):
    """Returns the bindings that a message proposes, with a value if it gives none."""
    if match := re.search(r"Did you mean ([\w/]+\.\w+.*?)\?", message):
        return [key if "=" in key else f"{key} = 1" for key in match[1].split(" or ")]
    return []


def mangled(name, rng):
    at, letter = rng.randrange(1, len(name) + 1), rng.choice(string.ascii_letters)
    return rng.choice([name, name[:at] + name[at + 1 :], name[:at] + letter + name[at:]])


def test_every_suggestion_for_a_mangled_binding_loads():
    rng = random.Random(0)
    owners = [
        (bindings.short_name(("", selector)), names)
        for selector, _ in sorted(gin_internals.CONFIGURABLES.items())
        if selector.startswith(("agents.", "runners.")) and (names := bindings.parameters(selector))
    ]
    statements = []
    for _ in range(600):
        owner, names = rng.choice(owners)
        name = rng.choice(names if rng.random() < 0.7 else rng.choice(owners)[1])
        try:
            key = f"{mangled(owner, rng)}.{mangled(name, rng)}"
            load_gin_configs([], [rng.choice(FORMS).format(key)])
        except InputError as error:
            statements += suggested(error.message)
    assert len(statements) > 300
    for statement in statements:
        try:
            load_gin_configs([], [statement])
        except InputError as error:
            # The values are arbitrary, so one may be past a limit or refer to its own owner.
            assert re.search("The limit is|need themselves", error.message), statement


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("FQFAgent.kappa = 1", "QuantileAgent.kappa"),
        ("DQNagent.gama = 1", "Did you mean DQNAgent.gamma?"),
        ("eval/Runner.sed = 1", "Did you mean eval/Runner.seed = 1?"),
        ("DQNAgent.loss_type = mse", "\"DQNAgent.loss_type='mse'\""),
        ("DQNAgent.network = @gym_lib.cartpole_dqn_netwrk", "Did you mean cartpole_dqn_network?"),
    ],
)
def test_a_suggestion_mends_all_that_is_wrong(line, expected):
    assert expected in refusal(line)


@pytest.mark.parametrize(
    "line",
    [
        "DQNAgent.gamma = '1.2.3'",
        "DQNAgent.gamma = 'True'",
        "DQNAgent.optimizer = 'optimizer'",
        "DQNAgent.network = 'dense'",
    ],
)
def test_text_gets_no_cure_that_would_be_refused_in_turn(line):
    assert refusal(line).endswith(f"not {line.partition(' = ')[2]}.")


def test_a_suggestion_in_dopamines_file_reaches_its_agent(tmp_path):
    start = "import dopamine.jax.agents.dqn.dqn_agent", "create_agent.agent_name = 'jax_dqn'"
    for typo in ("JaxDQNAgent.gama = 1", "JaxDQNAgnt.gamma = 1"):
        (cure,) = suggested(refusal(files=[write(tmp_path / "a.gin", *start, typo)]))
        assert agent_of(files=[write(tmp_path / "a.gin", *start, cure)]).gamma == 1
