import re
import runpy
import shlex
import sys
from operator import attrgetter

import gymnasium.spaces as spaces
import jax
import numpy as np
import pytest

from agents import MLP, InputError, MunchausenAgent, load_policy
from agents.agent import AGENTS, LEARNERS
from agents.settings import annotations
from replay_memory.records import Transitions
from tests import support
from tests.support import blocks

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
OWN_MODULES = "my_agent", "my_loss", "my_network", "my_critic"
VECTOR = spaces.Box(-1.0, 1.0, (2,))


def accepts(cls, action_space, observation_space=VECTOR, **settings):
    try:
        cls(observation_space=observation_space, action_space=action_space, **settings)
    except InputError:
        return False
    return True


def test_the_table_of_agents_is_true():
    text = (support.ROOT / "docs/agents.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| `(\w+Agent)` \|(.*)\|$", text, re.MULTILINE)
    documented = {n: [c, *(cell.strip() == "yes" for cell in r.split("|"))] for n, c, r in rows}
    hybrid = spaces.Tuple([VECTOR, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
    masked = spaces.Dict(observation=VECTOR, action_mask=spaces.MultiBinary(3))
    assert documented == {
        name: [
            cls.__name__,
            accepts(cls, spaces.Discrete(3)),
            accepts(cls, VECTOR),
            accepts(cls, spaces.Box(-np.inf, np.inf, (2,))),
            accepts(cls, hybrid),
            accepts(cls, spaces.Discrete(3), masked),
            "replay" in annotations(cls),
            "recurrent" in annotations(cls)
            and any(accepts(cls, own, recurrent="gru") for own in (spaces.Discrete(3), VECTOR)),
        ]
        for name, cls in AGENTS.items()
        if cls.__module__.startswith("agents.")
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_presets_exist(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for preset in re.findall(r"(?<![\w/])configs/[\w/]+\.gin", text):
        assert (support.ROOT / preset).exists(), preset


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_headings(page):
    links = set(re.findall(r"\]\(([\w/.]*)#([^)]+)\)", page.read_text(encoding="utf-8")))
    known = {name: anchors(page.parent / name if name else page) for name in dict(links)}
    assert [f"{name}#{anchor}" for name, anchor in links if anchor not in known[name]] == []


def test_the_reference_is_up_to_date():
    result = support.run_python("docs/write_reference.py")
    page = (support.ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert result.stdout == page, "Run: python docs/write_reference.py > docs/reference.md"


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in text] == []


@pytest.mark.parametrize(
    ("page", "index", "preset", "field", "value"),
    [
        ("agents", 0, "dqn_cartpole", "updates_per_period", 2),
        ("configuration", 0, "dqn_cartpole", "optimizer.learning_rate", 1e-3),
        ("networks", 0, "dqn_cartpole", "network.hidden_sizes", (256, 256)),
        ("memory", 0, "ppo_cartpole", "cell.window", 32),
        ("fine_tuning", 0, "sac_pendulum", "frozen", ("actor/mlp/dense_0",)),
    ],
)
def test_the_short_gin_examples_build(page, index, preset, field, value, tmp_path):
    (tmp_path / "own.gin").write_text(blocks(f"docs/{page}.md", "gin")[index])
    files = [f"configs/classic/{preset}.gin", tmp_path / "own.gin"]
    assert attrgetter(field)(support.build(tmp_path / "run", files=files).agent) == value


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A user's folder that holds the files of the page on adding an agent."""
    for name, code in zip(OWN_MODULES, blocks("docs/extending.md", "python"), strict=False):
        (tmp_path / f"{name}.py").write_text(code)
    (tmp_path / "my_agent.gin").write_text(blocks("docs/extending.md", "gin")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name, module in (("my_munchausen", "my_agent"), ("reward_predicting", "my_loss")):
        AGENTS.pop(name, None)
        sys.modules.pop(module, None)


@pytest.mark.parametrize("module", OWN_MODULES)
def test_agents_and_networks_from_outside_the_library_train(module, workspace):
    command = blocks("docs/extending.md", "sh")[OWN_MODULES.index(module)]
    owner = "SACAgent" if module == "my_critic" else "DQNAgent"
    short = [*support.SHORT_RUN, f"{owner}.min_replay_history = 32", f"{owner}.update_period = 4"]
    words = shlex.split(command.replace("\\\n", ""))
    result = support.run_python(*words[1:], *support.binding_flags(*short), cwd=workspace)
    assert result.returncode == 0, result.stderr
    (folder,) = (workspace / "runs").iterdir()
    last = support.read_log(folder)[-1]
    __import__(module)
    policy = load_policy(folder)
    shows_itself = {
        "my_agent": lambda: policy.agent.alpha == 0.8,
        "my_loss": lambda: last["auxiliary_loss"] > 0 and policy.params["auxiliary"]["bias"].all(),
        "my_network": lambda: type(policy.agent.network).__name__ == "Residual",
        "my_critic": lambda: list(policy.params["statistics"]["batch_stats"]) == ["critic"],
    }
    assert last["updates"] == 16 and shows_itself[module]()
    assert (workspace / f"{module}.py").read_text().count("\n") < 30


def test_the_worked_example_has_the_built_in_agents_target(workspace):
    fields = {"observation_space": VECTOR, "action_space": spaces.Discrete(3)}
    own, built_in = (
        cls(**fields, network=MLP(hidden_sizes=(4,)))
        for cls in (__import__("my_agent").MyMunchausenAgent, MunchausenAgent)
    )
    now, after = np.random.default_rng(0).random((2, 3, 2))
    batch = Transitions(now, np.arange(3), np.ones(3), np.array([0, 0.5, 1]), after, np.ones(3))

    @jax.jit
    def targets(key):
        return [agent.target(own.init(key), batch, key).ravel() for agent in (own, built_in)]

    np.testing.assert_allclose(*targets(jax.random.key(0)), atol=1e-5)


def test_the_value_network_example(workspace, capsys):
    (workspace / "example.py").write_text(blocks("docs/extending.md", "python")[-1])
    runpy.run_path("example.py")
    assert capsys.readouterr().out == "(2, 5)\n"


def test_the_imitation_examples_build(tmp_path, cartpole_expert):
    (tmp_path / "both.gin").write_text("".join(blocks("docs/imitation.md", "gin")))
    files = ["configs/classic/ppo_cartpole.gin", tmp_path / "both.gin"]
    driver = support.build(tmp_path / "run", files=files).driver
    assert {"gail_loss", "curiosity_loss", "cloning_loss"} <= set(driver.loop.metric_names)
    assert driver.curricula.names == ["force_mag", "gravity", "x_threshold"]


def test_the_multi_agent_examples_build(workspace):
    (workspace / "cautious.py").write_text(blocks("docs/multi_agent.md", "python")[1])
    (workspace / "mixed.gin").write_text(blocks("docs/multi_agent.md", "gin")[0])
    own = "import cautious", "player_0/create_agent.agent_name = 'cautious'"
    try:
        runner = support.build(workspace / "run", *own, files=["mixed.gin"])
    finally:
        LEARNERS.pop("cautious", None)
    kinds = [type(runner.agent.players.agent(f"player_{i}")).__name__ for i in range(4)]
    assert kinds == ["Cautious", "PR2K", "PPOAgent", "Cautious"]
    assert "actor_loss/player_0" in runner.driver.loop.metric_names


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    pages = "README.md", "docs/hindsight.md", "docs/hooks.md", "docs/python.md"
    try:
        for block in (block for page in pages for block in blocks(page, "python")):
            exec(re.sub(r"steps=\d+_000", "steps=256", block), names)
        own = {"min_replay_history": 16, "training_steps": 64, "evaluation_episodes": 0}
        watched = names["train"]("watched_dqn", "CartPole-v1", steps=64, **own)
    finally:
        AGENTS.pop("watched_dqn", None)
    assert names["run"].env_steps == 2 * 1_024  # Each call takes one whole rollout.
    assert watched.metrics[-1]["largest_reward"] > 1


def test_make_quick_names_tests_that_exist():
    paths = re.findall(r"^\t(tests/\S+)", (support.ROOT / "Makefile").read_text(), re.MULTILINE)
    assert paths and [path for path in paths if not (support.ROOT / path).exists()] == []


def test_the_readme_gives_the_size_of_the_core():
    text = PAGES[0].read_text(encoding="utf-8")
    groups = re.findall(r"`([\w/]+)/\{([\w,]+)\}\.py`", text)
    files = [support.ROOT / f"{at}/{name}.py" for at, names in groups for name in names.split(",")]
    lines = sum(file.read_text(encoding="utf-8").count("\n") for file in files)
    (stated,) = re.findall(r"which have about ([\d,]+) lines", text)
    assert lines == pytest.approx(int(stated.replace(",", "")), rel=0.05)
