"""Atari 2600 games under the protocol of Machado et al. 2018."""

import json
import re
from typing import Annotated, Any

import gin
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

from agents.errors import InputError, suggest
from agents.settings import Count, Fraction, Limit, Natural, checked
from runners.environments.host.protocol import LIFE_LOST
from runners.support import extras

Frame = NDArray[np.uint8]
_NOOP = 0


@gin.configurable
@checked
def create_atari_environment(
    game_name: str | None = None,
    sticky_actions: bool = True,
    sticky_probability: Fraction = 0.25,
    frame_skip: Annotated[Count, Limit(1_000)] = 4,
    screen_size: Annotated[Count, Limit(1_024)] = 84,
    terminal_on_life_loss: bool = False,
    full_action_space: bool = False,
    max_noops: Annotated[Natural, Limit(100_000)] = 0,
    max_frames: Count = 108_000,
) -> "AtariEnvironment":
    """Creates a game whose observations are single grey frames. Agents stack four by default.

    Args:
        game_name: Such as 'Pong' or 'SpaceInvaders'.
        sticky_actions: Whether each frame may repeat the previous frame's action.
        sticky_probability: The chance of that.
        frame_skip: Frames in a step. The observation is the maximum of the last two.
        screen_size: The side of an observation, in pixels.
        terminal_on_life_loss: Whether the learner sees a lost life as an ending. The game goes on,
            and the logged return is the whole game's.
        full_action_space: All 18 actions, in place of the game's own.
        max_noops: A game starts after 1 to this many idle frames.
        max_frames: A game is truncated after this many frames.
    """
    if game_name is None:
        raise InputError(
            "No game is chosen. Bind create_atari_environment.game_name = 'Pong', say."
        )
    return AtariEnvironment(
        _load(game_name),
        sticky_probability=sticky_probability * sticky_actions,
        frame_skip=frame_skip,
        screen_size=screen_size,
        terminal_on_life_loss=terminal_on_life_loss,
        full_action_space=full_action_space,
        max_noops=max_noops,
        max_frames=max_frames,
    )


def _load(game_name: str) -> Any:
    ale_py = extras.require("ale_py", "atari", "Atari")
    roms = {rom.title().replace("_", ""): rom for rom in ale_py.roms.get_all_rom_ids()}
    plain = re.sub(r"[_ ]", "", game_name).lower()
    rom = next((rom for name, rom in roms.items() if name.lower() == plain), None)
    if rom is None:
        bare = re.sub(r"^ALE/|(NoFrameskip)?-v\d$", "", game_name)
        raise InputError(f"There is no Atari game {game_name!r}. {suggest(bare, roms)}")
    path = ale_py.roms.get_rom_path(rom)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if ale_py.ALEInterface.isSupportedROM(path) is None:
        raise InputError(f"The emulator cannot play {game_name!r} with one player.")
    ale = ale_py.ALEInterface()
    # The emulator's own stickiness does not survive a snapshot, so the environment applies it.
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("random_seed", 0)
    ale.loadROM(path)
    return ale


class AtariEnvironment(gymnasium.Env[Frame, int]):
    """A game whose every episode depends on its seed and actions alone."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    render_mode = "rgb_array"
    default_stack_size = 4

    def __init__(
        self,
        ale: Any,
        *,
        sticky_probability: float,
        frame_skip: int,
        screen_size: int,
        terminal_on_life_loss: bool,
        full_action_space: bool,
        max_noops: int,
        max_frames: int,
    ) -> None:
        self.ale = ale
        self.sticky_probability = sticky_probability
        self.frame_skip = frame_skip
        self.terminal_on_life_loss = terminal_on_life_loss
        self.max_noops = max_noops
        self.max_episode_steps = -(-max_frames // frame_skip)
        self._cv2 = extras.require("cv2", "atari", "Atari")
        self._cv2.setNumThreads(1)
        actions = ale.getLegalActionSet() if full_action_space else ale.getMinimalActionSet()
        self._actions = [action.value for action in actions]
        self._size = (screen_size, screen_size)
        self.observation_space = Box(0, 255, self._size, np.uint8)
        self.action_space = Discrete(len(self._actions))
        self._screens = np.zeros((2, *ale.getScreenDims()), np.uint8)
        self._power_on = ale.cloneState(include_rng=True)
        self._held, self._steps = _NOOP, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frame, dict[str, Any]]:
        super().reset(seed=seed)
        self.ale.restoreState(self._power_on)
        self.ale.reset_game()
        self._held, self._steps = _NOOP, 0
        for _ in range(self.np_random.integers(self.max_noops) + 1 if self.max_noops else 0):
            self.ale.act(_NOOP)
        self.ale.getScreenGrayscale(self._screens[0])
        return self._shrink(self._screens[0]), {}

    def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
        ale, reward, lives, captured = self.ale, 0.0, self.ale.lives(), 0
        for frame, draw in enumerate(self.np_random.random(self.frame_skip)):
            if draw >= self.sticky_probability:
                self._held = self._actions[action]
            reward += ale.act(self._held)
            game_over = ale.game_over(with_truncation=False)
            if game_over or frame >= self.frame_skip - 2:
                ale.getScreenGrayscale(self._screens[captured])
                captured += 1
            if game_over:
                break
        self._steps += 1
        lost = self.terminal_on_life_loss and not game_over and ale.lives() < lives
        observation = self._shrink(self._screens[:captured].max(0))
        truncated = self._steps >= self.max_episode_steps
        return observation, reward, game_over, truncated, {LIFE_LOST: True} if lost else {}

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def snapshot(self) -> bytes:
        own = json.dumps([self._held, self._steps, self.np_random.bit_generator.state])
        return own.encode() + b"\n" + bytes(self.ale.cloneState(include_rng=True).serialize())

    def restore(self, snapshot: bytes) -> None:
        own, _, emulator = snapshot.partition(b"\n")
        self._held, self._steps, self.np_random.bit_generator.state = json.loads(own)
        state = type(self._power_on)(emulator)
        # Some games, Qbert among them, diverge unless the emulator has run from the state before.
        self.ale.restoreState(state)
        for _ in range(2):
            self.ale.act(_NOOP)
        self.ale.restoreState(state)

    def _shrink(self, screen: Frame) -> Frame:
        return np.asarray(self._cv2.resize(screen, self._size, interpolation=self._cv2.INTER_AREA))
