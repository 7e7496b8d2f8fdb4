import subprocess
import sys

ISOLATE = [sys.executable, "-m", "isolate"]


def isolate(*arguments, input=b"", **options):
    """Run the command as a user would, and return the finished process."""
    return subprocess.run([*ISOLATE, *map(str, arguments)], input=input, capture_output=True, **options)
