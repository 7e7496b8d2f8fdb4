"""Control files, read and written in three system calls each."""

from __future__ import annotations

import os


def read(directory: str, name: str) -> str:
    """Read a file of settings or counters. Lists of processes can be longer: see `members`."""
    fd = os.open(f"{directory}/{name}", os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(fd, 16384).decode()
    finally:
        os.close(fd)


def write(directory: str, name: str, value: int | str) -> None:
    path = f"{directory}/{name}"
    fd = os.open(path, os.O_WRONLY | os.O_CLOEXEC)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)


def write_if_present(directory: str, name: str, value: int | str) -> bool:
    """Write a file that only some kernels have, and say whether this one does."""
    try:
        write(directory, name, value)
    except FileNotFoundError:
        return False
    return True


def counters(directory: str, name: str) -> dict[str, int]:
    words = read(directory, name).split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def members(directory: str) -> list[int]:
    """List a group's processes. Those outside our PID namespace show as 0."""
    with open(f"{directory}/cgroup.procs", "rb") as file:
        return [int(line) for line in file]
