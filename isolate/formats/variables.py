"""`$NAME` and `${NAME:-default}`, in both formats. What has no value stays in the text as `${NAME}`."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping

from e2b_dockerfile_utils import ShellLex

from .place import Place, UnreadableError

_NEEDS_VALUE = re.compile(r"\$(?:\{(\w+)(?:\}|:?\?)|([A-Za-z_]\w*))")
_HAS_DEFAULT = re.compile(r"\$\{(\w+):?[-+]")
_HAS_PATTERN = re.compile(r"\$\{(\w+)[/#%]")
_LONGEST = 4096
# No file that is read holds a NUL.
_NO_ESCAPE = "\0"


def expand(word: str, values: Mapping[str, str], place: Place, escape: str | None = None) -> str:
    """With `escape`, by a Dockerfile's rules. Else by Compose's, where quotes are text and `$$` is `$`."""
    if pattern := _HAS_PATTERN.search(word):
        return unknown(pattern[1])  # A pattern could be written to take for ever.
    if escape is None:
        return _substitute(word.replace("$$", "\uffff"), values, place, _NO_ESCAPE).replace("\uffff", "$")
    return _substitute(word, values, place, escape)


def _substitute(word: str, values: Mapping[str, str], place: Place, escape: str) -> str:
    needed = {braced or bare for braced, bare in _NEEDS_VALUE.findall(word)}
    # Variables that double each other would soon fill the memory.
    kept = {name: unknown(name) for name in needed if name not in values or len(values[name]) > _LONGEST}
    kept |= {
        name: unknown(name) for name in _HAS_DEFAULT.findall(word) if len(values.get(name, "")) > _LONGEST
    }
    if word.count("$") > _LONGEST:
        raise UnreadableError(place, f"This value has more than {_LONGEST} variables in it.")
    env = ChainMap(kept, values)  # type: ignore[arg-type]  # It is never written to.
    lexer = ShellLex(escape, skip_process_quotes=escape == _NO_ESCAPE, env=env, skip_unset_env=False)
    try:
        return lexer.process_word(word)
    except ValueError as error:
        # The lexer's message quotes the value, which in a .env file may be a secret.
        reason = str(error).rpartition('": ')[2]
        raise UnreadableError(place, f"A variable or a quote is malformed: {reason}.") from None


def unknown(name: str) -> str:
    return f"${{{name}}}"


def missing(expanded: str) -> list[str]:
    """The variables that `expand` had no value for."""
    return sorted(set(re.findall(r"\$\{(\w+)\}", expanded)))


def defaulted(word: str, values: Mapping[str, str]) -> list[str]:
    return sorted({name for name in _HAS_DEFAULT.findall(word) if name not in values})
