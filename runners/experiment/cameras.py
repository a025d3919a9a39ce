"""Draws what a driver's first environment looks like now."""

import colorsys
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from agents import spaces
from agents.errors import InputError
from runners.drivers import CompiledDriver, Driver
from runners.environments.compiled.gymnax_style import GymnaxEnvironment, without_wrappers
from runners.environments.petting_zoo import PettingZooGame
from runners.formats.video import Picture
from runners.support import extras

_SHORTEST_SIDE = 240
_DEFAULT_RATE = 15
_CHANNELS = (1, 3, 4)
# Floats below this are shares of white, which may overshoot 1. Others are in 0..255.
_BRIGHTEST_SHARE = 2


class Camera(NamedTuple):
    shoot: Callable[[], Picture]
    frames_per_second: float = _DEFAULT_RATE


def choose(env: Any, driver: Driver) -> Camera:
    """Uses the environment's own drawing if it has one, and otherwise its image observations."""
    own = _of_compiled(driver) if isinstance(driver, CompiledDriver) else _of_host(env)
    if camera := own or _of_observations(driver):
        return camera
    raise InputError(
        "--video needs pictures, but this environment has no image observations and cannot "
        "render. Give it a `render` method that returns an RGB array, and 'rgb_array' in its "
        "metadata['render_modes']."
    )


def _of_host(env: Any) -> Camera | None:
    metadata = getattr(env, "metadata", {})
    if "rgb_array" in metadata.get("render_modes", ()):
        # A user's factory does not know that a video is wanted.
        env.unwrapped.render_mode = "rgb_array"
        if isinstance(env, PettingZooGame):
            env.game.unwrapped.render_mode = "rgb_array"
    if getattr(env, "render_mode", None) != "rgb_array":
        return None
    _prepare_drawing()

    def shoot() -> Picture:
        try:
            return _picture(env.render())
        except gymnasium.error.DependencyNotInstalled:
            raise extras.missing_extra("video", "--video") from None

    return Camera(shoot, metadata.get("render_fps") or _DEFAULT_RATE)


def _prepare_drawing() -> None:
    # Pygame would look for a screen and a sound card, and complain on a server.
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER", "PYGAME_HIDE_SUPPORT_PROMPT"):
        os.environ.setdefault(name, "dummy")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        os.environ.setdefault("MUJOCO_GL", "egl")


def _of_compiled(driver: CompiledDriver) -> Camera | None:
    environment = driver.environments.environment
    env = environment.env

    def state() -> Any:
        return jax.tree.map(lambda leaf: leaf[0], driver.world.episodes.env)

    if getattr(env, "render", None):
        _prepare_drawing()
        return Camera(lambda: _picture(environment.render(state())))
    if not isinstance(environment, GymnaxEnvironment):
        return None
    if getattr(env, "name", None) not in gymnasium.registry:
        return None
    vis_gym = extras.require("gymnax.visualize.vis_gym", "gymnax", "--video")
    if env.name not in vis_gym.SUPPORTED_GYM_ENVS:
        return None
    # Gymnax's classic tasks cannot draw, but their Gymnasium originals can show the same state.
    original: Any = gymnasium.make(env.name).unwrapped
    vis_gym.set_gym_params(original, env.name, environment.params)
    original.reset(seed=0)
    camera = _of_host(original)
    assert camera is not None

    def shoot() -> Picture:
        own = without_wrappers(state())
        original.state = vis_gym.get_gym_state(own, env.name)
        original.last_u = getattr(own, "last_u", None)
        return camera.shoot()

    return camera._replace(shoot=shoot)


def _of_observations(driver: Driver) -> Camera | None:
    agent = driver.loop.agent
    leaves = spaces.leaves(agent.observation_space)
    index = next((i for i, leaf in enumerate(leaves) if spaces.image_size(leaf)), None)
    if index is None:
        return None
    leaf = leaves[index]
    low, high = (float(leaf.low.min()), float(leaf.high.max())) if leaf.is_bounded() else (0, 1)

    def shoot() -> Picture:
        image = np.array(jax.tree.leaves(driver.state.pending.stack)[index])[0]
        image = image[..., -1] if agent.stack_size > 1 else image
        image = np.moveaxis(image, 0, -1) if spaces.is_channels_first(leaf) else image
        image = (np.atleast_3d(image).astype(float) - low) / (high - low)
        rgb = (image @ _colours(image.shape[-1])).clip(0, 1)
        return _picture((255 * rgb).round().astype(np.uint8))

    return Camera(shoot)


def _colours(channels: int) -> Any:
    """Returns white for one channel, and otherwise a hue each: red, green and blue for three."""
    return np.array([colorsys.hsv_to_rgb(c / channels, channels > 1, 1) for c in range(channels)])


def _picture(drawn: Any) -> Picture:
    if isinstance(drawn, tuple):
        drawn = _from_figure(drawn[0])
    array = np.atleast_3d(drawn)
    if array.ndim == 3 and array.shape[-1] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = np.moveaxis(array, 0, -1)
    if array.ndim != 3 or array.shape[-1] not in _CHANNELS or array.dtype.kind not in "biuf":
        raise InputError(
            "The environment's render must return an array of shape (height, width, 3), but it "
            f"returned {array.dtype} of shape {np.shape(drawn)}."
        )
    if array.dtype.kind in "bf" and array.max() < _BRIGHTEST_SHARE:
        array = array * 255.0
    rgb = np.broadcast_to(array[..., :3], (*array.shape[:2], 3))
    zoom = max(1, _SHORTEST_SIDE // min(array.shape[:2]))
    pixels: Picture = np.rint(rgb.astype(np.float32)).clip(0, 255).astype(np.uint8)
    return pixels.repeat(zoom, 0).repeat(zoom, 1)


def _from_figure(figure: Any) -> Any:
    """Gymnax's own environments return a Matplotlib figure and its axes."""
    from matplotlib import pyplot

    figure.canvas.draw()
    pixels = np.array(figure.canvas.buffer_rgba())
    pyplot.close(figure)
    return pixels
