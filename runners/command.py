"""What every command shares: short help, and the exit status for each way of ending."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from absl import flags

from agents.errors import InputError
from runners.errors import Interrupted, RunError


def run(main: Callable[[], object], usage: str | None) -> NoReturn:
    """Parses the flags, calls `main` and exits."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        own = flags.FLAGS.get_flags_for_module(sys.modules["__main__"])
        print(usage, *(f"  --{flag.name:<18}{flag.help}" for flag in own), sep="\n")
        sys.exit(0)
    try:
        _parse()
        main()
    except InputError as error:
        _exit(2, f"Error: {error.message}")
    except RunError as error:
        _exit(1, f"Error: {error}")
    except Interrupted as stop:
        _exit(128 + stop.signal_number, f"{stop} The same command resumes.")
    except KeyboardInterrupt:
        _exit(128 + signal.SIGINT, "Interrupted.")
    sys.exit(0)


def _parse() -> None:
    try:
        stray = flags.FLAGS(sys.argv)[1:]
    except flags.Error as error:
        raise InputError(f"{error}\nSee --help.") from None
    if stray:
        raise InputError(
            f"Unexpected argument {stray[0]!r}. Give each value its own flag, and put quotes "
            "around a value that holds spaces. See --help."
        )


def _exit(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
