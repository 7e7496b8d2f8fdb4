"""Run a mode's jobs side by side, or hand the arguments to nox. Either way, end with the count."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import IO

from . import say, tally
from .jobs import MODES, Job

NOX = [sys.executable, "-m", "nox"]


def run(job: Job, output: IO[bytes] | None = None) -> list[tally.Outcome]:
    # Not in TMPDIR, which may be root's alone. The ordinary user writes too; nobody else has the name.
    with tempfile.TemporaryDirectory(prefix="isolate-tally-", dir="/tmp") as folder:
        os.chmod(folder, 0o711)
        path = Path(folder, os.urandom(16).hex())
        path.touch()
        path.chmod(0o666)
        env = {**os.environ, tally.VARIABLE: str(path)}
        for arguments in job:
            before = len(tally.read(path))
            status = subprocess.run([*NOX, *arguments], env=env, stdout=output, stderr=output).returncode
            if status and not any(outcome.kind == "failed" for outcome in tally.read(path)[before:]):
                tally.record(path, tally.Outcome("failed", " ".join(["nox", *arguments])))
            if status == 130:  # nox was interrupted
                break
        return tally.read(path)


def run_unseen(name: str, job: Job) -> tuple[list[tally.Outcome], Path, float]:
    log, began = Path(f".nox/{name}.log"), time.monotonic()
    say(f"Starting {name}, with its output in {log}")
    with log.open("wb") as file:
        outcomes = run([["--reuse-venv=always", "--no-install", *call] for call in job], file)
    return outcomes, log, time.monotonic() - began


def run_side_by_side(jobs: dict[str, Job]) -> dict[str, list[tally.Outcome]]:
    # Installs come first, so that no job changes a venv that another uses, and no deadline covers a download.
    sessions = list(dict.fromkeys(call[1] for job in jobs.values() for call in job))
    began = time.monotonic()
    results = {"install": [o for o in run([["--install-only", "-s", *sessions]]) if o.kind == "failed"]}
    say(f"Installing took {time.monotonic() - began:.0f} s")
    times = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
        try:
            names = {cores.submit(run_unseen, name, job): name for name, job in jobs.items()}
            for done in as_completed(names):
                results[names[done]], log, times[names[done]] = done.result()
                print(log.read_text(errors="replace"), flush=True)
        finally:
            cores.shutdown(cancel_futures=True)
    each = ", ".join(f"{name} {seconds:.0f}" for name, seconds in times.items())
    say(f"The run took {time.monotonic() - began:.0f} s: {each}")
    return results


def main(arguments: list[str]) -> int:
    first, *names = arguments or ["--ci"]
    if first.startswith("--") and (jobs := MODES.get(first[2:])):
        if unknown := set(names) - jobs.keys():
            sys.exit(
                f"{first} has no job {', '.join(sorted(unknown))}. Name some of {', '.join(jobs)}, or none."
            )
        results = run_side_by_side({name: job for name, job in jobs.items() if name in names or not names})
    else:
        results = {"nox": run([arguments])}
    print(*tally.summary(results), sep="\n")
    return int(any(outcome.kind == "failed" for outcomes in results.values() for outcome in outcomes))


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
