"""Writes an MP4 or a GIF a frame at a time, so memory does not grow with its length."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agents.errors import InputError
from agents.policy.tensor_file import PARTIAL_SUFFIX
from runners.support import extras
from runners.support.files import naming_the_file

Picture = NDArray[np.uint8]  # [height, width, RGB]

_CODECS = {"mp4": ("libx264", "yuv420p"), "gif": ("gif", "pal8")}
# Browsers slow a GIF down to 10 frames a second if it asks for more than this.
_FASTEST_GIF = 50


def require_libraries(feature: str) -> tuple[Any, Any]:
    return extras.require("av", "video", feature), extras.require("PIL.Image", "video", feature)


class VideoFile:
    """Building one checks the name and the extra, and writes nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        self._format = self._path.suffix.lower().removeprefix(".")
        if self._format not in _CODECS or self._path.is_dir():
            raise InputError(f"--video must name an .mp4 or a .gif file, not {str(path)!r}.")
        self._av, self._pillow = require_libraries("--video")

    @contextlib.contextmanager
    def writing(self, frames_per_second: float) -> Iterator[Callable[[Picture], None]]:
        """Yields a function that adds a frame. The file appears only once it is whole."""
        partial = self._path.with_name(self._path.name + PARTIAL_SUFFIX)
        codec, pixel_format = _CODECS[self._format]
        rate = max(1, round(frames_per_second))
        opened = contextlib.ExitStack()

        def add_frame(picture: Picture) -> None:
            frame = self._frame(picture)
            if not stream.codec_context.is_open:
                stream.width, stream.height = frame.width, frame.height
            with naming_the_file("write", self._path):
                container.mux(stream.encode(frame))

        try:
            with naming_the_file("write", self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                file = partial.open("wb")
                opened.callback(partial.unlink, missing_ok=True)
                opened.enter_context(file)
                container = opened.enter_context(self._av.open(file, "w", self._format))
            stream = container.add_stream(
                codec, min(rate, _FASTEST_GIF) if self._format == "gif" else rate
            )
            stream.pix_fmt = pixel_format
            yield add_frame
            with naming_the_file("write", self._path):
                container.mux(stream.encode())
                container.close()
                file.close()
                partial.replace(self._path)
        finally:
            # After a failure these may fail too, and must not hide it.
            with contextlib.suppress(OSError, self._av.FFmpegError):
                opened.close()

    def _frame(self, picture: Picture) -> Any:
        if self._format == "mp4":
            # H.264 needs even sides.
            padding = [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)]
            even = np.ascontiguousarray(np.pad(picture, padding, "edge"))
            return self._av.VideoFrame.from_ndarray(even, "rgb24")
        image = self._pillow.fromarray(picture).quantize(method=self._pillow.Quantize.FASTOCTREE)
        colours = np.reshape(image.getpalette(), (-1, 3))
        palette = np.full((256, 4), 255, np.uint8)
        palette[: len(colours), 1:] = colours
        return self._av.VideoFrame.from_ndarray((np.array(image), palette), "pal8")
