"""Which code of the user's a run was trained with: their modules, and their checkout's commit."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

Modules = Mapping[str, str]  # A checksum of each, by name.

SCRIPT = "__main__"
_first_seen: dict[str, tuple[object, str]] = {}  # Each imported module's spec, and its checksum.
_OURS = ("agents", "configs", "replay_memory", "runners")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def own_modules(roots: Iterable[str]) -> dict[str, str]:
    """Follows the imports of these modules, as far as they lead to the user's own files.

    Nothing is imported. Installed libraries go by their versions instead.
    """
    found: dict[str, str] = {}
    pending, seen = [name.replace("__mp_main__", SCRIPT) for name in roots], set()
    while pending:
        if (name := pending.pop()) in seen or name.partition(".")[0] in ("", *_OURS):
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
            if (file := _file_of(name)) and not any(map(file.is_relative_to, _INSTALLED)):
                package = name if file.stem == "__init__" else name.rpartition(".")[0]
                found[name], imported = _read(file.read_bytes(), package, name == SCRIPT)
                pending += imported
    for name in found.keys() & sys.modules.keys():
        # A reload gives the module a new spec.
        spec = sys.modules[name].__spec__
        if name not in _first_seen or _first_seen[name][0] is not spec:
            _first_seen[name] = spec, found[name]
    return dict(sorted(found.items()))


def in_script(roots: Iterable[str]) -> dict[str, str]:
    """Returns a checksum of each of these definitions of the script, with all there that it names.

    So an edit of an agent there counts, and one of the lines that start the runs does not.
    """
    defined: dict[str, list[ast.stmt]] = {}
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
        for node in ast.parse(file.read_bytes()).body if (file := _file_of(SCRIPT)) else ():
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                defined.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                for name in _names_in(node, ast.Store):
                    defined.setdefault(name, []).append(node)
    found = {}
    for root in sorted(defined.keys() & set(roots)):
        reached = [root]
        for name in reached:
            named = {own for node in defined[name] for own in _names_in(node, ast.Load)}
            reached += sorted(named & defined.keys() - set(reached))
        text = "\n".join(ast.unparse(node) for name in reached for node in defined[name])
        found[f"{SCRIPT}.{root}"] = _checksum(text)
    return found


def as_imported(on_disk: Modules) -> dict[str, str]:
    """A module that this process imported before an edit still has the old code."""
    imported = _first_seen.keys() & sys.modules.keys()
    return {name: _first_seen[name][1] if name in imported else on_disk[name] for name in on_disk}


def changed(before: Modules, now: Modules) -> list[str]:
    """A module that comes or goes changes the one that imports it, or else a setting."""
    return [name for name in now if before.get(name, now[name]) != now[name]]


def checkout() -> dict[str, Any]:
    """Returns the working directory's commit, and whether its tracked files differ from that."""
    command = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"
    try:
        lines = subprocess.run(command.split(), capture_output=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return {"git_commit": None, "git_dirty": None}
    commit = lines[0].removeprefix(b"# branch.oid ").decode()
    is_dirty = not all(line.startswith(b"#") for line in lines)
    return {"git_commit": None if commit == "(initial)" else commit, "git_dirty": is_dirty}


def _file_of(name: str) -> Path | None:
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file)
    top, *parts = name.split(".")
    if (found := importlib.util.find_spec(top)) is None:
        return None
    places = [Path(folder, *parts) for folder in found.submodule_search_locations or ()]
    files = [own for path in places for own in (path / "__init__.py", path.with_suffix(".py"))]
    files += [Path(found.origin)] if found.origin and not parts else []
    return next((file for file in files if file.is_file()), None)


@functools.lru_cache(256)
def _read(source: bytes, package: str, is_script: bool) -> tuple[str, tuple[str, ...]]:
    """Comments and layout do not count. Nor does a script's `main`, where it adds seeds, say."""
    tree = ast.parse(source)
    imported = tuple(_imports(tree, package))
    if is_script:
        starts = "if __name__ == '__main__':", "def main("
        tree.body = [own for own in tree.body if not ast.unparse(own).startswith(starts)]
    return _checksum(ast.unparse(tree)), imported


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _names_in(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, use)}


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)
