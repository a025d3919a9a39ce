"""A run in progress: iterations of training and evaluation, each ending in a checkpoint."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.policy import tensor_file
from agents.policy.policy import POLICY_FILE, save_policy
from agents.policy.tensor_file import Contents
from replay_memory.records import Tree
from runners.core import error_flags
from runners.core.clock import Stream, stream_keys
from runners.core.loop import MetricSums
from runners.environments.spec import Episode
from runners.experiment.building import imitation, team
from runners.experiment.display import Display
from runners.experiment.progress import Progress, add_episodes, average_updates, summarise
from runners.storage.checkpoints import Checkpoints
from runners.storage.folder import Claim
from runners.storage.logs import Logs
from runners.support.errors import Interrupted
from runners.support.signals import Signalled, Signals

if TYPE_CHECKING:
    from runners.experiment.runner import Runner

BEST_POLICY_FILE = "best_policy.safetensors"
_CHECKPOINTS = "checkpoints"
_TRAINING, _EVALUATION = 1, 2


class Training:
    def __init__(
        self,
        runner: "Runner",
        folder: Path,
        signals: Signals | None = None,
        claim: Claim | None = None,
    ) -> None:
        self.runner, self.folder, self.claim = runner, folder, claim or Claim(folder)
        self.driver, self.progress = runner.driver, Progress()
        self.checkpoints, self.logs = Checkpoints(self.claim.path / _CHECKPOINTS), Logs(self.claim)
        self._seed = [runner.seed, _TRAINING]
        self._signals = signals or Signals()
        self._clock_start = time.monotonic()
        self._latest_return: float | None = None
        self._scored_phase = "eval" if runner.evaluation else "train"

    def start(self, params: Tree | None) -> None:
        """Starts from these parameters, or from fresh ones."""
        driver, loop = self.driver, self.driver.loop
        key = jax.random.wrap_key_data(stream_keys(self._seed)[Stream.PARAMETERS])
        state = loop.init_agent(key) if params is None else loop.init_agent(key, params)
        state = team.seat_frozen_players(loop.agent, state)
        driver.start(state, self._seed)
        driver.agent_state, driver.state = imitation.supply(loop, driver.agent_state, driver.state)
        self._adopt(Progress())
        # A checkpoint of a faulty start would fail again after the fault is mended.
        error_flags.report(self.driver.state.fault, self.driver.loop.error_names, "training")
        error_flags.check_params(state.params, 0)
        self.save()

    def resume(self) -> None:
        saved = self.checkpoints.resume(self._restore)
        self.logs.restore(tensor_file.section(saved.arrays, "logs"))
        self._clock_start -= self.progress.wall_seconds
        self.logs.began -= self.progress.wall_seconds

    def reason_to_stop(self) -> str | None:
        runner, progress = self.runner, self.progress
        if progress.iteration >= runner.num_iterations:
            return f"Finished {progress.iteration} iterations."
        if (standing := progress.standings.get(self._scored_phase)) is None:
            return None
        if runner.target_return is not None and standing["latest"] >= runner.target_return:
            return f"Reached Runner.target_return = {runner.target_return:g}."
        if runner.patience is not None and standing["since_best"] >= runner.patience:
            return f"No better score in Runner.patience = {runner.patience} iterations."
        return None

    def run(self) -> None:
        iterations_left = self.runner.num_iterations - self.progress.iteration
        last_step = self.progress.iteration_start + iterations_left * self.runner.iteration_steps
        with (
            self._signals.deferred(),
            Display(self.driver.step, last_step) as display,
            contextlib.closing(self.logs),
        ):
            try:
                self.logs.flush()
                while not (reason := self.reason_to_stop()) and not self._signals.received:
                    self._train(display)
                    display.evaluating()
                    self.finish_iteration(display.iteration)
            except Signalled:
                self.pause()
            self.logs.flush()
        if self._signals.received:
            raise Interrupted(self._signals.received, self.driver.step)
        display.say(f"{reason} The run is in {self.folder}")

    @property
    def iteration_end(self) -> int:
        return self.progress.iteration_start + self.runner.iteration_steps

    def take_in(self, episodes: list[Episode], seconds: float) -> None:
        """Accounts for one chunk of training."""
        self._log_episodes("train", episodes)
        add_episodes(self.progress.training_means, episodes)
        self.progress.training_seconds += seconds

    def pause(self) -> None:
        error_flags.check_params(self.driver.agent_state.params, self.driver.step)
        self._save_policy(POLICY_FILE)
        self.save()

    def finish_iteration(self, show: Callable[[dict[str, Any]], object]) -> None:
        """Evaluates, logs and saves."""
        runner, progress = self.runner, self.progress
        error_flags.check_params(self.driver.agent_state.params, self.driver.step)
        metrics = self._metrics(self._evaluate())
        self.logs.metrics.add(metrics)
        phase = self._scored_phase
        is_best = progress.finish_iteration(self.driver.step, phase, metrics[f"{phase}_return"])
        self._save_policy(POLICY_FILE)
        if is_best and runner.evaluation:
            self._save_policy(BEST_POLICY_FILE)
        if runner.keep_policy_every and progress.iteration % runner.keep_policy_every == 0:
            with self.claim.writing():
                (self.claim.path / "policies").mkdir(exist_ok=True)
            self._save_policy(f"policies/step_{self.driver.step}.safetensors")
        self.save()
        if progress.iteration % runner.log_every_n == 0:
            self.logs.flush()
        show(metrics)
        for callback in runner.callbacks:
            callback(dict(metrics))

    def _heed(self) -> None:
        self.claim.check()
        self._signals.heed()

    def _train(self, display: Display) -> None:
        driver = self.driver
        while driver.step < self.iteration_end:
            self._heed()
            began = time.monotonic()
            episodes = driver.run(self.iteration_end - driver.step)
            error_flags.check_params(driver.agent_state.params, driver.step)
            self.take_in(episodes, time.monotonic() - began)
            self._latest_return = episodes[-1].total_reward if episodes else self._latest_return
            display.update(driver.step, self._latest_return)

    def _evaluate(self) -> list[Episode]:
        if self.runner.evaluation is None:
            return []
        seed = [self.runner.seed, _EVALUATION, self.progress.iteration]
        episodes = self.runner.evaluation.run(self.driver.agent_state.params, seed, self._heed)
        self._log_episodes(
            "eval", [episode._replace(step=self.driver.step) for episode in episodes]
        )
        return episodes

    def _log_episodes(self, phase: str, episodes: list[Episode]) -> None:
        for step, _, total_reward, length, _ in episodes:
            record = {"step": step, "phase": phase, "return": total_reward, "length": length}
            self.logs.episodes.add(record)

    def _metrics(self, evaluated: list[Episode]) -> dict[str, Any]:
        """Returns the iteration's line, and empties the metric_sums."""
        progress, step = self.progress, self.driver.step
        sums, updates = self._metric_sums()
        self._set_metric_sums({}, 0)
        progress.updates += updates
        seconds = progress.training_seconds
        return {
            "iteration": progress.iteration,
            "env_steps": step,
            "updates": progress.updates,
            **summarise(progress.training_means, "train"),
            **summarise(add_episodes({}, evaluated), "eval"),
            "steps_per_second": (step - progress.iteration_start) / seconds,
            "wall_seconds": time.monotonic() - self._clock_start,
            **average_updates(sums, updates),
            **{f"lesson/{name}": number for name, number in self.driver.lessons().items()},
        }

    def _metric_sums(self) -> tuple[dict[str, float], int]:
        sums, updates = jax.tree.map(
            lambda leaf: np.array(leaf).tolist(), self.driver.state.metric_sums
        )
        return dict(zip(self.driver.loop.metric_names, sums, strict=True)), updates

    def _set_metric_sums(self, sums: dict[str, float], updates: int) -> None:
        ordered = np.array([sums.get(n, 0.0) for n in self.driver.loop.metric_names], np.float32)
        metric_sums = MetricSums(jnp.array(ordered), jnp.array(np.int32(updates)))
        self.driver.state = self.driver.state._replace(metric_sums=metric_sums)

    def _save_policy(self, name: str) -> None:
        origin = {"env_steps": self.driver.step, **self.runner.origin}
        agent, params = self.runner.agent.unwrapped, self.driver.agent_state.params
        with self.claim.writing(name):
            save_policy(self.claim.path / name, agent, params, origin)

    def save(self) -> None:
        driver = self.driver
        self.progress.wall_seconds = time.monotonic() - self._clock_start
        header = {
            "env_steps": driver.step,
            "progress": dataclasses.asdict(self.progress),
            "tally": self._metric_sums(),
        }
        tree = {"agent": driver.agent_state, "loop": driver.state._replace(metric_sums=None)}
        others = {"environments": driver.snapshot(), "logs": self.logs.snapshot()}
        with self.claim.writing(_CHECKPOINTS):
            self.checkpoints.save(tree, header, tensor_file.flatten(others))
        self.logs.mark_saved()

    def _adopt(self, progress: Progress) -> None:
        self.progress = progress
        if self.runner.evaluation:
            progress.evaluate_on(self.runner.origin["environment"])

    def _restore(self, saved: Contents) -> Contents:
        driver = self.driver
        driver.step = saved.header["env_steps"]
        self._adopt(Progress(**saved.header["progress"]))
        if not self.reason_to_stop():
            # A runner that is run again lets go of its replay here, before it loads another.
            driver.agent_state, driver.state = driver.loop.shapes
            template = {"agent": driver.agent_state, "loop": driver.state}
            tree = self.checkpoints.restore(template, saved)
            driver.agent_state, driver.state = tree["agent"], tree["loop"]
            self._set_metric_sums(*saved.header["tally"])
            driver.restore(self._seed, tensor_file.section(saved.arrays, "environments"))
        return saved
