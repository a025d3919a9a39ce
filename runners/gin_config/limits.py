"""How much gin one load may hold, so that no input hangs it or overflows Python's stack."""

MOST_CHARACTERS = 2_000_000
MOST_FILES = 1_000
MOST_REFERENCES = 100_000
MOST_ADJACENT_STRINGS = 100
DEEPEST_NESTING = 50
LONGEST_WORD = 500
