import os
import subprocess
import sys

import pytest

# Linux refuses a splice to a file that is open for appending, as some file systems refuse any.
MOVE = """
import sys
from isolate.guest.splicing import move_from_stdin
with open(sys.argv[1], sys.argv[2]) as file:
    move_from_stdin(file.fileno(), int(sys.argv[3]))
"""


@pytest.mark.parametrize("mode", ["wb", "ab"], ids=["spliced", "refused"])
def test_all_of_the_content_arrives_or_it_is_an_error(tmp_path, mode):
    data = os.urandom(1_500_000)

    def move(name, size):
        command = [sys.executable, "-c", MOVE, tmp_path / name, mode, str(size)]
        return subprocess.run(command, input=data, capture_output=True, check=False).stderr

    assert move("whole", len(data)) == b""
    assert (tmp_path / "whole").read_bytes() == data
    assert b"cut short" in move("short", len(data) + 1)
