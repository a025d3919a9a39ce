"""Writes a study into one HTML file, with its data, its scripts and plotly.js inside."""

import base64
import html
import json
import string
import zlib
from importlib import resources

from runners.reports import page_data
from runners.reports.study import Study
from runners.support import extras

# A section's script adds to the lists in state.js, and report.js then draws them all.
_SECTIONS = ("search", "curves", "scores", "details")
_SCRIPTS = ("state", "cards", "tables", "figures", *_SECTIONS, "report")


def plotly_script() -> str:
    return extras.require("plotly.offline", "report", "A report").get_plotlyjs()


def render(study: Study, title: str, plotly: str) -> str:
    data = json.dumps(page_data.collect(study), separators=(",", ":"), allow_nan=False)
    return string.Template(_asset("report.html")).substitute(
        title=html.escape(title),
        style=_asset("report.css"),
        data=base64.b64encode(zlib.compress(data.encode())).decode(),
        plotly=plotly,
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")
