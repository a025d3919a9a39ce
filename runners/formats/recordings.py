"""Recorded episodes, as every reader returns them, and how they fit an agent's spaces."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Space
from numpy.typing import NDArray

from agents import spaces
from agents.components.actions import ActionLayout
from agents.errors import InputError
from agents.networks.observations import visible
from replay_memory.records import NO_INFO, Info, Tree


class Trajectory(NamedTuple):
    """T steps and their T + 1 observations, in the environment's units. Leaves lead with time.

    One that did not terminate was truncated, or the recording stopped.
    """

    observations: Tree
    actions: Tree
    rewards: NDArray[np.float64]
    terminated: bool
    info: Info = NO_INFO


class Recording(NamedTuple):
    """`source` names the file or dataset in messages."""

    source: str
    observation_space: Space[Any]
    action_space: Space[Any]
    episodes: list[Trajectory]


def count_outside(space: Space[Any], batch: Tree, counts_boxes: bool = True) -> int:
    """Counts the values in a batch that the space does not allow."""

    def count(leaf: Any, values: NDArray[Any]) -> int:
        if isinstance(leaf, Box):
            if not counts_boxes:
                return 0
            # A value at a 64-bit bound may round to beyond it, so the bound is rounded too.
            with np.errstate(over="ignore"):
                low, high = (
                    np.float32(own) if own.dtype == float else own for own in (leaf.low, leaf.high)
                )
        else:
            low = np.asarray(getattr(leaf, "start", 0))
            high = low + np.reshape(ActionLayout(leaf).branches, leaf.shape) - 1
        return int((~((low <= values) & (values <= high))).sum())

    return sum(jax.tree.leaves(spaces.map_leaves(count, space, batch)))


def check_bounds(recording: Recording, action_space: Space[Any], may_lack: bool = False) -> None:
    """Other bounds would give the same numbers another meaning. Either side `may_lack` them."""
    recorded = spaces.leaves(spaces.without_huge_bounds(recording.action_space))
    for own, other in zip(spaces.leaves(action_space), recorded, strict=True):
        if not (isinstance(own, Box) and isinstance(other, Box)):
            continue
        are_equal = np.isclose((own.low, own.high), (other.low, other.high)).all(0)
        are_lacking = ~(spaces.has_bounds(own) & spaces.has_bounds(other))
        if not (are_equal | (may_lack & are_lacking)).all():
            raise InputError(
                f"The actions of {recording.source} lie in {other}, but those of this run in "
                f"{own}. Use data and an environment with the same bounds."
            )


def fitter(
    recording: Recording, own: Space[Any], action_space: Space[Any]
) -> Callable[[Trajectory], Trajectory]:
    """Returns a function that brings one of the recording's episodes into these spaces.

    A mask that only the recording has is dropped. One that it lacks allows everything.
    """
    source = recording.source
    seen = without_extra_parts(recording.observation_space, own)
    has_mask = spaces.has_mask(own) and spaces.has_mask(seen)
    pairs = (own, seen) if has_mask else (visible(own), visible(seen))
    read_observations = _reader(source, "observation", *pairs)
    read_actions = _reader(source, "action", action_space, recording.action_space)

    def fit(episode: Trajectory) -> Trajectory:
        length = len(episode.rewards)
        if not (np.abs(episode.rewards) <= np.finfo(np.float32).max).all():
            raise InputError(f"{source} holds a reward that is NaN or infinite. Record it again.")
        observations = read_observations(episode.observations, length + 1)
        if spaces.has_mask(own) and not has_mask:
            mask: Any = own[spaces.MASK]  # type: ignore[index]
            observations[spaces.MASK] = np.ones((length + 1, *mask.shape), spaces.dtype_of(mask))
        actions = read_actions(episode.actions, length)
        # As in an environment, nothing reads the observation after a termination.
        read = jax.tree.map(lambda x: x[: length if episode.terminated else None], observations)
        for role, space, values in (
            ("observation", own, read),
            ("action", action_space, actions),
        ):
            if count := count_outside(space, values, counts_boxes=False):
                raise InputError(
                    f"{source} has {count:,} discrete values of {role}s outside {space}. Declare "
                    "the space that they come from, or record it again."
                )
        return episode._replace(observations=observations, actions=actions)

    return fit


def without_extra_parts(given: Space[Any], wanted: Space[Any] | None) -> Space[Any]:
    """Drops the parts of a Dict that no agent can read, such as text, or that `wanted` lacks."""
    if not isinstance(given, Dict):
        return given
    own = dict(wanted.items()) if isinstance(wanted, Dict) else {}
    parts = {key: without_extra_parts(part, own.get(key)) for key, part in given.items()}
    names = own.keys() - {spaces.MASK}
    if names and names <= parts.keys():
        return Dict({key: part for key, part in parts.items() if key in own})
    readable = {key: part for key, part in parts.items() if spaces.is_supported(part)}
    return Dict(readable or parts)


def _reader(source: str, role: str, wanted: Space[Any], given: Space[Any]) -> Any:
    """Returns a function from a batch of `given` to one of `wanted`. Unnamed parts go by order."""
    spaces.check_supported(given, f"{source} {role}")
    fields, recorded = (spaces.named_leaves(role, space) for space in (wanted, given))
    are_named = all(isinstance(space, Dict) and len(space) > 1 for space in (wanted, given))
    if len(fields) != len(recorded) or (are_named and list(fields) != list(recorded)):
        raise InputError(
            f"{source} has {_listed(recorded)}, but the environment has {_listed(fields)}. Record "
            "the demonstrations in this environment."
        )
    for (field, own), other in zip(fields.items(), recorded.values(), strict=True):
        if _form(own) != _form(other):
            raise InputError(
                f"In {source}, {field} has {_form(other)}, but the environment's has {_form(own)}. "
                "Record the demonstrations in this environment."
            )

    def read(batch: Tree, length: int) -> Tree:
        try:
            values = jax.tree.leaves(spaces.map_leaves(lambda _, x: np.asarray(x), given, batch))
            arrays = map(_convert, fields.values(), recorded.values(), values)
            return spaces.map_leaves(lambda own: _shaped(next(arrays), length, own.shape), wanted)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"An {role} in {source} does not fit {wanted}: {error}.") from None

    return read


def _shaped(values: NDArray[Any], length: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """Reads flattened values, and axes of one. Another order of axes would be scrambled."""
    axes, wanted = ([size for size in own if size != 1] for own in (values.shape[1:], shape))
    if axes not in (wanted, [math.prod(shape)]):
        raise ValueError(f"it is stored with shape {values.shape[1:]}, and not {shape}")
    return values.reshape(length, *shape)


def _form(leaf: Any) -> str:
    if isinstance(leaf, Box | MultiBinary):
        return f"shape {leaf.shape}"
    first = np.ravel(leaf.start).tolist()
    choices = f"choices {ActionLayout(leaf).branches}"
    return f"{choices} from {first}" if any(first) else choices


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name} of {_form(leaf)}" for name, leaf in fields.items())


def _convert(own: Any, other: Any, values: NDArray[Any]) -> NDArray[Any]:
    """Pictures in bytes and pictures in 0..1 stand for each other."""
    if not np.isfinite(values).all():
        raise ValueError("it is NaN or infinite")
    if spaces.image_size(own) and {own.high.max(), other.high.max()} == {1, 255}:
        values = values / np.float32(255) if own.high.max() == 1 else np.rint(values * 255.0)
    with np.errstate(over="ignore"):
        converted = spaces.as_array(values, spaces.dtype_of(own))
    if converted.dtype != values.dtype and not np.isfinite(converted).all():
        raise ValueError(f"it is too large for {converted.dtype}")
    return converted
