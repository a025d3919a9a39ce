"""Tries an environment, warns about what will hurt learning, and lists the agents that fit.

python -m runners.check_env --environment_name=CartPole-v1
"""

from collections.abc import Sequence

import gin
from absl import flags

from agents.errors import InputError
from agents.settings import gin_internals
from runners import run_experiment
from runners.environments import checks, factories
from runners.support import command

__all__ = ["check_env"]


def check_env(environment_name: str | None, gin_bindings: Sequence[str] = ()) -> checks.Findings:
    """Checks the environment that a run with these bindings would open."""
    bindings = list(gin_bindings)
    if environment_name is not None:
        bindings.append(f"create_gym_environment.environment_name = {environment_name!r}")
    if not bindings:
        raise InputError("Give --environment_name, such as CartPole-v1 or my_module:MyEnv-v0.")
    with gin_internals.using():
        run_experiment.load_gin_configs([], bindings)
        runner = gin.get_bindings(run_experiment.Runner)
        factory = runner.get("create_environment_fn") or factories.default_factory()
        return checks.check(factory, runner.get("max_steps_per_episode"))


def _main() -> None:
    print(check_env(flags.FLAGS.environment_name, flags.FLAGS.gin_bindings))


if __name__ == "__main__":
    # Defined here, so that a script can import this module beside another command.
    flags.DEFINE_string("environment_name", None, "A Gymnasium id, or my_module:MyEnv-v0.")
    flags.DEFINE_multi_string("gin_bindings", [], "A binding for the environment. Repeatable.")
    command.run(_main, __doc__)
