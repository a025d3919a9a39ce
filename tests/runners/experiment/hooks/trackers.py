"""Reads back what trackers were sent, and a hook that kills its process."""

import json
import os
import signal
import struct
from pathlib import Path

import gin

from runners.hooks import Hook

_BLOCK, _FILE_HEADER, _RECORD_HEADER = 32_768, 7, 7
_FULL, _LAST = 1, 4


@gin.configurable
class KillOnce(Hook):
    """Kills in the middle of a batch's third iteration, when some of its runs have saved."""

    def on_iteration(self, run):
        mark = run.base_dir / "killed"
        if (run.seed, len(run.metrics)) == (2, 3) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def wandb_records(file):
    """The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = Path(file).read_bytes(), _FILE_HEADER, b""
    while place < len(data):
        if -place % _BLOCK < _RECORD_HEADER:
            place += -place % _BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, place)
        place += _RECORD_HEADER + length
        parts += data[place - length : place]
        if kind in (_FULL, _LAST):
            yield Record.FromString(parts)
            parts = b""


def in_wandb(folder):
    """Returns a run's settings and rows, from its one finished offline folder."""
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))
    assert any(record.HasField("exit") for record in records)

    def as_dict(items):
        return {own.key or ".".join(own.nested_key): json.loads(own.value_json) for own in items}

    settings = next(as_dict(r.run.config.update) for r in records if r.HasField("run"))
    return settings, [as_dict(r.history.item) for r in records if r.HasField("history")]


def mlflow_client(uri):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    return mlflow.MlflowClient(uri)


def in_mlflow(client):
    return client.search_runs([client.get_experiment_by_name("levodopa").experiment_id])
