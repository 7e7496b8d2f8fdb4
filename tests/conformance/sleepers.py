"""Idle processes that a test can tell from all others."""

import random

from tests.waiting import eventually

_COUNT = """
import glob
def arguments(path):
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
print(sum(arguments(path) == wanted for path in glob.glob("/proc/[0-9]*/cmdline")))
"""


class Sleeper:
    """As text it is a `sleep` command, with a duration of its own."""

    def __init__(self):
        self.argv = ["sleep", f"600.{random.randrange(10**9)}"]

    def __str__(self):
        return " ".join(self.argv)

    def count(self, sandbox):
        wanted = "\0".join([*self.argv, ""]).encode()
        return int(sandbox.run(_COUNT, fresh=True, variables={"wanted": wanted}).check().stdout)

    def appears(self, sandbox, count=1):
        return eventually(lambda: self.count(sandbox) == count)
