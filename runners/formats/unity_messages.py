"""Decodes a Unity .demo file: protobuf messages, each after its length in bytes.

The observations in a message are plain numbers, or PNGs.
"""

import functools
import io
import itertools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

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
_MAX_AXES = 8
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The other chunks hold no pixels, and some would be decompressed.
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_COLOURS = 3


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
    return _protobuf("message_factory").GetMessages([file])


class NumberSensor:
    """`cost` counts the values that one record decodes to. Building a sensor allocates none."""

    def __init__(self, first: Any) -> None:
        self.shape: tuple[int, ...] = tuple(first.shape)
        self.cost = math.prod(self.shape)

    def space(self) -> Box:
        return Box(-np.inf, np.inf, self.shape)

    def decode(self, observation: Any) -> NDArray[np.float32]:
        if len(values := observation.floats.values) != self.cost:
            raise FormatError(f"an observation of shape {self.shape} holds {len(values)} values")
        return np.array(values, np.float32).reshape(self.shape)


class PictureSensor:
    """Gives [height, width, channel] in 0..1, whichever way round the file states the shape."""

    def __init__(self, first: Any) -> None:
        stated, (width, height) = tuple(first.shape), next(_open_pngs(first.pngs)).size
        if len(stated) != 3 or (height, width) not in (stated[:2], stated[1:]):
            raise FormatError(f"an observation of shape {stated} holds a {height} by {width} PNG")
        channels = stated[2] if (height, width) == stated[:2] else stated[0]
        self.shape: tuple[int, ...] = (height, width, channels)
        self._map = list(first.channel_map)
        targets = {target for target in self._map if target >= 0}
        if self._map and not len(targets) == max(self._map) + 1 == channels:
            raise FormatError(f"a channel map does not fill the picture's {channels} channels")
        self._num_pngs = math.ceil((len(self._map) or channels) / _COLOURS)
        self.cost = height * width * max(channels, len(self._map))

    def space(self) -> Box:
        return Box(0.0, 1.0, self.shape)

    def decode(self, observation: Any) -> NDArray[np.float32]:
        images = itertools.islice(_open_pngs(observation.pngs), self._num_pngs)
        colours = np.concatenate([self._pixels(image) for image in images], -1)
        if colours.shape[-1] < self._num_pngs * _COLOURS:
            raise FormatError(f"a picture has fewer than the {self._num_pngs} PNGs that it needs")
        return self._channels(colours.astype(np.float32)) / np.float32(255)

    def _pixels(self, image: Any) -> NDArray[np.uint8]:
        if image.size[::-1] != self.shape[:2]:
            raise FormatError(f"a PNG is {image.height} by {image.width}, unlike the first")
        try:
            return np.asarray(image.convert("RGB"))
        except (OSError, SyntaxError, ValueError) as error:
            raise FormatError(f"a PNG is damaged ({error})") from None

    def _channels(self, colours: NDArray[np.float32]) -> NDArray[np.float32]:
        if not self._map:
            count = self.shape[-1]
            return colours.mean(-1, keepdims=True) if count == 1 else colours[..., :count]
        sums, counts = np.zeros(self.shape, np.float32), np.zeros(self.shape[-1], np.float32)
        for source, target in enumerate(self._map):
            if target >= 0:
                sums[..., target] += colours[..., source]
                counts[target] += 1
        return sums / counts


Sensor = NumberSensor | PictureSensor


def sensor_for(first: Any) -> Sensor | None:
    """Returns the decoder for an observation of the first record, or None if it has no size."""
    shape = list(first.shape)
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0:
        raise FormatError(f"an observation has the shape {shape[: _MAX_AXES + 1]}")
    if not min(shape, default=0):
        return None
    if first.compression not in (0, 1):
        raise FormatError(f"an observation has the unknown compression {first.compression}")
    return PictureSensor(first) if first.compression else NumberSensor(first)


def _open_pngs(data: bytes) -> Iterator[Any]:
    """Yields at least one image, of those that lie back to back, with no pixel decoded yet."""
    pillow = extras.require("PIL.PngImagePlugin", "imitation", "A Unity recording with pictures")
    stream = io.BytesIO(data)
    while not stream.tell() or stream.tell() < len(data):
        if stream.read(len(_PNG_SIGNATURE)) != _PNG_SIGNATURE:
            raise FormatError("a compressed observation is not a PNG")
        try:
            image = pillow.PngImageFile(io.BytesIO(_PNG_SIGNATURE + b"".join(_chunks(stream))))
        except (OSError, SyntaxError, ValueError, struct.error) as error:
            raise FormatError(f"a PNG is damaged ({error})") from None
        yield image


def _chunks(stream: io.BytesIO) -> Iterator[bytes]:
    """Reads to the end of one PNG, which Pillow stops short of."""
    kind = b""
    while kind != b"IEND":
        length, kind = struct.unpack(">I4s", head := stream.read(8))
        body, checksum = stream.read(length), stream.read(4)
        if checksum != struct.pack(">I", zlib.crc32(kind + body)):
            raise ValueError("wrong checksum")
        if kind in _PIXEL_CHUNKS:
            yield head + body + checksum
