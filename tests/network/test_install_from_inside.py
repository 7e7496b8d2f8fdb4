import time

import pytest

from tests.waiting import seconds


@pytest.fixture
def sb(make):
    return make(allow_install=True)


def test_the_ways_to_say_it(sb, index):
    for name in "abc":
        index.add(name, "1.0")
    sb.files.write_bytes("needs.txt", b"\xef\xbb\xbfb>=1  # why\r\n\r\nc\r\n")
    result = sb.run("""import sys
!{sys.executable} -m pip install --quiet -U a>=1 2>&1 | head -1
!pip3 install -r needs.txt
pip install a
import a, b, c
""")
    assert result.check().stdout.splitlines() == [
        "Successfully installed a-1.0",
        "Successfully installed b-1.0 c-1.0",
        "Requirement already satisfied: a",
    ]
    assert sb.run("import a", fresh=True).ok


def test_only_names_reach_the_index(sb, index, tmp_path):
    for words in (f"--index-url {index.url}/x a", "-e .", tmp_path, f"'a @ {index.url}/a.whl'", "a" * 201):
        assert "Nothing was installed" in sb.run(f"%pip install {words}").error.message
    assert index.server.seen == []


def test_pips_words_go_to_the_caller_and_not_to_the_code(sb, index):
    result = sb.run("%pip install absent")
    assert (result.error.message, "No matching distribution" in result.hint) == (
        "Could not install absent.",
        True,
    )
    assert "%pip install" in sb.run("import absent_too").hint


def test_the_cells_timeout_ends_an_install(sb, index):
    index.server.routes["/simple/slow/"] = lambda request: time.sleep(seconds(4))
    sb.run("kept = 1\n!true")
    assert sb.run("%pip install slow\nkept = 2", timeout=1).reason in ("timeout", "exception")
    assert sb.run("kept").value == 1
