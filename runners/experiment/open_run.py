"""A run in its folder: its progress, logs, checkpoints, policies and hooks."""

import contextlib
import dataclasses
import functools
import math
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from agents.errors import notice
from agents.policy import tensor_file
from agents.policy.policy import POLICY_FILE, save_policy
from agents.policy.tensor_file import Arrays, Contents
from runners.core import error_flags, metric_sums
from runners.core.clock import Stream, stream_keys
from runners.drivers.driver import Snapshot
from runners.drivers.endings import Endings
from runners.environments.spec import Episode
from runners.experiment import supports
from runners.experiment.building import imitation, team
from runners.experiment.experiment import Experiment
from runners.experiment.game_scores import GameScores
from runners.experiment.hooks.live_run import LiveRun, Outcome
from runners.experiment.progress import (
    MOST_LISTED_EPISODES,
    Progress,
    add_episodes,
    add_sums,
)
from runners.run_spec import settings as spec_settings
from runners.storage.checkpoints import CHECKPOINTS, Checkpoints
from runners.storage.folder import Claim
from runners.storage.logs import Logs
from runners.storage.shares import Share

BEST_POLICY_FILE = "best_policy.safetensors"
_KEPT_POLICIES = "policies"
_TRAINING, _EVALUATION = 1, 2


class OpenRun:
    def __init__(self, experiment: Experiment, claim: Claim | None = None) -> None:
        self.experiment, self.claim = experiment, claim or Claim(experiment.folder)
        self.settings, self.driver = experiment.settings, experiment.driver
        self.progress, self._game_scores = Progress(), GameScores(experiment.agent)
        self._hosts, self.logs = experiment.hosts, Logs(self.claim)
        self.checkpoints = Checkpoints(self.claim.path / CHECKPOINTS, self._hosts)
        self._seed = [self.settings.seed, _TRAINING]
        self._clock_start = time.monotonic()
        self.latest_return: float | None = None
        self._scored_phase = "eval" if experiment.evaluation else "train"
        # A run that is already finished is loaded into its driver only for hooks.
        self._is_loaded, self._saved_step = False, 0
        self._live_run: LiveRun | None = None
        self._has_told_of_cap = False

    @property
    def step(self) -> int:
        return self.driver.step if self._is_loaded else self._saved_step

    @property
    def unit(self) -> str:
        return "update" if self.driver.loop.is_offline else "step"

    def introduction(self) -> str:
        spec, device = self.experiment.spec, jax.local_devices()[0].device_kind
        where = f"the {device}"
        if (count := self._hosts.count) > 1:
            where = f"{self.settings.num_devices} {device} devices in {count} processes"
        steps = self.settings.num_iterations * self.experiment.iteration_steps
        return (
            f"Training {spec_settings.agent_name(spec.agent)} on "
            f"{spec_settings.environment_label(spec)} for {steps:,} {self.unit}s, "
            f"on {where}, in {self.experiment.folder}"
        )

    def start(self, given: Arrays | None) -> None:
        """Starts from fresh parameters, apart from those that are given."""
        with self._hosts.asking("prepare"):
            self.prepare(given)
        with self._hosts.asking("start"):
            self.start_driver()
        self._is_loaded = True
        self._adopt(Progress())
        # A checkpoint of a start with an error would fail again after the error is mended.
        self.driver.loop.check_error_flag(self.driver.state.error_flag)
        error_flags.check_params(self.driver.params, 0)
        self.save()

    def prepare(self, given: Arrays | None) -> None:
        """Reads all that `start_driver` needs of files."""
        loop = self.driver.loop
        key = jax.random.wrap_key_data(stream_keys(self._seed)[Stream.PARAMETERS])
        state = loop.init_agent(key)
        if given:
            params = tensor_file.unflatten(state.params, tensor_file.flatten(state.params) | given)
            state = loop.init_agent(key, params)
        state = team.seat_frozen_players(loop.agent, state)
        self._prepared = imitation.supply(loop.agent, state, loop.clip_rewards)

    def start_driver(self) -> None:
        state, recorded_steps = self._prepared
        del self._prepared
        self.driver.start(state, self._seed)
        if recorded_steps is not None:
            self.driver.prefill(recorded_steps)

    def resume(self) -> None:
        saved = self.checkpoints.resume(self._restore)
        self.logs.restore(tensor_file.section(saved.arrays, "logs"))
        self._clock_start -= self.progress.wall_seconds
        self.logs.began -= self.progress.wall_seconds

    def read_progress(self) -> None:
        """Loads only what `reason_to_stop` needs."""
        self.checkpoints.resume(lambda saved: self._adopt(Progress(**saved.header["progress"])))

    def rewinds(self) -> list[Callable[[], None]]:
        """Each takes only the driver back to a checkpoint. The newest comes first."""

        def rewind(file: Path) -> None:
            self.restore_driver(self.checkpoints.read(file.name))

        return [functools.partial(rewind, file) for file in reversed(self.checkpoints.files())]

    def reason_to_stop(self) -> str | None:
        settings, progress = self.settings, self.progress
        iterations = f"{progress.iteration} iteration{'' if progress.iteration == 1 else 's'}"
        if progress.iteration >= settings.num_iterations:
            return f"Finished {iterations}."
        if (pause := self.experiment.pauses_after) and progress.iteration >= pause:
            return f"Paused after {iterations}."
        if progress.stopped_under == settings.num_iterations:
            return f"A hook stopped the run after {iterations}."
        if (standing := progress.standings.get(self._scored_phase)) is None:
            return None
        if settings.target_return is not None and standing["latest"] >= settings.target_return:
            return f"Reached Runner.target_return = {settings.target_return:g}."
        if settings.patience is not None and standing["since_best"] >= settings.patience:
            return f"No better score in Runner.patience = {settings.patience} iterations."
        return None

    def begin(self) -> None:
        self.logs.flush()
        if self.settings.hooks:
            self._live_run = LiveRun(self.experiment, self.claim)
            self._live_run.call_on_start()

    def end(self, outcome: Outcome) -> None:
        """A second call does nothing new."""
        self.logs.flush()
        if run := self._live_run:
            self._live_run = None
            run.call_on_end(outcome)

    def fail(self) -> None:
        """Ends the hooks after an error, which their own errors must not hide."""
        run, self._live_run = self._live_run, None
        try:
            if run and self.claim.is_held():
                run.call_on_end("failed")
        except Exception:
            traceback.print_exc()

    @property
    def iteration_end(self) -> int:
        return self.progress.iteration_start + self.experiment.iteration_steps

    @property
    def last_step(self) -> int:
        left = self.settings.num_iterations - self.progress.iteration
        return self.progress.iteration_start + left * self.experiment.iteration_steps

    def take_in(self, endings: Endings, seconds: float) -> None:
        """Accounts for one chunk of training."""
        self._log_episodes("train", endings.episodes[: self.progress.room_for_episodes])
        add_episodes(self.progress.training_means, endings.episodes)
        add_sums(self.progress.training_means, endings.sums)
        if not self.progress.room_for_episodes and not self._has_told_of_cap:
            self._has_told_of_cap = True
            notice(
                f"episodes.jsonl lists only the first {MOST_LISTED_EPISODES:,} episodes of an "
                "iteration. The means in metrics.jsonl are of all of them."
            )
        self.progress.training_seconds += seconds
        only_learns = self.driver.loop.is_offline
        self.progress.add_seconds({"learning": seconds} if only_learns else endings.seconds)
        if endings.latest_return is not None:
            self.latest_return = endings.latest_return

    def pause(self) -> None:
        error_flags.check_params(self.driver.params, self.step)
        self._save_policy(POLICY_FILE)
        self.save()

    @property
    def is_in_last_iteration(self) -> bool:
        last = min(self.settings.num_iterations, self.experiment.pauses_after or math.inf)
        return self.progress.iteration + 1 >= last

    @property
    def evaluation_seed(self) -> list[int]:
        return [self.settings.seed, _EVALUATION, self.progress.iteration]

    def finish_iteration(
        self, episodes: list[Episode], show: Callable[[dict[str, Any]], object]
    ) -> None:
        """Logs and saves. `episodes` are those of its evaluation."""
        listed = episodes[:MOST_LISTED_EPISODES]
        self._log_episodes("eval", [episode._replace(step=self.step) for episode in listed])
        metrics = self._metrics(episodes)
        supports.check(self.experiment, metrics)
        is_last = self.progress.iteration + 1 == self.settings.num_iterations
        if is_last and self.experiment.agent.player_names and not metrics["updates"]:
            notice(
                "no player has made an update, so the policy is untrained. A rollout counts only "
                "its own player's moves. Train for more steps."
            )
        try:
            if self._live_run:
                self._live_run.call_on_iteration(metrics)
        except Exception:
            # A hook's mistake should not cost the iteration.
            self._save_iteration(metrics)
            raise
        self._save_iteration(metrics)
        show(metrics)
        for callback in self.settings.callbacks:
            callback(dict(metrics))

    def _save_iteration(self, metrics: dict[str, Any]) -> None:
        settings, progress = self.settings, self.progress
        if self._live_run and self._live_run.wants_to_stop:
            progress.stopped_under = settings.num_iterations
        self.logs.metrics.add(metrics)
        phase, began = self._scored_phase, progress.iteration_start
        has_new_evaluation = phase not in progress.standings
        is_best = progress.finish_iteration(self.step, phase, metrics[f"{phase}_return"])
        self._save_policy(POLICY_FILE)
        if is_best and self.experiment.evaluation:
            if has_new_evaluation and began:
                self._keep_best_policy(f"{_KEPT_POLICIES}/best_until_step_{began}.safetensors")
            self._save_policy(BEST_POLICY_FILE)
        if settings.keep_policy_every and progress.iteration % settings.keep_policy_every == 0:
            self._save_policy(f"{_KEPT_POLICIES}/step_{self.step}.safetensors")
        self.save()
        if progress.iteration % settings.log_every_n == 0:
            self.logs.flush()
        if self._live_run:
            self._live_run.call_on_saved(metrics)

    def _keep_best_policy(self, name: str) -> None:
        """Its score was of another evaluation, so no new one can be said to beat it."""
        best, kept = self.claim.path / BEST_POLICY_FILE, self.claim.path / name
        with self.claim.writing(name):
            if best.exists() and not kept.exists():
                kept.parent.mkdir(exist_ok=True)
                best.rename(kept)

    def _log_episodes(self, phase: str, episodes: list[Episode]) -> None:
        self._game_scores.take_in(episodes)
        for episode in episodes:
            outcome = {"return": self._game_scores.of_episode(episode), "length": episode.length}
            self.logs.episodes.add({"step": episode.step, "phase": phase, **outcome})

    def _metrics(self, evaluated: list[Episode]) -> dict[str, Any]:
        """Returns the iteration's line, and starts the driver's metrics afresh."""
        progress, step = self.progress, self.step
        of_learning, updates = self.driver.metrics()
        with self._hosts.asking("clear_metrics"):
            self.driver.clear_metrics()
        progress.updates += updates
        of_training, of_evaluation = progress.summaries(evaluated)
        if evaluated and (scores := self.experiment.spec.reference_scores):
            low, high = scores
            of_evaluation["normalized_score"] = (
                100 * (of_evaluation["eval_return"] - low) / (high - low)
            )
        line = {
            "iteration": progress.iteration,
            "env_steps": self.driver.env_steps,
            "updates": progress.updates,
            **of_training,
            **of_evaluation,
            "steps_per_second": (step - progress.iteration_start) / progress.training_seconds,
            "wall_seconds": time.monotonic() - self._clock_start,
            **progress.timings(),
            **of_learning,
            **{f"lesson/{name}": number for name, number in self.driver.lessons().items()},
        }
        return line | self._game_scores.corrections(line, evaluated)

    def _save_policy(self, name: str) -> None:
        origin = self.experiment.policy_origin(self.driver.env_steps)
        agent, params = self.experiment.agent.unwrapped, self.driver.params
        with self.timing("saving"), self.claim.writing(name):
            if "/" in name:
                (self.claim.path / name).parent.mkdir(exist_ok=True)
            save_policy(self.claim.path / name, agent, agent.policy_params(params), origin)

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.progress.add_seconds({part: time.perf_counter() - began})

    def save(self) -> None:
        """A checkpoint holds its iteration's line, so its time counts in the next one."""
        with self.timing("saving"):
            self._save_checkpoint()

    def save_shares(self, number: str, is_afresh: bool) -> list[Share]:
        """Is another process's part of `save`."""
        others = tensor_file.flatten({"environments": self.driver.snapshot().environments})
        with self.claim.writing(CHECKPOINTS):
            return self.checkpoints.save_shares(self.driver.states(), others, number, is_afresh)

    def _save_checkpoint(self) -> None:
        self.progress.wall_seconds = time.monotonic() - self._clock_start
        snapshot = self.driver.snapshot()
        header = {
            "env_steps": snapshot.step,
            "progress": dataclasses.asdict(self.progress),
            "metric_sums": snapshot.metric_sums,
            "extreme_returns": self._game_scores.extremes,
        }
        others = {"environments": snapshot.environments, "logs": self.logs.snapshot()}
        with self.claim.writing(CHECKPOINTS):
            self.checkpoints.save(self.driver.states(), header, tensor_file.flatten(others))
        self.logs.mark_saved()

    def _adopt(self, progress: Progress) -> None:
        self.progress = progress
        if self.experiment.lifts_stop or progress.stopped_under != self.settings.num_iterations:
            progress.stopped_under = None
        if self.experiment.evaluation:
            mode = {"Runner.evaluation_mode": repr(self.settings.evaluation_mode)}
            progress.evaluate_on(self.experiment.spec.policy_environment | mode)

    def _restore(self, saved: Contents) -> Contents:
        self._saved_step = saved.header["env_steps"]
        self._game_scores.extremes = saved.header.get("extreme_returns", [])
        self._adopt(Progress(**saved.header["progress"]))
        if self.settings.hooks or not self.reason_to_stop():
            with self._hosts.asking("restore", saved.header["file"]):
                self.restore_driver(saved)
            self._is_loaded = True
        return saved

    def restore_driver(self, saved: Contents) -> None:
        sums = metric_sums.Saved(*saved.header["metric_sums"])
        saved = self.checkpoints.with_shares(saved)
        environments = tensor_file.section(saved.arrays, "environments")
        snapshot = Snapshot(saved.header["env_steps"], sums, environments)
        load = functools.partial(self.checkpoints.restore, contents=saved)
        self.driver.restore(self._seed, snapshot, load)
