"""Checks a report's files and options, makes each file by its suffix, and writes them."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from agents.errors import InputError, notice, shorten, suggest
from agents.policy import tensor_file
from runners.reports import figures, notes, page, score_table
from runners.reports.scoring import RETURN
from runners.reports.study import Study
from runners.support.files import naming_the_file

_PAGES = (".html", ".htm")
_NARROWEST, _WIDEST = 2, 20
_CURE = "Choose another --output."


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The options are those of `runners.report.report`. They are checked before runs are read."""

    files: Sequence[Path]
    kinds: Sequence[str]
    metric: str | None
    axis: str | None
    width: float | None

    def __post_init__(self) -> None:
        self._check_files()
        self._check_options()
        if self._with_suffix(_PAGES):
            page.plotly_script()
        if self._with_suffix(figures.FORMATS):
            figures.require()

    def write(self, study: Study, title: str) -> None:
        """Makes every file before it writes any."""
        contents = self._for_a_paper(study)
        if pages := self._with_suffix(_PAGES):
            contents |= dict.fromkeys(pages, page.render(study, title).encode(errors="replace"))
        for file, content in contents.items():
            with naming_the_file("write", file, _CURE):
                file.parent.mkdir(parents=True, exist_ok=True)
                tensor_file.write_atomically(file, content)

    def _for_a_paper(self, study: Study) -> dict[Path, bytes]:
        pictures = self._with_suffix(figures.FORMATS)
        tables = self._with_suffix(score_table.FORMATS)
        if not pictures and not tables:
            return {}
        study = study.scored_by(self.metric or RETURN)
        if not study.on_each_task() and (tables or {*self.kinds} - {"curves"}):
            raise InputError(_why_no_score(study))
        kinds, contents = self.kinds or ["curves"], {}
        for index, file in enumerate(pictures):
            kind = kinds[index % len(kinds)]
            request = figures.Request(kind, self.axis or "env_steps", self.width)
            contents[file] = figures.render(study, request, file.suffix.lower())
        if tables:
            table = score_table.ScoreTable.of(study)
            for file in tables:
                text = score_table.FORMATS[file.suffix.lower()](table)
                contents[file] = text.encode(errors="replace")
        for note in notes.first_few(notes.of_scores(study)):
            notice(note)
        return contents

    def _with_suffix(self, suffixes: Collection[str]) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def _check_files(self) -> None:
        known = self._with_suffix([*_PAGES, *figures.FORMATS, *score_table.FORMATS])
        if not self.files:
            raise InputError("Give at least one --output, such as report.html.")
        if len({os.path.realpath(file) for file in self.files}) < len(self.files):
            raise InputError("--output names a file twice. Give each its own name.")
        for file in self.files:
            with naming_the_file("write", file, _CURE):
                if file not in known or file.is_dir():
                    raise InputError(
                        "--output must name an .html file, a figure (.pdf, .svg, .png) or a table "
                        f"(.tex, .md, .csv), not '{shorten(str(file))}'."
                    )
                folder = next(parent for parent in file.absolute().parents if parent.exists())
                if not folder.is_dir() or not os.access(folder, os.W_OK):
                    raise InputError(
                        f"Cannot write {file}: {folder} is not a folder that you may write to. "
                        f"{_CURE}"
                    )

    def _check_options(self) -> None:
        pictures = self._with_suffix(figures.FORMATS)
        given = {"figure": self.kinds or None, "axis": self.axis, "width": self.width}
        if not self._with_suffix(score_table.FORMATS):
            given["metric"] = self.metric
        if not pictures and (unused := [name for name, own in given.items() if own is not None]):
            raise InputError(
                f"--{unused[0]} changes none of these files. Add a figure, such as "
                "--output=curves.pdf, or leave it out."
            )
        for kind in self.kinds:
            if kind not in figures.FIGURES:
                raise InputError(f"There is no --figure={kind}. {suggest(kind, figures.FIGURES)}")
        if len(self.kinds) not in (0, 1, len(pictures)):
            raise InputError(
                f"--figure is given {len(self.kinds)} times. Give it once, or once for each "
                f"--output that is a figure ({len(pictures)} here), in the same order."
            )
        if self.axis is not None and self.axis not in figures.AXIS_TITLES:
            choices = suggest(self.axis, figures.AXIS_TITLES)
            raise InputError(f"There is no --axis={self.axis}. {choices}")
        if self.width is not None and not _NARROWEST <= self.width <= _WIDEST:
            raise InputError(
                f"--width must be {_NARROWEST} to {_WIDEST} inches, not {self.width:g}. A paper's "
                f"column has about {figures.COLUMN_WIDTH}."
            )


def _why_no_score(study: Study) -> str:
    if told := list(notes.of_study(study)):
        return " ".join(
            ["No run has a score, so there is nothing to rank.", *notes.first_few(told)]
        )
    return (
        "No run has logged a return yet, so there is nothing to rank. Wait for an iteration to "
        "end. A zero-sum game has none, so evaluate against a fixed opponent, or choose a "
        "player's return with --metric."
    )
