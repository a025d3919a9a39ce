"""Opens a policy file as the kind of policy that it holds."""

import os

import jax

from agents.agent import Agent
from agents.errors import notice
from agents.policy import description, tensor_file, upgrade
from agents.policy.policy import Policy, create_policy, fit_params, params_template, policy_path
from replay_memory.records import Tree


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Loads a policy file, or a run folder's latest policy. No code runs from the file."""
    path = policy_path(path)
    contents = tensor_file.read(path, "policy", verify=False)
    try:
        agent = description.rebuild(upgrade.agent(contents.header["agent"], contents.version))
    except Exception:
        # A description that cannot be built may be a damaged one.
        tensor_file.check(path, contents)
        raise
    try:
        if any("module" in own for own in description.objects_in(contents.header["agent"])):
            jax.eval_shape(agent.init_params, jax.random.key(0))
    except Exception:
        # Say that the user's `init_params` reads pretrained weights that have since gone.
        tensor_file.check(path, contents)
        agent.adopt_params(tensor_file.from_layout(upgrade.layout(contents), contents.arrays))
    # A renamed layer fails the checksum too, but its name is the better explanation.
    params = params_from(contents, agent, f"The parameters in {path}")
    tensor_file.check(path, contents)
    origin = contents.header["origin"]
    for wrapper in origin.get("unsaved_wrappers", ()):
        notice(
            f"this policy learnt behind the wrapper {wrapper}, whose state the file does not hold. "
            "If that normalised the observations, the policy now sees other inputs. Train without "
            "it, with the agent's normalize_observations."
        )
    return create_policy(agent, params, origin)


def params_from(contents: tensor_file.Contents, agent: Agent, source: str) -> Tree:
    """Returns a policy file's arrays as an agent's parameters. `source` begins any error."""
    wanted = tensor_file.flatten(params_template(agent))
    return fit_params(agent, upgrade.parameters(contents, wanted), source)
