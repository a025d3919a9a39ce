"""Rewrites bindings from Dopamine's vocabulary into ours.

Its names work anywhere. A file that imports it also gets its silent defaults, and its rule on which
classes' bindings reach an agent.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import gin

from agents.agent import AGENTS
from agents.errors import InputError, notice, suggest
from agents.settings import MOST_LAYERS, Count, Natural, NonNegative, Size, normalise
from runners.gin_config import bindings, limits
from runners.gin_config.bindings import Binding, is_registered, reference, selector_of
from runners.gin_config.dopamine import ppo
from runners.gin_config.dopamine import vocabulary as words
from runners.gin_config.dopamine.vocabulary import Built, Kind

_AGENT_NAME = "create_agent.agent_name"
_Depth = Annotated[Count, MOST_LAYERS]


class Translation:
    """Serves one load. The parser asks it about names, and then hands it all the bindings."""

    def __init__(self) -> None:
        self._importers: set[str | None] = set()
        self._imported: set[str] = set()  # The words in the names of Dopamine's modules.
        self._implied: words.Defaults = {}
        self._read: Sequence[Binding] = ()
        self._macros: dict[str, Any] = {}
        self._last: dict[str, Binding] = {}
        self._binds_replay_buffer = self._anneals = False

    def takes_import(self, module: str, file: str | None) -> bool:
        parts = module.split(".")
        if parts[0] != words.PACKAGE:
            return module in words.NEEDLESS_IMPORTS
        if "labs" in parts and words.ATARI_100K not in parts:
            raise InputError(words.OUT_OF_SCOPE_MESSAGE)
        self._importers.add(file)
        self._imported.update(parts)
        return True

    def owner(self, name: str) -> str | None:
        plain = _foreign(name)
        plain = words.TWINS.get(plain, plain)
        return plain if plain in words.OWNERS else None

    def reference(self, name: str, scope: str) -> Any:
        plain = _foreign(name)
        if plain in words.REFERENCES:
            return self._build(words.REFERENCES[plain], scope)
        return words.EPSILON_FUNCTIONS.get(plain)

    def constant(self, name: str, file: str | None) -> Any:
        may_be_theirs = "." in name or file in self._importers
        return words.CONSTANTS.get(_foreign(name)) if may_be_theirs else None

    def _build(self, built: Built, scope: str = "") -> Any:
        self._implied.update(built.defaults)
        return reference(built.owner, built.is_called, scope)

    def translate(self, read: Sequence[Binding]) -> list[Binding]:
        """Returns the silent defaults and then these bindings, all in our names."""
        self._read = read
        self._macros = {f"%{macro.macro_name}": macro.value for macro in read if not macro.name}
        self._last = {
            binding.name: binding
            for binding in read
            if words.OWNERS.get(binding.owner, "ReplayBuffer") != "ReplayBuffer"
        }
        self._binds_replay_buffer = any(
            binding.owner == "ReplayBuffer" and self._is_theirs(binding) for binding in read
        )
        names = [binding for binding in read if binding.key == _AGENT_NAME and not binding.scope]
        chosen, in_files = self._value(names), self._value([b for b in names if b.file])
        # A file keeps the meaning that it has for its own agent if the command line picks another.
        written_for = self._kind(in_files if in_files or self._is_atari_100k else chosen)
        kind = written_for if str(chosen) in AGENTS else self._kind(chosen) or written_for
        agent_name = self._agent_name(chosen, written_for)
        is_full = kind is not None and words.FULL_RAINBOW_CLASSES[0] in kind.classes
        is_noisy = is_full and kind is not words.SPR_KIND and self._is_on("noisy", written_for)
        is_ppo = kind is words.KINDS["ppo"]
        self._anneals = is_ppo and bool(self._setting("anneal_learning_rate", False))
        # Full Rainbow's switches make these moot in a file.
        moot = {"epsilon_fn", "epsilon_train"} if is_noisy else set()
        moot |= {"num_atoms", "vmin", "vmax"} if is_full and agent_name == "dqn" else set()

        translated: list[Binding] = []
        idle: dict[str, None] = {}
        for binding in read:
            if not is_ppo:
                self._refuse_switch_of_ppo(binding)
            ours = list(self._rewrite(binding, agent_name))
            is_moot = binding.name in moot and binding.file and binding.owner in words.AGENT_CLASSES
            is_read = binding.name in ("distributional", "target_update_type")
            is_taken = ours or is_read or (is_ppo and binding.name in words.READ_FOR_PPO)
            if is_taken and not is_moot and self._reaches(binding, written_for):
                translated += ours
            else:
                idle[binding.key] = None
        if idle:
            notice(f"these bindings from Dopamine have no effect: {', '.join(idle)}.")

        defaults = {
            **(words.EXPERIMENT_DEFAULTS if self._importers else {}),
            **(words.CONTINUOUS_DEFAULTS if words.CONTINUOUS in self._imported else {}),
            **({**kind.defaults, _AGENT_NAME: agent_name} if kind else {}),
            **(words.NOISY_DEFAULTS if is_noisy else {}),
            **self._implied,
            **(ppo.implied(self._setting, "game_name" in self._last) if is_ppo else {}),
        }
        return self._renew_environment([*map(_default, defaults, defaults.values()), *translated])

    @property
    def _is_atari_100k(self) -> bool:
        return words.ATARI_100K in self._imported

    def _is_theirs(self, binding: Binding) -> bool:
        return binding.file is not None and binding.file in self._importers

    def _value(self, candidates: Sequence[Binding], default: Any = None) -> Any:
        """Returns the value of the last of these bindings, or of the macro that it names."""
        value = candidates[-1].value if candidates else default
        # A longer chain, or a cycle, is refused once all is bound.
        for _ in range(limits.DEEPEST_NESTING):
            if not isinstance(value, gin.config.ConfigurableReference):
                break
            value = self._macros.get(repr(value), value)
        return value

    def _setting(self, name: str, default: Any) -> Any:
        return self._value([self._last[name]]) if name in self._last else default

    def _kind(self, agent_name: Any) -> Kind | None:
        if agent_name is None:
            if words.SPR in self._imported:
                return words.SPR_KIND
            return words.ATARI_100K_KIND if self._is_atari_100k else None
        kind = words.KINDS.get(str(agent_name))
        return kind if kind and (self._importers or kind.agent_name != agent_name) else None

    def _agent_name(self, chosen: Any, written_for: Kind | None) -> Any:
        name = kind.agent_name if (kind := self._kind(chosen)) else chosen
        is_distributional = self._is_on("distributional", written_for)
        if written_for is words.SPR_KIND and not is_distributional:
            raise InputError("SPR is always distributional here. Set distributional to True.")
        return "dqn" if name == "rainbow" and not is_distributional else name

    def _is_on(self, name: str, kind: Kind | None) -> bool:
        switches = [b for b in self._read if b.name == name and b.owner in words.AGENT_CLASSES]
        return bool(self._value([b for b in switches if self._reaches(b, kind)], True))

    def _reaches(self, binding: Binding, kind: Kind | None) -> bool:
        """Returns whether the binding had an effect on this agent in Dopamine."""
        owner = binding.owner
        if kind is None or not self._is_theirs(binding):
            return True
        if owner in words.FORMER_REPLAYS:
            return owner in kind.classes and not self._binds_replay_buffer
        if words.AGENT_CLASSES.get(owner) == owner:
            return owner in kind.classes or binding.name not in words.TENSORFLOW_AGENT_PARAMETERS
        if owner in words.AGENT_CLASSES or owner in words.REPLAYS:
            return owner in kind.classes and binding.key not in kind.unreached
        return binding.key not in kind.unreached

    def _refuse_switch_of_ppo(self, binding: Binding) -> None:
        is_switch = binding.owner in words.OWNERS and binding.name in words.PPO_SWITCHES
        if is_switch and self._value([binding]):
            raise binding.mistake(words.PPO_SWITCHES[binding.name])

    def _rewrite(self, binding: Binding, agent_name: Any) -> Iterator[Binding]:
        owner, name = binding.owner, binding.name
        if not name or owner not in words.OWNERS:
            yield binding
            return
        if binding.key == "SACAgent.target_update_type" and self._value([binding]) != "soft":
            raise binding.mistake("SAC's targets always move by `tau` here. Bind this to 'soft'.")
        if owner in words.FULL_RAINBOW_CLASSES and name == "distributional":
            normalise(binding.key, bool, self._value([binding]))
            return
        is_renamed = binding.key == _AGENT_NAME and self._value([binding]) != agent_name
        value = agent_name if is_renamed and not binding.scope else self._convert(binding)
        keys = words.PARAMETERS.get(owner, {}).get(name, (name,))
        if self._anneals and binding.key == "create_optimizer.learning_rate":
            keys = ("LinearSchedule.start",)
        for key in keys:
            our_owner, _, our_name = key.rpartition(".")
            our_owner = our_owner or self._our_owner(binding, our_name, agent_name)
            yield binding._replace(
                owner=our_owner, name=our_name, value=value, is_quiet=len(keys) > 1
            )

    def _our_owner(self, binding: Binding, name: str, agent_name: Any) -> str:
        owner, ours = binding.owner, words.OWNERS[binding.owner]
        is_of_agent = owner in words.AGENT_CLASSES
        if not (is_of_agent and name in bindings.parameters(selector_of("DQNAgent"))):
            return ours
        # On the class that defines it, as in a preset, a later file can override it by any name.
        if self._is_theirs(binding):
            return "DQNAgent"
        if owner in words.FULL_RAINBOW_CLASSES and agent_name != "rainbow":
            return "DQNAgent"
        # TensorFlow's IQN is a kind of Rainbow.
        is_tensorflow_style = binding.file is None or bool(self._importers)
        if owner == "RainbowAgent" and agent_name == "implicit_quantile" and is_tensorflow_style:
            return "ImplicitQuantileAgent"
        return ours

    def _convert(self, binding: Binding) -> Any:
        """Returns the value in the form that our parameter takes."""
        if words.OWNERS[binding.owner] == binding.owner and binding.owner not in words.NAMESAKES:
            return binding.value
        match binding.name, self._value([binding]):
            case "optimizer", str(name):
                if name not in words.JAX_OPTIMIZERS:
                    cure = suggest(name, words.JAX_OPTIMIZERS)
                    raise binding.mistake(f"There is no optimizer {name!r} here. {cure}")
                return self._build(words.JAX_OPTIMIZERS[name])
            case "vf_coefficient", weight:
                # Dopamine's loss is half the squared error.
                return normalise(binding.key, NonNegative, weight) / 2
            case "mse_loss", is_squared:
                return "mse" if normalise(binding.key, bool, is_squared) else "huber"
            case "min_vals" | "max_vals", None:
                return ()
            case "seed", None:
                return 0
            case "max_noops", steps if binding.owner in words.EVALUATING_RUNNERS:
                return normalise(binding.key, Natural, steps) * words.FRAMES_PER_STEP
            case "hidden_units" | "num_layers", value:
                normalise(binding.key, Count, value)
                width = words.OTHER_WIDTHS.get(binding.owner, words.DENSE_WIDTH)
                width = self._setting("hidden_units", width)
                depth = self._setting("num_layers", words.DENSE_DEPTH)
                width = normalise(f"{binding.owner}.hidden_units", Size, width)
                depth = normalise(f"{binding.owner}.num_layers", _Depth, depth)
                return (width,) * depth
        return binding.value

    def _renew_environment(self, ours: list[Binding]) -> list[Binding]:
        names, versions = (
            [b for b in ours if b.key == f"create_gym_environment.{name}" and not b.scope]
            for name in ("environment_name", "version")
        )
        name = str(self._value(names))
        old = name if "-v" in name else f"{name}-{self._value(versions)}"
        retired = words.RETIRED_ENVIRONMENTS | (words.RETIRED_MUJOCO if self._importers else {})
        if (version := retired.get(old)) is None:
            return ours
        new = f"{old.rpartition('-')[0]}-{version}"
        notice(f"Gymnasium has retired {old}, so this run uses {new}.")
        if old == name:
            return [*ours, names[-1]._replace(value=new)]
        return [*ours, versions[-1]._replace(value=version)]


def _foreign(name: str) -> str:
    """Returns a name without its modules if it may be Dopamine's, and otherwise ''."""
    *modules, plain = name.split(".")
    if is_registered(name):
        return ""
    return plain if words.MODULE_WORDS.issuperset(modules) else ""


def _default(key: str, value: Any) -> Binding:
    owner, _, name = key.partition(".")
    value = reference(value.owner, value.is_called) if isinstance(value, Built) else value
    return Binding("", owner, name, value, is_quiet=True, written_owner=owner)
