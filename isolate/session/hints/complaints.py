"""Reading what a failed call wrote last. All of it is the guest's, so it is bounded, and proves nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import attrs

from ...result import Result

_TAIL, _LONGEST_LINE, _MOST_LINES, _MOST_PATHS = 8192, 1000, 20, 4

# How the C libraries, runtimes and common tools spell each kind of failure. The first that matches counts.
_SPELLINGS = {
    "module": r"No module named '?[\w.]+",
    "variable": r"^KeyError: '\w+'$|: unbound variable$|: parameter (null or )?not set",
    "program": r": (command )?not found$",
    "root": r"requires superuser privilege|superuser to (use |un)mount|are you root|only root (may|can)"
    r"|(must|needs?( to)?) (be|run|be run)( as)? root"
    r"|root privileges|^sudo: .*(no new privileges|uid 0|uid is not 0)",
    "unreachable": r"Network (is )?unreachable|E(NET|HOST)UNREACH|No route to host"
    r"|failure (in name resolution|resolving)"
    r"|Name or service not known|Name does not resolve|(Could not|unable to) resolve (host|name)"
    r"|EAI_AGAIN|\bENOTFOUND\b|UnknownHostException|no such host|failed to lookup address",
    "EROFS": r"Read-only file ?system|EROFS",
    "ENOSPC": r"No space left on device|ENOSPC|database or disk is full",
    "EAFNOSUPPORT": r"Address family not supported|EAFNOSUPPORT",
    "ECONNREFUSED": r"Connection refused|ECONNREFUSED|(Couldn't|Could not|Failed to) connect to"
    r"|Connect call failed",
    "EPERM": r"Operation not permitted|\bEPERM\b|Could not make .* writable by group",
    "EACCES": r"Permission denied|EACCES|AccessDeniedException|readonly database",
    "EAGAIN": r"Resource temporarily unavailable|EAGAIN|can't start new thread|Cannot fork|native thread",
    "EINVAL": r"Invalid argument|EINVAL",
    "ENOENT": r"No such file|ENOENT|FileNotFound|NoSuchFile|not found|does(n't| not) exist|non-?existent"
    r"|not a git repository|(cannot|can't|could not|unable to) (find|open|access|read)",
}
_KINDS = {kind: re.compile(spelling, re.IGNORECASE) for kind, spelling in _SPELLINGS.items()}
_FRAME = re.compile(r"\s+at \S")
# Source code that a compiler or Node quotes, the fields of Node's errors, and what a program got over.
_ASIDE = re.compile(r"\s*\d* +\|( |$)|\s+\w+: .*,$|\s+(code|path|syscall): |\s*[\^~{}\[\]]*$|.*\w+Warning: ")
_WARNING = re.compile(r"(\S+: )?warn(ing)?\b", re.IGNORECASE)
# With one of these, a program has said why it stopped. What came before is not the cause.
_VERDICT = re.compile(r"(Uncaught |E +)?[\w.]*(Error|Exception)(:|$)|\S+:\d+(:\d+)?: (fatal )?error\b")
_PIP_FOUND_NOTHING = "No matching distribution found"
_TRACEBACK = "Traceback (most recent call last):\n"
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n"
_PYTHON_FRAME = re.compile(r'^  File "(.*)", line \d+.*\n(?:    (.*)\n(?:    ([ ~^]+)\n)?)?', re.MULTILINE)
_QUOTES = "'\"`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_QUOTED = re.compile(rf"(?<!\w)[{_QUOTES}]([^{_QUOTES}]+)[{_QUOTES}]")
_ABSOLUTE = re.compile(rf"(?<![^\s=(])/[^\s{_QUOTES}:,;()]+")


@attrs.frozen
class Complaint:
    """One line that tells of a failure.

    Attributes:
        kind: An errno's name, another key of `_SPELLINGS`, or "".
        doing: The source code or stack frames that came with it.
        paths: What in it may be a path.
    """

    line: str
    kind: str
    doing: str
    paths: tuple[str, ...]

    def mentions(self, pattern: str) -> bool:
        """A word in a path does not count."""
        text = f"{_QUOTED.sub('', self.line)}\n{self.doing}"
        for path in self.paths:
            text = text.replace(path, "") if "/" in path or "." in path else text
        return re.search(pattern, text, re.IGNORECASE) is not None


def read(result: Result, code: str, english: Mapping[str, str]) -> Iterator[Complaint]:
    """The last comes first. `english` translates the C library's messages."""
    stream = result.stderr_bytes or (b"" if result.error else result.stdout_bytes)
    text = stream[-_TAIL:].decode(errors="replace")
    if result.error:
        traceback = result.error.traceback[-4 * _TAIL :]
        text = f"{text.partition(_TRACEBACK)[0]}\n{traceback}"
    text = "\n".join(line[:_LONGEST_LINE] for line in re.sub(r"\x1b\[[0-9;]*[mK]|\r", "", text).split("\n"))
    for translated, original in english.items():
        text = text.replace(translated, original)
    if result.error or _ends_in_traceback(text):
        for line, doing in _exceptions(text):
            yield _complaint(line, doing, code)
            if "CalledProcessError" in line:  # the child has said more
                yield from _of_programs(text.partition(_TRACEBACK)[0], code)
    else:
        yield from _of_programs(text, code)


def _ends_in_traceback(text: str) -> bool:
    frames = list(_PYTHON_FRAME.finditer(text))
    return bool(frames) and text[frames[-1].end() :].strip().count("\n") < 2


def _exceptions(text: str) -> Iterator[tuple[str, str]]:
    """The exception that ended the code, and those that it was raised from, each with what was running."""
    while True:
        text, _, traceback = text.rpartition(_TRACEBACK)
        frames = list(_PYTHON_FRAME.finditer(traceback))
        if not frames:
            return
        own = [frame for frame in frames if not re.search(r"/lib(64)?/python|-packages/|<frozen", frame[1])]
        doing = "\n".join(map(_marked_part, [*own[-1:], frames[-1]]))
        lines = traceback[frames[-1].end() :].split("\n")
        yield next((line for line in lines if line[:1].strip()), ""), doing
        if not text.rstrip().endswith(_CAUSED.rstrip()):
            return


def _marked_part(frame: re.Match[str]) -> str:
    source, marks = frame[2] or "", frame[3]
    return source[len(marks) - len(marks.lstrip()) : len(marks)] if marks else source


def _of_programs(text: str, code: str) -> Iterator[Complaint]:
    frames: list[str] = []
    count = 0
    for line in reversed(text.split("\n")):
        if _FRAME.match(line):
            frames.append(line)
        # pip gives its reason only in warnings, and curl the name of a file.
        elif not _ASIDE.match(line) and (
            not _WARNING.match(line) or _PIP_FOUND_NOTHING in text or "\ncurl: (23)" in text
        ):
            complaint = _complaint(line, "\n".join(frames), code)
            yield complaint
            frames, count = [], count + 1
            if count == _MOST_LINES or _VERDICT.match(line):
                return


def _complaint(line: str, doing: str, code: str) -> Complaint:
    for kind, spelling in _KINDS.items():
        if found := spelling.search(line):
            # Words that stand in the code itself are the code's, and not the system's.
            is_quoted = " " in found[0] and (found[0] in code or found[0] in doing)
            paths = _paths(line, spelling) or list(filter(str.isprintable, _QUOTED.findall(doing)))
            return Complaint(line, "" if is_quoted else kind, doing, tuple(paths[:_MOST_PATHS]))
    return Complaint(line, "", doing, ())


def _paths(line: str, spelling: re.Pattern[str]) -> list[str]:
    fields = re.sub(r" \([^()]*\)$", ": ", line).split(": ")
    if len(fields) > 2 or _VERDICT.match(line):
        del fields[0]  # the name of the program, or of the exception
    quoted = _QUOTED.findall(line)
    bare = [
        field.strip()
        for field in fields
        if (field.startswith("/") or " " not in field.strip()) and not spelling.search(field)
    ]
    found = [*(quoted or bare), *_ABSOLUTE.findall(_QUOTED.sub("", ": ".join(fields)))]
    return list(dict.fromkeys(path for path in found if path and path.isprintable() and "://" not in path))
