import sys

import pytest

from agents.errors import InputError
from runners.support import extras


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a library, beside a `slow_plots` that it can import."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_plots.py").write_text("COLOUR = 'red'")
    yield (tmp_path / "some_library.py").write_text
    for name in "slow_plots", "some_library":
        sys.modules.pop(name, None)


def require():
    return extras.require("some_library", "some", "Drawing", deferred=["slow_plots"])


def test_a_deferred_module_loads_at_its_first_use(library):
    library("import slow_plots as plots")
    loaded = require()
    assert "slow_plots" not in sys.modules
    assert loaded.plots.COLOUR == sys.modules["slow_plots"].COLOUR == "red"


def test_a_deferred_module_can_be_used_during_the_import(library):
    library("from slow_plots import COLOUR")
    assert require().COLOUR == "red"


def test_a_module_that_is_already_loaded_is_not_deferred(library):
    library("import slow_plots as plots")
    import slow_plots

    assert require().plots is slow_plots is sys.modules["slow_plots"]


def test_a_failed_import_names_the_extra_and_leaves_nothing_behind(library):
    library("import slow_plots, not_installed")
    with pytest.raises(InputError, match=r"Drawing needs the 'some' extra"):
        require()
    assert "slow_plots" not in sys.modules


def test_a_library_that_fails_to_import_is_named_with_the_cause(library):
    library("from os import a_name_that_has_gone")
    with pytest.raises(InputError, match=r"a_name_that_has_gone.*\n.*needs the 'some' extra"):
        require()
