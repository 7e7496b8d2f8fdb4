"""Putting secrets into a request's headers, and keeping a server's echo of them from the guest."""

from __future__ import annotations

import base64
import binascii
from collections.abc import Iterable

from ..policy import Secret

# Anything shorter turns up in replies by chance.
_SHORTEST_MASKED = 8


class Substitution:
    """For one request to a host that may have `secrets`, and for its reply."""

    def __init__(self, secrets: Iterable[Secret]) -> None:
        self.used: set[str] = set()
        self._secrets = list(secrets)
        self._masked = {secret.value.reveal().encode() for secret in self._secrets}
        self._tail = b""

    def fill(self, value: bytes) -> bytes:
        """A header's value as the server is to get it."""
        if not self._secrets:
            return value
        scheme, _, encoded = value.partition(b" ")
        if scheme.lower() == b"basic":
            try:
                login = base64.b64decode(encoded, validate=True)
            except binascii.Error:
                return self._replace(value)
            if (filled := self._replace(login)) != login:
                self._masked.add(base64.b64encode(filled))
                return scheme + b" " + base64.b64encode(filled)
        return self._replace(value)

    def _replace(self, text: bytes) -> bytes:
        for secret in self._secrets:
            if (placeholder := secret.placeholder.encode()) in text:
                self.used.add(secret.name)
                text = text.replace(placeholder, secret.value.reveal().encode())
        return text

    def mask(self, text: bytes) -> bytes:
        """The length stays, so that the reply's framing does."""
        for value in sorted(self._masked, key=len, reverse=True):
            if len(value) >= _SHORTEST_MASKED:
                text = text.replace(value, b"*" * len(value))
        return text

    def mask_stream(self, data: bytes) -> bytes:
        """Of an echo that is split between two reads, only the later part is masked.

        To hold back what might be a secret's beginning would stall streams, and would tell the guest
        when it had guessed a beginning.
        """
        if not self._masked:
            return data
        seen, window = len(self._tail), self._tail + data
        self._tail = window[-max(map(len, self._masked)) :]
        return self.mask(window)[seen:]
