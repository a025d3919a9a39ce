"""How much gin one load may hold, so that no input hangs it or overflows Python's stack."""

import tokenize
from collections.abc import Iterator

from agents.errors import InputError, shorten

MOST_CHARACTERS = 2_000_000
MOST_FILES = 1_000
MOST_REFERENCES = 100_000
MOST_ADJACENT_STRINGS = 100
DEEPEST_NESTING = 50
LONGEST_WORD = 500


BRACKET_DEPTHS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def checked_tokens(tokens: Iterator[tokenize.TokenInfo]) -> Iterator[tokenize.TokenInfo]:
    """Holds them to the limits, before gin's parser recurses into them."""
    depth = strings = 0
    word, word_end = "", (0, 0)
    for token in tokens:
        depth += BRACKET_DEPTHS.get(token.string, 0)
        if depth > DEEPEST_NESTING:
            raise InputError(
                f"Brackets are nested too deeply. The limit is {DEEPEST_NESTING} levels."
            )
        if token.type not in (tokenize.NL, tokenize.COMMENT):
            strings = strings + 1 if token.type == tokenize.STRING else 0
        # Gin evaluates all of them again for each one that it adds.
        if strings > MOST_ADJACENT_STRINGS:
            raise InputError(
                "Too many strings follow one another with no comma. The limit is "
                f"{MOST_ADJACENT_STRINGS}. Join them."
            )
        if token.type in (tokenize.NAME, tokenize.NUMBER) or token.string in ("/", "."):
            word = word + token.string if token.start == word_end else token.string
            word_end = token.end
            if len(word) > LONGEST_WORD:
                raise InputError(
                    f"{shorten(word)} is too long. The limit for a number, or a name with its "
                    f"scopes, is {LONGEST_WORD} characters."
                )
        yield token
