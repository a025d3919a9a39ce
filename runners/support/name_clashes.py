"""Python looks in the working directory first, where a user may have an `agents` of their own."""

import importlib.util
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]


def refuse_namesakes() -> None:
    for name in ("agents", "replay_memory"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin is None:
            # A folder without __init__.py yields to a package on the path, not to an editable one.
            sys.path.append(str(_ROOT))
            spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        theirs = Path(spec.origin.removesuffix("__init__.py"))
        if theirs.resolve() == _ROOT / name:
            continue
        message = (
            f"{theirs} hides Levodopa's package {name!r}. Rename it, to my_{theirs.name} say, or "
            "start in another folder."
        )
        if sys.argv[:1] != ["-m"]:
            raise ImportError(message)
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2)
