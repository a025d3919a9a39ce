"""Gin text that is too long, too deep or too much once expanded."""

import os

import pytest

from agents import InputError
from runners.sweeps import grid
from tests.runners.gin_config.commands import agent_of, run_train, write

DQN = "create_agent.agent_name = 'dqn'"


def macros(count, value, first="0.5"):
    """Each macro's value names the one before it."""
    lines = [f"M{n + 1} = {value.format(f'%M{n}')}" for n in range(count)]
    return "\n".join([f"M0 = {first}", *lines, f"DQNAgent.gamma = %M{count}"])


def includes(folder, count, repeats=1):
    for n in range(count):
        write(folder / f"{n}.gin", *[f"include '{n + 1}.gin'"] * repeats)
    write(folder / f"{count}.gin", DQN, "DQNAgent.gamma = 0.5")
    return folder / "0.gin"


def refusal(*arguments):
    status, _, message = run_train(*arguments)
    assert status == 2 and len(message) < 1_000
    return message


TEXTS = {
    "long": ("#" * 2_000_001, "2,000,000 characters"),
    "deep brackets": (f"DQNAgent.gamma = {'(' * 1_000}1{')' * 1_000}", "50 levels"),
    "deep macros": (macros(1_000, "{}"), "50 levels"),
    "brackets in macros": (macros(40, "[" * 40 + "{}" + "]" * 40), "50 levels"),
    "deep references": (
        "\n".join(f"s{n}/MultiInput.image_network = @s{n + 1}/MultiInput" for n in range(1_000)),
        "50 levels",
    ),
    "doubling macros": (macros(20, "[{0}, {0}]"), "100,000 in all"),
    "doubling text": (macros(10, "[{0}, {0}]", repr("x" * 100_000)), "2,000,000 characters"),
    "long name": (f"DQNAgent.{'gamma' * 10_000} = 1", "500 characters"),
    "long scope": (f"{'a/' * 10_000}DQNAgent.gamma = 1", "500 characters"),
    "long number": (f"Runner.seed = 0x{'f' * 10_000}", "500 characters"),
    "adjacent strings": ("Runner.base_dir = " + "'a' " * 1_000, "is 100."),
}


@pytest.mark.parametrize("case", TEXTS)
def test_text_past_a_limit_is_refused_with_that_limit(case):
    text, limit = TEXTS[case]
    assert limit in refusal(text)


def test_a_file_of_100_mb_is_refused(tmp_path):
    os.truncate(file := write(tmp_path / "huge.gin", DQN), 100_000_000)
    assert "The limit is 2,000,000 characters" in refusal(f"--gin_files={file}")


def test_a_pipe_is_refused_as_what_it_is(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "is a device or a pipe" in refusal(f"--gin_files={tmp_path / 'pipe'}")


@pytest.mark.parametrize(
    "name", ["x" * 10_000, "x" * 10_000 + "/a.gin", "~nobody_at_all/a.gin"], ids=len
)
def test_a_name_that_no_file_can_have_is_refused(name):
    assert "There is no gin file" in refusal(f"--gin_files={name}")


@pytest.mark.parametrize(("count", "repeats", "limit"), [(1_000, 1, "50 levels"), (12, 2, "1,000")])
def test_includes_past_a_limit_are_refused(count, repeats, limit, tmp_path):
    assert f"limit is {limit}" in refusal(f"--gin_files={includes(tmp_path, count, repeats)}")


def test_nesting_at_the_limit_loads(tmp_path):
    assert agent_of(DQN, macros(49, "{}")).gamma == 0.5
    file = includes(tmp_path, 50)
    write(tmp_path / "50.gin", DQN, f"DQNAgent.gamma = {'(' * 50}0.5{')' * 50}")
    assert agent_of(files=[file]).gamma == 0.5


def test_a_class_that_holds_itself_is_a_cycle_without_parentheses_too():
    assert "need themselves" in refusal("MultiInput.image_network = @MultiInput")


@pytest.mark.parametrize(
    ("count", "limit"), [(600_000, "1,000,000 characters"), (6_000, "10,000 characters")]
)
def test_a_long_grid_is_refused(count, limit):
    with pytest.raises(InputError, match=limit):
        grid.points([f"MLP.hidden_sizes=[({'1,' * count})]"], seeds=1)
