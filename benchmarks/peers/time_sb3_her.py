"""Times Stable-Baselines3's SAC with HER on PandaReach, with the settings of goals/sac_reach."""

import time

import gymnasium
from stable_baselines3 import SAC, HerReplayBuffer

WARM_UP, TIMED = 1_000, 1_500

if __name__ == "__main__":
    model = SAC(
        "MultiInputPolicy",
        gymnasium.make("panda_gym:PandaReach-v3"),
        replay_buffer_class=HerReplayBuffer,
        buffer_size=100_000,
        learning_starts=WARM_UP,
        learning_rate=1e-3,
        gamma=0.95,
        policy_kwargs={"net_arch": [64, 64]},
    )
    model.learn(WARM_UP + 100)
    began = time.monotonic()
    model.learn(TIMED, reset_num_timesteps=False)
    print(TIMED / (time.monotonic() - began))
