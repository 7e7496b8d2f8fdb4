"""Expanding ARG and ENV in an instruction's words, in bounded time and memory."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import attrs
from e2b_dockerfile_utils import ShellLex

from ..formats.place import Place, UnreadableError

_REFERENCE = re.compile(r"\$\{?(\w+)([/#%]?)")
# Linux takes no more in one variable.
_LONGEST_VALUE = 128 * 1024
_LONGEST_RESULT = 4 << 20
_MOST_TRIES = 10**8


@attrs.frozen
class Expander:
    values: Mapping[str, str]
    escape: str
    place: Place

    def __call__(self, word: str) -> str:
        if len(result := self._expand(word, self.escape, takes_quotes=True)) > _LONGEST_VALUE:
            raise UnreadableError(self.place, f"A value grows to more than {_LONGEST_VALUE} characters.")
        return result

    def document(self, text: str) -> str:
        """The body of a heredoc, in which quotes are text."""
        return self._expand(text, "\\", takes_quotes=False)

    def _expand(self, word: str, escape: str, *, takes_quotes: bool) -> str:
        self._check_cost(word)
        lexer = ShellLex(escape, skip_process_quotes=not takes_quotes, env=self.values, skip_unset_env=False)
        try:
            return lexer.process_word(word)
        except ValueError as error:
            reason = re.sub(r"""^failed to process (['"]).*?\1: """, "", str(error), flags=re.DOTALL)
            raise UnreadableError(self.place, f"A variable or a quote is wrong: {reason[:200]}.") from None

    def _check_cost(self, word: str) -> None:
        """The lexer matches patterns by backtracking, and each `//` can multiply a value's length."""
        found = [(self.values.get(name, ""), sign) for name, sign in _REFERENCE.findall(word)]
        size = len(word) + sum(len(value) for value, _ in found)
        if subjects := [value for value, sign in found if sign]:
            longest = max(map(len, subjects))
            in_patterns = word + "".join(value for value, sign in found if not sign or len(subjects) > 1)
            choices = min(in_patterns.count("*"), 64) + 1
            if math.comb(longest + choices, choices) > _MOST_TRIES:
                raise UnreadableError(
                    self.place, "A pattern has too many stars for so long a value. Use RUN."
                )
            size *= (longest + 1) ** min(len(re.findall(r"\$\{\w+//", word)), 64)
        if size > _LONGEST_RESULT:
            raise UnreadableError(
                self.place, "The variables here could grow too long. Split the instruction."
            )
