import pytest

from isolate.integrations import _needs_extra


def test_a_missing_framework_gives_the_install_command():
    with (
        pytest.raises(ImportError, match=r"'absent'.*pip install 'isolate-sandbox\[some\]'"),
        _needs_extra("some"),
    ):
        import absent  # noqa: F401
