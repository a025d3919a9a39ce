import pytest

from tests import support
from tests.release import surface


@pytest.fixture(scope="module")
def present():
    result = support.run_python("-m", "tests.release.surface")
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines())


def test_nothing_that_was_released_is_gone(present):
    assert sorted(surface.broken(surface.recorded(), present)) == []


def test_all_that_is_public_is_recorded(present):
    new = sorted(present - surface.recorded())
    assert new == [], "If these are meant to be public: python -m tests.release.surface --record"


def test_only_an_optional_argument_at_the_end_keeps_every_line():
    released = set(surface.arguments("f", lambda a, b=1: None))
    assert released < set(surface.arguments("f", lambda a, b=1, c=2: None))
    for broken in (lambda a: 0, lambda a, b: 0, lambda a, c=2, b=1: 0, lambda a, b=1, *, c: 0):
        assert surface.broken(released, set(surface.arguments("f", broken)))
    assert not surface.broken(released, set(surface.arguments("f", lambda a=0, b=1: None)))


def test_the_reference_is_up_to_date():
    result = support.run_python("docs/write_reference.py")
    page = (support.ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert result.stdout == page, "Run: python docs/write_reference.py > docs/reference.md"
