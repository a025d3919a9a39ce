"""Imports run one way, and only `runners` has side effects."""

import ast
import graphlib
import re
import shutil

import pytest

import runners
from tests import support

NUMERIC = {"jax", "numpy"}
PLAIN = {"abc", "collections", "dataclasses", "enum", "functools", "itertools", "math", "typing"}
ALLOWED = {
    "replay_memory": {"replay_memory", *NUMERIC, *PLAIN},
    "agents": {
        *("agents", "replay_memory", "gin", "mctx", "optax", "gymnasium.spaces", *NUMERIC, *PLAIN),
        *(
            "contextlib",
            "contextvars",
            "threading.RLock",
            "copy",
            "difflib",
            "inspect",
            "numbers",
            "re",
            "types",
        ),
        *("os.fspath", "os.PathLike", "sys.modules"),
        *("ast.literal_eval", "decimal.Decimal", "heapq.nlargest", "sys.float_info"),
    },
}
FILE_SYSTEM = {"hashlib", "json", "os", "pathlib", "safetensors"}
POLICY_FILE = {"loading.py", "model.py", "policy.py", "tensor_file.py"}
WITH_LAYERS = {"spr.py", "layers.py", "observations.py"}

# Each may import only those after it.
RUNNERS = (
    "searches sweeps reports experiment formats storage run_spec drivers environments core "
    "gin_config support"
)
SOURCE = {
    ".".join(path.relative_to(support.ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("agents", "replay_memory", "runners")
    for path in (support.ROOT / package).rglob("*.py")
}


def imported(module):
    """Returns our modules that one imports anywhere, also in functions and under TYPE_CHECKING."""
    found = set()
    for node in ast.walk(ast.parse(SOURCE[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCE else node.module for name in names}
    return found & SOURCE.keys() - {module}


def files_with(pattern):
    return {name for name, path in SOURCE.items() if re.search(pattern, path.read_text("utf-8"))}


def used_names(source):
    """Yields what a file takes from other modules, such as 'os.PathLike', and its own output."""
    tree, modules = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield f"{modules[node.value.id]}.{node.attr}"
        elif isinstance(node, ast.Name) and node.id in ("open", "print", "__import__"):
            yield node.id


def outside(allowed, source):
    return {n for n in used_names(source) if not any(f"{n}.".startswith(f"{a}.") for a in allowed)}


@pytest.mark.parametrize("package", ALLOWED)
def test_a_pure_package_uses_nothing_above_it_and_has_no_side_effects(package):
    found = {}
    for path in (support.ROOT / package).rglob("*.py"):
        allowed = ALLOWED[package] | (FILE_SYSTEM if path.name in POLICY_FILE else set())
        allowed |= {"print", "sys.stderr"} if path.name == "errors.py" else set()
        allowed |= {"flax"} if path.parent.name == "networks" or path.name in WITH_LAYERS else set()
        if names := outside(allowed, path.read_text(encoding="utf-8")):
            found[path.name] = names
    assert found == {}


def test_only_public_modules_lie_loose_in_runners():
    loose = {path.stem for path in (support.ROOT / "runners").glob("*.py")}
    assert loose == {"__init__", *runners.__all__}


def test_the_packages_of_runners_import_downwards():
    order = RUNNERS.split()
    packages = (support.ROOT / "runners").glob("*/__init__.py")
    assert {path.parent.name for path in packages} == set(order)

    def depth(module):
        package = [*module.split("."), None][1]
        return order.index(package) if package in order else -1

    upwards = [
        (module, other)
        for module in SOURCE
        for other in imported(module)
        if other.startswith("runners") and depth(other) < depth(module)
    ]
    assert upwards == []


def test_no_import_is_circular():
    order = list(graphlib.TopologicalSorter({m: imported(m) for m in SOURCE}).static_order())
    assert order.index("agents.agent") < order.index("runners.train")


def test_only_their_own_packages_know_teams_and_wrappers():
    own = (
        "agents.multi_agent",
        "agents.imitation",
        "runners.experiment.building",
        "runners.run_spec",
    )
    found = files_with(r"(?<![.\w])(Team\w*|Seat|Wrapper(State|Memory)?|is_game)\b")
    assert {name for name in found if not name.startswith(own)} == {"agents"}


def test_one_file_has_gins_private_names_and_none_has_mocks():
    assert files_with(r"\b(gin|config|config_parser)\._\w") == {"agents.settings.gin_internals"}
    assert files_with("unittest") == set()


def test_the_check_sees_each_kind_of_breach():
    source = (
        "import gymnasium as g, os\nfrom runners import loop\nprint(g.make, os.remove, g.spaces)"
    )
    assert outside(ALLOWED["agents"], source) == {
        "gymnasium.make",
        "os.remove",
        "print",
        "runners.loop",
    }


def test_a_users_own_agents_and_configs_folders_work_or_are_named(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/__init__.py").touch()
    (tmp_path / "configs/mine.gin").write_text("include 'configs/classic/dqn_cartpole.gin'")
    command = "-m", "runners.train", "--gin_files=configs/mine.gin", "--dry_run"

    works = support.run_python(*command, cwd=tmp_path)
    (tmp_path / "agents/__init__.py").touch()
    of_package = support.run_python(*command, cwd=tmp_path)
    shutil.rmtree(tmp_path / "agents")
    (tmp_path / "agents.py").touch()
    of_module = support.run_python("-c", "from runners import run_experiment", cwd=tmp_path)

    assert works.returncode == 0 and "CartPole" in works.stdout
    assert of_package.returncode == 2 and of_package.stderr.count("\n") == 1
    assert "agents hides Levodopa's package 'agents'. Rename it" in of_package.stderr
    assert "ImportError" in of_module.stderr and "to my_agents.py say" in of_module.stderr
