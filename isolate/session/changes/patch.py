"""Git's patch format. Both sides of a file may be hostile, so the effort is bounded."""

from __future__ import annotations

import base64
import difflib
import hashlib
import io
import os
import stat
import string
import zlib
from collections.abc import Iterator
from typing import NamedTuple

_LINE_LENGTHS = string.ascii_uppercase + string.ascii_lowercase
# Steps of comparison for a whole patch, which take some seconds.
_EFFORT = 20_000_000
# Lines are objects of some 100 bytes each. A file with more is replaced whole, as a binary one is.
_MOST_LINES = 1_000_000


class Version(NamedTuple):
    """A file's content, or a link's target."""

    mode: int
    content: bytes

    @property
    def git_mode(self) -> str:
        return "120000" if stat.S_ISLNK(self.mode) else "100755" if self.mode & stat.S_IXUSR else "100644"


class Patch:
    def __init__(self) -> None:
        self.text = io.StringIO(newline="")
        self.effort = _EFFORT

    def add(self, path: str, old: Version | None, new: Version | None) -> None:
        if old and new and stat.S_ISLNK(old.mode) != stat.S_ISLNK(new.mode):
            self.add(path, old, None)
            self.add(path, None, new)
        elif (old and (old.git_mode, old.content)) != (new and (new.git_mode, new.content)):
            self.text.writelines(self._lines(path, old, new))

    def _lines(self, path: str, old: Version | None, new: Version | None) -> Iterator[str]:
        a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
        yield f"diff --git {a} {b}\n"
        same_mode = ""
        if not (old and new):
            yield f"{'new' if new else 'deleted'} file mode {(old or new or Version(0, b'')).git_mode}\n"
        elif old.git_mode == new.git_mode:
            same_mode = f" {old.git_mode}"
        else:
            yield f"old mode {old.git_mode}\nnew mode {new.git_mode}\n"
            if old.content == new.content:
                return
        yield f"index {_blob_id(old)}..{_blob_id(new)}{same_mode}\n"
        before, after = (version.content if version else b"" for version in (old, new))
        lines_before, lines_after = _text_lines(before), _text_lines(after)
        if lines_before is None or lines_after is None:
            yield "GIT binary patch\n"
            yield from _literal(after)
            yield from _literal(before)  # for `git apply --reverse`
        elif before or after:
            end = "\t\n" if " " in path else "\n"
            yield f"--- {a}{end}" if old else "--- /dev/null\n"
            yield f"+++ {b}{end}" if new else "+++ /dev/null\n"
            yield from _hunks(_Matcher(self, lines_before, lines_after))


class _Matcher(difflib.SequenceMatcher[str]):
    """Once the patch's effort is spent it finds no more matches, so the patch is longer, and still right."""

    def __init__(self, patch: Patch, before: list[str], after: list[str]) -> None:
        super().__init__(None, before, after)
        self.before, self.after, self._patch = before, after, patch
        self._places: dict[str, list[int]] = vars(self)["b2j"]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if self._patch.effort > 0:
            cost = sum(1 + len(self._places.get(line, ())) for line in self.before[alo:ahi])
            if cost <= self._patch.effort:
                self._patch.effort -= cost
                return super().find_longest_match(alo, ahi, blo, bhi)
        return difflib.Match(alo, blo, 0)


def _hunks(matcher: _Matcher) -> Iterator[str]:
    for group in matcher.get_grouped_opcodes():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n"
        for tag, i, end_i, j, end_j in group:
            yield from _marked(" " if tag == "equal" else "-", matcher.before[i:end_i])
            if tag != "equal":
                yield from _marked("+", matcher.after[j:end_j])


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line if line.endswith("\n") else f"{mark}{line}\n\\ No newline at end of file\n"


def _text_lines(content: bytes) -> list[str] | None:
    """Only UTF-8 counts as text, so that a patch can be saved, printed and sent as any other string."""
    if b"\0" in content or content.count(b"\n") > _MOST_LINES:
        return None
    try:
        return list(io.StringIO(content.decode(), newline="\n"))
    except UnicodeDecodeError:
        return None


def _literal(content: bytes) -> Iterator[str]:
    yield f"literal {len(content)}\n"
    packed, most = zlib.compress(content), len(_LINE_LENGTHS)
    for at in range(0, len(packed), most):
        piece = packed[at : at + most]
        yield f"{_LINE_LENGTHS[len(piece) - 1]}{base64.b85encode(piece, pad=True).decode()}\n"
    yield "\n"


def _blob_id(version: Version | None) -> str:
    if version is None:
        return "0" * 40
    blob = b"blob %d\0%b" % (len(version.content), version.content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def _quoted(path: str) -> str:
    escaped = "".join(
        f"\\{chr(byte)}" if byte in b'"\\' else chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}"
        for byte in os.fsencode(path)
    )
    return path if escaped == path else f'"{escaped}"'
