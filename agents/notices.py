"""Things that the user should know and that do not stop a run or a policy."""

import sys


def notice(message: str) -> None:
    print(f"Notice: {message}", file=sys.stderr, flush=True)
