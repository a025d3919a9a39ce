"""Decodes the observations in a Unity record: plain numbers, or PNGs."""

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

from runners.formats.unity.frames import FormatError
from runners.support import extras

_MAX_AXES = 8
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The other chunks hold no pixels, and some would be decompressed.
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_COLOURS = 3


class Numbers:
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


class Picture:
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


Sensor = Numbers | Picture


def sensor(first: Any) -> Sensor | None:
    """Returns the decoder for an observation of the first record, or None if it has no size."""
    shape = list(first.shape)
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0:
        raise FormatError(f"an observation has the shape {shape[: _MAX_AXES + 1]}")
    if not min(shape, default=0):
        return None
    if first.compression not in (0, 1):
        raise FormatError(f"an observation has the unknown compression {first.compression}")
    return Picture(first) if first.compression else Numbers(first)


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
