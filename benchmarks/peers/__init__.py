"""The libraries that we compare with, each timed by `time_<peer>.py` in its own environment."""

PEERS = {
    "dopamine": "Dopamine",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "rejax",
    "rltools": "RLtools",
    "brax": "Brax",
}
