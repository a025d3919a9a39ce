"""Which code of the user's a run was trained with: their modules, and their checkout's commit."""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import site
import subprocess
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

Modules = Mapping[str, str]  # A checksum of each, by name.

SCRIPT = "__main__"
_first_seen: dict[str, tuple[object, str]] = {}  # Each imported module's spec, and its checksum.
_OURS = ("agents", "configs", "replay_memory", "runners")
_HOLDERS = (property, functools.cached_property, functools.partial, staticmethod, classmethod)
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
        if file := _file_of(SCRIPT):
            for name, node in _definitions(ast.parse(file.read_bytes())):
                defined.setdefault(name, []).append(node)
    found = {}
    for root in sorted(defined.keys() & set(roots)):
        reached = [root]
        for name in reached:
            named = {own for node in defined[name] for own in _globals_in(node)}
            reached += sorted(named & defined.keys() - set(reached))
        text = "\n".join(ast.unparse(node) for name in reached for node in defined[name])
        found[f"{SCRIPT}.{root}"] = _checksum(text)
    return found


def names_in(functions: Iterable[Any]) -> set[str]:
    """Returns the names and strings in the user's functions, and in the helpers that they name."""
    found, seen = set[str](), set[CodeType]()
    pending = [own for function in functions for own in _code_of(function)]
    while pending:
        own, namespace = pending.pop()
        if own not in seen:
            seen.add(own)
            found |= {*own.co_names, *(text for text in own.co_consts if isinstance(text, str))}
            pending += [inner for name in own.co_names for inner in _code_of(namespace.get(name))]
    return found


def globals_read_by(function: Any) -> set[str]:
    steps = (step for own, _ in _code_of(function) for step in dis.get_instructions(own))
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


def members_of(cls: type) -> list[tuple[str, Any]]:
    return [member for base in cls.__mro__ for member in vars(base).items()]


def as_imported(on_disk: Modules) -> dict[str, str]:
    """A module that this process imported before an edit still has the old code."""
    imported = _first_seen.keys() & sys.modules.keys()
    return {name: _first_seen[name][1] if name in imported else on_disk[name] for name in on_disk}


def changed(before: Modules, now: Modules) -> list[str]:
    """A module that comes or goes changes the one that imports it, or else a setting."""
    return [name for name in now if before.get(name, now[name]) != now[name]]


def checksum_of_ours() -> str:
    """Two checkouts of Levodopa can have one version."""
    root = Path(__file__).parents[2]
    files = sorted(file for package in _OURS for file in (root / package).rglob("*.py"))
    return _checksum("".join(file.read_text(encoding="utf-8") for file in files))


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


def _definitions(tree: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    """Classes and functions count wherever they lie, and variables only at the top level."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name != "main":
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(tree, ast.Module):
            symbols = _scope_of(node).get_symbols()
            yield from ((own.get_name(), node) for own in symbols if own.is_assigned())
        else:
            yield from _definitions(node)


def _globals_in(node: ast.stmt) -> set[str]:
    """A function's own `steps` is not the script's."""
    scopes = [_scope_of(node)]
    for scope in scopes:
        scopes += scope.get_children()
    symbols = (symbol for scope in scopes for symbol in scope.get_symbols())
    return {own.get_name() for own in symbols if own.is_referenced() and own.is_global()}


def _scope_of(node: ast.stmt) -> symtable.SymbolTable:
    # Taken out of `main`, a definition could not keep its `nonlocal`.
    return symtable.symtable(ast.unparse(node).replace("nonlocal ", "global "), SCRIPT, "exec")


def _code_of(member: Any) -> Iterator[tuple[CodeType, dict[str, Any]]]:
    """Looks through decorators and properties, and into inner functions. Gives globals too."""
    holders = ("fget", "func", "__func__") if isinstance(member, _HOLDERS) else ()
    function = next((getattr(member, own) for own in holders if hasattr(member, own)), member)
    if callable(function) and inspect.isfunction(function := inspect.unwrap(function)):
        codes = [function.__code__]
        for own in codes if _is_the_users(function) else ():
            codes += [inner for inner in own.co_consts if isinstance(inner, CodeType)]
            yield own, function.__globals__


def _is_the_users(function: Any) -> bool:
    """What `dataclass` writes has no file, and names every field."""
    is_generated = function.__code__.co_filename == "<string>" and function.__name__[:2] == "__"
    return str(function.__module__).partition(".")[0] not in _OURS and not is_generated


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)
