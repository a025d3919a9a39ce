"""Everything with side effects: commands, environments, the loop, checkpoints and logs."""

from runners.support.name_clashes import refuse_namesakes

__all__ = [
    "check_env",
    "convert",
    "errors",
    "evaluate",
    "export",
    "hooks",
    "match",
    "record",
    "report",
    "run_experiment",
    "search",
    "sweep",
    "train",
]

refuse_namesakes()
