import subprocess
import sys

import pytest

CODE = """
import os
from isolate.shared import libc
{change}
for fd in range(3, 9):
    os.dup2(1, fd)
libc.close_all_but(0, 1, 2, 4, 7)
print([fd for fd in range(9) if os.path.exists(f"/proc/self/fd/{{fd}}")])
"""


@pytest.mark.parametrize(
    "change", ["del os.closerange", "libc._CLOSE_RANGE = -1"], ids=["by one call", "on an old kernel"]
)
def test_only_the_kept_descriptors_stay_open(change):
    output = subprocess.check_output([sys.executable, "-c", CODE.format(change=change)], text=True)
    assert output == "[0, 1, 2, 4, 7]\n"
