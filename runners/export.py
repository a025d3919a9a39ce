"""Writes a trained policy as an ONNX model: raw observations in, its best actions out.

python -m runners.export --policy=runs/first --output=first.onnx
"""

import os
from pathlib import Path
from typing import NamedTuple

import jax
from absl import flags

from agents import Policy, load_policy
from agents.errors import InputError, notice
from agents.policy import tensor_file
from agents.settings.traced import with_numbers
from runners.formats import onnx_model
from runners.formats.onnx_model import GreedyStep
from runners.gin_config import parsing
from runners.run_experiment import load_gin_configs
from runners.support import command
from runners.support.files import naming_the_file

__all__ = ["export"]


class Exported(NamedTuple):
    """Each input's and output's type and shape, and how far ONNX Runtime was from the policy."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    largest_difference: float


def export(
    policy: Policy | str | os.PathLike[str],
    output: str | os.PathLike[str],
    player: str | None = None,
) -> Exported:
    """Writes the file only once ONNX Runtime has agreed with the policy."""
    path = Path(output).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"--output must name an .onnx file, not {str(output)!r}.")
    chosen = (policy if isinstance(policy, Policy) else load_policy(policy)).of_player(player)
    for module in ("onnxruntime", "jax2onnx", "flax.nnx"):
        onnx_model.require(module)
    # The check runs on a copy, which leaves the hidden state of the caller's policy alone.
    in_float32 = with_numbers(chosen.agent, {"compute_dtype": "float32"})
    model, exported = _build(Policy(in_float32, chosen.params))
    with naming_the_file("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tensor_file.write_atomically(path, model)
    return exported


def _build(policy: Policy) -> tuple[bytes, Exported]:
    refusal = f"This {type(policy.agent).__name__} policy cannot be exported."
    try:
        # A GPU's default products are too coarse to compare with.
        with jax.default_matmul_precision("highest"):
            step = GreedyStep(policy)
            model = onnx_model.convert(step)
            session = onnx_model.open_session(model)
            difference = onnx_model.verify(session, step)
    except InputError as error:
        raise InputError(f"{refusal} {error.message}") from None
    except Exception as error:
        # JAX, jax2onnx and ONNX Runtime each name the operation, in errors of many types.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{refusal} {type(error).__name__}: {cause}\n"
            "Write that part of the agent or its network with other JAX operations."
        ) from error
    inputs, outputs = (
        {port.name: f"{port.type} [{', '.join(map(str, port.shape))}]" for port in ports}
        for ports in (session.get_inputs(), session.get_outputs())
    )
    return model, Exported(inputs, outputs, difference)


def describe(exported: Exported) -> str:
    lines = [f"  input   {name}: {form}" for name, form in exported.inputs.items()]
    lines += [f"  output  {name}: {form}" for name, form in exported.outputs.items()]
    verdict = "ONNX Runtime agrees with the policy on random observations"
    if exported.largest_difference:
        verdict += f", to {exported.largest_difference:.1e}"
    return "\n".join([*lines, verdict + "."])


def _main() -> None:
    given = flags.FLAGS
    policy, imports = command.policy_flags()
    if given.output is None:
        raise InputError("Give --output, such as policy.onnx. See --help.")
    parsing.import_all(imports)
    if given.gin_bindings:
        load_gin_configs([], given.gin_bindings)
        load_gin_configs([], [])
        notice("an export opens no environment, so --gin_bindings changes nothing in the model.")
    exported = export(policy, given.output, given.player)
    print(f"Wrote {given.output}", describe(exported), sep="\n")


if __name__ == "__main__":
    command.define_policy_flags()
    flags.DEFINE_string("output", None, "The .onnx file to write.")
    flags.DEFINE_string("player", None, "Whose policy to take from a team's file.")
    command.run(_main, __doc__)
