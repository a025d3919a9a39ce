"""Guesses what was meant by a line that gin cannot parse."""

import re
from collections.abc import Callable
from typing import NamedTuple

from agents.errors import shorten
from runners.gin_config.statements import is_registered

UNDECODED = "\N{REPLACEMENT CHARACTER}"
NOT_UTF8 = "This is not UTF-8 text. Save the file as UTF-8."
_ONE_VALUE = "A value is one literal, @reference or %macro. A line or a flag holds one binding."
# The patterns below take more than linear time.
_LONGEST_GUESSED = 1_000
_MOST_CORRECTIONS = 3

# Parses a statement. Raises SyntaxError if it cannot, and returns any other mistake in it.
Trial = Callable[[str], str | None]


class _Cure(NamedTuple):
    """A sentence, and the statements that it tells the user to write."""

    text: str
    statements: tuple[str, ...] = ()


def explain(line: str, trial: Trial, is_misindented: bool = False) -> str:
    code = line.partition("#")[0].strip()
    if UNDECODED in code or "\0" in line:
        return NOT_UTF8
    cure = "Remove the spaces before it." if is_misindented else _tried_cure(code, trial)
    return f"Cannot read `{shorten(line.strip())}`. {cure}"


def _tried_cure(code: str, trial: Trial, corrections: int = _MOST_CORRECTIONS) -> str:
    """Returns a cure whose statements load or, if they have a mistake of their own, its cure."""
    if len(code) > _LONGEST_GUESSED or not corrections:
        return _ONE_VALUE
    cure = _cure(code)
    for statement in cure.statements:
        try:
            if mistake := trial(statement):
                return mistake
        except SyntaxError:
            return _tried_cure(statement, trial, corrections - 1)
    return cure.text


def _write(statement: str, reason: str = "") -> _Cure:
    return _Cure(f"{reason} Write: {statement}".strip(), (statement,))


def _cure(code: str) -> _Cure:
    if odd := [character for character in code if not character.isascii()]:
        return _Cure(f"Replace the character {odd[0]!a} with a plain quote, dash or space.")
    if match := re.fullmatch(r"include\s+([^'\"]+)", code):
        return _write(f"include {match[1]!r}")
    if match := re.fullmatch(r"(['\"])(.+=.+)\1", code):
        return _write(match[2], "The outer quotes are not part of a binding.")
    if match := re.fullmatch(r"([\w/]+\.[\w.]+)(?:\s*:\s*|\s*==\s*|\s+)([^=\s][^=]*)", code):
        return _write(f"{match[1]} = {match[2]}")
    key, _, value = (part.strip() for part in code.partition("="))
    if not (value and re.fullmatch(r"[\w/.]+", key)):
        return _Cure("A binding looks like: DQNAgent.gamma = 0.99")
    return _cure_value(key, value)


def _cure_value(key: str, value: str) -> _Cure:
    word = value.removesuffix("()")
    if word.lower() in ("true", "false", "none"):
        return _write(f"{key} = {word.capitalize()}")
    if re.fullmatch(r"[A-Za-z_][\w.]*", word) and is_registered(word):
        return _write(f"{key} = @{value}", "A reference starts with @.")
    if match := re.fullmatch(r"@?([\w./]+)\(\s*(\w+)\s*=\s*([^,]+).*\)", value):
        both = f"{key} = @{match[1]}()", f"{match[1]}.{match[2]} = {match[3]}"
        advice = f"Write two bindings: {' and '.join(both)}"
        return _Cure(f"A reference takes no arguments. {advice}", both)
    if re.fullmatch(r"[A-Za-z_/~.][\w./:~-]*", value):
        quoted = f"{key}='{value}'"
        return _Cure(f'Text needs quotes, also inside the shell\'s. Write: "{quoted}"', (quoted,))
    if re.fullmatch(r"[1-9]\d{0,2}(,0\d\d|,\d\d0)*,000", value):
        return _write(f"{key} = {value.replace(',', '_')}")
    if re.fullmatch(r"-?0,\d+", value):
        return _write(f"{key} = {value.replace(',', '.')}")
    if re.fullmatch(r"[\d.]+(\s*,\s*[\d.]+)+", value):
        listed = f"{key} = [{value}]"
        return _Cure(f"A number has no commas, and a list needs brackets: {listed}", (listed,))
    if re.fullmatch(r"[\d.e ]+([-+*/]+[\d.e ]+)+", value):
        return _Cure("Gin does no arithmetic. Write the result.")
    opened, closed = (sum(map(value.count, brackets)) for brackets in ("([{", ")]}"))
    if opened > closed or value.count("'") % 2 or value.count('"') % 2:
        return _Cure("A bracket or a quote is never closed.")
    return _Cure(_ONE_VALUE)
