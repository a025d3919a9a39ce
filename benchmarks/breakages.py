"""Breaks a copy of the library on purpose, one line at a time, and names the test that notices.

python -m benchmarks.breakages
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from absl import flags

from runners.support import command

ROOT = Path(__file__).resolve().parent.parent


class Breakage(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


BREAKAGES = {
    "quantile_sign": Breakage(
        "agents/losses.py",
        "delta = y[:, None] - fixed",
        "delta = fixed - y[:, None]",
        "tests/agents/value/test_worked_values.py",
    ),
    "online_target": Breakage(
        "agents/value/dqn.py",
        "self.predict(state.target_params,",
        "self.predict(state.params,",
        "tests/agents/value/test_against_rlax.py",
    ),
    "no_importance_weights": Breakage(
        "agents/value/dqn.py",
        "(batch.weight * losses).mean()",
        "losses.mean()",
        "tests/agents/value/test_every_agent.py",
    ),
    "ppo_clip_side": Breakage(
        "agents/losses.py",
        "-jnp.minimum(ratio",
        "-jnp.maximum(ratio",
        "tests/agents/actor_critic/test_ppo.py",
    ),
    "temperature_gradient": Breakage(
        "agents/actor_critic/sac.py",
        "jax.lax.stop_gradient(jnp.exp(params[TEMPERATURE]))",
        "jnp.exp(params[TEMPERATURE])",
        "tests/agents/actor_critic/test_off_policy.py",
    ),
    "imagination_discounts_twice": Breakage(
        "agents/world_model/imagination.py",
        "never, self.continuation[1:], lambda_",
        "never, 0.997 * self.continuation[1:], lambda_",
        "tests/agents/world_model/test_worked_values.py",
    ),
    "world_model_shifted_actions": Breakage(
        "agents/world_model/dreamer.py",
        "_joined(x[:, :-1]), batch.action",
        "_joined(x[:, 1:]), batch.action",
        "tests/runners/experiment/test_dreamer.py",
    ),
    "final_row_overwrites_a_latent": Breakage(
        "agents/trajectory_replay.py",
        "where=~is_last[:, 1:]",
        "where=True",
        "tests/runners/experiment/test_dreamer.py",
    ),
    "recurrence_without_resets": Breakage(
        "agents/networks/linear_cells.py",
        "jnp.where(is_first[..., None], 0.0, a)",
        "jnp.where(is_first[..., None], a, a)",
        "tests/agents/networks/test_cells.py",
    ),
    "attention_across_episodes": Breakage(
        "agents/networks/gtrxl.py",
        "None] == episodes[:, None])",
        "None] >= episodes[:, None])",
        "tests/agents/networks/test_cells.py",
    ),
    "swapped_gate": Breakage(
        "agents/networks/gtrxl.py",
        "(1 - z) * x + z *",
        "z * x + (1 - z) *",
        "tests/agents/networks/test_cells.py",
    ),
    "window_across_episodes": Breakage(
        "agents/networks/recurrence.py",
        "is_of_earlier_episode > 0",
        "is_of_earlier_episode > 1",
        "tests/agents/test_memory.py",
    ),
    "unit_length_of_rows": Breakage(
        "agents/actor_critic/simba_v2.py",
        "norm(leaf, axis=0)",
        "norm(leaf, axis=1, keepdims=True)",
        "tests/agents/actor_critic/test_seams.py",
    ),
    "higher_critic": Breakage(
        "agents/actor_critic/simba_v2.py",
        "argmin(1)",
        "argmax(1)",
        "tests/agents/actor_critic/test_seams.py",
    ),
    "ignored_terminal": Breakage(
        "replay_memory/views.py",
        "jnp.where(terminated, 0.0, gamma ** (last + 1))",
        "gamma ** (last + 1)",
        "tests/replay_memory/test_episodes.py",
    ),
    "truncation_ends_return": Breakage(
        "agents/on_policy.py",
        "jnp.where(rollout.terminated, 0.0, leaf)",
        "jnp.where(rollout.terminated | rollout.truncated, 0.0, leaf)",
        "tests/agents/actor_critic/test_ppo.py",
    ),
    "frames_across_episodes": Breakage(
        "replay_memory/views.py",
        "zero_where(outside, frames[back])",
        "frames[back]",
        "tests/replay_memory/test_episodes.py",
    ),
    "search_without_negation": Breakage(
        "runners/environments/compiled/game_adapter.py",
        "== mover, 1.0, -1.0",
        "== mover, 1.0, 1.0",
        "tests/agents/multi_agent/test_alpha_zero.py",
    ),
    "learning_from_the_opponent": Breakage(
        "agents/multi_agent/team/self_play.py",
        "places == self.seat, LATEST",
        "places != self.seat, LATEST",
        "tests/runners/experiment/test_self_play.py",
    ),
    "rewards_by_pgx_number": Breakage(
        "runners/environments/suites/games.py",
        "after.rewards[self._numbers(state)]",
        "after.rewards",
        "tests/runners/environments/suites/test_games.py",
    ),
    "metric_sums_not_saved": Breakage(
        "runners/experiment/open_run.py",
        '"metric_sums": snapshot.metric_sums,',
        '"metric_sums": metric_sums.NOTHING,',
        "tests/runners/experiment/test_resume.py",
    ),
    "held_action_not_saved": Breakage(
        "runners/environments/atari.py",
        "json.dumps([self._held,",
        "json.dumps([_NOOP,",
        "tests/runners/environments/test_atari.py",
    ),
    "renamed_state_field": Breakage(
        "agents/value/dqn.py",
        '"target_age"',
        '"age"',
        "tests/release/test_stored.py",
    ),
    "renamed_flag": Breakage(
        "runners/evaluate.py",
        'DEFINE_integer("episodes"',
        'DEFINE_integer("games"',
        "tests/test_examples.py",
    ),
}


def failing_test(breakage: Breakage) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
        source = (copy / breakage.file).read_text(encoding="utf-8")
        assert breakage.right in source, f"{breakage.file} no longer holds {breakage.right}"
        broken = source.replace(breakage.right, breakage.wrong)
        (copy / breakage.file).write_text(broken, encoding="utf-8")
        words = [sys.executable, "-m", "pytest", "--exitfirst", "--quiet", breakage.tests]
        output = subprocess.run(words, cwd=copy, capture_output=True, text=True).stdout
    found = re.search(r"^FAILED (\S+)", output, re.MULTILINE)
    return found and found[1]


def main() -> None:
    failures = []
    for name in flags.FLAGS.only:
        failures.append(failing_test(BREAKAGES[name]))
        print(f"{name}: {failures[-1] or 'NOT NOTICED'}", flush=True)
    if not all(failures):
        sys.exit("A breakage was not noticed.")


if __name__ == "__main__":
    flags.DEFINE_list("only", list(BREAKAGES), "By default, all.")
    command.run(main, __doc__)
