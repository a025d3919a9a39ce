"""Converts a Unity recording to a Minari dataset, or a competition policy to a policy file.

python -m runners.convert --input=Expert.demo --output=datasets/expert-v0
python -m runners.convert --input=agent1_parameters-v1.pkl --output=ant.safetensors
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np
from absl import flags

from agents import spaces
from agents.errors import InputError, notice
from agents.imitation.demonstrations import Alignment
from agents.policy.policy import policy_path
from agents.settings import Positive, normalise
from runners.formats import competition, minari_files, recordings, unity, unity_messages
from runners.formats.recordings import Recording
from runners.support import command

__all__ = ["convert"]


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    alignment: Alignment = "auto",
    action_limit: float | None = None,
) -> dict[str, Any]:
    """Returns what `--json` prints."""
    alignment = normalise("--alignment", Alignment, alignment)
    action_limit = normalise("--action_limit", Positive | None, action_limit)
    source, output = Path(source).expanduser(), Path(output).expanduser()
    try:
        if _is_policy(source):
            if alignment != "auto":
                raise InputError(f"--alignment is for recordings, but {source} is a policy.")
            return _convert_policy(source, policy_path(output), action_limit)
        if action_limit is not None:
            raise InputError(f"--action_limit is for policies, but {source} is a recording.")
        return _convert_recordings(source, output, alignment)
    except OSError as error:
        raise InputError(f"Cannot convert {source} to {output}: {error}.") from None


def _is_policy(source: Path) -> bool:
    if source.is_dir():
        return False
    if not source.is_file():
        raise InputError(f"--input={source} is no file and no folder.")
    with source.open("rb") as file:
        head = file.read(1)
    if not (competition.could_start(head) or unity_messages.could_start(head)):
        problem = "is of an unknown format" if head else "is empty"
        raise InputError(f"{source} {problem}. Give a Unity .demo file or a competition policy.")
    return competition.could_start(head)


def _convert_policy(source: Path, output: Path, action_limit: float | None) -> dict[str, Any]:
    if output.exists():
        raise InputError(f"{output} already exists. Remove it, or choose another name.")
    policy, shape = competition.read(source, action_limit)
    policy.save(output)
    return {
        "format": "competition",
        "output": str(output),
        **shape._asdict(),
        "action_limit": action_limit,
        "preset": shape.preset,
    }


def _convert_recordings(source: Path, output: Path, alignment: Alignment) -> dict[str, Any]:
    minari_files.check_writable(output)
    demos = [unity.read(file, alignment) for file in unity.files(source)]
    _, observation_space, action_space, episodes = _merge([demo.recording for demo in demos])
    if not episodes:
        raise InputError(f"No two records in {source} form a step. Record for longer.")
    if outside := sum(recordings.count_outside(action_space, e.actions) for e in episodes):
        notice(f"action values outside {action_space}, kept as recorded: {outside:,}.")
    minari_files.write(output, _dataset_id(output), observation_space, action_space, episodes)
    return {
        "format": "unity",
        "output": str(output),
        "episodes": len(episodes),
        "steps": sum(len(episode.rewards) for episode in episodes),
        "records": sum(demo.records for demo in demos),
        "reward_sum": sum(demo.reward_sum for demo in demos),
        "actions_out_of_range": outside,
        "alignments": {Path(demo.recording.source).name: demo.alignment for demo in demos},
    }


def _merge(recordings: list[Recording]) -> Recording:
    """If any file has masks, the others get ones that allow everything."""
    model = max(recordings, key=lambda recording: spaces.has_mask(recording.observation_space))
    for other in recordings:
        if _unmasked_spaces(other) != _unmasked_spaces(model):
            raise InputError(
                f"{other.source} has the spaces {_unmasked_spaces(other)}, but {model.source} has "
                f"{_unmasked_spaces(model)}. Convert them one by one."
            )
    space: Any = model.observation_space
    episodes = []
    for other in recordings:
        for episode in other.episodes:
            if spaces.has_mask(space) and not spaces.has_mask(other.observation_space):
                legal = np.ones((len(episode.rewards) + 1, space[spaces.MASK].n), np.int8)
                masked = {"observation": episode.observations, spaces.MASK: legal}
                episode = episode._replace(observations=masked)
            episodes.append(episode)
    return model._replace(episodes=episodes)


def _unmasked_spaces(recording: Recording) -> tuple[Any, Any]:
    space: Any = recording.observation_space
    return space["observation"] if spaces.has_mask(space) else space, recording.action_space


def _dataset_id(folder: Path) -> str:
    """Minari needs an id. Below its root, that is the folder's path from there."""
    folder, root = folder.resolve(), minari_files.root().resolve()
    path = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else folder.name
    return path if minari_files.is_id(path) else re.sub(r"[^-\w]", "_", folder.name) + "-v0"


def describe(result: dict[str, Any]) -> str:
    lines = _recording_lines if result["format"] == "unity" else _policy_lines
    return "\n".join(lines(result))


def _recording_lines(result: dict[str, Any]) -> Iterator[str]:
    yield f"Read {result['records']:,} records, whose rewards sum to {result['reward_sum']:.6g}."
    for file, alignment in result["alignments"].items():
        yield f"{file}: --alignment={alignment}"
    yield f"Wrote {result['output']}: episodes {result['episodes']:,}, steps {result['steps']:,}."


def _policy_lines(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Wrote {result['output']}: an {result['network'].upper()} policy for {result['task']}, "
        f"with {result['observations']} observations and {result['actions']} actions."
    )
    yield f"To fine-tune it, add --gin_files={result['preset']} and bind Runner.initial_policy."


def _main() -> None:
    given = flags.FLAGS
    if not (given.input and given.output):
        raise InputError("Give --input, a file or a folder, and --output. See --help.")
    result = convert(given.input, given.output, given.alignment, given.action_limit)
    print(json.dumps(result) if given.json else describe(result))


if __name__ == "__main__":
    flags.DEFINE_string("input", None, "A .demo file, a folder of them, or a competition policy.")
    flags.DEFINE_string("output", None, "The dataset's folder, or the policy file. It must be new.")
    flags.DEFINE_enum(
        "alignment",
        "auto",
        get_args(Alignment),
        "Which record holds the action for an observation. Default: auto.",
    )
    flags.DEFINE_float("action_limit", None, "Fits a policy to actions from -LIMIT to LIMIT.")
    flags.DEFINE_bool("json", False, "Print one JSON object.")
    command.run(_main, __doc__)
