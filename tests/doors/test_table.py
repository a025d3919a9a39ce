"""Every feature trains through every door, and resumes exactly after a signal."""

import pytest

from tests.doors.doors import DOORS
from tests.doors.features import FEATURES
from tests.doors.table import Table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return Table(tmp_path_factory)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_through_a_door(table, feature, door, tmp_path):
    table.check(FEATURES[feature], DOORS[door], tmp_path / "run")
