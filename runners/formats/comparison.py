"""Draws a prediction beside what happened, a picture for each step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runners.formats.video import Picture
from runners.support import extras

_CELL, _COLUMNS, _TITLE, _MARGIN = 192, 3, 18, 6
_CHART_HEIGHT, _MOST_CHARTS = 72, 24
_HAPPENED, _PREDICTED, _CONTEXT = "black", "#d55e00", "#e8e8e8"


class Comparison(NamedTuple):
    """Two [time, height, width, channel] images, or two [time, size] vectors."""

    name: str
    happened: NDArray[np.float32]
    predicted: NDArray[np.float32]


def pictures(arrays: Sequence[Comparison], context: int) -> Iterator[Picture]:
    """Images stand in a row with their difference. A vector's first numbers each get a chart."""
    pillow, drawing = (
        extras.require(f"PIL.{n}", "video", "A film") for n in ("Image", "ImageDraw")
    )
    images = [(own.name, _three_images(own)) for own in arrays if own.happened.ndim == 4]
    vectors = [own for own in arrays if own.happened.ndim == 2]
    charts = [
        (f"{name}[{i}]" if happened.shape[1] > 1 else name, happened[:, i], predicted[:, i])
        for name, happened, predicted in vectors
        for i in range(min(happened.shape[1], _MOST_CHARTS))
    ]
    charts_top = _TITLE + len(images) * (_TITLE + _CELL)
    size = _COLUMNS * _CELL, charts_top + -(-len(charts) // _COLUMNS) * (_TITLE + _CHART_HEIGHT)
    for time in range(len(arrays[0].happened)):
        canvas = pillow.new("RGB", size, "white")
        draw = drawing.Draw(canvas)
        state = "sees the observation" if time < context else "gets only the action"
        draw.text((_MARGIN, 2), f"Step {time}: the model {state}", _HAPPENED)
        draw.text((2 * _CELL + _MARGIN, 2), "Predictions are orange", _PREDICTED)
        for row, (name, three) in enumerate(images):
            top = _TITLE + row * (_TITLE + _CELL)
            for column, title in enumerate([name, "predicted", "difference"]):
                left, colour = column * _CELL + _MARGIN, _PREDICTED if column else _HAPPENED
                image = pillow.fromarray(three[column][time])
                scale = (_CELL - 2 * _MARGIN) / max(image.size)
                sides = [max(round(side * scale), 1) for side in image.size]
                draw.text((left, top + 2), title, colour)
                canvas.paste(image.resize(sides, pillow.Resampling.NEAREST), (left, top + _TITLE))
        for index, chart in enumerate(charts):
            row, column = divmod(index, _COLUMNS)
            corner = column * _CELL + _MARGIN, charts_top + row * (_TITLE + _CHART_HEIGHT)
            _draw_chart(draw, corner, *chart, time, context)
        yield np.asarray(canvas)


def _three_images(own: Comparison) -> list[NDArray[np.uint8]]:
    """Anything but three channels is shown as their mean."""
    low, high = min(own.happened.min(), 0), max(own.happened.max(), 1)
    happened, predicted = ((x - low) / (high - low) for x in (own.happened, own.predicted))
    three = [happened, predicted, 0.5 + (predicted - happened) / 2]
    three = [x if x.shape[-1] == 3 else x.mean(-1) for x in three]
    return [(255 * np.nan_to_num(x).clip(0, 1)).round().astype(np.uint8) for x in three]


def _draw_chart(
    draw: Any,
    corner: tuple[int, int],
    name: str,
    happened: NDArray[np.float32],
    predicted: NDArray[np.float32],
    time: int,
    context: int,
) -> None:
    (left, top), both = corner, np.nan_to_num([happened, predicted])
    low, high = both.min(), both.max()
    x = left + np.linspace(0, _CELL - 2 * _MARGIN, len(happened))
    bottom = top + _TITLE + _CHART_HEIGHT - _MARGIN
    y = bottom - (both - low) / (high - low or 1) * (_CHART_HEIGHT - _MARGIN)
    draw.text((left, top + 2), f"{name}: {low:.3g} to {high:.3g}", _HAPPENED)
    draw.rectangle([left, top + _TITLE, x[:context][-1], bottom], _CONTEXT)
    for own, colour in zip(y, (_HAPPENED, _PREDICTED), strict=True):
        draw.line(list(zip(x[: time + 1].tolist(), own.tolist(), strict=False)), colour, width=2)
