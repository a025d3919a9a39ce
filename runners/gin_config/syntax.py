"""Guesses what was meant by a line that gin cannot parse."""

import re

from runners.gin_config.statements import is_registered

UNDECODED = "\N{REPLACEMENT CHARACTER}"
NOT_UTF8 = "This is not UTF-8 text. Save the file as UTF-8."


def explain(line: str, is_misindented: bool = False) -> str:
    code = line.partition("#")[0].strip()
    if UNDECODED in code or "\0" in line:
        return NOT_UTF8
    cure = "Remove the spaces before it." if is_misindented else _cure(code)
    return f"Cannot read `{line.strip()[:200]}`. {cure}"


def _cure(code: str) -> str:
    if odd := [character for character in code if not character.isascii()]:
        return f"Replace the character {odd[0]!a} with a plain quote, dash or space."
    if match := re.fullmatch(r"include\s+([^'\"]+)", code):
        return f"Write: include '{match[1]}'"
    if match := re.fullmatch(r"(['\"])(.+=.+)\1", code):
        return f"The outer quotes are not part of a binding. Write: {match[2]}"
    if match := re.fullmatch(r"([\w/]+\.[\w.]+)(?:\s*:\s*|\s*==\s*|\s+)([^=\s][^=]*)", code):
        return f"Write: {match[1]} = {match[2]}"
    key, _, value = (part.strip() for part in code.partition("="))
    if not value:
        return "A binding looks like: DQNAgent.gamma = 0.99"
    return _cure_value(key, value)


def _cure_value(key: str, value: str) -> str:
    word = value.removesuffix("()")
    if word.lower() in ("true", "false", "none"):
        return f"Write: {key} = {word.capitalize()}"
    if re.fullmatch(r"[A-Za-z_][\w.]*", word) and is_registered(word):
        return f"A reference starts with @. Write: {key} = @{value}"
    if match := re.fullmatch(r"@?([\w./]+)\(\s*(\w+)\s*=\s*([^,]+).*\)", value):
        return (
            f"A reference takes no arguments. Write two bindings: {key} = @{match[1]}() and "
            f"{match[1]}.{match[2]} = {match[3]}"
        )
    if re.fullmatch(r"[A-Za-z_/~.][\w./:~-]*", value):
        return f"Text needs quotes, also inside the shell's. Write: \"{key}='{value}'\""
    if re.fullmatch(r"[1-9]\d{0,2}(,0\d\d|,\d\d0)*,000", value):
        return f"Write: {key} = {value.replace(',', '_')}"
    if re.fullmatch(r"-?0,\d+", value):
        return f"Write: {key} = {value.replace(',', '.')}"
    if re.fullmatch(r"[\d.]+(\s*,\s*[\d.]+)+", value):
        return f"A number has no commas, and a list needs brackets: {key} = [{value}]"
    if re.fullmatch(r"[\d.e ]+([-+*/]+[\d.e ]+)+", value):
        return "Gin does no arithmetic. Write the result."
    opened, closed = (sum(map(value.count, brackets)) for brackets in ("([{", ")]}"))
    if opened > closed or value.count("'") % 2 or value.count('"') % 2:
        return "A bracket or a quote is never closed."
    return "A value is one literal, @reference or %macro. A line or a flag holds one binding."
