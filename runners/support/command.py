"""What every command shares: short help, and the exit status for each way of ending."""

import inspect
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from absl import flags

from agents.errors import InputError
from runners.support import output, watchdog
from runners.support.errors import Aborted, Interrupted, OutOfTime, RunError, exit_as_failure


def run(main: Callable[..., object], usage: str | None, takes_arguments: bool = False) -> NoReturn:
    """Parses the flags, calls `main`, with the positional arguments if it takes any, and exits."""
    if {"-h", "--help"} & set(sys.argv[1:]):
        own = flags.FLAGS.get_key_flags_for_module(sys.modules["__main__"])
        # Absl adds a second line to a repeatable flag's help.
        lines = (f"  --{flag.name:<18}{flag.help}".partition(";\n")[0] for flag in own)
        print(usage, *lines, sep="\n")
        sys.exit(0)
    with output.forgiving() as stdout:
        try:
            with watchdog.watching():
                for number in watchdog.OUT_OF_TIME:
                    signal.signal(number, _stop_with_nothing_to_save)
                main(*_parse(takes_arguments))
        except (InputError, RunError, KeyboardInterrupt, SystemExit) as error:
            _exit(exit_status(error), _last_words(error))
        finally:
            # Environments that are still open close at exit. If one hangs, Ctrl-C just ends it.
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            for number in watchdog.OUT_OF_TIME:
                signal.signal(number, lambda *_: None)
        stdout.flush()
        if stdout.error:
            _exit(1, f"Error: Cannot write to the standard output: {stdout.error.strerror}.")
    sys.exit(0)


def exit_status(error: BaseException | None) -> int:
    if isinstance(error, Interrupted):
        return error.code
    if isinstance(error, KeyboardInterrupt):
        return 128 + (error.signal_number if isinstance(error, Aborted) else signal.SIGINT)
    return 2 if isinstance(error, InputError) else int(error is not None)


def call_with_flags(function: Callable[..., Any], **given: Any) -> Any:
    """Each parameter that is not given gets the flag of its name."""
    names = inspect.signature(function).parameters.keys() - given.keys()
    return function(**given, **{name: flags.FLAGS[name].value for name in names})


def define_policy_flags() -> None:
    """Defines the flags of a command that takes a policy."""
    flags.DEFINE_string(
        "policy", None, "A run's folder, or a policy file.", module_name=sys.argv[0]
    )
    define_environment_flags()


def define_environment_flags() -> None:
    own: dict[str, Any] = {"module_name": sys.argv[0]}
    flags.DEFINE_multi_string("gin_bindings", [], "For the environment. Repeatable.", **own)
    flags.DEFINE_multi_string("imports", [], "Your module that it needs. Repeatable.", **own)


def imports() -> list[str]:
    return [name.strip() for names in flags.FLAGS.imports for name in names.split(",")]


def policy_flags() -> tuple[str, list[str]]:
    """Returns the policy's path, and the modules to import for it."""
    given = flags.FLAGS
    if given.policy is None:
        raise InputError("Give --policy, a run's folder or a policy file. See --help.")
    return given.policy, imports()


def _stop_with_nothing_to_save(number: int, frame: object) -> NoReturn:
    """While a run trains, it has a handler of its own."""
    raise OutOfTime(number)


def _parse(takes_arguments: bool) -> list[str]:
    try:
        arguments: list[str] = flags.FLAGS(sys.argv)[1:]
    except flags.Error as error:
        raise InputError(f"{error}\nSee --help.") from None
    if arguments and not takes_arguments:
        raise InputError(
            f"Unexpected argument {arguments[0]!r}. Give each value its own flag, and put quotes "
            "around a value that holds spaces. See --help."
        )
    return arguments


def _last_words(error: InputError | RunError | KeyboardInterrupt | SystemExit) -> str:
    if isinstance(error, InputError | RunError):
        return f"Error: {error.message}"
    if isinstance(error, Interrupted):
        return f"{error} The same command resumes."
    if isinstance(error, SystemExit):
        return str(error) if isinstance(error.code, str) else f"Error: {exit_as_failure(error)}"
    return f"{error} The last checkpoint stays." if isinstance(error, Aborted) else "Interrupted."


def _exit(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
