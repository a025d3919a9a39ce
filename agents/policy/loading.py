"""Opens a policy file as the kind of policy that it holds."""

import os

from agents.errors import notice
from agents.multi_agent.team.policy import TeamPolicy
from agents.multi_agent.team.team import Team
from agents.policy import description, tensor_file
from agents.policy.policy import Policy, fit_params, policy_path


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Loads a policy file, or a run folder's latest policy. No code runs from the file."""
    path = policy_path(path)
    contents = tensor_file.read(path, "policy", verify=False)
    try:
        agent = description.rebuild(contents.header["agent"])
    except Exception:
        # A description that cannot be built may be a damaged one.
        tensor_file.check(path, contents)
        raise
    # A renamed layer fails the checksum too, but its name is the better explanation.
    params = fit_params(agent, contents.arrays, f"The parameters in {path}")
    tensor_file.check(path, contents)
    origin = contents.header["origin"]
    for wrapper in origin.get("unsaved_wrappers", ()):
        notice(
            f"this policy learnt behind the wrapper {wrapper}, whose state the file does not hold. "
            "If that normalised the observations, the policy now sees other inputs. Train without "
            "it, with the agent's normalize_observations."
        )
    return (TeamPolicy if isinstance(agent, Team) else Policy)(agent, params, origin)
