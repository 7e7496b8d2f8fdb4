"""`python -m tools.fuzz [SECONDS] [TARGET...]` runs each under atheris, and keeps the inputs that fail."""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["isolate"]):
    from .targets import TARGETS


def fuzz(name, *flags):
    atheris.Setup([name, *flags], TARGETS[name].check)
    atheris.Fuzz()


def survives(name, seconds):
    """In a process of its own, since libFuzzer exits when it is done."""
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(TARGETS[name].seeds):
            Path(corpus, str(number)).write_bytes(seed)
        flags = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192"]
        flags.append(f"-artifact_prefix={tempfile.gettempdir()}/isolate-fuzz-{name}-")
        argv = [sys.executable, "-m", __package__, "--one", name, corpus, *flags]
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    lines = done.stdout.splitlines()
    print(f"{name}:", "\n".join(line[:300] for line in lines[-40 if done.returncode else -1 :]), flush=True)
    return not done.returncode


def main(words):
    if words[:1] == ["--one"]:
        return fuzz(*words[1:])
    seconds = int(words.pop(0)) if words and words[0].isdigit() else 30
    if not set(words) <= TARGETS.keys():
        return f"The targets are: {', '.join(TARGETS)}"
    failed = [name for name in words or TARGETS if not survives(name, seconds)]
    return f"Failed: {', '.join(failed)}" if failed else 0


sys.exit(main(sys.argv[1:]))
