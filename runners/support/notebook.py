"""What a run needs of a notebook: to know that it is in one, and a progress bar there."""

import html
from typing import Any

from rich.console import Console


def is_running() -> bool:
    return Console().is_jupyter


class Bar:
    """A bar in plain HTML, which needs no widget extension."""

    def __init__(self, total: int) -> None:
        from IPython import display

        self._total, self._html = total, display.HTML
        self._handle: Any = display.display(display.HTML(""), display_id=True)

    def show(self, step: int, text: str) -> None:
        bar = f'<progress value="{step}" max="{self._total}"></progress>'
        self._handle.update(self._html(f"{bar} <code>{html.escape(text)}</code>"))

    def close(self) -> None:
        self._handle.update(self._html(""))
