"""Says where in the source a traced operation comes from."""

import itertools
import linecache
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

_ROOT = Path(__file__).parents[3]
_RUNNERS, _JAX = _ROOT / "runners", Path(jax.__file__).parent
_PYTHON = Path(sysconfig.get_path("stdlib"))
_NOT_THE_USERS = [_ROOT / "agents", _ROOT / "replay_memory", _RUNNERS, _PYTHON]


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {source}'.rstrip()

    def is_in(self, *folders: Path) -> bool:
        return any(Path(self.file).is_relative_to(folder) for folder in folders)

    @property
    def is_the_users(self) -> bool:
        is_generated = self.file.startswith(("<string", "<frozen"))
        return not (is_generated or "-packages" in self.file or self.is_in(*_NOT_THE_USERS))


class Operation(NamedTuple):
    """`frames` are the user's last line, if it has one, and any library's line below that."""

    name: str
    frames: tuple[Frame, ...]

    @classmethod
    def of(cls, equation: Any) -> "Operation":
        source = equation.source_info
        is_call = equation.primitive.name == "jit"
        name = f"`{equation.params['name'].lstrip('_') if is_call else equation.primitive.name}`"
        name += " in the gradient" if "transpose(" in str(source.name_stack) else ""
        frames = source.traceback.frames if source.traceback else ()
        return cls.at(name, (Frame(f.file_name, f.line_num, f.function_name) for f in frames))

    @classmethod
    def at(cls, name: str, frames: Iterable[Frame]) -> "Operation":
        """The `frames` begin with the innermost. Those beyond the runner's started the run."""
        frames = [own for own in frames if not own.is_in(_JAX)]
        called = itertools.takewhile(lambda own: not own.is_in(_RUNNERS), frames)
        users = [own for own in called if own.is_the_users]
        return cls(name, tuple(dict.fromkeys([*users[:1], *frames[:1]])))


def is_of_jax(called: Any) -> bool:
    """Such a function, as `where`, counts as one operation. Its trace has another caller's line."""
    file = getattr(called, "jaxpr", called).debug_info.func_filename
    return not file or Path(file).is_relative_to(_JAX)
