import pytest

from agents import InputError
from tests import support
from tests.runners.gin_config.commands import agent_of, run_train, write

CLEAN = """\
create_agent.agent_name = 'dqn'
create_gym_environment.environment_name = 'CartPole-v1'
DQNAgent.gamma = 0.5  # A note.
MLP.hidden_sizes = (
    8,
    4,
)
"""
ACCENTED = CLEAN.replace("A note", "Réglé à la main")
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "tabs": CLEAN.replace("    ", "\t").replace(" = ", "\t=\t").encode(),
    "indented": "".join(f"  {line}  \n" for line in CLEAN.splitlines()).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "accents": ACCENTED.encode(),
    "Windows accents": ACCENTED.encode("cp1252"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_an_editor_saves_it_equals_the_clean_one(form, tmp_path):
    (file := tmp_path / "my run.gin").write_bytes(SAVED[form])
    agent = agent_of(files=[file])
    assert (agent.gamma, agent.network.hidden_sizes) == (0.5, (8, 4))


@pytest.mark.parametrize(
    "data",
    [CLEAN.encode("utf-16"), CLEAN.encode("utf-16-le"), "Runner.base_dir = 'é'".encode("cp1252")],
)
def test_text_that_would_be_misread_is_refused(data, tmp_path):
    (file := tmp_path / "run.gin").write_bytes(data)
    with pytest.raises(InputError, match=r"run\.gin, line 1: .* Save the file as UTF-8"):
        agent_of(files=[file])


def test_a_dry_run_under_the_c_locale_prints_the_clean_files_config(tmp_path):
    messy = tmp_path / "messy.gin"
    messy.write_bytes(ACCENTED.replace("\n", "\r\n").replace("    ", "\t").encode("utf-8-sig"))
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = ("--gin_files=messy.gin", "--dry_run")
    result = support.run_python("-m", "runners.train", *flags, cwd=tmp_path, **locale)
    assert (result.returncode, result.stderr) == (0, "")
    assert list(tmp_path.iterdir()) == [messy]
    assert "DQNAgent.gamma = 0.5\n" in result.stdout and "# Memory: " in result.stdout
    printed = write(tmp_path / "printed.gin", result.stdout)
    assert agent_of(files=[printed]) == agent_of(files=[write(tmp_path / "clean.gin", CLEAN)])


@pytest.mark.parametrize(
    ("start", "name"), [("a/b", "main.gin"), ("a", "b/main.gin"), ("c", "../a/b/main.gin")]
)
def test_a_sibling_and_a_preset_are_found_from_any_directory(start, name, tmp_path, monkeypatch):
    write(
        tmp_path / "a/b/main.gin", "include 'configs/classic/dqn_cartpole.gin'", "include 'x.gin'"
    )
    write(tmp_path / "a/b/x.gin", "DQNAgent.gamma = 0.5")
    write(tmp_path / "c/x.gin", "DQNAgent.gamma = 0.25")
    monkeypatch.chdir(tmp_path / start)
    assert agent_of(files=[name]).gamma == 0.5


def test_a_file_may_be_included_twice_but_not_in_a_cycle(tmp_path):
    first = write(tmp_path / "a.gin", "include 'b.gin'", "include 'b.gin'")
    write(tmp_path / "b.gin", CLEAN)
    assert agent_of(files=[first]).gamma == 0.5
    write(tmp_path / "b.gin", "include 'a.gin'")
    status, _, message = run_train(f"--gin_files={first}")
    assert status == 2 and "a.gin -> b.gin -> a.gin" in message and message.count("\n") == 1


def test_a_misspelt_include_names_its_includer_and_the_sibling(tmp_path):
    write(tmp_path / "shared.gin", CLEAN)
    with pytest.raises(InputError, match=r"main\.gin includes\. Did you mean shared\.gin\?"):
        agent_of(files=[write(tmp_path / "main.gin", "include 'shard.gin'")])
