"""Every feature trains through every door, and resumes exactly after a signal."""

import pytest

from runners.drivers.compiled import CompiledDriver
from runners.experiment.building import build
from tests.doors.doors import DOORS
from tests.doors.features import FEATURES
from tests.doors.table import Table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return Table(tmp_path_factory)


@pytest.fixture(autouse=True)
def share_programs(feature, monkeypatch):
    """A row's runs share their programs, as they do on the host and on gymnax.

    Those of `jax` are traced anew at each start and resume, like any on a user's environment.
    """

    def name_environments(spec, parts):
        for driver in (parts.driver, parts.evaluation and parts.evaluation.driver):
            if isinstance(driver, CompiledDriver):
                driver.name = str((feature, spec.environment, spec.evaluation))

    if feature != "jax":
        monkeypatch.setattr(build, "_name_environments", name_environments)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_through_a_door(table, feature, door, tmp_path):
    table.check(FEATURES[feature], DOORS[door], tmp_path / "run")
