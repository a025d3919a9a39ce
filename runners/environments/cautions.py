"""What an environment's spec says will hurt learning. Training and `check_env` both tell it."""

from collections.abc import Iterator
from typing import Any

from gymnasium.spaces import Box, Space

from agents import spaces
from runners.environments.spec import EnvironmentSpec

# Grids of small codes lie below this, and pictures in 0..255 above.
_BRIGHT = 100


def of_spec(spec: EnvironmentSpec) -> Iterator[str]:
    yield from spec.notices
    yield from _observations(spec.observation_space)
    yield from _actions(spec)


def is_unscaled_picture(leaf: Any) -> bool:
    return bool(spaces.image_size(leaf)) and leaf.dtype != "uint8" and leaf.high.max() >= _BRIGHT


def _is_flattened_image(leaf: Any) -> bool:
    if not isinstance(leaf, Box) or len(leaf.shape) < 3 or spaces.image_size(leaf):
        return False
    # A tiny board of flags, such as tic-tac-toe's, is best read flat.
    is_board = len(leaf.shape) == 3 and spaces.dtype_of(leaf).kind != "f" and leaf.high.max() <= 1
    return not is_board


def _observations(space: Space[Any]) -> Iterator[str]:
    for name, leaf in spaces.named_leaves("observation", space).items():
        if is_unscaled_picture(leaf):
            kind = "a float" if leaf.dtype.kind == "f" else f"an {leaf.dtype}"
            yield (
                f"the {name} is {kind} image with values up to {leaf.high.max():g}, which reach "
                "the network unscaled. If it is a picture, return uint8 in 0..255."
            )
        elif _is_flattened_image(leaf):
            yield (
                f"the {name} has shape {leaf.shape}, too tiny or with too many axes for an image, "
                "so it is flattened. An image has a height, a width and at most one more axis."
            )


def _actions(spec: EnvironmentSpec) -> Iterator[str]:
    if wrapper := spec.wrapper_hiding_bounds:
        yield (
            f"the wrapper {wrapper} hides the bounds of the actions, so they are not scaled to "
            "them. Agents already clip their actions: remove the wrapper."
        )
        return
    space = spec.declared_spaces[1] if spec.declared_spaces else spec.action_space
    for name, leaf in spaces.named_leaves("action", space).items():
        if isinstance(leaf, Box) and not spaces.has_bounds(leaf).all():
            counts = "counts as" if leaf.is_bounded() else "is"
            yield (
                f"the {name} {leaf} {counts} unbounded, so agents cannot scale their actions to it "
                "and some refuse it. Give it the bounds within which actions matter."
            )
