import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate.plan.layout import ancestors
from isolate.plan.patterns import doubt, is_match, matches
from tests.host import plant

FILES = ["top.pem", "a/.env", "a/b/c.pem", "a/b/a", "secrets/key", "b/[x]"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("patterns") / "project", dict.fromkeys(FILES, ""))


@pytest.mark.parametrize(
    ("pattern", "likely"),
    [
        ("**.pem", "**/*.pem"),
        ("**.key", "**/*.key"),
        (".env", "**/.env"),
        ("a\\.env", "a/.env"),
        ("project/secrets", "secrets"),
        ("secrets ", "secrets"),
        ("SECRETS", "secrets"),
        ("secret", "secrets"),
    ],
)
def test_the_likely_pattern(project, pattern, likely):
    assert doubt(project, pattern, matches(project, pattern)).endswith(f"Did you mean {likely!r}?")


def test_no_guess_is_made_up_and_a_sound_pattern_raises_no_doubt(project):
    assert doubt(project, "absent", set()) == f"matches nothing in {project}."
    assert [doubt(project, each, matches(project, each)) for each in ("*.pem", "**/*.pem", "a/**")] == [
        None
    ] * 3


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from(["**", "*", "a", "b", "*.pem", ".env", "[x]"]), min_size=1, max_size=4))
def test_a_path_is_hidden_in_a_snapshot_exactly_if_on_the_host(project, parts):
    pattern = "/".join(parts)
    found = matches(project, pattern)
    for path in FILES if "" not in found else ():
        steps = (path, *ancestors(path))
        assert any(is_match(step, pattern) for step in steps) == (not found.isdisjoint(steps))
