"""The workloads of the speed comparison: each is a gin file here and a row of `WORKLOADS`."""

import ast
from pathlib import Path
from typing import Any

# Workload -> peer -> the workload whose gin file gives that peer its settings. A peer with no
# compiled loop takes the host's settings in both rows, so one measurement serves the two.
WORKLOADS: dict[str, dict[str, str]] = {
    "dqn_cartpole_host": dict.fromkeys(["dopamine", "sb3", "sbx"], "dqn_cartpole_host"),
    "dqn_cartpole_compiled": {
        **dict.fromkeys(["dopamine", "sb3", "sbx"], "dqn_cartpole_host"),
        "rejax": "dqn_cartpole_compiled",
    },
    "ppo_cartpole_host": dict.fromkeys(["sb3", "sbx"], "ppo_cartpole_host"),
    "ppo_cartpole_compiled": {
        **dict.fromkeys(["sb3", "sbx"], "ppo_cartpole_host"),
        "rejax": "ppo_cartpole_compiled",
    },
    "ppo_pendulum_host": dict.fromkeys(["sbx", "rltools"], "ppo_pendulum_host"),
    "ppo_playground": {"brax": "ppo_playground"},
    "sac_pendulum_small": dict.fromkeys(["sbx", "rltools"], "sac_pendulum_small"),
    "sac_pendulum_host": dict.fromkeys(["sb3", "sbx", "rltools"], "sac_pendulum_host"),
    "sac_pendulum_bfloat16": {"sbx": "sac_pendulum_host"},
    "sac_pendulum_compiled": {
        **dict.fromkeys(["sb3", "sbx"], "sac_pendulum_host"),
        "rejax": "sac_pendulum_compiled",
    },
    "dqn_pong_same": {"dopamine": "dqn_pong_same"},
    "dqn_pong_valid": {"sb3": "dqn_pong_valid"},
    "rainbow_pong": {"dopamine": "rainbow_pong"},
    "quantile_pong": {"dopamine": "quantile_pong"},
    "implicit_quantile_pong": {"dopamine": "implicit_quantile_pong"},
}

Settings = dict[str, Any]


def gin_file(workload: str) -> Path:
    return Path(__file__).with_name(f"{workload}.gin")


def read_settings(workload: str) -> Settings:
    """Returns a workload's literal bindings by parameter name, such as `batch_size`.

    The peers' environments have none of our configurables, so gin itself cannot read the file
    there. The files that they read keep to one binding a line, with no includes or macros.
    """
    settings = {}
    for line in gin_file(workload).read_text().splitlines():
        name, _, value = (part.strip() for part in line.partition("="))
        if value and not name.startswith("#") and not value.startswith("@"):
            settings[name.rpartition(".")[2]] = ast.literal_eval(value)
    return settings
