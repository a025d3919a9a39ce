"""Compiles presets for an H100 on a machine that has none, and counts what the programs do.

The counts are of an iteration after warm-up. It installs JAX's CUDA plugin in .peers on first use
(400 MB). Nothing runs, so it gives no timing.

    python -m benchmarks.gpu_programs --json
"""

import collections
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from absl import flags

from agents import Replay, spaces
from runners import run_experiment
from runners.core import clock
from runners.core.loop import Loop
from runners.core.metric_sums import NOTHING, MetricSums
from runners.drivers.compiled import CompiledDriver
from runners.drivers.pacing import Pacer
from runners.support import command

_VALUE_AGENTS = "dqn", "rainbow", "quantile", "implicit_quantile", "pqn"
PRESETS = [
    *(f"classic/{name}_cartpole" for name in (*_VALUE_AGENTS, "ppo")),
    "classic/sac_pendulum",
]
_PLUGIN = Path(__file__).resolve().parent.parent / ".peers" / f"cuda-{jax.__version__}"
_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 shared_memory_per_block_optin: 232448
  cuda_compute_capability { major: 9 } registers_per_core_limit: 65536
  registers_per_block_limit: 65536
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
runtime_version { major: 13 minor: 0 patch: 0 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
_LAUNCH_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_OF_A_LOOP = "body", "condition"
WAIT, KERNEL = np.eye(2, dtype=np.int64)


class Counts(NamedTuple):
    waits: int
    kernels: int


def count(text: str) -> Counts:
    """Counts one turn of the program's outermost loop of unknown length.

    The host reads each condition, and that of a loop before each turn. An inner loop of unknown
    length is taken to make one turn, and a conditional to take its dearer branch.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def of(name: str) -> Any:
        total = np.zeros(2, np.int64)
        for line in bodies[name].splitlines():
            operation = re.search(r" ([a-z][a-z-]*)\(", line.partition(" = ")[2])
            called = re.findall(r"%([\w.-]+)", line.partition("), ")[2].partition("metadata")[0])
            parts = [name for name in called if name in bodies]
            if operation is None or operation[1] in _LAUNCH_NOTHING:
                continue
            if operation[1] == "while":
                body, condition = (re.search(rf"{k}=%([\w.-]+)", line)[1] for k in _OF_A_LOOP)
                turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                total += (
                    int(turns[1]) * of(body) if turns else of(body) + 2 * (of(condition) + WAIT)
                )
            elif operation[1] == "conditional":
                total += WAIT + np.max([of(part) for part in parts], 0)
            else:
                total += sum(map(of, parts)) if operation[1] == "call" else KERNEL
        return total

    entry = bodies[re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1]]
    (loop,) = [x for x in entry.splitlines() if " while(" in x and "known_trip_count" not in x]
    body, condition = (re.search(rf"{key}=%([\w.-]+)", loop)[1] for key in _OF_A_LOOP)
    return Counts(*(of(body) + of(condition) + WAIT).tolist())


def copies_of_replay(text: str, loop: Loop) -> int:
    """Counts the operations that copy or transpose an array with as many rows as the ring."""
    rows = getattr(loop.buffer, "rows", 0) if isinstance(loop.agent.memory, Replay) else 0
    return len(
        re.findall(rf"= \w+\[(?:[\d,]+,)?{rows}(?:,[\d,]+)?\]\S* (?:copy|transpose)\(", text)
    )


def measure(preset: str, device: Any) -> dict[str, Any]:
    compiled = ["create_gym_environment.backend = 'gymnax'"] if "classic" in preset else []
    run_experiment.load_gin_configs([f"configs/{preset}.gin"], compiled + flags.FLAGS.gin_bindings)
    experiment = run_experiment.create_runner().open()
    loop = experiment.driver.loop
    agent_state, state = loop.shapes
    sums = jax.eval_shape(lambda: MetricSums.from_host(loop.reductions, NOTHING))
    states = agent_state, state._replace(metric_sums=sums)
    sharding = jax.sharding.SingleDeviceSharding(device)

    def compile_for(function: Any, arrays: tuple[Any, ...], *static: Any) -> Any:
        placed = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arrays
        )
        return function.lower(*placed, *static).compile()

    total, temporaries, copies = np.zeros(2), 0, 0
    is_compiled = isinstance(experiment.driver, CompiledDriver)
    for program, share in (chunks if is_compiled else host_step)(experiment, states, compile_for):
        total += np.array(count(program.as_text())) * share
        temporaries = max(temporaries, program.memory_analysis().temp_size_in_bytes)
        copies += copies_of_replay(program.as_text(), loop)
    return {
        "preset": preset,
        "host_waits_per_vector_step": round(total[0], 5),
        "kernels_per_vector_step": round(total[1], 1),
        "temporary_bytes": temporaries,
        "copies_of_the_replay": copies,
    }


def chunks(experiment: Any, states: Any, compile_for: Any) -> Iterator[tuple[Any, float]]:
    """Yields each program of an iteration, with the turns of its loop for each vector step."""
    driver, loop, steps = experiment.driver, experiment.driver.loop, experiment.iteration_steps
    world, _ = jax.eval_shape(driver.environments.reset, clock.stream_keys([0]))
    pacer, lengths, step = Pacer(loop), collections.Counter(), 1_000 * steps
    pacer.expect_iterations_of(steps)
    while left := (1_001 * steps - step) // loop.num_envs:
        counters, length, stretch = pacer.begin(step, left)
        lengths[stretch] += length
        step += length * loop.num_envs
    inputs = states[0], (states[1], world), loop.numbers, (), counters, np.int32(0)
    for stretch, length in lengths.items():
        turns = length / (stretch.length if stretch else 1)
        yield compile_for(driver.chunks.compiled, inputs, None, stretch), turns / lengths.total()


def host_step(experiment: Any, states: Any, compile_for: Any) -> Iterator[tuple[Any, float]]:
    """Yields the loop's body, as it runs in a vector step in which one update is due."""
    loop = experiment.driver.loop
    frame = spaces.zeros(loop.agent.observation_space, loop.num_envs)
    inputs = *states, loop.first_timestep(frame), clock.at_start()
    yield compile_for(jax.jit(loop.step, donate_argnums=(0, 1)), inputs), 1.0


def run_again_with_plugin() -> None:
    if not (stamp := _PLUGIN / "installed").exists():
        wheels = [f"jax-cuda13-{part}=={jax.__version__}" for part in ("plugin", "pjrt")]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, f"--target={_PLUGIN}", *wheels], check=True, stdout=sys.stderr)
        stamp.touch()
    variables = {
        "PYTHONPATH": os.pathsep.join([str(_PLUGIN), *sys.path]),
        "JAX_PLATFORMS": "cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
    }
    words = [sys.executable, "-m", "benchmarks.gpu_programs", *sys.argv[1:]]
    if subprocess.run(words, env=os.environ | variables).returncode:
        sys.exit("A preset could not be counted.")


def main() -> None:
    if str(_PLUGIN) not in sys.path:
        run_again_with_plugin()
        return
    jax.devices("cpu")
    topology = jax._src.xla_bridge._topology_factories["cuda"]
    (device,) = topology("", target_config=_H100, topology="1x1x1")._make_compile_only_devices()
    if not flags.FLAGS.json:
        columns = "Waits a vector step | Kernels a vector step | Temporary bytes"
        print(f"| Preset | {columns} | Copies of the replay |\n|---|--:|--:|--:|--:|")
    for preset in flags.FLAGS.presets:
        with mock.patch("jax.default_backend", lambda: "gpu"):
            result = measure(preset, device)
        row = "| `{}` | {} | {} | {:,} | {} |".format(*result.values())
        print(json.dumps(result) if flags.FLAGS.json else row, flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("presets", PRESETS, "Such as minatar/dqn.")
    flags.DEFINE_multi_string("gin_bindings", [], "A binding, over each preset. Repeatable.")
    flags.DEFINE_bool("json", False, "Print a line of JSON for each preset.")
    command.run(main, __doc__)
