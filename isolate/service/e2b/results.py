"""A cell's outputs and its ending, as the lines that E2B's code interpreter sends."""

from __future__ import annotations

import asyncio
import base64
import json
import time
from collections.abc import Mapping
from typing import Any

from ...result import Result
from ...shared import outputs
from .exchange import Exchange, encoded

# Marks the JSON outputs of inside/results.py.
PREFACE = "isolate.e2b"

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/json": "json",
}
_EXTRAS: dict[str, Any] = {"is_main_result": bool, "json": (dict, list), "data": dict, "chart": dict}
_ENDINGS = {"timeout": "TimeoutError", "cpu": "TimeoutError", "memory": "MemoryError"}
_SECONDS_FOR_A_LINE, _LONGEST_HELD = 0.2, 64 * 1024


class Lines:
    """Text waits a moment for its line end, since callers take each message for whole lines."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._stream = self._held = ""
        self._has_text, self._turn = asyncio.Event(), asyncio.Lock()

    async def say(self, stream: str, text: str) -> None:
        if stream != self._stream:
            await self.send(None)
        self._stream, self._held = stream, self._held + text
        if text.endswith("\n") or len(self._held) > _LONGEST_HELD:
            await self.send(None)
        else:
            self._has_text.set()

    async def send(self, line: Mapping[str, Any] | None) -> None:
        """After the text that is held."""
        held = self._held and {"type": self._stream, "text": self._held, "timestamp": time.time_ns()}
        self._held = ""
        async with self._turn:
            for each in filter(None, [held or None, line]):
                await self._exchange.begin("application/x-ndjson")
                await self._exchange.send(_strict_json(each) + b"\n")

    async def keep_flushing(self) -> None:
        while await self._has_text.wait():
            await asyncio.sleep(_SECONDS_FOR_A_LINE)
            self._has_text.clear()
            await self.send(None)


def _strict_json(line: Mapping[str, Any]) -> bytes:
    """JavaScript reads no NaN."""
    try:
        return encoded(line)
    except ValueError:
        return encoded(json.loads(json.dumps(line), parse_constant=lambda _: None))


class Results:
    """One cell's outputs, in order. The guest may have forged any of them."""

    def __init__(self, language: str) -> None:
        self._language = language
        self._extras: dict[str, Any] = {}

    def line_for(self, output: Mapping[str, Any]) -> dict[str, Any] | None:
        data = output.get("application/json")
        if isinstance(data, dict) and isinstance(extras := data.get(PREFACE), dict):
            self._extras |= {name: x for name, x in extras.items() if isinstance(x, _EXTRAS.get(name, ()))}
            return None
        # In the other languages, nothing but the last expression gives text.
        is_main = self._language != "python" and output.keys() == {"text/plain"}
        line, self._extras = {"type": "result", "is_main_result": is_main, **self._extras}, {}
        for kind, value in output.items():
            if isinstance(value, bytes):
                value = base64.b64encode(value).decode()
            if kind in _FORMATS:
                line[_FORMATS[kind]] = value
            elif kind != outputs.TABLE_TYPE:
                line["extra"] = {**line.get("extra", {}), kind: value}
        if len(text := line.get("text", "")) > 1 and text[0] == text[-1] and text[0] in "'\"":
            line["text"] = text[1:-1]  # as E2B shows a string
        return line


def error_line(result: Result) -> dict[str, str] | None:
    if result.ok:
        return None
    if error := result.error:
        return {"type": "error", "name": error.name, "value": error.message, "traceback": error.traceback}
    value = f"The cell ended with status {result.exit_code} ({result.reason})."
    value += " Its context has lost its variables." * result.state_lost
    return {
        "type": "error",
        "name": _ENDINGS.get(result.reason, "ExitError"),
        "value": value,
        "traceback": "",
    }
