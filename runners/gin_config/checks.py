"""Finds the mistakes in bindings that show before anything is built."""

from collections.abc import Sequence

import gin

from agents.errors import InputError, suggest
from agents.settings import gin_internals
from runners.gin_config import bindings, expansion, suggestions
from runners.gin_config.statements import Binding, selector_of


def check_parameter(binding: Binding) -> None:
    if not bindings.can_bind(selector_of(binding.owner), binding.name):
        raise binding.mistake(suggestions.for_parameter(binding))


def check_values(read: Sequence[Binding]) -> None:
    """Checks the macros, references and limits, once gin has all of these bindings."""
    defined = {binding.macro_name for binding in read if not binding.name}
    used = {ref.config_key[0] for ref in gin.config.iterate_references([b.value for b in read])}
    strays = [b for b in read if not b.name and b.file is None and b.macro_name not in used]
    parameters = suggestions.all_parameters() if strays else set()
    for binding in strays:
        if binding.owner in parameters:
            cure = suggestions.elsewhere(binding, binding.owner)
            raise binding.mistake(f"{binding.owner} needs its class in front. {cure}")
    for target, values in list(gin_internals.BINDINGS.items()):
        for name, value in values.items():
            for reference in gin.config.iterate_references(value):
                macro, kind = reference.config_key
                if kind == bindings.MACRO and macro not in defined:
                    cure = suggest(macro, defined) if defined else f"Bind it: {macro} = ..."
                    raise InputError(f"The macro %{macro} is never given a value. {cure}")
                if (macro, kind) == ("gin.REQUIRED", bindings.CONSTANT):
                    key = bindings.key(target, name)
                    raise InputError(f"{key} is %gin.REQUIRED. Bind it to a value.")
    expansion.check()
