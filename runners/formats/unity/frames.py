"""The container of a Unity .demo file: protobuf messages, each after its length in bytes."""

import functools
import io
from collections.abc import Iterator
from typing import Any

from runners.support import extras

MAX_FRAME_BYTES = 8 * 2**20
MAX_RECORDS = 1_000_000
_BRAIN_OFFSET = 33
# Only the fields that are used, as (number, type). Protobuf skips the rest.
_MESSAGES = {
    "Meta": {"api_version": (1, "int32"), "number_steps": (3, "int32")},
    "Brain": {"sizes": (3, "int32[]"), "is_continuous": (6, "bool"), "spec": (9, "ActionSpec")},
    "ActionSpec": {"width": (1, "int32"), "num_branches": (2, "int32"), "sizes": (3, "int32[]")},
    "Pair": {"info": (1, "Info"), "action": (2, "Action")},
    "Info": {
        "reward": (7, "float"),
        "done": (8, "bool"),
        "max_step_reached": (9, "bool"),
        "blocked": (11, "bool[]"),
        "observations": (13, "Observation[]"),
    },
    "Action": {"legacy": (1, "float[]"), "continuous": (6, "float[]"), "discrete": (7, "int32[]")},
    "Observation": {
        "shape": (1, "int32[]"),
        "compression": (2, "int32"),
        "pngs": (3, "bytes"),
        "floats": (4, "Floats"),
        "channel_map": (5, "int32[]"),
    },
    "Floats": {"values": (1, "float[]")},
}


class FormatError(Exception):
    """What is wrong with a file, as a clause. The reader adds the file's name and the cure."""


class LimitError(FormatError):
    """A file may be sound, but is too large."""


def could_start(head: bytes) -> bool:
    """Returns whether the first frame would end before the second one's fixed place."""
    return bool(head) and head[0] < _BRAIN_OFFSET


class Frames:
    """`brain` describes the actions. Each iteration parses the records anew, and keeps none."""

    def __init__(self, data: bytes) -> None:
        if not could_start(data):
            raise FormatError("it does not start with a header" if data else "it is empty")
        self._data, stream = data, _Stream(data)
        meta = _parse("Meta", stream, "its header")
        if meta.api_version not in (0, 1):
            raise FormatError(f"its version is {meta.api_version}, and only 0 and 1 are known")
        if meta.number_steps < 0:
            raise FormatError(f"its header promises {meta.number_steps} records")
        _check_count(meta.number_steps)
        self._promised, self._meta_bytes = meta.number_steps, data[1 : stream.tell()]
        stream.seek(_BRAIN_OFFSET)
        self.brain = _parse("Brain", stream, "its description of the actions")
        self._start = stream.tell()

    def __iter__(self) -> Iterator[Any]:
        stream, count = _Stream(self._data), 0
        stream.seek(self._start)
        while count < self._promised if self._promised else not self._is_end(stream.tell()):
            _check_count(count := count + 1)
            yield _parse("Pair", stream, f"record {count}")

    def _is_end(self, position: int) -> bool:
        """Unity leaves a copy of the header, with no length before it, after the last record."""
        left = len(self._data) - position
        return not left or (left == len(self._meta_bytes) and self._data.endswith(self._meta_bytes))


class _Stream(io.BytesIO):
    """Protobuf reads a frame in one call, so one is refused here before it is parsed."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._size = len(data)

    def read(self, size: Any = -1, /) -> bytes:
        if size > self._size - self.tell():
            raise EOFError
        if size > MAX_FRAME_BYTES:
            raise LimitError(f"a record is over the limit of {MAX_FRAME_BYTES >> 20} MiB")
        return super().read(size)


def _check_count(count: int) -> None:
    if count > MAX_RECORDS:
        raise LimitError(f"its records are over the limit of {MAX_RECORDS:,}")


def _parse(message: str, stream: _Stream, part: str) -> Any:
    parse, errors = _protobuf("proto").parse_length_prefixed, _protobuf("message")
    cls = _classes()[message]
    try:
        return parse(cls, stream)
    except EOFError:
        raise FormatError(f"it is cut off in {part}") from None
    except (errors.DecodeError, ValueError):
        raise FormatError(f"{part} is damaged") from None


@functools.cache
def _protobuf(module: str) -> Any:
    return extras.require(f"google.protobuf.{module}", "imitation", "A Unity recording")


@functools.cache
def _classes() -> dict[str, Any]:
    file = _protobuf("descriptor_pb2").FileDescriptorProto(name="demo.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, (number, kind) in fields.items():
            item = kind.removesuffix("[]")
            described.field.add(
                name=name,
                number=number,
                label="LABEL_OPTIONAL" if item == kind else "LABEL_REPEATED",
                type="TYPE_MESSAGE" if item in _MESSAGES else f"TYPE_{item.upper()}",
                type_name=f".{item}" if item in _MESSAGES else None,
            )
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    class_of = _protobuf("message_factory").GetMessageClass
    return {message: class_of(pool.FindMessageTypeByName(message)) for message in _MESSAGES}
