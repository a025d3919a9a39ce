"""The one check that every feature passes through every door."""

import contextlib
import functools

import numpy as np
import pytest

from agents import InputError
from tests import support
from tests.doors import doors, folders, strict
from tests.doors.features import BASE, FEATURES
from tests.doors.stopping import signal_in_iteration
from tests.runners.searches.in_process import jobs_in_process


class Table:
    """Keeps what cells share: the undisturbed runs, and a dataset."""

    def __init__(self, root):
        self._root = root
        self.reference = functools.cache(self._reference)

    def check(self, feature, door, folder):
        settings = self.settings(feature)
        if feature.sweeps_refuse and door.has_jobs:
            with _watched(folder, settings), pytest.raises(InputError, match=feature.sweeps_refuse):
                door.call(settings, folder)
            assert not folder.exists()
            return

        whole = folder.with_name("undisturbed")
        with _watched(folder, settings), jobs_in_process():
            for iteration in door.stopped_in:
                _stop(door, iteration, settings, folder)
            (door.last_call or door.call)(settings, folder)
            # A run in a batch rounds in its own way, so it is compared with one from the same door.
            record = (folder / door.run / "run.json").read_text()
            is_alone = '"runs_in_vmapped_batch": 2' not in record
            if is_batch := door.has_jobs and (doors.is_compiled(settings) or not is_alone):
                door.call(settings, whole)

        runs = [file.parent for file in folder.rglob("run.json")]
        assert folder / door.run in runs
        for run in runs:
            self._check_run(feature, settings, run)
            if is_batch:
                folders.check_same(run, whole / run.relative_to(folder))
        if not is_batch:
            same = FEATURES[feature.like] if feature.like else feature
            folders.check_same(folder / door.run, self.reference(same))
        if feature.unlike:
            other = self.reference(FEATURES[feature.unlike])
            found = folders.differences(folder / door.run, other)
            assert any(name.startswith("policy") for name in found), "It had no effect."

    def settings(self, feature):
        settings = dict(binding.split(" = ") for binding in (*BASE, *feature.bindings))
        made = {
            "DATASET": lambda: self._dataset,
            "POLICY": lambda: self.reference(FEATURES["several"]),
        }
        return {k: repr(str(made[v]())) if v in made else v for k, v in settings.items()}

    def _check_run(self, feature, settings, run):
        lines = support.read_log(run)
        assert len(lines) == int(settings["Runner.num_iterations"])
        names = *folders.checkpoints(run)[-1].arrays, *lines[-1]
        assert any(feature.shows in name for name in names), "It had no effect."
        folders.check_training(run, feature.frozen)
        folders.check_returns(run)
        # An offline run keeps no copy of its dataset.
        if "OfflineRunner.dataset" not in settings:
            folders.check_rows(run)

    def _reference(self, feature):
        settings = self.settings(feature)
        folder = self._root.mktemp("reference") / "run"
        with _watched(folder, settings):
            doors.by_command(settings, folder)
        return folder

    @functools.cached_property
    def _dataset(self):
        import minari
        from minari.data_collector import EpisodeBuffer

        root, random, episodes = self._root.mktemp("datasets"), np.random.default_rng(0), []
        for length in 3, 5, 4, 6:
            tag = random.integers(strict.TAGS) / strict.TAGS
            seen = np.float32([[tag, time * strict.TICK] for time in range(length + 1)])
            actions, is_last = random.integers(2, size=length), np.arange(length) == length - 1
            episodes.append(
                EpisodeBuffer(
                    observations=seen,
                    actions=actions,
                    rewards=strict.pay(seen[:-1], actions),
                    terminations=is_last,
                    truncations=np.zeros(length, bool),
                )
            )
        spaces = {"observation_space": strict.SEEN, "action_space": strict.Strict.action_space}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MINARI_DATASETS_PATH", str(root))
            minari.create_dataset_from_buffers("strict-v0", episodes, **spaces)
        return root / "strict-v0"


@contextlib.contextmanager
def _watched(folder, settings):
    """Each environment that is opened inside must be closed by the end, and never misused."""
    (ledger := folder.with_name("ledger")).touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(strict.LEDGER, str(ledger))
        yield
    assert strict.check_ledger(ledger) or doors.is_compiled(settings)


def _stop(door, iteration, settings, folder):
    run = folder / door.run
    with signal_in_iteration(run, iteration, door.number), door.ending():
        door.call(settings, folder)
    header = folders.checkpoints(run)[-1].header
    taken = header["env_steps"] - header["progress"]["iteration_start"]
    assert 0 < taken < int(settings["Runner.training_steps"]), "It did not stop in mid-iteration."
