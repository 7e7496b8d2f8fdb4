"""Turning a cell that is not Python into Python, with each line left at its number."""

from __future__ import annotations

import re

# The builtin through which the translated code reaches the `Shell`.
SHELL = "__notebook__"

_FENCE = re.compile(r"(\s*)(`{3,}|~{3,})[ \t]*\{?(\w*)\}?[ \t]*\n")
_FENCED = {
    **dict.fromkeys(("", "python", "python3", "py", "py3", "ipython", "ipython3", "pycon"), ""),
    **dict.fromkeys(("bash", "sh", "shell"), "%%bash"),
}
_BEFORE_CODE = r"(?:[ \t]*(?:#.*)?\n)*"
_CELL_MAGIC = re.compile(rf"({_BEFORE_CODE})%%(\w+|!)(?![\w?])[ \t]*(.*)\n?")
_FIRST_INDENT = re.compile(rf"{_BEFORE_CODE}([ \t]*)")
_INDENT = r"([ \t]*)(?![ \t])"
_REST = r"((?:\\\n|.)*)"
_TARGETS = r"(?:[\w.,*()\[\]'\" \t]+=[ \t]*)?"
_ESCAPED = re.compile(rf"{_INDENT}({_TARGETS})(!!|!(?!=)|%(?=[A-Za-z_])){_REST}")
_BARE_PIP = re.compile(rf"{_INDENT}()()(?=pip3? install ){_REST}")
_HELP = re.compile(_INDENT + r"(\?{0,2})(%{0,2}[\w*][\w.*\[\]'\"-]*)(\?{0,2})[ \t]*(?:#.*)?$", re.MULTILINE)
# What decides where a line of Python ends.
_TOKEN = re.compile(
    r"""#.*|\\\n|[\n()\[\]{}]|('''|\"\"\")(?:\\[\s\S]|[^\\])*?(?:\1|\\?\Z)|(['"])(?:\\[\s\S]|[^\\\n])*?(?:\2|$)""",
    re.MULTILINE,
)


def unwrapped(source: str) -> str:
    """Without a Markdown fence around it, an indent on the whole of it, or prompts."""
    source = re.sub(r"\r\n?", "\n", source.lstrip("\ufeff"))
    # Only a fence at the very start: one further down may be in a string, and its content not meant to run.
    if (fence := _FENCE.match(source)) and fence[3].lower() in _FENCED:
        body = source[fence.end() :].rstrip()
        body = body[: -len(fence[2])] if body.endswith(fence[2]) else body
        source = "\n" * fence[1].count("\n") + _FENCED[fence[3].lower()] + "\n" + body
    if (first := _FIRST_INDENT.match(source)) and first[1]:
        source = re.sub(f"(?m)^{first[1]}", "", source)
    if source.lstrip().startswith(">>> "):  # the other lines are what it printed
        source = "\n".join(line[4:] if line[:3] in (">>>", "...") else "" for line in source.split("\n"))
    return source


def translated(source: str) -> str:
    if magic := _CELL_MAGIC.match(source):
        name, line, body = magic[2], magic[3], source[magic.end() :]
        return f"{magic[1]}{SHELL}.run_cell_magic({name!r}, {line!r}, {body!r})"
    parts, at = [], 0
    while at < len(source):
        line, end = _translated_line(source, at)
        parts.append(line)
        at = end
    return "".join(parts)


def _translated_line(source: str, at: int) -> tuple[str, int]:
    """The logical line that starts there, and where it ends."""
    if (asked := _HELP.match(source, at)) and (marks := asked[2] or asked[4]):
        magic = "pinfo2" if marks == "??" else "pinfo"
        return f"{asked[1]}{SHELL}.run_line_magic({magic!r}, {asked[3]!r})", asked.end()
    escaped = _ESCAPED.match(source, at) or _BARE_PIP.match(source, at)
    # A quote or a bracket that is still open makes it Python, as in `print("a = %s" % a)`.
    if escaped and _end_of_line(f"{escaped[2]}\n.", 0) == len(escaped[2]) + 1 and _is_unquoted(escaped[2]):
        indent, targets, escape, rest = escaped.groups()
        text = rest.replace("\\\n", " ").strip()
        if escape == "%":
            name, arguments = re.split(r"(?!\w)\s*", text, maxsplit=1)
            call = f"run_line_magic({name!r}, {arguments!r})"
        else:
            call = f"{'getoutput' if targets or escape == '!!' else 'system'}({text!r})"
        return f"{indent}{targets}{SHELL}.{call}" + "\n" * rest.count("\n"), escaped.end()
    end = _end_of_line(source, at)
    return source[at:end], end


def _is_unquoted(text: str) -> bool:
    return not (text.count("'") % 2 or text.count('"') % 2)


def _end_of_line(source: str, at: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, at):
        if token[0] == "\n" and depth <= 0:
            return token.end()
        depth += (token[0] in "([{") - (token[0] in ")]}")
    return len(source)
