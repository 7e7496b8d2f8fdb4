"""`!command`, and the magics that run programs or handle files."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys

from .. import evaluate
from . import pip
from .common import Call, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Linux takes 128 KiB in one argument.
_LONGEST_ARGUMENT = 30_000


class Lines(list):  # type: ignore[type-arg]
    """What `x = !command` gives, with the attributes of IPython's `SList`."""

    s = spstr = property(" ".join)
    n = nlstr = property("\n".join)
    l = property(list)  # noqa: E741

    def grep(self, pattern: str, prune: bool = False) -> Lines:
        return Lines(line for line in self if bool(re.search(pattern, line, re.IGNORECASE)) != prune)

    def fields(self, *columns: int) -> list[Any]:
        rows = [line.split() for line in self]
        picked = (" ".join(row[at] for at in columns if -len(row) <= at < len(row)) for row in rows)
        return Lines(filter(None, picked)) if columns else rows


def _bash() -> str:
    return evaluate.standard("shutil").which("bash") or "sh"


def _run(call: Call, argv: list[str], **options: Any) -> subprocess.CompletedProcess[bytes]:
    """The program writes where the cell does. A stream that the cell has replaced gets it at the end."""
    moved = [name for name in ("stdout", "stderr") if getattr(sys, name) is not getattr(sys, f"__{name}__")]
    moved = [name for name in moved if name not in options]
    call.shell.notebook.order.send()
    done = subprocess.run(argv, **options, **dict.fromkeys(moved, subprocess.PIPE))  # type: ignore[call-overload]
    call.shell.notebook.order.send()
    for name in moved:
        getattr(sys, name).write(getattr(done, name).decode(errors="replace"))
    call.namespace["_exit_code"] = done.returncode
    return done  # type: ignore[no-any-return]


def _system(call: Call, command: str) -> None:
    def run(command: str) -> int:
        return _run(call, [_bash(), "-c", command]).returncode

    def ask(requirements: list[str]) -> Any:
        return call.shell.notebook.ask({"op": "install", "requirements": requirements})

    call.namespace["_exit_code"] = 0
    if not pip.intercept(command, ask, run):
        run(command)


def system(call: Call) -> None:
    _system(call, call.expanded())


def getoutput(call: Call) -> Lines:
    """Run a command, and give its output as a list of lines."""
    done = _run(call, [_bash(), "-c", call.body or call.expanded()], stdout=-1, stderr=subprocess.STDOUT)
    return Lines(done.stdout.decode(errors="replace").splitlines())


def _program(call: Call) -> None:
    """Run the program of this name."""
    _system(call, f"{'ls -F' if call.name == 'ls' else call.name} {call.expanded()}")


def _pip(call: Call) -> None:
    """Run pip. `%pip install NAME` has the host install it, if the caller allows that."""
    _system(call, f"{shlex.quote(sys.executable)} -m pip {call.expanded()}")


def _script(call: Call) -> None:
    """Run the cell with this program. --out NAME and --err NAME keep its output in variables."""
    words = call.words()
    kept = {}
    for flag, stream in (("--out", "stdout"), ("--err", "stderr")):
        if flag in words[:-1]:
            at = words.index(flag)
            kept[stream] = words[at + 1]
            del words[at : at + 2]
    may_fail = "--no-raise-error" in words
    program = {"script": [], "python": [sys.executable], "python3": [sys.executable], "bash": [_bash()]}
    argv = [*program.get(call.name, [call.name]), *(word for word in words if word != "--no-raise-error")]
    if not argv:
        raise UsageError("%%script: name a program, as in %%script bash.")
    options: dict[str, Any] = dict.fromkeys(kept, subprocess.PIPE)
    if call.name in ("bash", "sh") and len(argv) == 1 and len(call.body) < _LONGEST_ARGUMENT:
        # On stdin, the rest of it would be eaten by the first command that reads.
        done = _run(call, [*argv, "-c", "\n" * call.frame.f_lineno + call.body], **options)
    else:
        done = _run(call, argv, input=call.body.encode() + b"\n", **options)
    for stream, name in kept.items():
        call.namespace[name] = getattr(done, stream).decode(errors="replace")
    if done.returncode and not may_fail:
        raise subprocess.CalledProcessError(done.returncode, f"%%{call.name}")


def _writefile(call: Call) -> None:
    """Write the cell to a file. -a appends."""
    options, words = call.options("a", "append")
    if len(words) != 1:
        raise UsageError(f"%%{call.name}: name one file. Put a name with spaces in quotes.")
    path = os.path.expanduser(words[0])
    verb = "Writing" if not os.path.exists(path) else "Appending to" if options else "Overwriting"
    data = (call.body if call.body.endswith("\n") else f"{call.body}\n").encode()
    with open(path, "ab" if options else "wb") as file:
        file.write(data)
    print(verb, path)


def _cd(call: Call) -> None:
    """Change the directory of this and later cells. `-` goes back, and -q says nothing."""
    options, words = call.options("q")
    path, before = " ".join(words) or "~", os.getcwd()
    os.chdir(os.environ.get("OLDPWD", ".") if path == "-" else os.path.expanduser(path))
    os.environ["OLDPWD"] = before
    if not options:
        print(os.getcwd())


def _pwd(call: Call) -> str:
    """Give the current directory."""
    return os.getcwd()


def _env(call: Call) -> object:
    """Give all the environment's variables, or NAME; or set one with NAME=VALUE."""
    name, *value = re.split(r"\s*=\s*|\s+", call.expanded().strip(), maxsplit=1)
    if not name:
        return dict(os.environ)
    if value:
        os.environ[name] = value[0]
        print(f"env: {name}={value[0]}")
        return None
    if name not in os.environ:
        raise UsageError(f"%{call.name}: {name} is not set.")
    return os.environ[name]


def _run_file(call: Call) -> None:
    """Run a Python file, or with -m a module, and keep what it defines. With -i it sees the cells' names."""
    words = call.words()
    flag = words.pop(0) if words[:1] in (["-i"], ["-m"]) else ""
    if not words or words[0].startswith("-"):
        raise UsageError("%run: write it like %run [-i] FILE [ARGUMENTS], or %run -m MODULE [ARGUMENTS].")
    runpy, path = evaluate.standard("runpy"), words[0]
    path += ".py" * (flag != "-m" and not os.path.exists(path) and os.path.exists(f"{path}.py"))
    before = sys.argv, sys.path
    sys.argv, sys.path = words, [os.path.dirname(os.path.abspath(path)), *sys.path]
    try:
        run = runpy.run_module if flag == "-m" else runpy.run_path
        names = run(path, call.namespace if flag == "-i" else None, "__main__")
        call.namespace.update({name: value for name, value in names.items() if not name.startswith("__")})
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        sys.argv, sys.path = before


LINE_MAGICS: dict[str, Callable[[Call], object]] = {
    **dict.fromkeys(("ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir", "uv"), _program),
    **dict.fromkeys(("sx", "system"), getoutput),
    **dict.fromkeys(("env", "set_env"), _env),
    "pip": _pip,
    "cd": _cd,
    "pwd": _pwd,
    "run": _run_file,
}
CELL_MAGICS: dict[str, Callable[[Call], object]] = {
    **dict.fromkeys(("bash", "sh", "script", "python", "python3", "perl", "ruby"), _script),
    **dict.fromkeys(("writefile", "file"), _writefile),
    **dict.fromkeys(("sx", "system", "!"), getoutput),
}
