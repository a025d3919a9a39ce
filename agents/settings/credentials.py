"""Tells credentials from settings, so that none reaches a file or a tracker."""

import re
from typing import Any

_ALWAYS = (
    r"(api|access|secret|private|license|auth)_?key(_id)?|\w*pass(word|wd|phrase)|authorization"
)
# These also name numbers in a task, such as a secret to guess.
_IF_TEXT = r"(access|api|auth|bearer)?_?token|secret|credentials?|auth"
_OF_A_VOCABULARY = r"(pad|bos|eos|unk|sep|cls|mask|start|stop|end|blank|special)_token"
_USER = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]+@")
_QUERY_FIELD = re.compile(r"(?<=[?&;])([\w-]+)=[^&;#\s]*[&;]?")


def is_credential(name: str, value: Any) -> bool:
    """`name` may be a whole gin key, or the key of a dict such as 'X-API-Key'."""

    def ends_in(words: str) -> bool:
        snake_case = re.sub(r"-|(?<=[a-z])(?=[A-Z])", "_", name)
        return bool(re.search(rf"(?i)(^|[./_ ])({words})$", snake_case))

    if isinstance(value, bool) or not isinstance(value, str | bytes | int | list | tuple):
        return False
    is_secret_text = _has_text(value) and ends_in(_IF_TEXT) and not ends_in(_OF_A_VOCABULARY)
    return bool(value) and (is_secret_text or ends_in(_ALWAYS))


def removed_from(value: Any) -> Any:
    """Returns a value without the credentials in its URLs, and those among its dicts' entries."""
    if type(value) is dict:
        return {k: removed_from(v) for k, v in value.items() if not is_credential(str(k), v)}
    if type(value) in (list, tuple):
        return type(value)(map(removed_from, value))
    if not (isinstance(value, str) and "://" in value):
        return value

    def unless_secret(field: re.Match[str]) -> str:
        is_signature = re.fullmatch(r"(?i)key|sig|.*signature", field[1])
        return "" if is_signature or is_credential(field[1], field[0]) else field[0]

    return _QUERY_FIELD.sub(unless_secret, _USER.sub("", value))


def _has_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str | bytes)
